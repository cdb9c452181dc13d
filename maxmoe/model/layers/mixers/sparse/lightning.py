"""DeepSeek-V3.2's lightning indexer, which has a key for each token."""

import jax
import jax.numpy as jnp

from maxmoe.config.sections.architecture import RopeConfig
from maxmoe.config.specs.mixers import IndexerSpec
from maxmoe.kernels.ops.precise_product import precise_product
from maxmoe.model.layers import rope
from maxmoe.model.layers.basic import project, rms_norm
from maxmoe.model.layers.context import Context
from maxmoe.model.layers.mixers.attention import split_heads
from maxmoe.model.layers.mixers.cache import NamedCaches, TokenEntries
from maxmoe.model.layers.mixers.sparse.indexer import INDEX_KEYS, Index, Indexer, index_matrix
from maxmoe.model.layers.past import Past
from maxmoe.model.layers.weights import bias, norm_scale

_KEY_EPSILON = 1e-6  # DeepSeek's code does not pass its configured one to this norm.


class WeightedIndexer(Indexer):
    """The base of DeepSeek's indexers, in which each token also weights its own heads."""

    def __init__(self, context: Context, spec: IndexerSpec, width: int, query_width: int, rotary: int) -> None:
        super().__init__(context, spec)
        self.rotary = min(rotary, spec.size // 2 * 2)
        self.queries = index_matrix(query_width, spec.heads * spec.size)
        self.head_weights = index_matrix(width, spec.heads, is_precise=True)

    def unrotated(self, x_BLD: jax.Array, query_input: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Gives the queries before RoPE, and the weights of their heads."""
        query = split_heads(project(self.context, query_input, self.queries), self.spec.size)
        return query, precise_product(x_BLD, self.head_weights[...]) * (self.spec.heads * self.spec.size) ** -0.5


class LightningIndexer(WeightedIndexer):
    """Its keys are one projection of each token, under a layer norm."""

    def __init__(self, context: Context, spec: IndexerSpec, width: int, query_width: int, rotary: int) -> None:
        super().__init__(context, spec, width, query_width, rotary)
        self.keys = index_matrix(width, spec.size)
        self.key_norm = norm_scale(spec.size)
        self.key_norm_bias = bias((spec.size,), ("norm",), is_present=True)

    def index(self, x_BLD: jax.Array, query_input: jax.Array, past: Past, rotation: RopeConfig) -> Index:
        assert self.key_norm_bias is not None
        query, weights = self.unrotated(x_BLD, query_input)
        key = project(self.context, x_BLD, self.keys)[:, :, None].astype(jnp.float32)
        normed = rms_norm(self.context, key - key.mean(axis=-1, keepdims=True), self.key_norm, _KEY_EPSILON)
        key = (normed + self.key_norm_bias[...]).astype(x_BLD.dtype)
        rotation = rotation.model_copy(update={"rope_interleave": self.spec.is_interleaved})
        query, key = (rope.rotate_first(rotation, x, past.positions_BL, self.rotary) for x in (query, key))
        return Index(query, weights, past.entries(INDEX_KEYS, key))

    def declare_cache(self) -> NamedCaches:
        return {INDEX_KEYS: TokenEntries(1, self.spec.size)}

"""Qwen4's indexer, which has a key for each block of tokens."""

import jax
import jax.numpy as jnp

from maxmoe.config.sections.architecture import RopeConfig
from maxmoe.config.specs.mixers import IndexerSpec
from maxmoe.model.layers import rope
from maxmoe.model.layers.basic import project, rms_norm
from maxmoe.model.layers.context import Context
from maxmoe.model.layers.mixers.attention import split_heads
from maxmoe.model.layers.mixers.cache import NamedCaches, pooled_caches
from maxmoe.model.layers.mixers.sparse.indexer import INDEX_KEYS, Index, Indexer, index_matrix
from maxmoe.model.layers.past import Past
from maxmoe.model.layers.weights import norm_scale


class BlockIndexer(Indexer):
    """A block's key is the normed mean of its tokens' keys, and all heads have the same weight."""

    def __init__(self, context: Context, spec: IndexerSpec, width: int, rotary: int, is_zero_centered: bool) -> None:
        super().__init__(context, spec)
        self.rotary = min(rotary, spec.size // 2 * 2)
        self.queries = index_matrix(width, spec.heads * spec.size)
        self.keys = index_matrix(width, spec.size)
        self.query_norm = norm_scale(spec.size, is_zero_centered)
        self.key_norm = norm_scale(spec.size, is_zero_centered)

    def index(self, x_BLD: jax.Array, query_input: jax.Array, past: Past, rotation: RopeConfig) -> Index:
        context = self.context
        spec = self.spec
        rotation = rotation.model_copy(update={"rope_interleave": spec.is_interleaved})

        def pooling(members: jax.Array, _: jax.Array, positions: jax.Array) -> jax.Array:
            mean = members.astype(jnp.float32).mean(axis=2, keepdims=True).astype(members.dtype)
            return rope.rotate_first(rotation, rms_norm(context, mean, self.key_norm), positions, self.rotary)[:, :, 0]

        query = rms_norm(context, split_heads(project(context, x_BLD, self.queries), spec.size), self.query_norm)
        query = rope.rotate_first(rotation, query, past.positions_BL, self.rotary)
        keys = past.pooled(INDEX_KEYS, project(context, x_BLD, self.keys), spec.block, spec.block, pooling)
        return Index(query, jnp.full(query.shape[:3], spec.size**-0.5), keys)

    def declare_cache(self) -> NamedCaches:
        return pooled_caches(INDEX_KEYS, self.spec.size, self.spec.size, self.spec.block, self.spec.block)

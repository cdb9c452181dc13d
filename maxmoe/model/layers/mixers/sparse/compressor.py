"""DeepSeek-V4's compressor, which pools each run of tokens into one entry, and the indexer over such entries."""

import jax
import jax.numpy as jnp
from flax import nnx

from maxmoe.config.sections.architecture import RopeConfig
from maxmoe.config.specs.compressed import CompressedSpec
from maxmoe.config.specs.mixers import IndexerSpec
from maxmoe.kernels.passes.xla import recomputed
from maxmoe.kernels.sparse.interface import Keys
from maxmoe.model.layers import rope
from maxmoe.model.layers.basic import project, rms_norm
from maxmoe.model.layers.context import Context
from maxmoe.model.layers.mixers.cache import NamedCaches, pooled_caches
from maxmoe.model.layers.mixers.sparse.indexer import INDEX_KEYS, Index, index_matrix
from maxmoe.model.layers.mixers.sparse.lightning import WeightedIndexer
from maxmoe.model.layers.past import Past
from maxmoe.model.layers.weights import WeightInfo, declare, norm_scale


class Compressor(nnx.Module):
    """Each element of an entry is a softmax-weighted mean over a run of tokens. `name` is that of its cache.

    Where runs overlap, a token has two halves of values and scores: one for the next run's entry, and one for its own.
    """

    def __init__(self, context: Context, spec: CompressedSpec, size: int, name: str) -> None:
        self.context = context
        self.spec = spec
        self.size = size
        self.name = name
        self.runs = 1 + spec.overlaps
        self.values = index_matrix(spec.width, self.runs * size)
        self.scores = index_matrix(spec.width, self.runs * size)
        # A learned score for each place of a run, as [size, rate].
        self.place_scores = declare((self.runs * size, spec.rate), WeightInfo((None, None), 0, 0, is_precise=True))
        self.norm = norm_scale(size, spec.has_zero_centered_norms)

    def __call__(self, x_BLD: jax.Array, past: Past, rotation: RopeConfig) -> Keys:
        def pooling(members: jax.Array, exists: jax.Array, positions: jax.Array) -> jax.Array:
            pooled = rms_norm(self.context, _weighted_mean(members, exists, self.place_scores[...].T), self.norm)
            return rope.rotate_last(rotation, pooled[:, :, None], positions, self.spec.rotary)[:, :, 0]

        both = jnp.concatenate([project(self.context, x_BLD, matrix) for matrix in (self.values, self.scores)], axis=-1)
        return past.pooled(self.name, both, self.spec.rate, self.runs * self.spec.rate, pooling)

    def declare_cache(self) -> NamedCaches:
        rate = self.spec.rate
        return pooled_caches(self.name, 2 * self.runs * self.size, self.size, rate, self.runs * rate)


@recomputed
def _weighted_mean(members_BNSC: jax.Array, exists_BNS: jax.Array, place_scores: jax.Array) -> jax.Array:
    runs = members_BNSC.shape[2] // len(place_scores)
    values, scores = jnp.split(members_BNSC.astype(jnp.float32), 2, axis=-1)
    scores += jnp.tile(place_scores, (runs, 1))

    def own_halves(x: jax.Array) -> jax.Array:
        return jnp.concatenate([jnp.split(run, runs, axis=3)[i] for i, run in enumerate(jnp.split(x, runs, axis=2))], 2)

    weights = jax.nn.softmax(jnp.where(exists_BNS[..., None], own_halves(scores), -jnp.inf), axis=2)
    return jnp.sum(weights * own_halves(values), axis=2).astype(members_BNSC.dtype)


class CompressedIndexer(WeightedIndexer):
    """The lightning indexer with a key for each compressed entry, from a narrower compressor of its own."""

    def __init__(self, context: Context, index: IndexerSpec, spec: CompressedSpec) -> None:
        super().__init__(context, index, spec.width, spec.query_rank or spec.width, spec.rotary)
        self.compressor = Compressor(context, spec, index.size, INDEX_KEYS)

    def index(self, x_BLD: jax.Array, query_input: jax.Array, past: Past, rotation: RopeConfig) -> Index:
        query, weights = self.unrotated(x_BLD, query_input)
        query = rope.rotate_last(rotation, query, past.positions_BL, self.rotary)
        return Index(query, weights, self.compressor(x_BLD, past, rotation))

    def declare_cache(self) -> NamedCaches:
        return self.compressor.declare_cache()

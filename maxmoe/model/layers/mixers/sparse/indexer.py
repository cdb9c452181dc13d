"""The indexer of sparse attention (arXiv:2512.02556): how it chooses each query's keys, and how it learns.

It learns to rank keys as attention weights them. Its inputs and that target are constants to it, and its choice has no
gradient, so nothing passes between its loss and the model's.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.scipy.special import xlogy

from maxmoe.config.sections.architecture import RopeConfig
from maxmoe.config.specs.mixers import IndexerSpec
from maxmoe.kernels.sparse.interface import Keys, SparseKernel, lists_of, over_blocks, with_lists
from maxmoe.model.layers.context import Context, Sequences
from maxmoe.model.layers.mixers.cache import NamedCaches
from maxmoe.model.layers.moe.router import ROUTING
from maxmoe.model.layers.past import Past
from maxmoe.model.layers.weights import WeightInfo, declare
from maxmoe.parallel.collectives import own_part

INDEXER_LOSS = "indexer_loss"
INDEX_KEYS = "index keys"  # The name of its cache.
_MOST_SCORES = 1 << 22  # The warm-up's loss takes so few tokens at a time that it holds no more than these.

# From some tokens' attention queries and tables, this gives each of the indexer's keys its share of attention.
Shares = Callable[[jax.Array, list[Keys]], jax.Array]


class Index(NamedTuple):
    """What an indexer makes of some tokens. A key's score is the sum over heads of weight x relu(query . key)."""

    query_BLHD: jax.Array
    weights_BLH: jax.Array
    keys: Keys


def is_of_indexer(name: str) -> bool:
    """Says whether a weight, or a moment of one, belongs to an indexer."""
    return "/attention/indexer/" in name


def index_matrix(inputs: int, outputs: int, is_precise: bool = False) -> nnx.Param:
    """Declares a matrix of an indexer. Tensor-parallel peers each have all of it, and LoRA passes it over."""
    info = WeightInfo(("embed_attn", None), 0, inputs**-0.5, is_precise, is_matrix=True, resists_adapters=True)
    return declare((inputs, outputs), info)


class Indexer(nnx.Module):
    """The base of the indexers, which differ in how they make their queries and keys."""

    def __init__(self, context: Context, spec: IndexerSpec) -> None:
        self.context = context
        self.spec = spec

    def index(self, x_BLD: jax.Array, query_input: jax.Array, past: Past, rotation: RopeConfig) -> Index:
        raise NotImplementedError

    def declare_cache(self) -> NamedCaches:
        raise NotImplementedError

    def __call__(self, x_BLD: jax.Array, query_input: jax.Array, past: Past, rotation: RopeConfig) -> Index:
        return self.index(*jax.lax.stop_gradient((x_BLD, query_input)), past, rotation)

    def choose(self, kernel: SparseKernel, index: Index, past: Past) -> jax.Array:
        """Lists each token's best keys. Every remat policy keeps the list, so no backward pass scores keys again."""
        listed = past.chosen(functools.partial(kernel.top_k, count=self.spec.count), *jax.lax.stop_gradient(index))
        return checkpoint_name(listed, ROUTING)

    def loss(self, kernel: SparseKernel, index: Index, shares_BLC: jax.Array, sequences: Sequences) -> jax.Array:
        """Gives the loss over the keys of `index`, which have these shares of the attention of this device's heads."""
        return self._weighted(self._divergences(kernel, index, shares_BLC), sequences)

    def warm_up_loss(
        self, kernel: SparseKernel, index: Index, shares: Shares, query: Any, tables: list[Keys], sequences: Sequences
    ) -> jax.Array:
        """Gives the loss over all earlier keys, a block of tokens at a time."""
        query, tables = jax.lax.stop_gradient((query, tables))
        all_tables = [index.keys, *tables]

        @jax.checkpoint
        def block(_: None, inputs: Any) -> tuple[None, jax.Array]:
            # The masks are the same in each layer. Without the barrier, JAX would make all blocks' before the first.
            index_query, weights, query, lists = jax.tree.map(lambda x: x[None], jax.lax.optimization_barrier(inputs))
            keys, *tables = map(with_lists, all_tables, lists)
            return None, self._divergences(kernel, Index(index_query, weights, keys), shares(query, tables))[0]

        by_token = jax.tree.map(
            lambda x: jax.lax.collapse(x, 0, 2), (*index[:2], query, list(map(lists_of, all_tables)))
        )
        size = max(_MOST_SCORES // max(keys.most for keys in all_tables), 1)
        return self._weighted(over_blocks(block, None, by_token, size)[1].reshape(query.shape[:2]), sequences)

    def _divergences(self, kernel: SparseKernel, index: Index, shares_BLC: jax.Array) -> jax.Array:
        """Gives each token's KL divergence of the indexer's softmax from the shares of all heads."""
        is_seen = index.keys.is_seen()
        shares = jnp.where(is_seen, jax.lax.psum(shares_BLC, self.context.layout.tensor_axes), 0)
        target = shares / jnp.maximum(shares.sum(axis=-1, keepdims=True), jnp.finfo(jnp.float32).tiny)
        log_probs = jax.nn.log_softmax(jnp.where(is_seen, kernel.scores(*index), -1e30))
        return jnp.sum(xlogy(target, target) - target * log_probs, axis=-1)

    def _weighted(self, divergences_BL: jax.Array, sequences: Sequences) -> jax.Array:
        """Gives this device's share of the sum of each row's mean."""
        tokens_B1 = jnp.maximum(jnp.sum(sequences.segment_ids_BS != 0, axis=1, keepdims=True), 1)
        own = own_part(divergences_BL, 1, self.context.layout.tensor_axes)
        return self.context.losses.indexer_loss_scaling_factor * jnp.sum(own / tokens_B1)


def tokens_of_blocks(tokens: Keys, listed_BLC: jax.Array, block: int) -> Keys:
    """Narrows each token's keys to those in its listed blocks, and those after the last whole block."""
    if block == 1:
        return tokens.only(listed_BLC)
    whole, rest = jnp.divmod(tokens.counts[..., None], block)
    in_blocks = jnp.minimum(whole, listed_BLC.shape[2]) * block
    places = jnp.arange((listed_BLC.shape[2] + 1) * block - 1)
    starts = jnp.pad(jnp.repeat(listed_BLC, block, axis=2), [(0, 0), (0, 0), (0, block - 1)]) * block
    listed = jnp.where(places < in_blocks, starts + places % block, whole * block + places - in_blocks)
    return dataclasses.replace(tokens, listed=listed, counts=(in_blocks + rest)[..., 0], most=len(places))


def mean_count(length: int, most: int) -> float:
    """Gives the mean number of keys that a token sees, if the last has `length` before it and none sees over `most`."""
    most = min(most or length, length)
    return most * (1 - most / (2 * length)) if length else 0.0


def index_multiply_adds(spec: IndexerSpec, keys: int, context: Context) -> float:
    """Counts a token's, as `Mixer.multiply_adds` does. Scoring all keys has no backward pass, and so counts a third."""
    of_a_key = spec.heads * spec.size
    if context.losses.warms_up_indexers:
        return of_a_key * keys / 2
    learns = context.losses.indexer_loss_scaling_factor > 0
    return of_a_key * (keys / 2 / 3 + mean_count(keys, spec.count) * learns)

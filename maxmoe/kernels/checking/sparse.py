"""The trial of the kernels of sparse attention."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from maxmoe.config.specs.mixers import SparseShape
from maxmoe.kernels.checking.cases import noise
from maxmoe.kernels.checking.comparison import Trial
from maxmoe.kernels.sparse.interface import Keys, SparseKernel, Values
from maxmoe.kernels.sparse.xla import XlaSparse

_LENGTH = 300
_TOP_K = 70
_WINDOW = 40


def sparse_trial(kernel: SparseKernel, shape: SparseShape, dtype: str) -> Trial:
    """Tries both passes of attention to a window and a list, and the indexer's scores and selection, on one row."""
    heads = (1, _LENGTH, shape.query_heads)
    index_heads = (1, _LENGTH, max(shape.index_heads, 1))
    index_size = max(shape.index_size, 1)

    def draw() -> tuple[Any, ...]:
        attention = (
            noise(1, (*heads, shape.key_size), dtype, shape.key_size**-0.5),
            noise(2, (1, shape.key_heads, _LENGTH, shape.entry_width), dtype),
        )
        index = (
            noise(3, (*index_heads, index_size), dtype, index_size**-0.5),
            noise(4, index_heads, "float32"),
            noise(5, (1, 1, _LENGTH, index_size), dtype),
        )
        incoming = noise(6, (*heads, shape.value_size), dtype), noise(7, (1, _LENGTH, _LENGTH), "float32")
        return attention, index, incoming

    def table(entries: jax.Array) -> Keys:
        counts = jnp.arange(1, _LENGTH + 1)[None]
        return Keys(entries, jnp.zeros(1, jnp.int32), 0 * counts, counts, None, 1, _LENGTH, _LENGTH)

    def both_passes(run: SparseKernel, attention: Any, index: Any, incoming: Any) -> Any:
        def attend(query: jax.Array, entries: jax.Array) -> tuple[jax.Array, Any]:
            keys = table(entries)
            listed = keys.only(jnp.broadcast_to(2 * jnp.arange(_TOP_K), (1, _LENGTH, _TOP_K)))
            values = Values(shape.value_start, shape.value_size)
            found = run.attend(query, [keys.last(_WINDOW), listed], values, None, with_shares=True)
            return found.out_THV, found.shares_TC

        out, through_attention, shares = jax.vjp(attend, *attention, has_aux=True)
        scores, through_scores = jax.vjp(lambda query, weights, keys: run.scores(query, weights, table(keys)), *index)
        # Near a tie two right kernels may choose differently, so the chosen scores are compared, and not their places.
        chosen = jnp.take_along_axis(scores, run.top_k(index[0], index[1], table(index[2]), _TOP_K), axis=2)
        of_index = [x.reshape(_LENGTH, -1) for x in through_scores(incoming[1])]
        return out, shares, through_attention(incoming[0]), scores, jnp.sort(chosen), of_index

    name = f"{kernel.describe()} sparse attention, {shape.query_heads} heads on entries of {shape.entry_width}"
    flops = 7 * _LENGTH * (_TOP_K + _WINDOW) * shape.query_heads * (shape.key_size + shape.value_size)
    return Trial(name, draw, functools.partial(both_passes, kernel), functools.partial(both_passes, XlaSparse()), flops)

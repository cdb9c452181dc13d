"""Sparse attention as C++ kernels. The kernels themselves are kernels/native/sparse.cc."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from maxmoe.kernels.native.library import Library
from maxmoe.kernels.pallas.indexing import padded, round_up
from maxmoe.kernels.sparse.interface import Attended, Incoming, Keys, SparseKernel, Values

# A backward pass has this many tasks. Each sums into its own copy of a table's gradient, and XLA sums the copies.
_PARTS = 8
_HEADS_AT_ONCE = 4  # The selection scores this many of the indexer's heads together.


@dataclass(frozen=True)
class CpuSparse(SparseKernel):
    """Sparse attention in float32, a token at a time, so that no token's bits depend on another's."""

    library: Library

    def describe(self) -> str:
        return "C++"

    def forward(
        self, query_THK: jax.Array, tables: list[Keys], values: Values, sinks_H: jax.Array, with_shares: bool
    ) -> Attended:
        heads = query_THK.shape[:2]
        shapes = [(*heads, values.size), heads, heads, (heads[0], tables[-1].most * with_shares)]
        out, log_sums, peaks, shares = self._call("sparse_forward", shapes, [query_THK, sinks_H], tables, values.start)
        return Attended(out, log_sums, peaks, shares if with_shares else None)

    def backward(
        self, query_THK: jax.Array, tables: list[Keys], values: Values, incoming: Incoming
    ) -> tuple[jax.Array, list[jax.Array]]:
        shapes = [query_THK.shape, *((_PARTS, *keys.entries_NGRW.shape) for keys in tables)]
        of_query, *of_tables = self._call("sparse_backward", shapes, [query_THK, *incoming], tables, values.start)
        return of_query, [parts.sum(axis=0) for parts in of_tables]

    def scores_forward(self, query_THD: jax.Array, weights_TH: jax.Array, keys: Keys) -> jax.Array:
        return self._call("index_forward", [(len(query_THD), keys.most)], [query_THD, weights_TH], [keys])[0]

    def scores_backward(
        self, query_THD: jax.Array, weights_TH: jax.Array, keys: Keys, incoming_TC: jax.Array
    ) -> Sequence[jax.Array]:
        shapes = [query_THD.shape, weights_TH.shape, (_PARTS, *keys.entries_NGRW.shape)]
        *of_tokens, parts = self._call("index_backward", shapes, [query_THD, weights_TH, incoming_TC], [keys])
        return *of_tokens, parts.sum(axis=0)

    def select(self, query_THD: jax.Array, weights_TH: jax.Array, keys: Keys, count: int) -> jax.Array:
        tokens, heads, size = query_THD.shape
        heads = round_up(heads, _HEADS_AT_ONCE)
        floats = [padded(query_THD, heads, size), padded(weights_TH, heads)]
        return self._call("index_select", [(tokens, count)], floats, [keys], dtype=jnp.int32)[0]

    def _call(
        self,
        kernel: str,
        shapes: list[Any],
        floats: list[jax.Array],
        tables: list[Keys],
        value_start: int = 0,
        dtype: Any = jnp.float32,
    ) -> list[jax.Array]:
        operands = [x.astype(jnp.float32) for x in floats]
        settings = [value_start, len(tables)]
        for keys in tables:
            listed = jnp.zeros((0, 0), jnp.int32) if keys.listed is None else keys.listed
            operands += [keys.entries_NGRW, keys.pages, keys.bases, keys.counts, listed]
            # Settings travel as float32, which would round a large number.
            settings += [keys.rate, *divmod(keys.page_tokens, 1 << 16)]
        results = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
        return self.library.run(kernel, results, *operands, settings=settings, part="sparse")

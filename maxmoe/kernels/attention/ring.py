"""Ring attention (arXiv:2310.01889): the shards' keys and values go round, so that no device holds them all.

At hop h a shard has the block of the shard h before it, and the next block travels while it computes. Each tile gives
partial softmaxes, which their log-sum-exps merge. In the backward pass a block's gradients follow it round.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from maxmoe.kernels.attention.kernel import Arrays, AttentionKernel, Incoming, Softmaxes
from maxmoe.kernels.attention.shards import Runs, runs_of
from maxmoe.kernels.attention.visibility import Band, Row, Tile, Visibility
from maxmoe.parallel.collectives import MeshAxes
from maxmoe.parallel.layout import Layout


def has_ring(layout: Layout) -> bool:
    """Says whether context shards pass their keys and values round a ring."""
    return bool(layout.context_axes) and layout.config.context_parallel_strategy == "ring"


def count_hops(shards: int, length: int, window: int) -> int:
    """Counts the other shards, each of this length, in which a query may see a key."""
    return min(shards - 1, -(-(window - 1) // length)) if window else shards - 1


class _Part(NamedTuple):
    """Some of the tokens that a device holds."""

    first: Any
    size: int

    def of(self, arrays: Any) -> Any:
        return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, self.first, self.size, axis=1), arrays)

    def updated(self, arrays: Any, function: Callable[[Any, Any], Any], operand: Any) -> Any:
        """Gives `arrays` with function(this part of them, operand) in this part's place."""
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=self.first, axis=1)
        return jax.tree.map(put, arrays, function(self.of(arrays), operand))


@dataclass(frozen=True)
class RingAttention(AttentionKernel):
    """Attention over all context shards, by another kernel. It takes only this shard's keys and values."""

    inner: AttentionKernel
    axes: MeshAxes
    window: int
    is_balanced: bool  # Never with a window.

    def ranges(self, visibility: Visibility | Tile) -> Row:
        assert isinstance(visibility, Visibility)
        return visibility.row()

    def forward(self, heads: Arrays, ranges: Row) -> Softmaxes:
        def visit(band: Band | None, hop: Any, carry: tuple[Arrays, Softmaxes]) -> tuple[Arrays, Softmaxes]:
            block, total = carry
            for tile, queries, keys in self.tiles(ranges, hop, band):
                found = self.inner.forward((queries.of(heads[0]), *keys.of(block)), self.inner.ranges(tile))
                total = queries.updated(total, _merged, _without_blind_queries(found, tile))
            return self._moved(block, 1), total

        local = self.inner.forward(heads, self.inner.ranges(self.local_tile(ranges)))
        return self._over_hops(visit, ranges, (self._moved(heads[1:], 1), _widened(local)))[1]

    def backward(self, heads: Arrays, ranges: Row, incoming: Incoming) -> Arrays:
        def visit(band: Band | None, hop: Any, carry: tuple[Arrays, jax.Array, Arrays]) -> tuple[Any, ...]:
            block, dquery, dblock = carry
            dblock = self._moved(dblock, 1)  # They come a hop after their block, so no kernel waits for them.
            for tile, queries, keys in self.tiles(ranges, hop, band):
                operands = (queries.of(heads[0]), *keys.of(block))
                found = self.inner.backward(operands, self.inner.ranges(tile), queries.of(incoming))
                dquery = queries.updated(dquery, jnp.add, found[0])
                dblock = keys.updated(dblock, _added, found[1:])
            return self._moved(block, 1), dquery, dblock

        local = _widened(self.inner.backward(heads, self.inner.ranges(self.local_tile(ranges)), incoming))
        _, dquery, dblock = self._over_hops(visit, ranges, (self._moved(heads[1:], 1), local[0], local[1:]))
        return dquery, *self._moved(dblock, -len(self.bands(ranges)))

    def local_tile(self, row: Row) -> Tile:
        local = self._runs(row, 0)
        return Tile(row, local, local, Band(0, self.window))

    def bands(self, row: Row) -> list[Band | None]:
        """Gives the band of each hop from the first on. Only the last two can meet the window's edge."""
        shards = jax.lax.axis_size(self.axes)
        length = row.segment_ids_BS.shape[1] // shards
        distances = [hop * length for hop in range(1, 1 + count_hops(shards, length, self.window))]
        return [Band(x, self.window) if 0 < self.window < x + length else None for x in distances]

    def tiles(self, row: Row, hop: Any, band: Band | None) -> Iterator[tuple[Tile, _Part, _Part]]:
        """Gives a hop's work, with the queries' and the keys' places on this device."""
        local = self._runs(row, 0)
        source = self._runs(row, hop)
        if not self.is_balanced:  # A block that has come round from a later shard is seen by no query.
            yield Tile(row, local, source, band), _Part(0, local.size), _Part(0, local.size)
            return
        # One shard's two runs lie between the other's. So two of the four pairs are seen whole, and two not at all.
        size = local.size
        is_inner = source.starts[0] > local.starts[0]
        for query_run, key_run in [(1, 0), (is_inner.astype(int),) * 2]:
            queries, keys = (
                Runs((jnp.stack(x.starts)[run],), size) for x, run in [(local, query_run), (source, key_run)]
            )
            yield Tile(row, queries, keys), _Part(query_run * size, size), _Part(key_run * size, size)

    def _runs(self, row: Row, hop: Any) -> Runs:
        shards = jax.lax.axis_size(self.axes)
        shard = (jax.lax.axis_index(self.axes) - hop) % shards
        return runs_of(shard, shards, row.segment_ids_BS.shape[1], self.is_balanced)

    def _over_hops(self, visit: Callable[..., Any], row: Row, carry: Any) -> Any:
        """Calls `visit` for each hop. Hops with the same band share one loop."""
        first = 1
        for band, alike in itertools.groupby(self.bands(row)):
            count = len(list(alike))
            step = functools.partial(visit, band)
            carry = jax.lax.fori_loop(first, first + count, step, carry) if count > 1 else step(first, carry)
            first += count
        return carry

    def _moved(self, arrays: Arrays, places: int) -> Arrays:
        shards = jax.lax.axis_size(self.axes)
        return jax.lax.ppermute(arrays, self.axes, [(shard, (shard + places) % shards) for shard in range(shards)])


def _widened(arrays: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(jnp.float32), arrays)


def _added(totals: Arrays, parts: Arrays) -> Arrays:
    return tuple(total + part for total, part in zip(totals, parts, strict=True))


def _without_blind_queries(found: Softmaxes, tile: Tile) -> Softmaxes:
    sees = tile.sees_any()
    return Softmaxes(*(jnp.where(sees, x, nothing) for x, nothing in zip(found, (0, -jnp.inf, -jnp.inf), strict=True)))


def _merged(total: Softmaxes, part: Softmaxes) -> Softmaxes:
    """Merges two partial softmaxes. The total is never empty, since a query sees itself in its local tile."""
    log_sums = jnp.logaddexp(total.log_sums, part.log_sums)
    out = total.out * jnp.exp(total.log_sums - log_sums) + part.out * jnp.exp(part.log_sums - log_sums)
    return Softmaxes(out, log_sums, jnp.maximum(total.peaks, part.peaks))

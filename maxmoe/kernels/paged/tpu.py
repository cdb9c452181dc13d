"""Paged attention for TPUs, in Pallas.

The query heads that share a key head are neighbouring rows. A visit is one tile of rows and one text that has rows in
it. The grid runs over the visits, and within each over that text's pages, which the page table's numbers fetch whole.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from maxmoe.kernels.gmm.megablox_kernels import plan_visits
from maxmoe.kernels.paged.interface import (
    PagedShape,
    PagedTexts,
    Softmax,
    by_key_head,
    by_token,
    first_peaks,
    first_visible,
    is_visible,
)
from maxmoe.kernels.pallas.indexing import padded
from maxmoe.parallel.target import Target

_FEWEST_ROWS = 16
_MOST_ROWS = 128


@dataclass(frozen=True)
class TpuPagedAttention:
    """Paged attention for TPUs. On any other target it runs in the interpreter."""

    target: Target

    def __call__(
        self,
        query_THK: jax.Array,
        pool_NGPW: jax.Array,
        texts: PagedTexts,
        shape: PagedShape,
        sinks_H: jax.Array | None,
    ) -> jax.Array:
        tokens, heads, key_size = query_THK.shape
        _, key_heads, page_size, width = pool_NGPW.shape
        sharing = heads // key_heads
        rows = tokens * sharing
        tile = min(_MOST_ROWS, max(_FEWEST_ROWS, pl.next_power_of_2(rows // len(texts.counts_S))))
        padded_rows = pl.cdiv(rows, tile) * tile
        (bounds, text_of, tile_of), visit_count = plan_visits(texts.counts_S * sharing, rows, tile, False)

        # These are the position of each row, and the pages that each visit reads.
        row_ends = bounds[1:]
        row = jnp.arange(padded_rows)
        text_R = jnp.minimum(jnp.sum(row[:, None] >= row_ends, axis=1), len(row_ends) - 1)
        positions_R = texts.lengths_S[text_R] - 1 - (row_ends[text_R] - 1 - row) // sharing
        first_position = positions_R[jnp.maximum(bounds[text_of], tile_of * tile)]
        last_position = positions_R[jnp.minimum(row_ends[text_of], (tile_of + 1) * tile) - 1]
        first_page = first_visible(first_position, shape.window) // page_size
        page_counts = jnp.where(jnp.arange(len(text_of)) < visit_count, last_position // page_size + 1 - first_page, 0)
        by_visit = (tile_of, bounds[text_of], row_ends[text_of], texts.lengths_S[text_of], first_page, page_counts)

        def page_of(visit: Any, step: Any, table: Any, starts: Any, *by_visit: Any) -> tuple[Any, ...]:
            """A step past a visit's last page names that page again, and so fetches nothing."""
            first_page, page_counts = by_visit[-2:]
            return table[starts[visit] + first_page[visit] + jnp.minimum(step, page_counts[visit] - 1)], 0, 0, 0

        def tile_of_rows(leading: int, columns: int) -> pl.BlockSpec:
            return pl.BlockSpec((leading, tile, columns), lambda visit, _, __, ___, tiles, *____: (0, tiles[visit], 0))

        peaks_GR1 = jnp.tile(first_peaks(sinks_H, heads).reshape(key_heads, sharing, 1), (1, tokens, 1))
        by_row = (by_key_head(query_THK, key_heads), peaks_GR1, positions_R[None, :, None])
        sums: Any = [pltpu.VMEM((key_heads, tile, size), jnp.float32) for size in (1, 1, shape.value_size)]
        attended = pl.pallas_call(
            functools.partial(_kernel, shape),
            jax.ShapeDtypeStruct((key_heads, padded_rows, shape.value_size), query_THK.dtype),
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=2 + len(by_visit),
                grid=(visit_count, page_counts.max()),
                in_specs=[
                    tile_of_rows(key_heads, key_size),
                    tile_of_rows(key_heads, 1),
                    tile_of_rows(1, 1),
                    pl.BlockSpec((None, key_heads, page_size, width), page_of),
                ],
                out_specs=tile_of_rows(key_heads, shape.value_size),
                scratch_shapes=sums,
            ),
            compiler_params=pltpu.CompilerParams(
                ("arbitrary", "arbitrary"), vmem_limit_bytes=self.target.chip.vmem_bytes * 3 // 4
            ),
            interpret=self.target.platform != "tpu",
            name="paged_attention",
        )(
            texts.table,
            texts.starts_S[text_of],
            *by_visit,
            *(padded(x, padded_rows, x.shape[2]) for x in by_row),
            pool_NGPW,
        )
        return by_token(jnp.where((row < bounds[-1])[:, None], attended, 0)[:, :rows], tokens)


def _kernel(shape: PagedShape, _table: Any, _starts: Any, *refs: Any) -> None:
    visit = pl.program_id(0)
    step = pl.program_id(1)
    tile_number, first_row, end_row, length, first_page, page_count = (ref[visit] for ref in refs[:6])
    queries, peaks, positions, page, out = refs[6:11]
    sums = Softmax(*refs[11:])
    _, tile, key_size = queries.shape
    page_size = page.shape[1]

    @pl.when(step == 0)
    def start() -> None:
        sums.peak[...] = peaks[...]
        sums.total[...] = jnp.ones(sums.total.shape, jnp.float32)
        sums.weighted[...] = jnp.zeros(sums.weighted.shape, jnp.float32)

    @pl.when(step < page_count)
    def add_page() -> None:
        first = (first_page + step) * page_size
        precision = "highest" if page.dtype == jnp.float32 else None
        product = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)
        scores = product("grk,gpk->grp", queries[...], page[:, :, :key_size])
        key_positions = first + jax.lax.broadcasted_iota(jnp.int32, scores.shape, 2)
        is_seen = is_visible(key_positions, positions[...], shape.window)
        softmax, weights = Softmax(*(ref[...] for ref in sums)).after(scores, is_seen, shape.soft_cap)
        values = page[:, :, shape.value_start : shape.value_start + shape.value_size]
        is_written = first + jax.lax.broadcasted_iota(jnp.int32, values.shape, 1) < length
        values = jnp.where(is_written, values.astype(jnp.float32), 0.0).astype(page.dtype)  # 0 x NaN is NaN.
        sums.peak[...] = softmax.peak
        sums.total[...] = softmax.total
        sums.weighted[...] = softmax.weighted + product("grp,gpv->grv", weights.astype(page.dtype), values)

    @pl.when(step == page_count - 1)
    def finish() -> None:
        """Visits to one tile are consecutive, so the rows of earlier texts are still in this buffer."""
        row = tile_number * tile + jax.lax.broadcasted_iota(jnp.int32, out.shape, 1)
        result = sums.weighted[...] / sums.total[...]
        is_this_text = (row >= first_row) & (row < end_row)
        out[...] = jnp.where(is_this_text, result, out[...].astype(jnp.float32)).astype(out.dtype)

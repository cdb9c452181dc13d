"""Paged attention for GPUs, in Triton.

The query heads that share a key head are neighbouring rows. Each block takes one tile of one text's rows, for one key
head, and loops over the pages that those rows see. So a page is read once for a tile, in decoding and in prefill alike.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from maxmoe.kernels.gmm.visits import plan_visits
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
from maxmoe.kernels.pallas.indexing import divide
from maxmoe.kernels.pallas.triton import SMALLEST_TILE, Span, dot, launch, load, store, tile_for

_MOST_ROWS = 64
_MOST_SUMS = 64 * 128  # A block keeps this many float32 sums in its registers.
_KEY_COLUMNS = 128  # Wider keys, such as MLA's, are multiplied a part at a time.


@dataclass(frozen=True)
class TritonPagedAttention:
    """Paged attention for NVIDIA cards of the A100's generation or later."""

    is_interpreted: bool = False

    def __call__(
        self,
        query_THK: jax.Array,
        pool_NGPW: jax.Array,
        texts: PagedTexts,
        shape: PagedShape,
        sinks_H: jax.Array | None,
    ) -> jax.Array:
        tokens, heads, _ = query_THK.shape
        key_heads = pool_NGPW.shape[1]
        sharing = heads // key_heads
        rows = tokens * sharing
        most_rows = min(_MOST_ROWS, max(SMALLEST_TILE, _MOST_SUMS // pl.next_power_of_2(shape.value_size)))
        tile = tile_for(rows // len(texts.counts_S), most_rows)
        visits = plan_visits(texts.counts_S * sharing, rows, tile, alignment=1)[0]
        kernel = launch(
            functools.partial(_kernel, shape, sharing, tile),
            "paged_attention",
            self.is_interpreted,
            jax.ShapeDtypeStruct((key_heads, rows, shape.value_size), query_THK.dtype),
            grid=(len(visits), key_heads),
            warps=4 if shape.value_size <= 256 else 8,
            stages=2 if query_THK.dtype == jnp.bfloat16 else 1,
        )
        peaks_GR = jnp.tile(first_peaks(sinks_H, heads).reshape(key_heads, sharing), (1, tokens))
        return by_token(kernel(visits, texts, by_key_head(query_THK, key_heads), peaks_GR, pool_NGPW), tokens)


def _kernel(
    shape: PagedShape, sharing: int, tile: int, visits: Any, texts: Any, queries: Any, peaks: Any, pool: Any, out: Any
) -> None:
    text, first_row, _, end = (visits[pl.program_id(0), field] for field in range(4))
    head = pl.program_id(1)
    key_size = queries.shape[2]
    page_size = pool.shape[2]
    rows = Span(first_row, tile, end)
    is_text = (text < texts.counts_S.shape[0]) & (first_row < end)  # Padding reads no page, and comes out as 0.
    text = jnp.minimum(text, texts.counts_S.shape[0] - 1)
    length = texts.lengths_S[text]

    def position_of(row: jax.Array) -> jax.Array:
        return length - 1 - divide(jnp.maximum(end - 1 - row, 0), sharing)[0]

    positions = position_of(first_row + jnp.arange(tile))[:, None]
    widths = {start: key_size - start for start in range(0, key_size, _KEY_COLUMNS)}
    key_parts = [Span.of_columns(start, min(width, _KEY_COLUMNS)) for start, width in widths.items()]
    query_parts = [load(queries, head, rows, columns) for columns in key_parts]
    values_of_entry = Span.of_columns(shape.value_start, shape.value_size)

    def add_page(page: jax.Array, softmax: Softmax) -> Softmax:
        number = texts.table[texts.starts_S[text] + page]
        written = Span(0, page_size, length - page * page_size)
        pairs = zip(query_parts, key_parts, strict=True)
        scores = [dot(query, load(pool, number, head, written, columns), (1, 1)) for query, columns in pairs]
        is_seen = is_visible(page * page_size + jnp.arange(page_size)[None], positions, shape.window)
        softmax, weights = softmax.after(functools.reduce(jnp.add, scores), is_seen, shape.soft_cap)
        values = load(pool, number, head, written, values_of_entry)
        return softmax._replace(weighted=softmax.weighted + dot(weights.astype(values.dtype), values))

    value_columns = Span.of_columns(0, shape.value_size)
    peak = load(peaks, head, rows)[:, None]
    start = Softmax(peak, jnp.ones_like(peak), jnp.zeros((tile, value_columns.places.size), jnp.float32))
    first_page = divide(first_visible(position_of(first_row), shape.window), page_size)[0]
    end_page = divide(position_of(first_row + tile - 1), page_size)[0] + 1
    softmax = jax.lax.fori_loop(first_page, jnp.where(is_text, end_page, first_page), add_page, start)
    store(out, softmax.weighted / softmax.total, head, rows, value_columns)

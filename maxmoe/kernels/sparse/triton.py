"""Sparse attention for GPUs, in Triton.

Each block takes one token. Its rows are the query heads that share a key head, and it loops over tiles of the token's
list, whose entries it gathers. The backward passes add to the entries' gradients atomically.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from maxmoe.kernels.pallas.triton import SMALLEST_TILE, Span, dot, launch, load, store, tile_for
from maxmoe.kernels.sparse.interface import (
    Attended,
    Incoming,
    Keys,
    SparseKernel,
    Values,
    empty_softmax,
    lists_of,
    over_blocks,
    with_lists,
    with_sinks,
)
from maxmoe.kernels.sparse.triton_top_k import best_places

_COLUMNS = 128  # Wider entries are multiplied a part at a time.
_PLACES = 32
_INDEX_PLACES = 64
_MOST_HEADS = 64  # Hopper's matrix instruction takes this many rows.
_MOST_SCORES = 1 << 26  # The selection scores so few tokens at a time that it holds no more than these.


class _Part(NamedTuple):
    """Some columns of an entry, which belong to its key, to its value or to both."""

    start: int
    width: int
    is_key: bool
    value_start: int | None  # Their first column within the value.

    @property
    def columns(self) -> Span:
        return Span.of_columns(self.start, self.width)

    @property
    def value_columns(self) -> Span:
        return Span.of_columns(self.value_start or 0, self.width)


def _parts(key_size: int, values: Values) -> list[_Part]:
    edges = sorted({0, key_size, values.start, sum(values)})
    spans = [
        (x, min(_COLUMNS, end - x)) for start, end in itertools.pairwise(edges) for x in range(start, end, _COLUMNS)
    ]
    return [
        _Part(start, width, start < key_size, start - values.start if values.start <= start < sum(values) else None)
        for start, width in spans
    ]


class _Tile:
    """Some places of the list of a block's token, for one key head."""

    def __init__(self, keys: Keys, token: jax.Array, head: Any, number: jax.Array, size: int) -> None:
        self.places = Span(number * size, size, keys.counts[token])
        self.is_seen: Any = self.places.exists
        numbers = number * size + jnp.arange(size) if keys.listed is None else load(keys.listed, token, self.places)
        pages, self._rows = keys.place_of(keys.bases[token], numbers)
        self._pages = pltriton.load(keys.pages.at[pages], mask=self.is_seen, other=0)
        self._head = head
        self._table = keys.entries_NGRW

    def _index(self, pages: jax.Array, part: _Part) -> tuple[jax.Array, ...]:
        columns = part.start + jnp.arange(tile_for(part.width, 1 << 30))
        return pages[:, None], (0 * pages + self._head)[:, None], self._rows[:, None], columns[None]

    def entries(self, part: _Part) -> jax.Array:
        index = self._index(self._pages, part)
        mask = self.is_seen[:, None] & (index[3] < part.start + part.width)
        return pltriton.load(self._table.at[index], mask=mask, other=jnp.zeros((), self._table.dtype))

    def add(self, gradients: Any, part: _Part, addend: jax.Array) -> None:
        """A place that holds no entry adds to a spare page."""
        pages = jnp.where(self.is_seen, self._pages, self._table.shape[0])
        pltriton.atomic_add(gradients, self._index(pages, part), addend)


def _over_tiles(function: Callable[[Any, _Tile], Any], carry: Any, keys: Keys, head: Any, size: int) -> Any:
    token = pl.program_id(0)
    tiles = jax.lax.div(keys.counts[token] + size - 1, jnp.int32(size))
    return jax.lax.fori_loop(0, tiles, lambda number, x: function(x, _Tile(keys, token, head, number, size)), carry)


def _total(terms: Any) -> jax.Array:
    return functools.reduce(jnp.add, terms)


class _Heads:
    """The query heads of one block, and their parts that meet a key."""

    def __init__(self, parts: list[_Part], size: int, queries: Any) -> None:
        self.at = (pl.program_id(0), pl.program_id(1), Span(pl.program_id(2) * size, size, queries.shape[2]))
        self.key_head = pl.program_id(1)
        self.query = {part: load(queries, *self.at, part.columns) for part in parts if part.is_key}

    def scores(self, entries: dict[_Part, jax.Array]) -> jax.Array:
        return _total(dot(query, entries[part], (1, 1)) for part, query in self.query.items())

    def probabilities(self, tile: _Tile, entries: dict[_Part, jax.Array], log_sums: jax.Array) -> jax.Array:
        exists = self.at[2].exists[:, None] & tile.is_seen[None]  # type: ignore[index]
        return jnp.where(exists, jnp.exp(self.scores(entries) - log_sums), 0.0)


def _forward(parts: list[_Part], size: int, queries: Any, sinks: Any, tables: Any, *results: Any) -> None:
    out, log_sums, peaks, *shares = results
    heads = _Heads(parts, size, queries)
    block = pl.program_id(2)
    valued = [part for part in parts if part.value_start is not None]

    def add(carry: Any, tile: _Tile) -> Any:
        before, sums = carry
        entries = {part: tile.entries(part) for part in parts}
        softmax, weights = before.after(heads.scores(entries), tile.is_seen[None], 0)
        fading = jnp.exp(before.peak - softmax.peak)
        sums = [fading * x + dot(weights.astype(queries.dtype), entries[y]) for x, y in zip(sums, valued, strict=True)]
        return softmax, sums

    start = empty_softmax(size)
    sums = [jnp.zeros((size, part.columns.places.size), jnp.float32) for part in valued]
    softmax = start._replace(weighted=start.total)
    for keys in tables:
        softmax, sums = _over_tiles(add, (softmax, sums), keys, heads.key_head, _PLACES)
    factor, log_sum = with_sinks(softmax, load(sinks, *heads.at[1:])[:, None])
    for part, weighted in zip(valued, sums, strict=True):
        store(out, weighted * factor, *heads.at, part.value_columns)
    store(log_sums, log_sum.sum(axis=1), *heads.at)
    store(peaks, softmax.peak.sum(axis=1), *heads.at)

    def write_shares(_: None, tile: _Tile) -> None:
        weights = heads.probabilities(tile, {part: tile.entries(part) for part in heads.query}, log_sum)
        store(shares[0], weights.sum(axis=0), *heads.at[:2], block, tile.places)

    if shares:
        _over_tiles(write_shares, None, tables[-1], heads.key_head, _PLACES)


def _backward(parts: list[_Part], size: int, *arrays: Any) -> None:
    *_, queries, incoming, tables = arrays[: len(arrays) // 2 + 1]
    *of_tables, of_queries = arrays[len(arrays) // 2 + 1 :]
    heads = _Heads(parts, size, queries)
    dout = {x: load(incoming.dout_THV, *heads.at, x.value_columns) for x in parts if x.value_start is not None}
    log_sum, offset = (load(x, *heads.at)[:, None] for x in incoming[1:])

    def add(of_table: Any, sums: list[jax.Array], tile: _Tile) -> list[jax.Array]:
        entries = {part: tile.entries(part) for part in parts}
        weights = heads.probabilities(tile, entries, log_sum)
        of_weights = _total(dot(x, entries[part], (1, 1)) for part, x in dout.items())
        of_scores = (weights * (of_weights - offset)).astype(queries.dtype)
        for part in parts:
            pairs = [(of_scores, heads.query), (weights.astype(queries.dtype), dout)]
            tile.add(of_table, part, _total(dot(x, rows[part], (0, 0)) for x, rows in pairs if part in rows))
        return [x + dot(of_scores, entries[part]) for x, part in zip(sums, heads.query, strict=True)]

    sums = [jnp.zeros(x.shape, jnp.float32) for x in heads.query.values()]
    for keys, of_table in zip(tables, of_tables, strict=True):
        sums = _over_tiles(functools.partial(add, of_table), sums, keys, heads.key_head, _PLACES)
    for part, of_query in zip(heads.query, sums, strict=True):
        store(of_queries, of_query, *heads.at, part.columns)


def _index_inputs(queries: Any, weights: Any) -> tuple[_Part, Span, jax.Array, jax.Array]:
    _, heads, size = queries.shape
    part = _Part(0, size, True, None)
    rows = Span.of_columns(0, heads)
    token = pl.program_id(0)
    return part, rows, load(queries, token, rows, part.columns), load(weights, token, rows)[:, None]


def _scores_forward(queries: Any, weights: Any, keys: Keys, scores: Any) -> None:
    part, _, query, weight = _index_inputs(queries, weights)
    token = pl.program_id(0)

    def write(_: None, tile: _Tile) -> None:
        by_head = jnp.maximum(dot(query, tile.entries(part), (1, 1)), 0.0)
        store(scores, jnp.sum(weight * by_head, axis=0), token, tile.places)

    _over_tiles(write, None, keys, 0, _INDEX_PLACES)


def _scores_backward(_: Any, queries: Any, weights: Any, incoming: Any, keys: Keys, *results: Any) -> None:
    of_table, of_queries, of_weights = results
    part, rows, query, weight = _index_inputs(queries, weights)
    token = pl.program_id(0)

    def add(sums: tuple[jax.Array, jax.Array], tile: _Tile) -> tuple[jax.Array, jax.Array]:
        entries = tile.entries(part)
        by_head = dot(query, entries, (1, 1))
        of_score = load(incoming, token, tile.places)[None]
        of_heads = jnp.where(by_head > 0, of_score * weight, 0.0).astype(query.dtype)
        tile.add(of_table, part, dot(of_heads, query, (0, 0)))
        return sums[0] + dot(of_heads, entries), sums[1] + jnp.sum(of_score * jnp.maximum(by_head, 0.0), axis=1)

    start = jnp.zeros(query.shape, jnp.float32), jnp.zeros(len(query), jnp.float32)
    of_query, of_weight = _over_tiles(add, start, keys, 0, _INDEX_PLACES)
    store(of_queries, of_query, token, rows, part.columns)
    store(of_weights, of_weight, token, rows)


def _by_key_head(x_TH: jax.Array, keys: Keys) -> jax.Array:
    return x_TH.reshape(len(x_TH), keys.entries_NGRW.shape[1], -1, *x_TH.shape[2:])


def _for_a_kernel(keys: Keys, tile: int) -> Keys:
    """Pads the lists to whole tiles, so that no slice of one reaches past its end."""
    listed = None if keys.listed is None else jnp.pad(keys.listed, [(0, 0), (0, -keys.most % tile)])
    return dataclasses.replace(keys, listed=listed, most=keys.most + -keys.most % tile)


def _zero_gradient(keys: Keys, parts: list[_Part]) -> jax.Array:
    """It has a spare page, and room for the padding of each part."""
    pages, heads, rows, _ = keys.entries_NGRW.shape
    return jnp.zeros((pages + 1, heads, rows, max(x.start + tile_for(x.width, 1 << 30) for x in parts)))


def _trimmed(gradient: jax.Array, keys: Keys) -> jax.Array:
    return gradient[:-1, ..., : keys.entries_NGRW.shape[3]]


@dataclass(frozen=True)
class TritonSparse(SparseKernel):
    """Sparse attention for NVIDIA cards of the A100's generation or later."""

    shared_memory_bytes: int
    is_interpreted: bool = False

    def describe(self) -> str:
        return "Triton"

    def _over_heads(
        self, body: Any, name: str, query_TGHK: jax.Array, values: Values, results: Callable[[int], Any], **options: int
    ) -> Callable[..., Any]:
        """`results` is told the number of blocks that share a token's key head."""
        tokens, key_heads, heads, key_size = query_TGHK.shape
        parts = _parts(key_size, values)
        # Shared memory holds two tiles of entries and the queries. The backward pass adds the gradient of the results,
        # and keeps both that and the queries in two layouts, since it sums over either of their axes.
        item = query_TGHK.dtype.itemsize
        room = self.shared_memory_bytes - 2 * _PLACES * max(key_size, sum(values)) * item
        of_a_head = 2 * (key_size + values.size) if body is _backward else key_size
        fitting = max(room // (of_a_head * item), SMALLEST_TILE)
        size = tile_for(heads, min(_MOST_HEADS, 1 << fitting.bit_length() - 1))
        grid = (tokens, key_heads, pl.cdiv(heads, size))
        warps = 8 if size * key_size > 32 * 256 else 4
        kernel = functools.partial(body, parts, size)
        return launch(kernel, name, self.is_interpreted, results(grid[2]), grid, warps, **options)

    def forward(
        self, query_THK: jax.Array, tables: list[Keys], values: Values, sinks_H: jax.Array, with_shares: bool
    ) -> Attended:
        query = _by_key_head(query_THK, tables[0])
        padded = [_for_a_kernel(keys, _PLACES) for keys in tables]
        by_head = jax.ShapeDtypeStruct(query.shape[:3], jnp.float32)

        def results(blocks: int) -> list[jax.ShapeDtypeStruct]:
            shares = by_head.update(shape=(*query.shape[:2], blocks, padded[-1].most))
            out = jax.ShapeDtypeStruct((*by_head.shape, values.size), query.dtype)
            return [out, by_head, by_head, *[shares] * with_shares]

        kernel = self._over_heads(
            _forward, "sparse_attention", query, values, results, stages=4 // query.dtype.itemsize
        )
        found = kernel(query, sinks_H.reshape(query.shape[1:3]), padded)
        out, log_sums, peaks = (jax.lax.collapse(x, 1, 3) for x in found[:3])
        return Attended(out, log_sums, peaks, found[3].sum(axis=(1, 2))[:, : tables[-1].most] if with_shares else None)

    def backward(
        self, query_THK: jax.Array, tables: list[Keys], values: Values, incoming: Incoming
    ) -> tuple[jax.Array, list[jax.Array]]:
        query, incoming = jax.tree.map(lambda x: _by_key_head(x, tables[0]), (query_THK, incoming))
        zeros = [_zero_gradient(keys, _parts(query.shape[3], values)) for keys in tables]
        results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (*zeros, query)]
        options = {"stages": 1, "in_place": len(zeros)}
        kernel = self._over_heads(_backward, "sparse_attention_backward", query, values, lambda _: results, **options)
        *of_tables, of_query = kernel(*zeros, query, incoming, [_for_a_kernel(keys, _PLACES) for keys in tables])
        return jax.lax.collapse(of_query, 1, 3), list(map(_trimmed, of_tables, tables))

    def scores_forward(self, query_THD: jax.Array, weights_TH: jax.Array, keys: Keys) -> jax.Array:
        padded = _for_a_kernel(keys, _INDEX_PLACES)
        scores = jax.ShapeDtypeStruct((len(query_THD), padded.most), jnp.float32)
        kernel = launch(_scores_forward, "index_scores", self.is_interpreted, scores, scores.shape[:1], 4, 2)
        return kernel(query_THD, weights_TH, padded)[:, : keys.most]

    def scores_backward(
        self, query_THD: jax.Array, weights_TH: jax.Array, keys: Keys, incoming_TC: jax.Array
    ) -> Sequence[jax.Array]:
        zeros = _zero_gradient(keys, [_Part(0, query_THD.shape[2], True, None)])
        results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (zeros, query_THD, weights_TH)]
        grid = (len(query_THD),)
        kernel = launch(_scores_backward, "index_scores_backward", self.is_interpreted, results, grid, 4, 1, in_place=1)
        incoming = jnp.pad(incoming_TC, [(0, 0), (0, -keys.most % _INDEX_PLACES)])
        of_table, *of_tokens = kernel(zeros, query_THD, weights_TH, incoming, _for_a_kernel(keys, _INDEX_PLACES))
        return *of_tokens, _trimmed(of_table, keys)

    def select(self, query_THD: jax.Array, weights_TH: jax.Array, keys: Keys, count: int) -> jax.Array:
        def block(_: None, inputs: Any) -> tuple[None, jax.Array]:
            query, weights, lists = inputs
            own = with_lists(keys, lists)
            return None, best_places(self.scores_forward(query, weights, own), own.counts, count, self.is_interpreted)

        return over_blocks(block, None, (query_THD, weights_TH, lists_of(keys)), max(1, _MOST_SCORES // keys.most))[1]

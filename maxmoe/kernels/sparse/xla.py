"""Sparse attention in plain XLA. It runs anywhere, and gathers a tile of entries for a block of tokens at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from maxmoe.kernels.paged.interface import Softmax
from maxmoe.kernels.pallas.indexing import round_up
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

_TOKENS = 128
_PLACES = 256


class _Tile(NamedTuple):
    """Some places of the lists of a block of tokens."""

    first: jax.Array
    entries_TCGW: jax.Array  # A place that holds no entry has zeros.
    is_seen_TC: jax.Array
    at: tuple[Any, ...]  # Where the entries lie in their table.


def _over_tiles(function: Callable[[Any, _Tile], Any], carry: Any, keys: Keys, dtype: Any, size: int = _PLACES) -> Any:
    """Loops over the tiles in which any of the tokens has an entry."""
    size = min(size, keys.most)

    def one_tile(number: jax.Array, carry: Any) -> Any:
        places = number * size + jnp.arange(size)
        is_seen = places < keys.counts[:, None]
        numbers = places if keys.listed is None else keys.listed[:, jnp.minimum(places, keys.most - 1)]
        pages, rows = keys.place_of(keys.bases[:, None], jnp.where(is_seen, numbers, 0))
        at = (keys.pages[pages], slice(None), rows)
        entries = keys.entries_NGRW[at]
        is_bits = jnp.issubdtype(entries.dtype, jnp.integer)  # A CPU's pool holds them so.
        entries = jax.lax.bitcast_convert_type(entries, dtype) if is_bits else entries
        return function(carry, _Tile(number * size, jnp.where(is_seen[..., None, None], entries, 0), is_seen, at))

    return jax.lax.fori_loop(0, -(-keys.counts.max() // size), one_tile, carry)


def _by_place(function: Callable[[_Tile], jax.Array], keys: Keys, dtype: Any) -> jax.Array:
    """Joins a function's [tokens, places] over all tiles."""

    def write(found: jax.Array, tile: _Tile) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(found, function(tile), tile.first, axis=1)

    nothing = jnp.zeros((len(keys.counts), round_up(keys.most, min(_PLACES, keys.most))))
    return _over_tiles(write, nothing, keys, dtype)[:, : keys.most]


def _product(equation: str, first: jax.Array, second: jax.Array) -> jax.Array:
    """Rounds the first operand to the type of the second, and sums in float32."""
    precision = "highest" if second.dtype == jnp.float32 else None
    first = first.astype(second.dtype)
    return jnp.einsum(equation, first, second, precision=precision, preferred_element_type=jnp.float32)


def _attention_scores(query_TGHK: jax.Array, tile: _Tile) -> jax.Array:
    return _product("tghk,tcgk->tghc", query_TGHK, tile.entries_TCGW[..., : query_TGHK.shape[3]])


def _probabilities(query_TGHK: jax.Array, tile: _Tile, log_sums_TGH1: jax.Array) -> jax.Array:
    return jnp.where(tile.is_seen_TC[:, None, None], jnp.exp(_attention_scores(query_TGHK, tile) - log_sums_TGH1), 0)


def _index_scores(query_THD: jax.Array, weights_TH: jax.Array, tile: _Tile) -> jax.Array:
    by_head = jax.nn.relu(_attention_scores(query_THD[:, None], tile)[:, 0])
    return jnp.sum(weights_TH[..., None] * by_head, axis=1)


@dataclass(frozen=True)
class XlaSparse(SparseKernel):
    """The reference for the other kernels, and what a TPU runs."""

    def describe(self) -> str:
        return "XLA"

    def forward(
        self, query_THK: jax.Array, tables: list[Keys], values: Values, sinks_H: jax.Array, with_shares: bool
    ) -> Attended:
        key_heads = tables[0].entries_NGRW.shape[1]
        dtype = query_THK.dtype

        def block(_: None, inputs: Any) -> tuple[None, Attended]:
            query = inputs[0].reshape(len(inputs[0]), key_heads, -1, query_THK.shape[2])
            own = list(map(with_lists, tables, inputs[1]))

            def add(softmax: Softmax, tile: _Tile) -> Softmax:
                softmax, weights = softmax.after(_attention_scores(query, tile), tile.is_seen_TC[:, None, None], 0)
                added = _product("tghc,tcgv->tghv", weights, tile.entries_TCGW[..., values.start : sum(values)])
                return softmax._replace(weighted=softmax.weighted + added)

            softmax = empty_softmax(*query.shape[:3])._replace(weighted=jnp.zeros((*query.shape[:3], values.size)))
            for keys in own:
                softmax = _over_tiles(add, softmax, keys, dtype)
            factor, log_sums = with_sinks(softmax, sinks_H.reshape(key_heads, -1, 1))
            shares = None
            if with_shares:
                shares = _by_place(lambda x: _probabilities(query, x, log_sums).sum(axis=(1, 2)), own[-1], dtype)
            out = jax.lax.collapse(softmax.weighted * factor, 1, 3).astype(dtype)
            return None, Attended(out, jax.lax.collapse(log_sums, 1, 4), jax.lax.collapse(softmax.peak, 1, 4), shares)

        return over_blocks(block, None, (query_THK, list(map(lists_of, tables))), _TOKENS)[1]

    def backward(
        self, query_THK: jax.Array, tables: list[Keys], values: Values, incoming: Incoming
    ) -> tuple[jax.Array, list[jax.Array]]:
        key_heads = tables[0].entries_NGRW.shape[1]
        _, heads, key_size = query_THK.shape
        value_columns = slice(values.start, sum(values))

        def block(of_tables: list[jax.Array], inputs: Any) -> tuple[list[jax.Array], jax.Array]:
            query, dout, log_sums, offsets = (x.reshape(len(x), key_heads, heads // key_heads, -1) for x in inputs[0])

            def add(sums: tuple[jax.Array, jax.Array], tile: _Tile) -> tuple[jax.Array, jax.Array]:
                weights = _probabilities(query, tile, log_sums)
                of_weights = _product("tghv,tcgv->tghc", dout, tile.entries_TCGW[..., value_columns])
                of_scores = weights * (of_weights - offsets)
                of_entries = jnp.zeros(tile.entries_TCGW.shape)
                of_entries = of_entries.at[..., :key_size].add(_product("tghc,tghk->tcgk", of_scores, query))
                of_entries = of_entries.at[..., value_columns].add(_product("tghc,tghv->tcgv", weights, dout))
                of_query = _product("tghc,tcgk->tghk", of_scores, tile.entries_TCGW[..., :key_size])
                return sums[0] + of_query, sums[1].at[tile.at].add(of_entries)

            of_query = jnp.zeros(query.shape)
            updated = []
            for keys, of_table in zip(map(with_lists, tables, inputs[1]), of_tables, strict=True):
                of_query, of_table = _over_tiles(add, (of_query, of_table), keys, query.dtype)
                updated.append(of_table)
            return updated, jax.lax.collapse(of_query, 1, 3).astype(query.dtype)

        nothing = [jnp.zeros(keys.entries_NGRW.shape) for keys in tables]
        by_token = ((query_THK, *incoming), list(map(lists_of, tables)))
        of_tables, of_query = over_blocks(block, nothing, by_token, _TOKENS)
        return of_query, of_tables

    def scores_forward(self, query_THD: jax.Array, weights_TH: jax.Array, keys: Keys) -> jax.Array:
        def block(_: None, inputs: Any) -> tuple[None, jax.Array]:
            query, weights, lists = inputs
            return None, _by_place(lambda x: _index_scores(query, weights, x), with_lists(keys, lists), query.dtype)

        return over_blocks(block, None, (query_THD, weights_TH, lists_of(keys)), _TOKENS)[1]

    def scores_backward(
        self, query_THD: jax.Array, weights_TH: jax.Array, keys: Keys, incoming_TC: jax.Array
    ) -> Sequence[jax.Array]:
        def block(of_table: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
            query, weights, incoming, lists = inputs

            def add(sums: tuple[jax.Array, ...], tile: _Tile) -> tuple[jax.Array, ...]:
                places = jnp.minimum(tile.first + jnp.arange(tile.is_seen_TC.shape[1]), keys.most - 1)
                of_score = jnp.where(tile.is_seen_TC, incoming[:, places], 0)[:, None]
                by_head = _attention_scores(query[:, None], tile)[:, 0]
                of_heads = jnp.where(by_head > 0, of_score * weights[..., None], 0)
                return (
                    sums[0] + _product("thc,tcd->thd", of_heads, tile.entries_TCGW[:, :, 0]),
                    sums[1] + jnp.sum(of_score * jax.nn.relu(by_head), axis=2),
                    sums[2].at[tile.at].add(_product("thc,thd->tcd", of_heads, query)[:, :, None]),
                )

            start = (jnp.zeros(query.shape), jnp.zeros(weights.shape), of_table)
            of_query, of_weights, of_table = _over_tiles(add, start, with_lists(keys, lists), query.dtype)
            return of_table, (of_query.astype(query.dtype), of_weights)

        by_token = (query_THD, weights_TH, incoming_TC, lists_of(keys))
        of_table, of_tokens = over_blocks(block, jnp.zeros(keys.entries_NGRW.shape), by_token, _TOKENS)
        return *of_tokens, of_table

    def select(self, query_THD: jax.Array, weights_TH: jax.Array, keys: Keys, count: int) -> jax.Array:
        def block(_: None, inputs: Any) -> tuple[None, jax.Array]:
            query, weights, lists = inputs

            def keep_best(best: tuple[jax.Array, jax.Array], tile: _Tile) -> tuple[jax.Array, jax.Array]:
                scores = jnp.where(tile.is_seen_TC, _index_scores(query, weights, tile), -jnp.inf)
                numbers = jnp.broadcast_to(tile.first + jnp.arange(scores.shape[1]), scores.shape)
                scores, chosen = jax.lax.top_k(jnp.hstack([best[0], scores]), count)
                return scores, jnp.take_along_axis(jnp.hstack([best[1], numbers]), chosen, axis=1)

            # An empty place has a number past all others, and so is sorted to the end.
            nothing = jnp.full((len(query), count), -jnp.inf), jnp.full((len(query), count), keys.most, jnp.int32)
            best = _over_tiles(keep_best, nothing, with_lists(keys, lists), query.dtype, max(count, _PLACES))
            return None, jnp.sort(best[1], axis=1)

        return over_blocks(block, None, (query_THD, weights_TH, lists_of(keys)), _TOKENS)[1]

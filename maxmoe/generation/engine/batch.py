"""Lays a step's pieces out as the arrays that the compiled step takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.generation.engine.caches import Cache
from maxmoe.generation.engine.choice import Penalties, Rows
from maxmoe.generation.engine.scheduler import Piece, Shard
from maxmoe.generation.engine.sizes import RECURRENT, Sizes
from maxmoe.generation.engine.text import Text
from maxmoe.model.layers.ngrams import NO_TOKEN

Tree = TypeVar("Tree")

_LARGEST_INT32 = 2**31 - 1
_SMALLEST_TEMPERATURE = 1e-30  # A smaller one would become 0 in float32.


class CachePlaces(NamedTuple):
    """Where a step reads and writes in one kind of cache. `NewTokens` and `PagedTexts` explain the fields."""

    writes_T: Any
    reads_T: Any
    starts_S: Any
    table: Any


class Batch(NamedTuple):
    """One shard's new tokens, text after text. Every array is a vector of int32."""

    ids_T: Any
    positions_T: Any
    counts_S: Any
    lengths_S: Any
    places: dict[int, CachePlaces]  # By the kind of cache.
    recent_ids: Any  # For n-gram embeddings, each token's id and those before it, with the newest first.


class Output(NamedTuple):
    """A token of a step whose logits are needed, to score the token after it or to choose one."""

    text: Text
    position: int
    place: int  # Among its shard's tokens.


def empty_batch(sizes: Sizes, tokens: int) -> Batch:
    """Gives a batch that is all padding, and so writes to no page."""
    texts = min(sizes.texts, tokens)

    def zeros(*counts: int) -> list[np.ndarray]:
        return [np.zeros(count, np.int32) for count in counts]

    places = {
        kind: CachePlaces(
            np.full(tokens, count, np.int32), *zeros(tokens, texts, 1 if kind == RECURRENT else sizes.table)
        )
        for kind, count in sizes.pools.items()
    }
    return Batch._make([*zeros(tokens, tokens, texts, texts), places, *zeros(tokens * sizes.recent_ids)])


def batch_of(shard: Shard, sizes: Sizes, tokens: int) -> Batch:
    batch = empty_batch(sizes, tokens)
    for number, (text, start, end, place) in enumerate(shard.pieces):
        batch.ids_T[place : place + end - start] = text.tokens[start:end] + [text.draft] * (end > len(text.tokens))
        batch.positions_T[place : place + end - start] = range(start, end)
        batch.counts_S[number] = end - start
        batch.lengths_S[number] = end
        if count := sizes.recent_ids:
            earlier = [NO_TOKEN] * count + text.tokens[max(start - count, 0) : start]
            ids = np.concatenate([earlier[1 - count :], batch.ids_T[place : place + end - start]])
            recent = np.lib.stride_tricks.sliding_window_view(ids, count)[:, ::-1]
            batch.recent_ids[place * count : place * count + recent.size] = recent.ravel()
    for kind, cache in shard.caches.items():
        _fill_places(batch.places[kind], cache, shard.pieces)
    return batch


def next_ids_of(shard: Shard, tokens: int) -> np.ndarray:
    """Gives the token after each of a step's own, which a prediction layer reads. The step has chosen the newest."""
    next_ids = np.zeros(tokens, np.int32)
    for text, start, end, place in shard.pieces:
        known = text.tokens[start + 1 : end + 1]
        next_ids[place : place + len(known)] = known
    return next_ids


def outputs_of(piece: Piece) -> list[Output]:
    text, start, end, place = piece
    return [Output(text, position, place + position - start) for position in range(max(start, text.first_output), end)]


def rows_of(outputs: Sequence[Output], size: int, sizes: Sizes) -> tuple[Rows, Penalties]:
    """Lays out up to `size` outputs, with what each one's request asks for."""
    rows = Rows.empty(size)
    penalties = Penalties.empty(sizes.penalties)
    rows.row_count[0] = len(outputs)
    for row, (text, position, place) in enumerate(outputs):
        request = text.request
        rows.places[row] = place
        rows.score_temperatures[row] = max(request.score_temperature, _SMALLEST_TEMPERATURE)
        rows.wants_top[row] = bool(request.top_count)
        if position + 1 < len(text.tokens):
            rows.targets[row] = text.tokens[position + 1]
            continue
        strategy = request.strategy
        rows.temperatures[row] = strategy.temperature and max(strategy.temperature, _SMALLEST_TEMPERATURE)
        rows.top_k[row] = min(strategy.top_k, _LARGEST_INT32)
        rows.top_p[row] = strategy.top_p
        rows.min_p[row] = strategy.min_p
        rows.seeds.view(np.uint32)[row] = request.seed
        rows.streams[row] = request.stream
        rows.steps[row] = position + 1 - len(request.prompt)
        if strategy.changes_logits:
            _add_penalties(penalties, text, row)
    return rows, penalties


def _add_penalties(penalties: Penalties, text: Text, row: int) -> None:
    strategy = text.request.strategy
    biased = np.array([token for token, _ in strategy.logit_bias], np.int32)
    seen = np.array(text.tokens, np.int32)
    ids = np.union1d(seen, biased)
    counts = np.bincount(np.searchsorted(ids, seen[len(text.request.prompt) :]), minlength=len(ids))
    offsets = -strategy.frequency_penalty * counts - strategy.presence_penalty * (counts > 0).astype(float)
    offsets[np.searchsorted(ids, biased)] += [bias for _, bias in strategy.logit_bias]
    entries = slice(penalties.entry_count[0], penalties.entry_count[0] + len(ids))
    penalties.entry_count[0] = entries.stop
    penalties.rows[entries] = row
    penalties.ids[entries] = ids
    penalties.factors[entries] = np.where(np.isin(ids, seen), strategy.repetition_penalty, 1)
    penalties.offsets[entries] = offsets


def _fill_places(places: CachePlaces, cache: Cache, pieces: Sequence[Piece]) -> None:
    writes: list[int] = []
    reads: list[int] = []
    table: list[int] = []
    for number, (text, _, end, _) in enumerate(pieces):
        of_text = cache.places(text, end)
        places.starts_S[number] = len(table) - of_text.first_page
        writes += of_text.writes
        reads += of_text.reads
        table += of_text.pages
    places.writes_T[: len(writes)] = writes
    places.reads_T[: len(reads)] = reads
    places.table[: len(table)] = table


def packed(of_shards: Sequence[Any]) -> np.ndarray:
    """Joins all shards' arrays into one vector, since each array costs a transfer to every device."""
    return np.concatenate([array.view(np.int32) for array in jax.tree.leaves(of_shards)])


def unpacked(vector: jax.Array, like: Tree) -> Tree:
    """Takes one shard's part of a packed vector apart again."""
    arrays, structure = jax.tree.flatten(like)
    parts = jnp.split(vector, np.cumsum([len(array) for array in arrays])[:-1])
    return jax.tree.unflatten(structure, map(jax.lax.bitcast_convert_type, parts, [x.dtype for x in arrays]))

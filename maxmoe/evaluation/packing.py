"""Packs continuations that are to be scored into rows, so that what several have in common is computed once."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from maxmoe.data.batch import Batch
from maxmoe.data.chat.turns import common_length


class Continuation(NamedTuple):
    """A text whose last tokens are to be scored."""

    ids: list[int]  # These are the context's and then its own.
    scored: int  # This many of the last ids are its own.


class Rows(NamedTuple):
    """A batch to score. Each field is int32 [shards, tokens], in which a shard's rows lie end to end."""

    inputs: Any
    positions: Any
    segment_ids: Any
    # The place of the first token in the shard that has the same text up to and including itself.
    originals: Any
    # The places whose predictions are scored, and their targets. They come first, and the other targets are -1.
    scored_places: Any
    targets: Any

    @classmethod
    def empty(cls, shards: int, tokens: int) -> "Rows":
        rows = cls(*np.zeros((len(cls._fields), shards, tokens), np.int32))
        rows.originals[...] = np.arange(tokens)
        rows.targets[...] = -1
        return rows

    @classmethod
    def of_batch(cls, batch: Batch, shards: int) -> "Rows":
        """Takes a batch of held-out rows. No token is shared, so each counts towards its experts' load."""
        flat = Batch(*(field.reshape(shards, -1) for field in batch))
        places = np.argsort(~flat.in_loss, axis=1, kind="stable").astype(np.int32)
        targets = np.take_along_axis(np.where(flat.in_loss, flat.targets, -1), places, axis=1)
        originals = cls.empty(*flat.inputs.shape).originals
        return cls(flat.inputs, flat.positions, flat.segment_ids, originals, places, targets)


class Placed(NamedTuple):
    """Where a continuation lies in a batch."""

    number: int  # This is the continuation's place among those that were given.
    shard: int
    scores: slice  # These are its places among the shard's targets.


def pack(
    continuations: Sequence[Continuation], shards: int, rows: int, length: int
) -> Iterator[tuple[Rows, list[Placed]]]:
    """Yields batches of `rows` rows a shard. In sorted order, each text shares the most with the one before it."""
    waiting = sorted(range(len(continuations)), key=lambda number: continuations[number].ids, reverse=True)
    while waiting:
        batch = Rows.empty(shards, rows * length)
        placed = []
        for number in range(shards):
            shard = _Shard(Rows(*(field[number] for field in batch)), length)
            while waiting and (scores := shard.add(continuations[waiting[-1]])):
                placed.append(Placed(waiting.pop(), number, scores))
        yield batch, placed


class _Shard:
    def __init__(self, fields: Rows, length: int) -> None:
        self._fields = fields
        self._length = length
        self._filled = np.zeros(len(fields.inputs) // length, int)  # These are the tokens in each row.
        self._scored = self._segments = 0
        self._last_inputs: list[int] = []
        self._last_originals = np.zeros(0, int)

    def add(self, continuation: Continuation) -> slice | None:
        """Gives its places among the targets, or None if there is no room for it."""
        fields = self._fields
        inputs = continuation.ids[:-1]
        count = continuation.scored
        scores = slice(self._scored, self._scored + count)
        shared = common_length(inputs, self._last_inputs)
        if scores.stop > len(fields.targets):
            return None
        if shared < len(inputs) and not self._add_segment(inputs, shared):
            return None
        fields.scored_places[scores] = self._last_originals[len(inputs) - count : len(inputs)]
        fields.targets[scores] = continuation.ids[-count:]
        self._scored = scores.stop
        return scores

    def _add_segment(self, inputs: list[int], shared: int) -> bool:
        roomy = np.flatnonzero(self._filled + len(inputs) <= self._length)
        if not roomy.size:
            return False
        fields = self._fields
        row = roomy[0]
        places = row * self._length + self._filled[row] + np.arange(len(inputs))
        self._filled[row] += len(inputs)
        self._segments += 1
        fields.inputs[places] = inputs
        fields.positions[places] = np.arange(len(inputs))
        fields.segment_ids[places] = self._segments
        fields.originals[places[:shared]] = self._last_originals[:shared]
        self._last_inputs = inputs
        self._last_originals = fields.originals[places]
        return True

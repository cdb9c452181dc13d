"""Walks over one part's passages in shuffled order, and hands them out in spans that fit what is left of a row.

A cursor's place counts passages and tokens, and never rows or batches. So a run can go on from it with any batch size
and any length, and each token still comes once in each pass.
"""

import heapq
import math
from typing import Any, NamedTuple, cast

import numpy as np

from maxmoe.data.cache.parts import Part
from maxmoe.data.order.shuffling import scrambled, shuffled

# A span is the place of its first id in the part, and its number of tokens. It reads one id more, the last target.
Span = tuple[int, int]

_PASSAGES_AT_ONCE = 2048
# A long passage is read in strands of about this many rows, and each strand gives a row about this often.
_ROWS_IN_A_STRAND = 64
_ROWS_BETWEEN_VISITS = 1024
_MOST_STRANDS = 256
_WAITING_RECORDS = 128


class Place(NamedTuple):
    """How far a cursor has come in its part."""

    passes: int = 0  # The cursor has opened every passage of this many passes.
    opened: int = 0  # It has opened this many passages of the next.
    tokens: int = 0  # It has handed out this many, in all passes.
    seed: int | None = None  # It shuffles that next pass, and is None for the order of the files.
    unfinished: tuple[Any, ...] = ()  # These are opened and not handed out yet, each as a tag and a span.
    # A part's number of tokens selects its shuffles. If that has changed during this pass, this is the earlier number.
    shuffled_by: int | None = None

    def pass_under_way(self, keeps_whole: bool) -> int:
        """Returns the first pass of which something has not been handed out."""
        if keeps_whole and self.unfinished:
            return self.unfinished[0][0]
        return self.passes - bool(self.unfinished and not self.opened)


def _shuffle_key(part: Part, place: Place) -> int:
    return scrambled(scrambled(scrambled(place.seed or 0) + place.passes) + (place.shuffled_by or part.tokens))


def spans_at(part: Part, place: Place, turns: np.ndarray) -> list[Span | None]:
    """Returns the passages that come at these turns of a place's pass. A record that no row can hold gives None."""
    records = turns if place.seed is None else shuffled(turns, part.pass_size(place.passes), _shuffle_key(part, place))
    numbers = part.passage_numbers(records, place.passes)
    spans = part.passages(np.maximum(numbers, 0))
    return [span if number >= 0 else None for number, span in zip(numbers.tolist(), spans, strict=True)]


class Cursor:
    """A reader of one part, which opens its passages in the order of each pass. A subclass fits them into rows."""

    def __init__(self, part: Part, place: Place, length: int, seed: int | None, pass_limit: float) -> None:
        """Starts at `place`. A new `seed` counts from the next pass, since the one under way must keep its order."""
        self.part = part
        self._length = length
        self._next_seed = seed
        self._pass_limit = pass_limit
        self._passes = place.passes
        self._opened = place.opened
        self.tokens = place.tokens
        self._seed = place.seed if place.opened else seed
        self._shuffled_by = place.shuffled_by if place.opened else None
        self._unfinished: list[tuple[int, int, int]] = [(tag, start, count) for tag, start, count in place.unfinished]
        self._upcoming: list[Span | None] = []

    def place(self) -> Place:
        return Place(self._passes, self._opened, self.tokens, self._seed, tuple(self._unfinished), self._shuffled_by)

    @property
    def tokens_left(self) -> float:
        return max(self._pass_limit * self.part.tokens - self.tokens, 0)

    def take(self, room: int) -> Span | None:
        """Returns the next span of at most `room` tokens, or None if nothing fits. The part must have tokens left."""
        raise NotImplementedError

    def _open(self) -> Span | None:
        """Returns the next passage of the pass, or None for a record that is too long."""
        size = self.part.pass_size(self._passes)
        if not self._upcoming:
            turns = np.arange(self._opened, min(self._opened + _PASSAGES_AT_ONCE, size))
            self._upcoming = spans_at(self.part, self.place(), turns)[::-1]
        self._opened += 1
        if self._opened == size:
            self._passes += 1
            self._opened = 0
            self._seed = self._next_seed
            self._shuffled_by = None
        return self._upcoming.pop()


class TextCursor(Cursor):
    """A cursor that cuts a passage wherever a row ends, so that rows are full.

    A batch that was one long stretch of a book would teach little. So the rest of a long passage waits, tagged with the
    count of tokens at which it is due, and other passages come between its rows. It stays in long strands rather than
    being cut into rows, so that a later stage with longer rows still finds long stretches of text.
    """

    def take(self, room: int) -> Span:
        waiting = self._unfinished
        ends_pass = self._opened == 0  # No passage of the next pass is opened while some of this one waits.
        if waiting and (ends_pass or waiting[0][0] <= self.tokens):
            _, start, count = heapq.heappop(waiting)
        else:
            start, count = cast(Span, self._open())  # Only records that are kept whole can be too long.
            if count > 2 * _ROWS_IN_A_STRAND * self._length and self._seed is not None:
                start, count = self._first_strand(start, count)
        if count <= room:
            self.tokens += count
            return start, count
        self.tokens += room
        self._put_back(start + room, count - room, is_new=False)
        return start, room

    def _first_strand(self, start: int, count: int) -> Span:
        """Cuts a passage into strands, and puts back all but one."""
        strands = min(count // (_ROWS_IN_A_STRAND * self._length), _MOST_STRANDS)
        first = scrambled(_shuffle_key(self.part, self.place()) + start) % strands
        bounds = [start + count * number // strands for number in range(strands + 1)]
        spans = [(bounds[number], bounds[number + 1] - bounds[number]) for number in range(strands)]
        for span in spans[:first] + spans[first + 1 :]:
            self._put_back(*span, is_new=True)
        return spans[first]

    def _put_back(self, start: int, count: int, is_new: bool) -> None:
        """Queues the rest of a passage, with the count of tokens at which it is due."""
        delay = 0
        if count > self._length and self._seed is not None:
            # The visits must be close enough together for the strand to end with its pass.
            left_in_pass = self.part.tokens - self.tokens % self.part.tokens
            between_visits = min(_ROWS_BETWEEN_VISITS * self._length, left_in_pass // math.ceil(count / self._length))
            chance = scrambled(scrambled(self._seed + self._passes) + start) % (between_visits + 1)
            delay = chance if is_new else between_visits // 2 + chance
        heapq.heappush(self._unfinished, (self.tokens + delay, start, count))


class WholeCursor(Cursor):
    """A cursor that cuts only a record that no row can hold. To fill rows, it chooses among the next few records.

    Those wait, oldest first, each tagged with its pass. A row's first record is the oldest, so none waits for long.
    """

    def take(self, room: int) -> Span | None:
        waiting = self._unfinished
        # The choice reaches into the next pass and no further, or a short record could come far more often than others.
        while len(waiting) < _WAITING_RECORDS and (self._passes < self._pass_limit or not waiting):
            if waiting and self._passes > waiting[0][0] + 1:
                break
            tag = self._passes
            if span := self._open():
                waiting.append((tag, *span))
        number = 0 if room == self._length else self._best_fit(room)
        if number is None:
            return None
        tag, start, count = waiting[number]
        if count > room:
            waiting[number] = (tag, start + room, count - room)
        else:
            del waiting[number]
        self.tokens += min(count, room)
        return start, min(count, room)

    def _best_fit(self, room: int) -> int | None:
        """Finds a record with which the oldest possible ones nearly fill the room, or else fill it best."""
        usual_count = self.part.tokens // self.part.passage_count
        if self._unfinished[0][2] + 4 * usual_count <= room:
            return 0  # The records that follow can still fill what it leaves.
        # Bit n of `sums` is set if some of the records so far have n tokens together.
        sums = 1
        fitting = (2 << room) - 1
        best = 0
        chosen = None
        for number, (_, _, count) in enumerate(self._unfinished):
            if count <= room:
                sums |= (sums << count) & fitting
                if sums.bit_length() - 1 > best:
                    best = sums.bit_length() - 1
                    chosen = number
                    if room - best <= self._length // 64:
                        break
        return chosen

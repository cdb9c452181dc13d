"""The order of data: which spans of which parts make up each row.

Rows form one sequence, whatever the batch size, and every host works out all of them from the tables of passages. A
host then reads the ids of its own rows alone.
"""

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

from maxmoe.data.cache.parts import Part
from maxmoe.data.order.cursors import Cursor, Place, TextCursor, WholeCursor

# Each span of a row is the number of its part, the place of its first id there, and its number of tokens.
Row = list[tuple[int, int, int]]


class Rules(NamedTuple):
    """The settings that decide how records are placed in rows."""

    length: int
    shares_rows: bool  # A row holds more than one document.
    seed: int | None  # It is None for the order of the files.
    pass_limit: float  # The data ends when one part has had this many passes.
    uses: int = 1  # Each row serves this many rows of the steps, as a prompt does through its completions.


class Order:
    """The sequence of rows of a mixture.

    The part that is furthest behind its share of tokens comes next, so the shares hold over any stretch of rows.
    """

    def __init__(self, parts: list[Part], rules: Rules, places: Sequence[Place], mixed: Sequence[int]) -> None:
        """Starts at these places. `mixed` counts each part's tokens since the mixture last changed."""
        self._rules = rules
        self.mixed = list(mixed)
        self._weights = [part.weight for part in parts]
        self._cursors: list[Cursor] = [
            (WholeCursor if part.keeps_whole else TextCursor)(part, place, rules.length, rules.seed, rules.pass_limit)
            for part, place in zip(parts, places, strict=True)
        ]
        self.parts = parts
        self.length = rules.length
        self.uses = rules.uses
        self.has_ended = not all(cursor.tokens_left for cursor in self._cursors)

    def places(self) -> tuple[Place, ...]:
        return tuple(cursor.place() for cursor in self._cursors)

    def _due(self, part: int, more_tokens: int = 0) -> tuple[float, int]:
        """Says when the middle of a part's next row is due, on a clock that all parts share. Ties go to the first."""
        return (self.mixed[part] + more_tokens + self.length / 2) / self._weights[part], part

    def next_row(self) -> Row:
        """Returns the spans of the next row, which is empty once the data has ended."""
        row: Row = []
        room = 0 if self.has_ended else self.length
        while room:
            filled = self._add_to(row, room)
            room = room - filled if filled and self._rules.shares_rows else 0
        return row

    def _add_to(self, row: Row, room: int) -> int:
        """Adds spans of one part, and gives their number of tokens."""
        parts = sorted(range(len(self._cursors)), key=self._due)
        earliest = self._due(parts[0])
        for part in parts:
            # Where the part that is due has no record that fits, another may help out, but get only a row ahead.
            may_help = self._due(part, -self.length) <= earliest
            if may_help and (filled := self._add_spans(part, row, room)):
                return filled
        return 0

    def _add_spans(self, part: int, row: Row, room: int) -> int:
        """Adds one whole record of a part, or as much of its text as fills the room. It returns the tokens added."""
        cursor = self._cursors[part]
        filled = 0
        wanted = min(room, cursor.tokens_left)
        goes_on = self._rules.shares_rows and not cursor.part.keeps_whole
        while filled < wanted and (span := cursor.take(room - filled)):
            row.append((part, *span))
            filled += span[1]
            if not goes_on:
                break
        self.mixed[part] += filled
        self.has_ended |= not cursor.tokens_left
        return filled

    def first_to_end(self) -> int:
        """Returns the part that is expected to run out first."""
        ends = [(mixed + x.tokens_left) / x.part.weight for mixed, x in zip(self.mixed, self._cursors, strict=True)]
        return ends.index(min(ends))

    def tokens_left(self) -> list[float]:
        """Estimates the tokens that each part will still give."""
        first = self._cursors[self.first_to_end()]
        return [min(x.tokens_left, first.tokens_left * x.part.weight / first.part.weight) for x in self._cursors]

    @property
    def has_full_rows(self) -> bool:
        return self._rules.shares_rows and not any(cursor.part.keeps_whole for cursor in self._cursors)

    def rows_left(self) -> int:
        """Counts the steps' rows exactly. Where rows are not simply full, it packs them all, without reading an id."""
        if self.has_ended:
            return 0
        if not self.has_full_rows:
            rehearsal = self.copy()
            return sum(1 for _ in iter(rehearsal.next_row, []))
        length = self.length
        rows = [range(math.ceil(cursor.tokens_left / length)) for cursor in self._cursors]
        last_due = min(self._due(part, of_part[-1] * length) for part, of_part in enumerate(rows))

        def rows_until_then(part: int) -> int:
            return bisect.bisect_right(rows[part], last_due, key=lambda row: self._due(part, row * length))

        return self.uses * sum(map(rows_until_then, range(len(rows))))

    def copy(self) -> "Order":
        return Order(self.parts, self._rules, self.places(), self.mixed)

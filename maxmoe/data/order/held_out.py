"""The rows of an evaluation set, in which no token's context depends on what else is in its row or its batch.

A document that fits a row is never split. A longer one is cut every `length` tokens, counted from its own start.
"""

import bisect
import itertools
from collections.abc import Iterator

import numpy as np

from maxmoe.data.cache.parts import Part
from maxmoe.data.order.cursors import Place, Span
from maxmoe.data.order.rows import Order, Row, Rules
from maxmoe.data.order.shuffling import shuffled
from maxmoe.data.records.documents import CONTEXT_BIT
from maxmoe.data.tokenization.tokenizers import Tokenizer

_PASSAGES_AT_ONCE = 2048
_SPANS_AT_ONCE = 256


class HeldOutOrder(Order):
    """The order of an evaluation set, which makes one pass over a single part."""

    def __init__(self, part: Part, rules: Rules) -> None:
        super().__init__([part], rules, [Place()], [0])
        self._rows = _rows_of(part, rules)

    def next_row(self) -> Row:
        spans = next(self._rows, [])
        self.mixed[0] += sum(count for _, count in spans)
        return [(0, *span) for span in spans]


def _rows_of(part: Part, rules: Rules) -> Iterator[list[Span]]:
    """Yields the spans of each row. Documents and rows are shuffled, so a few `eval_steps` sample the whole set."""
    length = rules.length
    total = part.passage_count
    for first in range(0, total, _PASSAGES_AT_ONCE):
        passages = part.passages(shuffled(np.arange(first, min(first + _PASSAGES_AT_ONCE, total)), total, key=0))
        pieces = [(start + at, min(length, count - at)) for start, count in passages for at in range(0, count, length)]
        rows = _packed(pieces, length) if rules.shares_rows else [[piece] for piece in pieces]
        yield from (rows[number] for number in shuffled(np.arange(len(rows)), len(rows), key=first).tolist())


def _packed(pieces: list[Span], length: int) -> list[list[Span]]:
    """Puts each piece, from the longest down, into the fullest row that has room for it."""
    rows: list[list[Span]] = []
    rooms: list[tuple[int, int]] = []  # These are the room and the number of each row that is not full, in order.
    for piece in sorted(pieces, key=lambda piece: -piece[1]):
        place = bisect.bisect_left(rooms, (piece[1], 0))
        room, number = rooms.pop(place) if place < len(rooms) else (length, len(rows))
        if number == len(rows):
            rows.append([])
        rows[number].append(piece)
        if room > piece[1]:
            bisect.insort(rooms, (room - piece[1], number))
    return rows


def predicted_bytes(order: Order, rows: int, tokenizer: Tokenizer) -> int:
    """Counts the UTF-8 bytes of the text that an order's next rows predict. Special tokens, such as EOS, have none."""
    spans = sorted(
        (start, count) for row in itertools.islice(iter(order.next_row, []), rows) for _, start, count in row
    )
    # A character can span two tokens, so the pieces of one document are joined again before they are decoded.
    joined: list[list[int]] = []
    for start, count in spans:
        if joined and sum(joined[-1]) == start:
            joined[-1][1] += count
        else:
            joined.append([start, count])
    total = 0
    for first in range(0, len(joined), _SPANS_AT_ONCE):
        starts, counts = np.array(joined[first : first + _SPANS_AT_ONCE], np.int64).T
        total += sum(
            _bytes_of_targets(ids.astype(np.uint32), tokenizer) for ids in order.parts[0].ids(starts, counts + 1)
        )
    return total


def _bytes_of_targets(marked_ids: np.ndarray, tokenizer: Tokenizer) -> int:
    ids = (marked_ids & ~CONTEXT_BIT).tolist()
    is_target = marked_ids < CONTEXT_BIT
    is_target[0] = False
    total = 0
    for start, end in np.flatnonzero(np.diff(is_target, prepend=False, append=False)).reshape(-1, 2).tolist():
        # A tokenizer may drop the space that a text starts with, so each run is decoded after the token before it.
        before = tokenizer.decode(ids[start - 1 : start]).rstrip("\ufffd")
        total += len(tokenizer.decode(ids[start - 1 : end]).encode()) - len(before.encode())
    return total

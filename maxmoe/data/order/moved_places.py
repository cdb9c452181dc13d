"""Moves a part's place to other ids of the same records, such as those of conversations that are cut to longer rows."""

import bisect

import numpy as np

from maxmoe.data.cache.index import Index
from maxmoe.data.cache.indexing import Indexer
from maxmoe.data.cache.parts import Part
from maxmoe.data.encoding.encoder import Encoder
from maxmoe.data.order.cursors import Place, Span, spans_at

_PLACES_AT_ONCE = 1 << 18


def indexed_again(part: Part, encoder: Encoder, indexer: Indexer) -> Part:
    """Returns the same files with the ids that another encoder gives them."""
    indexes = [Index(index.sources, encoder, indexer.directory if index.is_stored else "") for index in part.indexes]
    indexer.prepare(indexes)
    return Part(part.name, part.weight, indexes)


def moved_place(place: Place, earlier: Part, part: Part) -> Place | None:
    """Returns the place in `part` that lacks the records which `place` lacks in `earlier`, or None if those differ.

    The pass under way keeps its order. A record that was read in part, and whose ids have changed, may come again.
    """
    if (earlier.pass_size(place.passes), earlier.keeps_whole) != (part.pass_size(place.passes), part.keeps_whole):
        return None
    place = place._replace(shuffled_by=place.shuffled_by or earlier.tokens)
    tokens = place.passes * part.tokens
    for first in range(0, place.opened, _PLACES_AT_ONCE):
        spans = spans_at(part, place, np.arange(first, min(first + _PLACES_AT_ONCE, place.opened)))
        tokens += sum(span[1] for span in spans if span)
    waiting = [(tag, *span) for tag, *old in place.unfinished if (span := _moved_span(tuple(old), earlier, part))]
    tokens -= sum(count for *_, count in waiting)
    if not part.keeps_whole:  # The tag of waiting text is the count of tokens at which it is due.
        waiting = sorted((tag + tokens - place.tokens, start, count) for tag, start, count in waiting)
    return place._replace(tokens=tokens, unfinished=tuple(waiting))


def _moved_span(span: Span, earlier: Part, part: Part) -> Span | None:
    """Returns the span of `part` that covers a span of `earlier`, or None if its record is now too long."""

    def old_passage(number: int) -> Span:
        return earlier.passages(np.array([number]))[0]

    start, count = span
    old_number = bisect.bisect_right(range(earlier.passage_count), start, key=lambda x: old_passage(x)[0]) - 1
    numbers = part.passage_numbers(earlier.record_numbers(np.array([old_number])))
    if numbers[0] < 0:
        return None
    old_start, old_count = old_passage(old_number)
    ((new_start, new_count),) = part.passages(numbers)
    # Nothing tells where in the passage its ids have changed, so the span grows by that much at both ends.
    margin = abs(new_count - old_count)
    if margin and part.keeps_whole:
        return new_start, new_count
    first = max(start - old_start - margin, 0)
    return new_start + first, min(start - old_start + count + margin, new_count) - first

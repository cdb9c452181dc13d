"""One part of a mixture, which numbers the passages and the ids of all its files as one sequence."""

import itertools
import json
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from maxmoe.data.cache.index import Index
from maxmoe.data.cache.indexing import REMOTE_THREADS, in_threads


class Part:
    """The indexed files of one part of a mixture.

    A pass, or epoch, visits each record once. A record is one passage, unless no row can hold any of its answers.
    """

    def __init__(self, name: str, weight: float, indexes: list[Index]) -> None:
        self.name = name
        self.weight = weight
        self.indexes = indexes
        self.files = [pair for x in indexes for pair in zip(x.sources, x.summaries, strict=True)]
        summaries = [summary for _, summary in self.files]
        self.tokens = sum(summary.tokens for summary in summaries)
        self.context_tokens = sum(summary.context_tokens for summary in summaries)
        self.passage_count = sum(summary.passages for summary in summaries)
        firsts = itertools.accumulate((x.passages + len(x.skipped.too_long) for x in summaries), initial=0)
        too_long = [first + at for x, first in zip(summaries, firsts, strict=False) for at in x.skipped.too_long]
        self._too_long = np.array(too_long, np.int64)
        # An answer is of little use without its question, so such records are not cut to fill a row.
        self.keeps_whole = bool(too_long) or any(summary.lengths for summary in summaries)
        # A part is known by its content, since its files may be moved or renamed.
        self.key = f"{zlib.crc32(json.dumps([x for _, x in self.named_checksums()]).encode()):08x}-{self.tokens}"
        self._read_from(indexes)

    def _read_from(self, indexes: list[Index]) -> None:
        """Numbers the passages and the ids of these indexes, one index after another."""
        self._readable = indexes
        self._first_passages = np.cumsum([0, *(sum(x.passages for x in index.summaries) for index in indexes)])
        self._first_ids = np.cumsum([0, *(sum(x.ids for x in index.summaries) for index in indexes)])
        self._threads = REMOTE_THREADS if any(index.is_remote for index in indexes) else 1

    def pass_size(self, number: int) -> int:
        """Counts the records in a pass. Those that are too long count too, so the order ignores the row length."""
        return self.passage_count + len(self._too_long)

    def passage_numbers(self, records: np.ndarray, pass_number: int = -1) -> np.ndarray:
        """Returns the passage of each of these records of a pass, or -1 for one that is too long."""
        before = self._too_long.searchsorted(records)
        return np.where(self._too_long.searchsorted(records, side="right") > before, -1, records - before)

    def record_numbers(self, passages: np.ndarray) -> np.ndarray:
        """Returns the record of each of these passages. It is the inverse of `passage_numbers`."""
        return passages + (self._too_long - np.arange(len(self._too_long))).searchsorted(passages, side="right")

    def named_checksums(self) -> list[list[Any]]:
        """Returns each file's name, and a checksum of all in it that decides the order."""
        return [
            [source.name, summary.checksum ^ zlib.crc32(np.array(summary.skipped.too_long, "<i8").tobytes())]
            for source, summary in self.files
        ]

    def lengths(self) -> Counter[int]:
        """Counts the records of each length in tokens, among those that are kept whole."""
        counts = Counter[int]()
        for _, summary in self.files:
            for length, count in summary.lengths:
                counts[length] += count
        return counts

    def passages(self, numbers: np.ndarray) -> list[tuple[int, int]]:
        """Returns the place of each passage's first id, and its number of tokens."""

        def look_up(index: int, chosen: np.ndarray) -> Any:
            starts, counts = self._readable[index].passages(numbers[chosen] - self._first_passages[index])
            return zip((starts + self._first_ids[index]).tolist(), counts.tolist(), strict=True)

        return self._by_index(self._first_passages, numbers, look_up)

    def ids(self, starts: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
        """Reads these ranges of ids."""

        def read(index: int, chosen: np.ndarray) -> Any:
            return self._readable[index].ids(starts[chosen] - self._first_ids[index], counts[chosen])

        return self._by_index(self._first_ids, starts, read)

    def _by_index(self, firsts: np.ndarray, wanted: np.ndarray, ask: Callable[[int, np.ndarray], Any]) -> list[Any]:
        """Asks each index once for all that it holds of what is wanted, and puts the answers back in order."""
        owners = firsts.searchsorted(wanted, side="right") - 1
        order = np.argsort(owners, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
        answers = in_threads(lambda chosen: ask(int(owners[chosen[0]]), chosen), groups, self._threads)
        by_owner = [answer for group in answers for answer in group]
        return [by_owner[place] for place in np.argsort(order).tolist()]

"""The index of data files: a cache of their token ids, made by one pass that checks and tokenizes every record.

An index holds the ids of all documents in one array, and a table of passages in another. A passage is what gets
shuffled: a document, or a piece of a very long one. Training reads these two arrays, and never parses a record again.
"""

import dataclasses
import hashlib
import json
import logging
import os
import threading
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from maxmoe.data.cache.pages import WRITING_ADVICE, Damaged, MemoryArray, PagedArray, StoredArray, joined_ranges
from maxmoe.data.encoding.encoder import Chunk, Encoder, Skipped
from maxmoe.data.formats.base import DataFile
from maxmoe.data.formats.token_arrays import TokenFile
from maxmoe.data.records.documents import CONTEXT_BIT, PASSAGE_TOKENS
from maxmoe.data.sources import files
from maxmoe.io import paths
from maxmoe.io.errors import InputError, RunError
from maxmoe.io.faults import Missing

logger = logging.getLogger(__name__)

_VERSION = 6
_COUNT_BITS = 19  # An entry of the table holds a passage's first id above these bits, and its tokens in them.
_KEPT_IN_MEMORY_BYTES = 64 << 10
LARGE_FILE_BYTES = 1 << 20  # Such a file has an index to itself, which copies no ids that are stored already.
_REMOTE_CHECK_SECONDS = 10


@dataclasses.dataclass
class FileSummary:
    """What an index has found in one file. A document of n ids has n - 1 tokens to predict, which "tokens" counts."""

    checksum: int = 0  # It is of the ids and the ends of documents, so it is the same however a file is saved.
    ids: int = 0
    passages: int = 0
    tokens: int = 0
    context_tokens: int = 0  # These get no loss.
    lengths: list[list[int]] = dataclasses.field(default_factory=list)  # Pairs of tokens and documents, if kept whole.
    skipped: Skipped = dataclasses.field(default_factory=Skipped)


class Index:
    """The token ids of one large file, or of several small ones. With an empty `directory` they stay in memory.

    `load` or `build` must come before any read. A damaged index is rebuilt as it is read. With `watches_files`, a read
    raises InputError once a file gives other ids than it did.
    """

    def __init__(self, sources: list[DataFile], encoder: Encoder, directory: str, watches_files: bool = True) -> None:
        self.sources = sources
        self.encoder = encoder
        self._watches_files = watches_files
        self.file_bytes = sum(source.stamp.size for source in sources)
        self.summaries: list[FileSummary] = []
        self.is_stored = bool(directory) and self.file_bytes >= _KEPT_IN_MEMORY_BYTES
        self._is_in_place = isinstance(sources[0], TokenFile) and sources[0].stamp.size >= LARGE_FILE_BYTES
        identity = [_VERSION, *([source.identity, encoder.identity(source)] for source in sources)]
        name = f"{sources[0].name[:80]}-{_digest(identity):016x}"
        self._stem = os.path.join(paths.as_path(directory), name) if self.is_stored else name
        self.is_remote = paths.is_remote(self._stem) or (self._is_in_place and paths.is_remote(sources[0].path))
        self._checked_at = [time.monotonic()] * len(sources)
        self._repairing = threading.Lock()
        self._repairs = 0

    def load(self) -> bool:
        """Opens the index that an earlier run has stored, and says whether there is a valid one."""
        content = paths.read_if_present(f"{self._stem}.json") if self.is_stored else None
        try:
            kept = json.loads(content or "")
            if kept["checksum"] != _digest(kept["files"]) or kept["stamps"] != self._stamps():
                return False
        except (ValueError, KeyError, TypeError):
            return False
        summaries = [FileSummary(**file | {"skipped": Skipped(**file["skipped"])}) for file in kept["files"]]
        self._adopt(summaries, *self._new_arrays(sum(summary.passages for summary in summaries)))
        return True

    def build(self, advance: files.Advance) -> None:
        """Reads and encodes every file, and stores the result."""
        if self.is_stored:  # If this is cut short, no old summary may vouch for the new pages.
            paths.remove(f"{self._stem}.json")
        ids, table = self._new_arrays()
        summaries: list[FileSummary] = []
        for source in self.sources:
            summaries.append(self._scan(source, ids, table, sum(summary.ids for summary in summaries), advance))
            if source.current_stamp() != source.stamp:
                raise InputError(f"{source.path} has changed while it was being read. Start when it is complete.")
        ids.finish()
        table.finish()
        if self.is_stored:  # The summary comes last, since it says that the rest is there.
            kept = list(map(dataclasses.asdict, summaries))
            content = json.dumps({"stamps": self._stamps(), "files": kept, "checksum": _digest(kept)})
            paths.write_bytes(f"{self._stem}.json", content.encode(), WRITING_ADVICE)
        self._adopt(summaries, ids, table)

    def _stamps(self) -> list[list[Any]]:
        return [list(source.stamp) for source in self.sources]

    def _new_arrays(self, stored_passages: int = 0) -> tuple[Any, Any]:
        if not self.is_stored:
            return MemoryArray(self.encoder.dtype), MemoryArray("<u8")
        # Hosts with their own copies of a file see different times, and must still accept one another's pages.
        stamps = [source.stamp if paths.is_remote(source.path) else source.stamp.size for source in self.sources]
        seed = _digest([os.path.basename(self._stem), stamps])
        ids = PagedArray(f"{self._stem}.ids", self.encoder.dtype, seed)
        return ids, PagedArray(f"{self._stem}.table", "<u8", seed, is_read_often=True, length=stored_passages)

    def _adopt(self, summaries: list[FileSummary], ids: StoredArray, table: StoredArray) -> None:
        """Switches to these arrays. After a repair, it refuses files whose ids have changed."""
        for source, before, now in zip(self.sources, self.summaries, summaries, strict=False):
            if before.checksum != now.checksum:
                raise _changed(source, "changed")
        self.summaries = summaries
        self._table = table
        self._ids = _IdsInFile(self.sources[0]) if self._is_in_place else ids
        self._ends_of_files = np.cumsum([summary.ids for summary in summaries])

    def _scan(self, source: DataFile, ids: Any, table: Any, first_id: int, advance: files.Advance) -> FileSummary:
        """Appends one file's ids and passages to the arrays, and returns its summary."""
        summary = FileSummary()
        lengths = Counter[int]()
        checksum_of_ids = checksum_of_ends = document_start = 0
        for chunk in self._chunks(source, summary, advance):
            bounds = np.concatenate([[document_start], summary.ids + chunk.ends], dtype=np.int64)
            entries = self._entries(first_id + bounds)
            tokens = np.maximum(np.diff(bounds) - 1, 0)
            table.append(entries)
            if not self._is_in_place:
                ids.append(chunk.ids)
            if self.encoder.field.kind != "text" and not isinstance(source, TokenFile):
                # The first id of a document is never a target, so its mark says nothing.
                is_context = chunk.ids >= CONTEXT_BIT
                is_context[(bounds[:-1] - summary.ids)[np.diff(bounds) > 0]] = False
                summary.context_tokens += int(np.count_nonzero(is_context))
                lengths.update(tokens[tokens > 0].tolist())
            checksum_of_ids = zlib.crc32(chunk.ids.data, checksum_of_ids)
            checksum_of_ends = zlib.crc32(bounds[1:].data, checksum_of_ends)
            document_start = int(bounds[-1])
            summary.ids += len(chunk.ids)
            summary.passages += len(entries)
            summary.tokens += int(tokens.sum())
        summary.checksum = checksum_of_ids << 32 | checksum_of_ends
        if self.encoder.is_for_conversations or summary.context_tokens:
            summary.lengths = [list(pair) for pair in sorted(lengths.items())]
        return summary

    def _chunks(self, source: DataFile, summary: FileSummary, advance: files.Advance) -> Iterator[Chunk]:
        return self.encoder.chunks(source, summary.skipped, advance)

    def _entries(self, bounds: np.ndarray) -> np.ndarray:
        """Returns the table's entries for the documents between these bounds."""
        tokens = np.maximum(np.diff(bounds) - 1, 0)
        passage_counts = -(-tokens // PASSAGE_TOKENS)
        offsets = joined_ranges(np.zeros_like(tokens), passage_counts) * PASSAGE_TOKENS
        starts = np.repeat(bounds[:-1], passage_counts) + offsets
        counts = np.minimum(np.repeat(tokens, passage_counts) - offsets, PASSAGE_TOKENS)
        return starts << _COUNT_BITS | counts

    def passages(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the place of each passage's first id, and its number of tokens."""
        values, places = self._read(numbers, np.ones_like(numbers), of_table=True)
        return np.divmod(values[places].astype(np.int64), 1 << _COUNT_BITS)

    def ids(self, starts: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
        """Reads these ranges of ids."""
        values, places = self._read(starts, counts, of_table=False)
        # A file is checked after it is read, so that no change can slip in between.
        touched = np.unique(self._ends_of_files.searchsorted(starts, side="right")).tolist()
        repairs = self._repairs
        if self._watches_files and any(map(self._has_been_written, touched)):
            self._repair("its file has been written again", repairs)
            values, places = self._read(starts, counts, of_table=False)
        return [values[start:end] for start, end in zip(places.tolist(), (places + counts).tolist(), strict=True)]

    def _read(self, starts: np.ndarray, counts: np.ndarray, of_table: bool) -> tuple[np.ndarray, np.ndarray]:
        """Reads from one of the two arrays, and rebuilds the index once if that finds damage."""
        repairs = self._repairs
        try:
            return (self._table if of_table else self._ids).read(starts, counts)
        except Damaged as damage:
            self._repair(str(damage), repairs)
        try:
            return (self._table if of_table else self._ids).read(starts, counts)
        except Damaged as damage:
            raise RunError(f"{damage}, although it was just made again. Check that disk.") from None

    def _has_been_written(self, number: int) -> bool:
        source = self.sources[number]
        if paths.is_remote(source.path):  # There, looking costs a request.
            if time.monotonic() < self._checked_at[number] + _REMOTE_CHECK_SECONDS:
                return False
            self._checked_at[number] = time.monotonic()
        return _stamp_during_run(source) != source.stamp

    def _repair(self, reason: str, repairs_before: int) -> None:
        """Rebuilds the index during a run. It raises InputError unless the files still give the same ids."""
        with self._repairing:
            if self._repairs != repairs_before:  # Another thread has done it meanwhile.
                return
            stamps = [source.stamp for source in self.sources]
            try:
                for source in self.sources:
                    if (stamp := _stamp_during_run(source)).size != source.stamp.size:
                        raise _changed(source, "changed")
                    source.stamp = stamp
                logger.warning("Indexing %s again, since %s.", self.sources[0].path, reason)
                self.build(lambda _: None)
            except BaseException:
                for source, stamp in zip(self.sources, stamps, strict=True):
                    source.stamp = stamp  # Whoever reads next must notice the change too.
                raise
            self._repairs += 1


class _IdsInFile:
    """A `StoredArray` over a large file of token ids, which is read in place and not copied."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._layout = None

    def read(self, starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        try:
            self._layout = self._layout or self._file.layout()
            values = self._file.read(self._layout, starts.tolist(), (starts + counts).tolist())
        except Missing:
            raise _changed(self._file, "been removed") from None
        if len(values) != counts.sum():
            raise _changed(self._file, "become shorter")
        return values, np.cumsum(counts) - counts


def _stamp_during_run(source: DataFile) -> files.Stamp:
    try:
        return source.current_stamp()
    except Missing:
        raise _changed(source, "been removed") from None


def _changed(source: DataFile, how: str) -> InputError:
    return InputError(
        f"{source.path} has {how} since this run started. Put it back to resume, or go on with the new data under a "
        "new run_name with load_full_state_path."
    )


def _digest(value: Any) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(value).encode()).digest()[:8])

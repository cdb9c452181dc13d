"""Stores the documents of format 1 as bytes or ids, and cuts them into that format's passages."""

import bisect
import functools
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from maxmoe.config.groups.data import DataSettings
from maxmoe.data.cache.index import FileSummary, Index
from maxmoe.data.encoding.encoder import Chunk, Encoder, Skipped, token_chunks, whole_chunks
from maxmoe.data.formats.base import DataFile, RecordFile
from maxmoe.data.formats.text import TextFile
from maxmoe.data.formats.token_arrays import TokenFile
from maxmoe.data.records.documents import CONTEXT_BIT, IGNORED_LABEL, Field, with_context_marked
from maxmoe.data.sources import files
from maxmoe.io.errors import InputError

_MOST_PARTS_OF_A_RECORD = 64
_CONTEXT_BYTES = 64
_SEARCHED_BYTES = 256
_GOOD_CUTS = (re.compile(rb"(?<=\S) (?=\S)"), re.compile(rb"(?<=\n)\S"))
_CHARACTER_START = re.compile(rb"[^\x80-\xbf]|\Z")


class Unpacker(Encoder):
    """An encoder that stores each document as it is, since passages are cut before they are tokenized."""

    def __init__(self, settings: DataSettings, field: Field, holds_ids: bool) -> None:
        super().__init__(settings, field)
        self.is_for_conversations = False
        self.dtype = np.dtype("<u4" if holds_ids else "u1")

    def identity(self, file: DataFile) -> list[Any]:
        return ["format 1", self.field.column, self.field.kind, self.field.vocab_size]

    def chunks(self, file: DataFile, skipped: Skipped, advance: files.Advance) -> Iterator[Chunk]:
        if isinstance(file, TokenFile):
            yield from token_chunks(file, advance)
        elif isinstance(file, RecordFile):
            yield from whole_chunks(self._stored(file, number, stored) for number, stored in file.stored(advance))
        elif isinstance(file, TextFile):
            no_ends = np.zeros(0, np.int64)
            has_text = False
            for block in file.blocks(advance):
                has_text |= bool(block)
                yield Chunk(np.frombuffer(block.encode(), np.uint8), no_ends)
            yield Chunk(np.zeros(0, np.uint8), np.zeros(int(has_text), np.int64))

    def _stored(self, file: RecordFile, number: int, stored: Any) -> np.ndarray:
        try:
            record = file.parsed(stored)
            value = record[self.field.column]
            if self.field.kind == "ids":  # Format 1 ignored the labels, which count from now on.
                ids = self.field.ids(value, self.field.column)
                labels = record.get("labels")
                has_labels = isinstance(labels, list) and len(labels) == len(ids)
                return with_context_marked(ids, np.array(labels) != IGNORED_LABEL) if has_labels else ids
            if self.field.kind == "messages":
                messages, tools = (
                    json.loads(x) if isinstance(x, str) else x for x in (value, record.get("tools") or None)
                )
                value = json.dumps([messages, tools] if tools else messages, ensure_ascii=False, default=str)
            return np.frombuffer(value.encode(), np.uint8)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{file.path} has changed since the checkpoint: {file.unit} {number}: {error}.") from None


class DocumentIndex(Index):
    """An index whose table holds the end of each document, and whose checksums are those that format 1 saved."""

    def _entries(self, bounds: np.ndarray) -> np.ndarray:
        return bounds[1:]

    def _chunks(self, source: DataFile, summary: FileSummary, advance: files.Advance) -> Iterator[Chunk]:
        is_token_file = isinstance(source, TokenFile)
        self._checksum = zlib.crc32(np.cumsum(source.lengths() + 1).data) if isinstance(source, TokenFile) else 0
        for chunk in super()._chunks(source, summary, advance):
            content = chunk.ids
            if is_token_file or source.field.kind == "ids":
                content = content.astype("<u4") & ~CONTEXT_BIT
            if isinstance(source, RecordFile):
                content = np.insert(content.view(np.uint8), chunk.ends * content.itemsize, 0xFF)
            self._checksum = zlib.crc32(content.data, self._checksum)
            yield chunk

    def _scan(self, source: DataFile, ids: Any, table: Any, first_id: int, advance: files.Advance) -> FileSummary:
        summary = super()._scan(source, ids, table, first_id, advance)
        summary.checksum = self._checksum
        return summary

    def bounds(self, number: int) -> np.ndarray:
        """Returns where one file's documents start and end."""
        earlier = self.summaries[:number]
        count = self.summaries[number].passages
        values, (place,) = self._read(np.array([sum(x.passages for x in earlier)]), np.array([count]), of_table=True)
        return np.concatenate([[sum(x.ids for x in earlier)], values[place : place + count]], dtype=np.int64)


class Piece(NamedTuple):
    """A document, or a part of one."""

    content: Any  # It is text, or an array of ids.
    before: Any = None  # This is the end of what precedes it in its document, if anything does.
    is_last: bool = True


class Documents:
    """The documents of one file.

    `size` counts bytes of text, or ids, and one more for each document. A conversation counts as one.
    """

    def __init__(self, index: DocumentIndex, number: int) -> None:
        self._index = index
        self._number = number
        self.source = index.sources[number]
        self.summary = index.summaries[number]
        self.holds_ids = is_of_ids(self.source)
        self.size = self.summary.passages + (0 if self.source.field.kind == "messages" else self.summary.ids)

    @functools.cached_property
    def _bounds(self) -> np.ndarray:
        return self._index.bounds(self._number)

    def _size_before(self, document: int) -> int:
        return document + int(self._bounds[document] - self._bounds[0])

    def _read(self, document: int, start: int = 0, end: int | None = None) -> Any:
        first, last = (int(bound) for bound in self._bounds[document : document + 2])
        count = (last if end is None else min(first + end, last)) - first - start
        values = self._index.ids(np.array([first + start]), np.array([count]))[0] if count > 0 else np.zeros(0, "u1")
        return values.astype(np.uint32) if self.holds_ids else values.tobytes()

    def _whole(self, first: int, end: int) -> Iterator[Piece]:
        starts = self._bounds[first:end]
        counts = np.diff(self._bounds[first : end + 1])
        stored = iter(self._index.ids(starts[counts > 0], counts[counts > 0]) if counts.any() else ())
        for values in (next(stored) if count else np.zeros(0, "u1") for count in counts):
            yield Piece(values.astype(np.uint32) if self.holds_ids else values.tobytes().decode())

    def passage(self, number: int, size: int) -> list[Piece]:
        """Returns the pieces of a passage. There may be none, where a document has fewer parts than its size allows."""
        (first, start), (last, end) = (self._cut(place * size, size) for place in (number, number + 1))
        if first == last:
            return [self._part(first, start, end, size)] if start < end else []
        head = [self._part(first, start, None, size)] if start else []
        return [*head, *self._whole(first + len(head), last), *([self._part(last, 0, end, size)] if end else [])]

    def _cut(self, place: int, size: int) -> tuple[int, int]:
        """Returns the last cut at or before a place, as a document and an offset in it."""
        count = self.summary.passages
        document = bisect.bisect_right(range(1, count + 1), place, key=self._size_before)
        if document == count:
            return document, 0
        begin = self._size_before(document)
        length = self._size_before(document + 1) - begin - 1
        parts = max(1, length // size)
        if isinstance(self.source, RecordFile):
            parts = min(parts, _MOST_PARTS_OF_A_RECORD)
        part_at_place = (place - begin) * parts // (length + 1)
        return document, part_at_place * length // parts

    def _part(self, document: int, start: int, end: int | None, size: int) -> Piece:
        origin = max(0, start - (1 if self.holds_ids else _CONTEXT_BYTES))
        reach = min(size, _SEARCHED_BYTES)
        content = self._read(document, origin, end if end is None or self.holds_ids else end + reach + 4)
        if self.holds_ids:
            return Piece(content[start - origin :], content[:1] if start else None, end is None)
        first = _good_cut(content, start - origin, reach) if start else 0
        last = len(content) if end is None else _good_cut(content, end - origin, reach)
        before = content[:first].decode(errors="ignore") if start else None
        return Piece(content[first:last].decode(errors="replace"), before, end is None)


def is_of_ids(source: DataFile) -> bool:
    return isinstance(source, TokenFile) or source.field.kind == "ids"


def _good_cut(text: bytes, place: int, reach: int) -> int:
    found = (pattern.search(text, place, place + reach) for pattern in _GOOD_CUTS)
    match = next(filter(None, found), None) or _CHARACTER_START.search(text, place)
    return match.start() if match else place


class Passages:
    """The passages of several files, as one sequence."""

    def __init__(self, sources: list[Documents], size: int) -> None:
        self.sources = sources
        self._size = size
        self._starts = [0, *itertools.accumulate(-(-source.size // size) for source in sources)]

    def __len__(self) -> int:
        return self._starts[-1]

    def locate(self, index: int) -> tuple[int, int]:
        """Returns the number of a passage's file, and its own number in that file."""
        file = bisect.bisect_right(self._starts, index) - 1
        return file, index - self._starts[file]

    def __getitem__(self, index: int) -> list[Piece]:
        file, number = self.locate(index)
        return self.sources[file].passage(number, self._size)

"""Reads files as passages: the pieces of text that are shuffled and dealt to the rows of a batch."""

import bisect
import codecs
import contextlib
import json
import zlib
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from maxmoe.errors import InputError

MAX_RECORD_BYTES = 256 << 20
_CONTEXT_BYTES = 64
_MOST_PASSAGES_IN_A_RECORD = 64  # Reading any of them parses the whole record.


class Passage(NamedTuple):
    text: str
    before: str = ""  # The end of what precedes it in its document. Empty at a document's start.
    is_last: bool = True


class PassageFile(Protocol):
    checksum: int  # Of the content, whatever its line ends and byte order mark.

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Passage: ...


@contextlib.contextmanager
def _open(path: Path) -> Iterator[BinaryIO]:
    try:
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _skip_byte_order_mark(file: BinaryIO, path: Path) -> int:
    start = file.read(3)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or 0 in start[:2]:
        raise InputError(f"{path}, line 1: this looks like UTF-16, not UTF-8. Save the file as UTF-8.")
    return file.seek(3 if start == codecs.BOM_UTF8 else 0)


def _fault(path: Path, offset: int, reason: str) -> InputError:
    """Lines are only counted when something is wrong."""
    line = 1
    with _open(path) as file:
        while offset > 0 and (block := file.read(min(offset, 1 << 20))):
            line, offset = line + block.count(b"\n"), offset - len(block)
    return InputError(f"{path}, line {line}: {reason}")


def _decode(content: bytes, path: Path, offset: int) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError as error:
        raise _fault(path, offset + error.start, "not UTF-8 text. Save the file as UTF-8.") from None


class TextFile:
    """One document, in passages of at least `passage_bytes` that end with a line where they can."""

    def __init__(self, path: Path, passage_bytes: int) -> None:
        self._path, self.checksum = path, 0
        with _open(path) as file:
            self._bounds = array("q", [_skip_byte_order_mark(file, path)])
            while content := self._next_passage(file, passage_bytes):
                _decode(content, path, self._bounds[-1])
                self.checksum = zlib.crc32(content.replace(b"\r\n", b"\n"), self.checksum)
                self._bounds.append(self._bounds[-1] + len(content))

    @staticmethod
    def _next_passage(file: BinaryIO, size: int) -> bytes:
        """Counts CRLF as one byte, so that passages end at the same places whichever line ends a file has."""

        def read_counted(count: int) -> bytes:
            content = b""
            while (missing := count - len(content) + content.count(b"\r\n")) > 0 and (more := file.read(missing)):
                content += more
                while content.endswith(b"\r") and peek() == b"\n":
                    content += file.read(1)
            return content

        def peek() -> bytes:
            return file.peek(1)[:1]  # type: ignore[attr-defined]

        content = read_counted(size)
        if not content.endswith(b"\n"):
            content += file.readline(size)
        if content.endswith(b"\r") and peek() == b"\n":
            content += file.read(1)
        for _ in range(3):  # A very long line is cut between characters.
            if not content.endswith(b"\n") and b"\x80" <= peek() < b"\xc0":
                content += file.read(1)
        return content

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> Passage:
        start, end = self._bounds[index], self._bounds[index + 1]
        with _open(self._path) as file:
            context_start = file.seek(max(self._bounds[0], start - 2 * _CONTEXT_BYTES))
            before, content = file.read(start - context_start), file.read(end - start)
        before = before.replace(b"\r\n", b"\n")[-_CONTEXT_BYTES:]
        text = _decode(content, self._path, start).replace("\r\n", "\n")
        return Passage(text, before.decode(errors="ignore"), is_last=index == len(self) - 1)


class JsonLinesFile:
    """One document on each line that is not blank. A long one is several passages, so that rows get even shares."""

    def __init__(self, path: Path, column: str, passage_bytes: int) -> None:
        """Checks every record, since one that was repaired in the middle of a run would change that run's data."""
        self._path, self._column, self.checksum = path, column, 0
        self._starts = array("q")  # For each passage, where its record starts.
        with _open(path) as file:
            offset = _skip_byte_order_mark(file, path)
            while line := file.readline(MAX_RECORD_BYTES + 1):
                if len(line) > MAX_RECORD_BYTES:
                    raise _fault(path, offset, "a record is larger than 256 MiB.")
                if line.strip():
                    content = self._text(line, offset).encode()
                    self._starts.extend([offset] * min(1 + len(content) // passage_bytes, _MOST_PASSAGES_IN_A_RECORD))
                    self.checksum = zlib.crc32(content + b"\xff", self.checksum)
                offset += len(line)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Passage:
        offset = self._starts[index]
        with _open(self._path) as file:
            file.seek(offset)
            text = self._text(file.readline(), offset)
        first, end = bisect.bisect_left(self._starts, offset), bisect.bisect_right(self._starts, offset)
        start, stop = (len(text) * (place - first) // (end - first) for place in (index, index + 1))
        return Passage(text[start:stop], text[max(0, start - _CONTEXT_BYTES) : start], is_last=index + 1 == end)

    def _text(self, content: bytes, start: int) -> str:
        path, line = self._path, _decode(content, self._path, start)
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise _fault(path, start, f"not a JSON record: {getattr(error, 'msg', error)}.") from None
        if not isinstance(record, dict):
            raise _fault(path, start, f'expected an object such as {{"{self._column}": "..."}}.')
        if self._column not in record:
            raise _fault(path, start, f"no column {self._column}. The record has: {', '.join(record) or 'none'}.")
        text = record[self._column]
        if not isinstance(text, str):
            raise _fault(path, start, f"the column {self._column} holds {json.dumps(text)[:40]}, not text.")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise _fault(path, start, "the text holds half of a surrogate pair, which is no character.") from None
        return text

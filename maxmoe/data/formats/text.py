"""A text file: one document, of any size."""

import codecs
import io
import os
import zlib
from typing import Any

import numpy as np

from maxmoe.data import files
from maxmoe.data.documents import Documents, Field
from maxmoe.data.index import Index, Scan
from maxmoe.errors import InputError

_STRIDE = 4096  # The index notes where every so many bytes of the text lie, with CRLF counted as one.
_BLOCK_BYTES = 1 << 20


def open_text(path: str) -> tuple[Any, bytes]:
    """The unpacked file after its byte order mark, and that mark."""
    stream = io.BufferedReader(files.Unpacking(path), 1 << 16)
    start = stream.peek(3)[:3]
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or 0 in start[:2]:
        stream.close()
        raise InputError(f"{path}, line 1: this looks like UTF-16, not UTF-8. Save the file as UTF-8.")
    return stream, stream.read(3 * (start == codecs.BOM_UTF8))


class TextFile(Documents):
    holds_ids, most_parts = False, 2**62

    def __init__(self, path: str, field: Field, directory: str) -> None:
        if field.kind != "text":
            raise InputError(f"{path} is plain text, and the config asks for records with {field.kind}.")
        self.name, self._path, unpacks = os.path.basename(path), path, bool(files.compression(path))
        self._index = Index(directory, path, "text", files.stamp(path), self._scan, unpacks)
        self.size, self.checksum = self._index.size, self._index.checksum
        self._readable = self._index.unpacked if unpacks else path

    def _scan(self, copy: Any) -> Scan:
        stream, mark = open_text(self._path)
        decoder = codecs.getincrementaldecoder("utf-8")()
        offsets: list[np.ndarray] = []
        size, stored, lines, checksum = 0, 0 if copy else len(mark), 1, 0
        with stream:
            while True:
                block = stream.read(_BLOCK_BYTES)
                block += stream.read(1) if block.endswith(b"\r") and stream.peek(1)[:1] == b"\n" else b""
                try:
                    decoder.decode(block, final=not block)
                except UnicodeDecodeError as error:
                    line = lines + error.object[: error.start].count(b"\n")
                    raise InputError(f"{self._path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
                if not block:
                    return Scan(size + bool(size), checksum, np.concatenate([*offsets, [stored]]))
                text, places = block.replace(b"\r\n", b"\n"), np.arange(-size % _STRIDE, len(block), _STRIDE)
                places = places[places < len(text)]
                if len(text) < len(block):
                    raw = np.frombuffer(block, np.uint8)
                    pairs = np.flatnonzero((raw[:-1] == 13) & (raw[1:] == 10))
                    places += np.searchsorted(pairs - np.arange(len(pairs)), places)
                offsets.append(stored + places)
                size, stored, lines = size + len(text), stored + len(block), lines + text.count(b"\n")
                checksum = zlib.crc32(text, checksum)
                if copy:
                    copy.write(block)

    @property
    def ends(self) -> np.ndarray:
        return np.array([self.size])

    def read(self, first: int, end: int) -> list[str]:
        return [self.read_range(0, 0, self.size).decode(errors="replace")]

    def read_range(self, document: int, start: int, end: int) -> bytes:
        offsets, first = self._index.table, start // _STRIDE
        bounds = int(offsets[first]), int(offsets[min(-(-end // _STRIDE), len(offsets) - 1)])
        stored = files.read_exactly(self._readable, *bounds)
        origin = first * _STRIDE
        return stored.replace(b"\r\n", b"\n")[start - origin : end - origin]

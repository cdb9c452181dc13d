"""Arrays of ids, from NumPy or Megatron. They hold their own special tokens, and get none added."""

import io
import os
import struct
import zlib
from typing import Any

import numpy as np

from maxmoe.data import files
from maxmoe.data.documents import Documents, Field
from maxmoe.data.index import Index, Scan
from maxmoe.errors import InputError

_IDS_AT_ONCE = 1 << 21
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, type, sequences, and bounds of documents.
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class _TokenArray(Documents):
    holds_ids, most_parts = True, 2**62
    dtype: np.dtype[Any]
    offset = 0

    def __init__(self, path: str, field: Field, directory: str, stamp: list[Any]) -> None:
        if field.kind == "messages":
            raise InputError(f"{path} holds ids, and use_sft needs records with messages.")
        self.name, self._path, self._field, self._bytes = os.path.basename(path), path, field, stamp[0]
        self._index = Index(directory, path, field.vocab_size, stamp, self._scan)
        self.size, self.checksum = self._index.size, self._index.checksum

    def lengths(self) -> np.ndarray:
        raise NotImplementedError

    def _scan(self, copy: Any) -> Scan:
        lengths = self.lengths()
        ends, count = np.cumsum(lengths + 1, dtype=np.int64), int(lengths.sum())
        if (needed := self.offset + count * self.dtype.itemsize) != self._bytes:
            raise InputError(f"{self._path} has {self._bytes:,} bytes, and its {count:,} ids need {needed:,}.")
        checksum = zlib.crc32(ends.tobytes())
        for start in range(0, count, _IDS_AT_ONCE):
            ids = self._ids(start, min(start + _IDS_AT_ONCE, count))
            try:
                checksum = zlib.crc32(self._field.checked_ids(ids).data, checksum)
            except ValueError as error:
                place = start + int(np.argmax((ids < 0) | (ids >= self._field.vocab_size)))
                document = np.searchsorted(np.cumsum(lengths), place, side="right") + 1
                raise InputError(
                    f"{self._path}, document {document}, at position {place} of the file: {error}."
                ) from None
        return Scan(int(ends[-1]) if count else 0, checksum, ends)

    def _ids(self, start: int, end: int) -> np.ndarray:
        bounds = (self.offset + place * self.dtype.itemsize for place in (start, end))
        return np.frombuffer(files.read_exactly(self._path, *bounds), self.dtype)

    def _start(self, document: int) -> int:
        return int(self.ends[document - 1]) - document if document else 0

    @property
    def ends(self) -> np.ndarray:
        return self._index.table

    def read(self, first: int, end: int) -> list[np.ndarray]:
        starts = self.ends[first : end - 1] - np.arange(first + 1, end) - self._start(first)
        return np.split(self._ids(self._start(first), self._start(end)), starts)

    def read_range(self, document: int, start: int, end: int) -> np.ndarray:
        return self._ids(self._start(document) + start, min(self._start(document) + end, self._start(document + 1)))


class NumpyFile(_TokenArray):
    """One axis is one document. With two, each row is one."""

    def __init__(self, path: str, field: Field, directory: str) -> None:
        start, npy = io.BytesIO(files.read_bytes(path, 0, 1 << 14)), np.lib.format
        try:
            read_header = npy.read_array_header_1_0 if npy.read_magic(start) == (1, 0) else npy.read_array_header_2_0
            self._shape, is_column_major, self.dtype = read_header(start)
        except ValueError as error:
            raise InputError(f"{path} is not a NumPy array: {error}.") from None
        if self.dtype.kind not in "iu" or len(self._shape) not in (1, 2) or is_column_major:
            found = f"{self.dtype} {list(self._shape)}{' in Fortran order' * is_column_major}"
            raise InputError(f"{path} must hold integers on one or two axes, in C order, not {found}.")
        self.offset = start.tell()
        super().__init__(path, field, directory, files.stamp(path))

    def lengths(self) -> np.ndarray:
        return np.full(self._shape[:-1] or 1, self._shape[-1], np.int64)


class MegatronFile(_TokenArray):
    def __init__(self, path: str, field: Field, directory: str) -> None:
        self._table = path[:-3] + ("IDX" if path.endswith("BIN") else "idx")
        header = files.read_bytes(self._table, 0, _MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size)
        magic, version, code, self._sequences, self._bounds = _MEGATRON_HEADER.unpack(header)
        table_stamp, needed = files.stamp(self._table), _MEGATRON_HEADER.size + 12 * self._sequences + 8 * self._bounds
        if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES or table_stamp[0] < needed:
            raise InputError(f"{self._table} is not a whole Megatron index of integer ids, in version 1.")
        self.dtype = np.dtype(_MEGATRON_TYPES[code])
        super().__init__(path, field, directory, files.stamp(path) + table_stamp)

    def lengths(self) -> np.ndarray:
        """A document can be several sequences, such as its sentences."""
        count, start = self._sequences, _MEGATRON_HEADER.size
        table = files.read_exactly(self._table, start, start + 12 * count + 8 * self._bounds)
        sizes, pointers = np.frombuffer(table, "<i4", count), np.frombuffer(table, "<i8", count, 4 * count)
        starts = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
        bounds = np.union1d([0, count], np.frombuffer(table, "<i8", self._bounds, 12 * count))
        if (
            np.any(sizes < 0)
            or np.any(pointers != starts[:-1] * self.dtype.itemsize)
            or bounds[0] < 0
            or bounds[-1] > count
        ):
            raise InputError(f"{self._table} is damaged: its sequences do not follow one another.")
        return np.diff(starts[bounds])

"""Arrays of ids, from NumPy, Megatron or nanoGPT. They hold their own special tokens, and get none added."""

import io
import logging
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from maxmoe.config.groups.data import DataSettings
from maxmoe.data.formats.base import DataFile
from maxmoe.data.records.documents import Field
from maxmoe.data.sources import files
from maxmoe.io import paths
from maxmoe.io.errors import InputError

logger = logging.getLogger(__name__)

_IDS_AT_ONCE = 1 << 21
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # It holds a magic, a version, a type, and counts of sequences and bounds.
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# The shards of llm.c and modded-nanogpt start with 256 int32, of which the first tells the type.
_LLM_C_TYPES = {20240520: "<u2", 20240801: "<u4"}
_LLM_C_HEADER_BYTES = 1024


class Layout(NamedTuple):
    """The type of a file's ids, and where they start."""

    dtype: np.dtype[Any]
    offset: int  # The ids start after this many bytes.


class TokenFile(DataFile):
    """A file of stored ids, any range of which can be read where it lies."""

    holds = "ids"
    kinds = ("text", "ids")

    def layout(self) -> Layout:
        """Returns the type of the ids, and where they start."""
        raise NotImplementedError

    def lengths(self) -> np.ndarray:
        """Returns the number of ids in each document."""
        raise NotImplementedError

    def read(self, layout: Layout, starts: Sequence[int], ends: Sequence[int]) -> np.ndarray:
        """Joins these ranges of ids. The result is shorter if the file has become so."""
        size = layout.dtype.itemsize
        content = files.read_ranges(self.path, *([layout.offset + x * size for x in side] for side in (starts, ends)))
        return np.frombuffer(content, layout.dtype, len(content) // size)

    def checked_blocks(self, lengths: np.ndarray, advance: files.Advance) -> Iterator[np.ndarray]:
        """Yields all ids in blocks. It raises InputError for a wrong file size, or an id out of range."""
        layout = self.layout()
        count = int(lengths.sum())
        if (needed := layout.offset + count * layout.dtype.itemsize) != self.stamp.size:
            raise InputError(f"{self.path} has {self.stamp.size:,} bytes, and its {count:,} ids need {needed:,}.")
        for start in range(0, count, _IDS_AT_ONCE):
            ids = self.read(layout, [start], [min(start + _IDS_AT_ONCE, count)])
            advance(ids.nbytes)
            try:
                yield self.field.checked_ids(ids)
            except ValueError as error:
                place = start + int(np.argmax((ids < 0) | (ids >= self.field.vocab_size)))
                document = np.searchsorted(np.cumsum(lengths), place, side="right") + 1
                where = f"{self.path}, document {document}, at position {place} of the file"
                raise InputError(f"{where}: {error}.{self.advice()}") from None

    def advice(self) -> str:
        """Returns a sentence on what else may put an id out of range."""
        return ""


class NumpyFile(TokenFile):
    """A .npy file. With one axis or one column it is one document, and otherwise each row is."""

    def _header(self) -> tuple[tuple[int, ...], Layout]:
        start = io.BytesIO(files.read_ranges(self.path, [0], [1 << 14]))
        npy = np.lib.format
        try:
            read_header = npy.read_array_header_1_0 if npy.read_magic(start) == (1, 0) else npy.read_array_header_2_0
            shape, is_column_major, dtype = read_header(start)
        except ValueError as error:
            raise InputError(f"{self.path} is not a NumPy array: {error}.") from None
        if dtype.kind not in "iu" or len(shape) not in (1, 2) or is_column_major:
            found = f"{dtype} {list(shape)}{' in Fortran order' * is_column_major}"
            raise InputError(f"{self.path} must hold integers on one or two axes, in C order, not {found}.")
        return shape[:1] if shape[1:] == (1,) else shape, Layout(dtype, start.tell())

    def layout(self) -> Layout:
        return self._header()[1]

    def lengths(self) -> np.ndarray:
        shape = self._header()[0]
        return np.full(shape[:-1] or 1, shape[-1], np.int64)


def binary_file(path: str, field: Field, settings: DataSettings) -> TokenFile:
    """Opens a .bin file, which is Megatron's if an .idx lies beside it."""
    return (MegatronFile if paths.exists(_table_path(path)) else RawFile)(path, field, settings)


def _table_path(path: str) -> str:
    return path[:-3] + ("IDX" if path.endswith("BIN") else "idx")


class MegatronFile(TokenFile):
    """Megatron's .bin file, whose .idx file says where documents end."""

    def current_stamp(self) -> files.Stamp:
        of_ids = files.stamp(self.path)
        return files.Stamp(of_ids.size, f"{of_ids.version} {files.stamp(_table_path(self.path))}")

    def _header(self) -> tuple[Layout, int, int]:
        table = _table_path(self.path)
        header = files.read_ranges(table, [0], [_MEGATRON_HEADER.size]).ljust(_MEGATRON_HEADER.size)
        magic, version, code, sequences, bounds = _MEGATRON_HEADER.unpack(header)
        is_whole = files.stamp(table).size >= _MEGATRON_HEADER.size + 12 * sequences + 8 * bounds
        if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES or not is_whole:
            raise InputError(f"{table} is not a whole Megatron index of integer ids, in version 1.")
        return Layout(np.dtype(_MEGATRON_TYPES[code]), 0), sequences, bounds

    def layout(self) -> Layout:
        return self._header()[0]

    def lengths(self) -> np.ndarray:
        """Returns the number of ids in each document, which may be several sequences, such as its sentences."""
        layout, count, bound_count = self._header()
        table = paths.read_bytes(_table_path(self.path), _MEGATRON_HEADER.size)
        sizes = np.frombuffer(table, "<i4", count)
        pointers = np.frombuffer(table, "<i8", count, 4 * count)
        starts = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
        bounds = np.union1d([0, count], np.frombuffer(table, "<i8", bound_count, 12 * count))
        are_adjacent = np.all(sizes >= 0) and np.all(pointers == starts[:-1] * layout.dtype.itemsize)
        if not are_adjacent or bounds[0] < 0 or bounds[-1] > count:
            raise InputError(f"{_table_path(self.path)} is damaged: its sequences do not follow one another.")
        return np.diff(starts[bounds])


class RawFile(TokenFile):
    """A file of nothing but ids, such as nanoGPT's train.bin. It is one document."""

    def __init__(self, path: str, field: Field, settings: DataSettings) -> None:
        super().__init__(path, field, settings)
        self._token_dtype = settings.data.token_dtype

    @property
    def identity(self) -> list[Any]:
        return [*super().identity, self._token_dtype]

    def layout(self) -> Layout:
        start = files.read_ranges(self.path, [0], [1 << 14])
        if dtype := _LLM_C_TYPES.get(int.from_bytes(start[:4], "little")):
            return Layout(np.dtype(dtype), _LLM_C_HEADER_BYTES)
        if self._token_dtype:
            return Layout(np.dtype(self._token_dtype), 0)
        # Read as uint16, a file of uint32 has a tiny number in every second place, which no real text has.
        upper_halves = np.frombuffer(start, "<u2", len(start) // 2)[1::2]
        is_wide = self.stamp.size % 4 == 0 and np.all(upper_halves <= (self.field.vocab_size - 1) >> 16)
        return Layout(np.dtype("<u4" if is_wide else "<u2"), 0)

    def lengths(self) -> np.ndarray:
        layout = self.layout()
        logger.info("%s has no .idx beside it, so it is one document of %s ids.", self.path, layout.dtype.name)
        return np.array([(self.stamp.size - layout.offset) // layout.dtype.itemsize])

    def advice(self) -> str:
        return " If its ids have another type, set token_dtype."

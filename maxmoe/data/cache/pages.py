"""A long array on a disk or in a bucket, of which any part can be read and checked without reading the rest.

It is stored in pages of 512 bytes. The last 8 bytes of a page are a checksum of the others, of the page's number and of
the array's own seed. The pages fill files of 64 MiB, so that each is one write, and cheap to repeat.
"""

import functools
import os
import tempfile
import threading
from collections import Counter
from typing import Any, Protocol

import numpy as np

from maxmoe.data.order.shuffling import scrambled
from maxmoe.data.sources import files
from maxmoe.io import paths
from maxmoe.io.faults import Missing

_PAGE_WORDS = 64
_PAGE_BYTES = 512
_PAYLOAD_BYTES = 504
_PAGES_IN_A_FILE = 1 << 17
_PAGES_WORTH_A_REQUEST = 128  # Copying these takes about as long as one of many concurrent requests.
_FACTORS = scrambled(np.arange(1, _PAGE_WORDS, dtype=np.uint64)) | np.uint64(1)
WRITING_ADVICE = "Set data_index_directory to a folder that can be written."


class Damaged(Exception):
    """The error for stored pages that are gone, or are not what was written."""


class StoredArray(Protocol):
    """A one-dimensional array from which many ranges are read at once."""

    def read(self, starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns an array that holds each of these ranges, and the place in it at which each starts."""


class MemoryArray:
    """A `StoredArray` in memory, for data that is too small to be worth an index on disk."""

    def __init__(self, dtype: Any) -> None:
        self._parts = [np.zeros(0, dtype)]

    def append(self, values: np.ndarray) -> None:
        self._parts.append(values.astype(self._parts[0].dtype, copy=False))

    def finish(self) -> None:
        self._parts = [np.concatenate(self._parts)]

    def read(self, starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._parts[0], starts


class PagedArray:
    """A `StoredArray` in the files `stem`.0, `stem`.1 and so on. It is written by `append`, and then `finish`.

    `read` raises Damaged for a page that fails its checksum. With `is_read_often`, a file in a bucket is copied to a
    local disk once the requests for its pages cost as much as a copy. So the first reads take no longer for a longer
    array. `length` is that of an array which has been written before.
    """

    def __init__(self, stem: str, dtype: Any, seed: int, is_read_often: bool = False, length: int = 0) -> None:
        self._stem = stem
        self._dtype = np.dtype(dtype)
        self._seed = np.uint64(seed)
        self._per_page = _PAYLOAD_BYTES // self._dtype.itemsize
        self._page_count = -(-length // self._per_page)
        self._part_of_a_page = np.zeros(0, dtype)
        self._unwritten: list[np.ndarray] = []
        self._is_copied = is_read_often and paths.is_remote(stem)
        self._copies: dict[int, str] = {}
        self._requests = Counter[int]()
        self._copying = threading.Lock()

    def append(self, values: np.ndarray) -> None:
        values = np.concatenate([self._part_of_a_page, values], dtype=self._dtype, casting="unsafe")
        count = len(values) // self._per_page
        payload, self._part_of_a_page = np.split(values, [count * self._per_page])
        pages = np.empty((count, _PAGE_WORDS), "<u8")
        pages[:, :-1] = payload.view("<u8").reshape(count, _PAGE_WORDS - 1)
        pages[:, -1] = self._checksums(pages, np.arange(self._page_count, self._page_count + count))
        while len(pages):
            fitting, pages = np.split(pages, [_PAGES_IN_A_FILE - self._page_count % _PAGES_IN_A_FILE])
            self._unwritten.append(fitting)
            self._page_count += len(fitting)
            if self._page_count % _PAGES_IN_A_FILE == 0:
                self._write()

    def finish(self) -> None:
        self.append(np.zeros(-len(self._part_of_a_page) % self._per_page, self._dtype))
        if self._unwritten:
            self._write()

    def _write(self) -> None:
        number = (self._page_count - 1) // _PAGES_IN_A_FILE
        paths.write_with(f"{self._stem}.{number}", lambda file: file.writelines(self._unwritten), WRITING_ADVICE)
        self._unwritten = []

    def _checksums(self, pages: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        return pages[:, :-1] @ _FACTORS + scrambled(numbers.astype(np.uint64) + self._seed)

    def read(self, starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        first_pages = starts // self._per_page
        page_counts = (starts + counts - 1) // self._per_page - first_pages + 1
        numbers = np.sort(joined_ranges(first_pages, page_counts))
        numbers = numbers[np.diff(numbers, prepend=-1) > 0]
        file_numbers = numbers // _PAGES_IN_A_FILE
        content = b"".join(map(self._read_pages, np.split(numbers, np.flatnonzero(np.diff(file_numbers)) + 1)))
        if len(content) != len(numbers) * _PAGE_BYTES:
            raise Damaged(f"{self._stem} is cut short")
        pages = np.frombuffer(content, "<u8").reshape(-1, _PAGE_WORDS)
        if not np.array_equal(pages[:, -1], self._checksums(pages, numbers)):
            raise Damaged(f"{self._stem} is not as it was written")
        values = pages[:, :-1].ravel().view(self._dtype)
        return values, numbers.searchsorted(first_pages) * self._per_page + starts % self._per_page

    def _read_pages(self, numbers: np.ndarray) -> bytes:
        """Reads pages that lie in one file, with one request for each run of neighbours."""
        offsets = numbers % _PAGES_IN_A_FILE * _PAGE_BYTES
        is_gap = np.diff(numbers) > 1
        starts = offsets[np.append(True, is_gap)]
        ends = offsets[np.append(is_gap, True)] + _PAGE_BYTES
        try:
            path = self._readable(int(numbers[0]) // _PAGES_IN_A_FILE, len(starts))
            return files.read_ranges(path, starts.tolist(), ends.tolist())
        except Missing:
            raise Damaged(f"{self._stem} is gone") from None

    def _readable(self, number: int, requests: int) -> str:
        """Returns the path at which to make this many requests of one file, which may be that of its local copy."""
        path = f"{self._stem}.{number}"
        if not self._is_copied:
            return path
        pages = min(self._page_count - number * _PAGES_IN_A_FILE, _PAGES_IN_A_FILE)
        with self._copying:
            self._requests[number] += requests
            if number not in self._copies and self._requests[number] * _PAGES_WORTH_A_REQUEST >= pages:
                copy = os.path.join(_scratch().name, os.path.basename(path))
                paths.write_bytes(copy, paths.read_bytes(path), "Set TMPDIR.")
                self._copies[number] = copy
            return self._copies.get(number, path)


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="maxmoe-index-")


def joined_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns start, start + 1 and so on for each range, one range after another."""
    places_of_ranges = np.cumsum(counts) - counts
    return np.repeat(starts - places_of_ranges, counts) + np.arange(counts.sum())

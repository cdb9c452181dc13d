"""Reads the bytes of data files, local or in a bucket, under the rule of `maxmoe.io.faults`."""

import gzip
import importlib
import io
import os
import re
import sys
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from maxmoe.io import paths
from maxmoe.io.errors import InputError, first_line, require
from maxmoe.io.faults import attempt

_COMPRESSED_EXTENSIONS = (".gz", ".gzip", ".zst", ".zstd")
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_SHARD_SUFFIX = re.compile(r"-\d+-of-\d+$")  # It matches the end of c4.array_record-00000-of-01024.
_LOCAL_BLOCK_BYTES = 1 << 20
_REMOTE_BLOCK_BYTES = 16 << 20

# It is told the number of bytes after each read, for a progress bar.
Advance = Callable[[int], None]


class Stamp(NamedTuple):
    """A file's size and version, which show whether it has changed."""

    size: int
    version: Any  # It changes whenever the file is written.


def without_compression(path: str) -> str:
    stem, last = os.path.splitext(path)
    return stem if last.lower() in _COMPRESSED_EXTENSIONS else path


def extension(path: str) -> str:
    """Returns the extension in lower case, apart from any for compression."""
    return os.path.splitext(without_compression(_SHARD_SUFFIX.sub("", path.lower())))[1]


def stamp(path: str) -> Stamp:
    def look() -> Stamp:
        if paths.is_remote(path):
            info = paths.bucket().info(path)
            return Stamp(info["size"], info.get("generation"))
        status = os.stat(path)
        return Stamp(status.st_size, status.st_mtime_ns)

    return attempt(f"read {path}", look)


def read_ranges(path: str, starts: Sequence[int], ends: Sequence[int]) -> bytes:
    """Reads several ranges of one file and joins them. The result is shorter if the file ends before one does."""

    def read() -> bytes:
        if not paths.is_remote(path):
            with open(path, "rb", buffering=0) as file:
                descriptor = file.fileno()
                return b"".join([os.pread(descriptor, end - start, start) for start, end in zip(starts, ends)])  # noqa: B905
        answers = paths.bucket().cat_ranges([path] * len(starts), starts, ends, on_error="return")
        for answer in answers:
            if getattr(answer, "code", None) == 416:  # The range starts past the end of the object.
                return b""
            if isinstance(answer, BaseException):
                raise answer
        return b"".join(answers)

    return attempt(f"read {path}", read)


class _Blocks(io.RawIOBase):
    """A raw file whose every read is a separate request. So a failed read is retried, and never looks like damage."""

    def __init__(self, path: str, advance: Advance) -> None:
        self._path = path
        self._size = stamp(path).size
        self._place = 0
        self._advance = advance

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._place, os.SEEK_END: self._size}[whence]
        return self._place

    def readinto(self, buffer: Any) -> int:
        end = min(self._place + min(len(buffer), _REMOTE_BLOCK_BYTES), self._size)
        block = read_ranges(self._path, [self._place], [end]) if self._place < end else b""
        buffer[: len(block)] = block
        self._place += len(block)
        self._advance(len(block))
        return len(block)


def open_file(path: str, advance: Advance) -> io.BufferedReader:
    """Opens a file to read its bytes as they are stored."""
    block_bytes = _REMOTE_BLOCK_BYTES if paths.is_remote(path) else _LOCAL_BLOCK_BYTES
    return io.BufferedReader(_Blocks(path, advance), block_bytes)


class _Unpacking(io.RawIOBase):
    """A decompressing stream. The file beneath retries failed reads, so any error here means damaged content."""

    def __init__(self, path: str, stream: Any, errors: tuple[type[Exception], ...]) -> None:
        self._path = path
        self._stream = stream
        self._errors = errors

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self._stream.readinto(buffer)
        except self._errors as error:
            raise InputError(f"{self._path} is damaged or cut short: {first_line(error)}.") from None


def open_unpacked(path: str, advance: Advance) -> io.BufferedReader:
    """Opens a file, and decompresses it if its first bytes say so. Downloads often have the wrong extension."""
    file = open_file(path, advance)
    start = file.peek(4)
    if start.startswith(_GZIP_MAGIC):
        unpacking = _Unpacking(path, gzip.GzipFile(fileobj=file), (gzip.BadGzipFile, EOFError, zlib.error))
    elif start.startswith(_ZSTD_MAGIC):
        require(_ZSTD, path, extra="data")
        zstd = importlib.import_module(_ZSTD)
        stream = zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})
        unpacking = _Unpacking(path, stream, (zstd.ZstdError, EOFError))
    else:
        return file
    return io.BufferedReader(unpacking, _LOCAL_BLOCK_BYTES)

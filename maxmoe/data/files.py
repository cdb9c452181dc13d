"""Data files, local or in a bucket: finding them, and reading their bytes."""

import contextlib
import glob
import gzip
import importlib
import io
import os
import re
import sys
import zlib
from collections.abc import Iterator
from typing import Any

from maxmoe.errors import InputError, first_line, reason_of, require
from maxmoe.paths import as_path, bucket_faults, is_remote

_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_SHARD_SUFFIX = re.compile(r"-\d+-of-\d+$")  # As in c4.array_record-00000-of-01024.


def extension(path: str) -> str:
    """Less any for compression."""
    stem, last = os.path.splitext(_SHARD_SUFFIX.sub("", path.lower()))
    return os.path.splitext(stem)[1] if last in _COMPRESSIONS else last


def parse_mixture(key: str, text: str) -> list[tuple[str, float]]:
    """Each part's pattern and weight."""
    if os.path.exists(os.path.expanduser(text)):
        return [(text, 1.0)]
    parts, mixture = [part.strip() for part in text.split(";") if part.strip()], []
    for part in parts:
        pattern, _, number = part.rpartition(",")
        try:
            weight = float(number) if pattern else None
        except ValueError:
            weight = None
        if (weight is None and len(parts) > 1) or (weight is not None and not 0 < weight < float("inf")):
            raise InputError(f"{key}: {part} needs a weight above 0, as in a*.parquet,0.3;b*.parquet,0.7.")
        mixture.append((part, 1.0) if weight is None else (pattern.strip(), weight))
    if not mixture:
        raise InputError(f"dataset_type=grain needs {key}.")
    return mixture


def find_files(key: str, pattern: str) -> list[str]:
    """A Megatron pair is named by its .bin, by its .idx or by their common stem."""
    found = _matches(pattern) or _matches(f"{pattern}.bin")
    files = sorted({re.sub(r"\.idx$", ".bin", re.sub(r"\.IDX$", ".BIN", path)) for path in found})
    if not files:
        raise InputError(f"{key}={pattern} matches no file.")
    return files


def _matches(pattern: str) -> list[str]:
    if is_remote(pattern):
        return _remote_matches(os.fspath(as_path(pattern)))
    expanded, paths = os.path.expanduser(pattern), []
    for match in [expanded] if os.path.exists(expanded) else glob.glob(expanded, recursive=True):
        paths += glob.glob(os.path.join(glob.escape(match), "**"), recursive=True) if os.path.isdir(match) else [match]
    return [path for path in paths if not os.path.isdir(path) and os.path.basename(path) != "_SUCCESS"]


def _bucket() -> Any:
    import fsspec

    return fsspec.filesystem("gcs")


def _remote_matches(pattern: str) -> list[str]:
    with reading(pattern):
        found = [
            path
            for match in (_bucket().glob(pattern) if glob.has_magic(pattern) else [pattern])
            for path in _bucket().find(match)
        ]
    # As on a local disk, a hidden file or folder counts only where the pattern spells out its dot.
    inside = pattern.removeprefix("gs://")
    last_fixed = len(re.split(r"[*?[]", inside)[0]) - 1  # The place just before the first wildcard.
    kept = (path for path in found if "/." not in path[last_fixed:] or "/." in inside[last_fixed:])
    return [f"gs://{path}" for path in kept if not path.endswith(("/", "/_SUCCESS"))]


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    try:
        with bucket_faults(path):
            yield
    except OSError as error:
        if error.filename not in (None, path):  # It is about another file, such as one that is being written.
            raise
        raise InputError(f"Cannot read {path}: {reason_of(error)}.") from None


def stamp(path: str) -> list[Any]:
    """Its size, and something that changes when it is written."""
    with reading(path):
        if is_remote(path):
            _bucket().invalidate_cache(path)
            info = _bucket().info(path)
            return [info["size"], info.get("generation")]
        status = os.stat(path)
    return [status.st_size, status.st_mtime_ns]


def read_bytes(path: str, start: int, end: int) -> bytes:
    if start >= end:
        return b""
    with reading(path):
        if is_remote(path):
            return _bucket().cat_file(path, start, end)
        with open(path, "rb") as file:
            file.seek(start)
            return file.read(end - start)


def read_exactly(path: str, start: int, end: int) -> bytes:
    content = read_bytes(path, start, end)
    if len(content) < end - start:
        raise InputError(f"{path} has become shorter since this run started.")
    return content


def open_file(path: str) -> Any:
    with reading(path):
        return _bucket().open(path, "rb") if is_remote(path) else open(path, "rb")


def compression(path: str) -> str:
    """By content, since downloads often keep or lose the extension wrongly."""
    start = read_bytes(path, 0, 4)
    return next((name for magic, name in _MAGIC.items() if start.startswith(magic)), "")


class Unpacking(io.RawIOBase):
    """A file's content, decompressed if need be. A fault in reading it is an InputError."""

    def __init__(self, path: str) -> None:
        self._path, kind = path, compression(path)
        self._faults: tuple[type[Exception], ...] = (OSError, EOFError, zlib.error)
        self._file = self._stream = open_file(path)
        if kind == "gzip":
            self._stream = gzip.GzipFile(fileobj=self._file)
        elif kind == "zstd":
            require(_ZSTD, path, extra="data")
            zstd = importlib.import_module(_ZSTD)
            self._stream = zstd.open(self._file, options={zstd.DecompressionParameter.window_log_max: 31})
            self._faults += (zstd.ZstdError,)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self._stream.readinto(buffer)
        except self._faults as error:
            raise InputError(f"{self._path} is damaged or cut short: {first_line(error)}.") from None

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()

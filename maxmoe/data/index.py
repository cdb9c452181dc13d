"""The one-off pass over a file, which checks every record and notes where each lies, and the keeping of its result."""

import contextlib
import functools
import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from maxmoe.errors import InputError, reason_of
from maxmoe.paths import as_path, is_remote, written_whole

logger = logging.getLogger(__name__)

_VERSION = 1
_SMALL_BYTES, _LARGE_BYTES = 64 << 10, 32 << 20


class Scan(NamedTuple):
    size: int
    checksum: int
    table: np.ndarray  # int64, with whatever the format needs to find a place again.


class Index:
    """`stamp` starts with the file's size, and changes with its content. `scan` gets a file to write an unpacked copy
    to, if `unpacks`: that is the only way to read the middle of a compressed file without all that precedes it."""

    def __init__(
        self,
        directory: str,
        name: str,
        reading: Any,
        stamp: list[Any],
        scan: Callable[[Any], Scan],
        unpacks: bool = False,
    ) -> None:
        self._table: np.ndarray | None = None
        if not unpacks and (not directory or stamp[0] < _SMALL_BYTES):
            self.size, self.checksum, self._table = scan(None)
            return
        identity = json.dumps([_VERSION, os.fspath(as_path(name)), reading])
        stem = (
            as_path(directory) / f"{os.path.basename(name)[:80]}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
        )
        summary, self._table_path, unpacked = (stem.with_name(stem.name + end) for end in (".json", ".npy", ".data"))
        self.unpacked, parts = os.fspath(unpacked), [self._table_path, unpacked][: 1 + unpacks]
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            kept = json.loads(summary.read_bytes())
            if kept["stamp"] == stamp and kept["bytes"] == [part.stat().length for part in parts]:
                self.size, self.checksum = kept["size"], kept["checksum"]
                return
        if stamp[0] > _LARGE_BYTES:
            logger.info("%s %s, once, into %s", "Unpacking" if unpacks else "Indexing", name, directory)
        try:
            stem.parent.mkdir(parents=True, exist_ok=True)
            with written_whole(unpacked) if unpacks else contextlib.nullcontext() as copy:
                self.size, self.checksum, table = scan(copy)
            with written_whole(self._table_path) as file:
                np.save(file, table)
            kept = {
                "stamp": stamp,
                "size": self.size,
                "checksum": self.checksum,
                "bytes": [x.stat().length for x in parts],
            }
            with written_whole(summary) as file:
                file.write(json.dumps(kept).encode())
        except OSError as error:
            reason = reason_of(error)
            raise InputError(
                f"Cannot write the index of {name} to {directory}: {reason}. Set data_index_directory."
            ) from None

    @property
    def table(self) -> np.ndarray:
        return _mapped(self) if self._table is None else self._table

    @functools.cached_property
    def local_table(self) -> str:
        if not is_remote(self._table_path):
            return os.fspath(self._table_path)
        with (
            self._table_path.open("rb") as remote,
            tempfile.NamedTemporaryFile(dir=_scratch().name, delete=False) as local,
        ):
            shutil.copyfileobj(remote, local)
        return local.name


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="maxmoe-index-")


@functools.lru_cache(maxsize=64)  # Each holds a file open.
def _mapped(index: Index) -> np.ndarray:
    return np.load(index.local_table, mmap_mode="r").view(np.ndarray)

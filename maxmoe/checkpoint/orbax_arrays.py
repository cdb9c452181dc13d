"""Reads parts of the arrays that Orbax wrote.

Orbax's own restore takes whole arrays, and makes hosts wait for one another, so that one host's damaged file would
hang the rest. TensorStore, which it writes through, does neither.
"""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import tensorstore as ts
from etils import epath

from maxmoe.errors import InputError, RunError, first_line

_PASSING_CODES = (
    "UNAVAILABLE",
    "DEADLINE_EXCEEDED",
    "RESOURCE_EXHAUSTED",
    "PERMISSION_DENIED",
    "UNAUTHENTICATED",
    "ABORTED",
)


class Damaged(InputError):
    pass


def may_pass(error: Exception) -> bool:
    """Whether a read failed for the sake of the machine or the network, and not of the file's content."""
    if isinstance(error, OSError):
        return not isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError)
    return str(error).startswith(_PASSING_CODES)


class OrbaxArrays:
    def __init__(self, folder: epath.Path, use_ocdbt: bool = True, use_zarr3: bool = True) -> None:
        self._folder, self._use_ocdbt, self._driver = folder, use_ocdbt, "zarr3" if use_zarr3 else "zarr"
        self._context = ts.Context({"cache_pool#index": {"total_bytes_limit": 32 << 20}})
        self.open = functools.cache(self._open)  # Export reads one array in many parts.

    def _open(self, name: str) -> Any:
        """`name` is the array's path in the tree, joined by dots."""
        folder = f"{os.fspath(self._folder)}/{'' if self._use_ocdbt else name + '/'}"
        store: Any = {"driver": "file", "path": folder}
        if folder.startswith("gs://"):
            bucket, _, path = folder.removeprefix("gs://").partition("/")
            store = {"driver": "gcs", "bucket": bucket, "path": path}
        if self._use_ocdbt:
            store = {"driver": "ocdbt", "base": store, "path": name, "cache_pool": "cache_pool#index"}
        spec = {
            "driver": self._driver,
            "kvstore": store,
            "recheck_cached_data": False,
            "recheck_cached_metadata": False,
            "fill_missing_data_reads": False,  # Otherwise a lost chunk would read as zeros.
        }
        with self.reading(name):
            return ts.open(spec, read=True, context=self._context).result()

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError) as error:
            raise (RunError if may_pass(error) else Damaged)(
                f"Cannot read {name} in {self._folder}: {first_line(error)}"
            ) from None

"""Reads parts of the arrays that Orbax wrote.

Orbax's own restore takes whole arrays, and makes hosts wait for one another, so that one host's damaged file would
hang the rest. TensorStore, which it writes through, does neither.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import tensorstore as ts
from etils import epath

from maxmoe.io.errors import InputError, first_line
from maxmoe.io.faults import Missing, attempt
from maxmoe.io.paths import is_remote

T = TypeVar("T")


class Damaged(InputError):
    """The error for a checkpoint whose files were read, and are not what was saved."""


class OrbaxArrays:
    """The arrays in one folder that Orbax wrote, each opened when it is first asked for."""

    def __init__(self, folder: epath.Path, use_ocdbt: bool = True, use_zarr3: bool = True) -> None:
        self._folder = folder
        self._use_ocdbt = use_ocdbt
        self._driver = "zarr3" if use_zarr3 else "zarr"
        # TensorStore would repeat a request for a quarter of an hour, and `attempt` decides how long to go on.
        few_retries = {"max_retries": 2, "initial_delay": "0.1s", "max_delay": "1s"}
        self._context = ts.Context(
            {"cache_pool#index": {"total_bytes_limit": 32 << 20}, "gcs_request_retries": few_retries}
        )
        self.open = functools.cache(self._open)  # Export reads one array in many parts.

    def _open(self, name: str) -> Any:
        """Opens the array whose path in the tree, joined by dots, is `name`."""
        return self.read(name, lambda: ts.open(self._spec(name), read=True, context=self._context).result())

    def _spec(self, name: str) -> dict[str, Any]:
        folder = f"{os.fspath(self._folder)}/{'' if self._use_ocdbt else name + '/'}"
        store = _bucket_store(folder) if is_remote(folder) else {"driver": "file", "path": folder}
        if self._use_ocdbt:
            store = {"driver": "ocdbt", "base": store, "path": name, "cache_pool": "cache_pool#index"}
        return {
            "driver": self._driver,
            "kvstore": store,
            "recheck_cached_data": False,
            "recheck_cached_metadata": False,
            "fill_missing_data_reads": False,  # Otherwise a lost chunk would read as zeros.
        }

    def read(self, name: str, action: Callable[[], T]) -> T:
        """Runs a read of the array `name`. An error that is neither a refusal nor transient means damage."""
        what = f"read {name} in {self._folder}"
        try:
            return attempt(what, action)
        except Missing as error:
            raise Damaged(str(error)) from None
        except InputError:
            raise
        except ValueError as error:
            raise Damaged(f"Cannot {what}: {first_line(error)}") from None


def _bucket_store(folder: str) -> dict[str, Any]:
    """Gives the driver that Orbax writes this bucket with, since a zonal one can be reached only through gRPC."""
    from orbax.checkpoint._src.path import gcs_utils  # It is slow to import.

    return gcs_utils.get_kvstore_for_gcs(folder)

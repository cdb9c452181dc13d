"""Sets up gcsfs, for our own requests and for those that Orbax makes through etils."""

import functools
import io
import logging
import sys
from typing import Any

_REQUEST_SECONDS = 60  # A request carries at most one block of a file, so one that takes longer has hung.


@functools.cache
def configure() -> None:
    """Sets gcsfs's timeout, turns off its cache of listings, and patches two of its faults."""
    import fsspec
    from gcsfs.core import GCSFile, GCSFileSystem

    settings = fsspec.config.conf.setdefault("gcs", {})
    settings.setdefault("requests_timeout", _REQUEST_SECONDS)
    # A remembered listing would hide what another host or job has written since.
    settings.setdefault("use_listings_cache", False)
    # It logs a traceback for each error that it then raises, and we report those in one line.
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)
    GCSFileSystem._isdir = _is_folder
    if (3, 12) <= sys.version_info < (3, 12, 7):
        GCSFile._upload_chunk = functools.partialmethod(_upload_from_a_copy, GCSFile._upload_chunk)


async def _is_folder(client: Any, path: str) -> bool:
    """Replaces gcsfs's `_isdir`, which answers "no" to a failed request. Orbax would act on that answer."""
    try:
        return (await client._info(path))["type"] == "directory"
    except FileNotFoundError:
        return False


class _CopyingBuffer(io.BytesIO):
    """A buffer whose views are of a copy."""

    def getbuffer(self) -> memoryview:
        return memoryview(self.getvalue())


def _upload_from_a_copy(file: Any, upload_chunk: Any, final: bool = False) -> Any:
    """Uploads a chunk without taking a view of the file's buffer.

    A failed upload leaves that view in a traceback, and early releases of Python 3.12 crash when they collect it.
    """
    file.buffer = _CopyingBuffer(file.buffer.getvalue())
    file.buffer.seek(0, io.SEEK_END)
    return upload_chunk(file, final)

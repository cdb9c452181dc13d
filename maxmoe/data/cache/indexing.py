"""Makes the indexes that are missing, with the work shared among hosts and threads, and shows how far it is."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from maxmoe.config.schema import Config
from maxmoe.data.cache.index import LARGE_FILE_BYTES, Index
from maxmoe.data.formats.base import DataFile
from maxmoe.data.sources import files
from maxmoe.io import paths

logger = logging.getLogger(__name__)

REMOTE_THREADS = 32
_BUNDLE_FILES, _BUNDLE_BYTES = 1024, 32 << 20
_ANNOUNCED_BYTES = 1 << 20
_LOG_SECONDS = 30


class Hosts(NamedTuple):
    """The hosts that open the same data at the same time."""

    number: int = 0  # This is our own.
    total: int = 1
    # It runs an action, waits for all other hosts to run theirs, and fails on all if it has failed on one.
    together: Callable[[Callable[[], None]], None] = lambda action: action()


ALONE = Hosts()


def index_directory(config: Config) -> str:
    return config.data.data_index_directory or os.path.join(config.run.base_output_directory, "data_index")


def bundles(sources: list[DataFile]) -> Iterator[list[DataFile]]:
    """Small files share an index, so that a folder of many does not cost a request and a file for each."""
    bundle: list[DataFile] = []
    size = 0
    for source in sources:
        is_large = source.stamp.size >= LARGE_FILE_BYTES
        if bundle and (is_large or len(bundle) == _BUNDLE_FILES or size >= _BUNDLE_BYTES):
            yield bundle
            bundle, size = [], 0
        bundle.append(source)
        size += _BUNDLE_BYTES if is_large else source.stamp.size
    if bundle:
        yield bundle


def in_threads(function: Callable[[Any], Any], things: list[Any], threads: int) -> list[Any]:
    if min(threads, len(things)) <= 1:
        return list(map(function, things))
    pool = ThreadPoolExecutor(threads, "data")
    try:
        return list(pool.map(function, things))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # An error in one file need not wait for all the others.


def prepare(indexes: list[Index], config: Config, hosts: Hosts) -> None:
    """Each stored index has one host that writes it, however few there are. The others wait, and then load it."""
    stored = [index for index in indexes if index.is_stored]
    hosts.together(lambda: _load_or_build(stored[hosts.number :: hosts.total], config))
    # What is still missing is too small to store, or lies on a disk that the hosts do not share.
    _load_or_build([index for index in indexes if not index.summaries], config)


def _load_or_build(indexes: list[Index], config: Config) -> None:
    directory, workers = index_directory(config), config.data.grain_worker_count
    are_loaded = in_threads(Index.load, indexes, REMOTE_THREADS if paths.is_remote(directory) else 1)
    missing = [index for index, is_loaded in zip(indexes, are_loaded, strict=True) if not is_loaded]
    stored = [index for index in missing if index.is_stored]
    size = sum(index.file_bytes for index in stored)
    if size >= _ANNOUNCED_BYTES:
        count = sum(len(index.sources) for index in stored)
        what = stored[0].sources[0].path if count == 1 else f"{count:,} files"
        logger.info("Indexing %s (%s MB), once, into %s", what, f"{size / 1e6:,.0f}", directory)
    with _progress(size) as advance:
        threads = (os.cpu_count() or 1) if workers == -1 else workers
        in_threads(lambda index: index.build(advance), missing, threads)


class _Abandoned(Exception):
    """It ends a thread that still reads, once indexing has failed or been interrupted elsewhere."""


@contextlib.contextmanager
def _progress(total: int) -> Iterator[files.Advance]:
    """A terminal gets a bar, and a log gets a line now and then."""
    has_bar = total >= _ANNOUNCED_BYTES and sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)
    has_ended = threading.Event()
    with _bar(total) if has_bar else contextlib.nullcontext(_LoggedProgress(total)) as show:

        def advance(count: int) -> None:
            if has_ended.is_set():
                raise _Abandoned
            show(count)

        try:
            yield advance
        finally:
            has_ended.set()


@contextlib.contextmanager
def _bar(total: int) -> Iterator[files.Advance]:
    from rich import console, progress

    columns = (progress.DownloadColumn(), progress.TransferSpeedColumn(), progress.TimeRemainingColumn())
    with progress.Progress("Indexing", progress.BarColumn(), *columns, console=console.Console(stderr=True)) as bar:
        task = bar.add_task("", total=total)
        yield lambda count: bar.advance(task, count)
        bar.update(task, completed=total)  # Of a table, only some columns are read.


class _LoggedProgress:
    def __init__(self, total: int) -> None:
        self._total = max(total, 1)
        self._done = 0
        self._logged_at = time.monotonic()

    def __call__(self, count: int) -> None:
        self._done += count
        if time.monotonic() >= self._logged_at + _LOG_SECONDS:
            self._logged_at = time.monotonic()
            logger.info("Indexing: %d%% done", min(100 * self._done // self._total, 99))

"""Makes the indexes that are missing, with the work shared among hosts and threads, and shows how far it is."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from maxmoe.data.cache.index import LARGE_FILE_BYTES, Index
from maxmoe.data.formats.base import DataFile
from maxmoe.data.sources import files
from maxmoe.io import paths
from maxmoe.io.progress import progress

logger = logging.getLogger(__name__)

REMOTE_THREADS = 32
_BUNDLE_FILES = 1024
_BUNDLE_BYTES = 32 << 20
_ANNOUNCED_BYTES = 1 << 20
_BYTES_WORTH_PROCESSES = 8 << 20  # Worker processes take about a second to start.
_MOST_WORKERS = 16  # One process cannot read and parse records for more.


class Hosts(NamedTuple):
    """The hosts that open the same data at the same time."""

    number: int = 0  # This host has this number.
    total: int = 1
    # It runs an action, waits for all other hosts to run theirs, and fails on all if it has failed on one.
    together: Callable[[Callable[[], None]], None] = lambda action: action()


ALONE = Hosts()


def bundles(sources: list[DataFile]) -> Iterator[list[DataFile]]:
    """Groups files into indexes. Small ones share an index, so that each does not cost a request and a file."""
    bundle: list[DataFile] = []
    size = 0
    for source in sources:
        is_large = source.stamp.size >= LARGE_FILE_BYTES
        if bundle and (is_large or len(bundle) == _BUNDLE_FILES or size >= _BUNDLE_BYTES):
            yield bundle
            bundle = []
            size = 0
        bundle.append(source)
        size += _BUNDLE_BYTES if is_large else source.stamp.size
    if bundle:
        yield bundle


def in_threads(function: Callable[[Any], Any], things: list[Any], threads: int) -> list[Any]:
    """Maps a function over things in up to `threads` threads, and returns the results in order."""
    if min(threads, len(things)) <= 1:
        return list(map(function, things))
    pool = ThreadPoolExecutor(threads, "data")
    try:
        return list(pool.map(function, things))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # An error in one file need not wait for all the others.


class Indexer(NamedTuple):
    """Where indexes are stored, and the hosts and workers that share the work of building them."""

    directory: str
    worker_count: int  # It is `grain_worker_count`, in which -1 stands for the cores.
    hosts: Hosts

    def prepare(self, indexes: list[Index]) -> None:
        """Makes the indexes ready to read. All hosts must call it with the same ones.

        Each stored index is written by one host. The others wait, and then load it.
        """
        hosts = self.hosts
        stored = [index for index in indexes if index.is_stored]
        hosts.together(lambda: self._load_or_build(stored[hosts.number :: hosts.total]))
        # What is still missing is too small to store, or lies on a disk that the hosts do not share.
        self._load_or_build([index for index in indexes if not index.summaries])

    def _load_or_build(self, indexes: list[Index]) -> None:
        are_loaded = in_threads(Index.load, indexes, REMOTE_THREADS if paths.is_remote(self.directory) else 1)
        missing = [index for index, is_loaded in zip(indexes, are_loaded, strict=True) if not is_loaded]
        stored = [index for index in missing if index.is_stored]
        size = sum(index.file_bytes for index in stored)
        if size >= _ANNOUNCED_BYTES:
            count = sum(len(index.sources) for index in stored)
            what = stored[0].sources[0].path if count == 1 else f"{count:,} files"
            logger.info("Indexing %s (%s MB), once, into %s", what, f"{size / 1e6:,.0f}", self.directory)
        workers = min(_usable_cores(), _MOST_WORKERS) if self.worker_count == -1 else self.worker_count
        with contextlib.ExitStack() as stack:
            if workers > 1 and size >= _BYTES_WORTH_PROCESSES:
                for encoder in {index.encoder for index in missing}:
                    stack.enter_context(encoder.in_processes(workers))
            advance = stack.enter_context(_abandonable_progress(size))
            in_threads(lambda index: index.build(advance), missing, workers)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Abandoned(Exception):
    """The exception that ends a reading thread, once indexing has failed or been interrupted elsewhere."""


@contextlib.contextmanager
def _abandonable_progress(total_bytes: int) -> Iterator[files.Advance]:
    """Shows the bytes that have been read. Once the context has ended, a thread that reads on gets `_Abandoned`."""
    has_ended = threading.Event()
    with progress("Indexing", total_bytes) as show:

        def advance(count: int) -> None:
            if has_ended.is_set():
                raise _Abandoned
            show(count)

        try:
            yield advance
        finally:
            has_ended.set()

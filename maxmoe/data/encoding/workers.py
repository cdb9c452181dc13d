"""A pool of worker processes, for chat templates, which run in Python and so gain nothing from threads."""

import collections
import functools
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from maxmoe.io.errors import RunError
from maxmoe.io.worker import Worker, WorkerLost

T = TypeVar("T")
Numbered = tuple[int, Any]  # A record's number in its file, and a value.

_BATCH_BYTES = 128 << 10


class WorkerPool:
    """A pool of up to `count` processes that apply one picklable function. They start when first needed.

    Several threads may call `map` at once. A worker ends with `close`, or when its parent dies.
    """

    def __init__(self, function: Callable[[Any], Any], count: int) -> None:
        self._function = functools.partial(_of_each, function)
        self._most_pending = 2 * count
        self._threads = ThreadPoolExecutor(count, "worker")  # Each thread talks to one process.
        self._workers: dict[int, Worker] = {}

    def map(self, items: Iterable[Numbered]) -> Iterator[Numbered]:
        """Yields each item's number and result, in order. One too deep to pickle becomes its RecursionError."""
        pending: collections.deque[Future[list[Numbered]]] = collections.deque()
        for batch in in_groups(map(_pickled, items), len, _BATCH_BYTES):
            pending.append(self._threads.submit(self._run, batch))
            if len(pending) > self._most_pending:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()

    def _run(self, batch: list[bytes]) -> list[Numbered]:
        thread = threading.get_ident()
        try:
            if thread not in self._workers:
                self._workers[thread] = Worker(self._function)
            return self._workers[thread].call(batch)
        except (OSError, WorkerLost):
            raise RunError("A process that indexes the data has failed. grain_worker_count=1 starts none.") from None

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers.values():
            worker.close()


def _of_each(function: Callable[[Any], Any], batch: list[bytes]) -> list[Numbered]:
    return [(number, function(item)) for number, item in map(pickle.loads, batch)]


def _pickled(item: Numbered) -> bytes:
    try:
        return pickle.dumps(item)
    except RecursionError as error:
        return pickle.dumps((item[0], error))


def in_groups(things: Iterable[T], size_of: Callable[[T], int], group_size: int) -> Iterator[list[T]]:
    """Gathers things into lists, each of which ends once its sizes add up to `group_size`."""
    group = []
    size = 0
    for thing in things:
        group.append(thing)
        size += size_of(thing) + 64  # Many tiny things take memory too.
        if size >= group_size:
            yield group
            group = []
            size = 0
    if group:
        yield group

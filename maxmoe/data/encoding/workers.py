"""A pool of worker processes, for chat templates, which run in Python and so gain nothing from threads.

`multiprocessing` does not serve here: forking a process that runs JAX can deadlock, and spawning one runs the user's
script again. Each worker instead runs this module, and exchanges pickles with its parent over its standard streams.
"""

import collections
import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from maxmoe.io.errors import RunError

T = TypeVar("T")
Numbered = tuple[int, Any]  # A record's number in its file, and a value.

_BATCH_BYTES = 128 << 10


class WorkerPool:
    """A pool of up to `count` processes that apply one picklable function. They start when first needed.

    Several threads may call `map` at once. A worker ends with `close`, or when its parent dies.
    """

    def __init__(self, function: Callable[[Any], Any], count: int) -> None:
        self._function = function
        self._most_pending = 2 * count
        self._threads = ThreadPoolExecutor(count, "worker")  # Each thread talks to one process.
        self._processes: dict[int, Any] = {}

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
            if thread not in self._processes:
                self._processes[thread] = _start_worker()
                pickle.dump(self._function, self._processes[thread].stdin)
            process = self._processes[thread]
            pickle.dump(batch, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise RunError("A process that indexes the data has failed. grain_worker_count=1 starts none.") from None

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes.values():
            process.kill()
            with contextlib.suppress(OSError):
                process.communicate()


def _start_worker() -> subprocess.Popen[bytes]:
    """Starts a worker that finds the same modules as this process, in a session that Ctrl-C does not reach."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-m", __name__]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True)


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


def _serve() -> None:
    """Runs in a worker: reads the function, and then answers one batch after another."""
    requests = sys.stdin.buffer
    replies = sys.stdout.buffer
    function = pickle.load(requests)
    while True:
        results = [(number, function(item)) for number, item in map(pickle.loads, pickle.load(requests))]
        pickle.dump(results, replies)
        replies.flush()


if __name__ == "__main__":
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):  # The parent has ended.
        _serve()

"""A worker process that applies one picklable function.

`multiprocessing` does not serve here: forking a process that runs JAX can deadlock, and spawning one runs the user's
script again. A worker instead runs this module, and exchanges pickles with its parent over its standard streams.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

_PARENT_CHECK_SECONDS = 1


class WorkerLost(Exception):
    """The error for a worker that has died."""


class Worker:
    """One process, for one thread at a time. It ends with `close`, or when its parent dies."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        """Starts a process that finds the same modules as this one, in a session that Ctrl-C does not reach."""
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, "-P", "-m", __name__]
        pipe = subprocess.PIPE
        self._process: Any = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True)
        self._exchange(function)

    def call(self, argument: Any, seconds: float = 0) -> Any:
        """Gives the function's result. If that takes over `seconds`, it kills the worker and raises TimeoutError."""
        if not seconds:
            return self._exchange(argument)
        timer = threading.Timer(seconds, self._kill)
        timer.daemon = True
        deadline = time.monotonic() + seconds
        timer.start()
        try:
            return self._exchange(argument)
        finally:
            timer.cancel()
            if time.monotonic() >= deadline:
                raise TimeoutError

    def _exchange(self, sent: Any) -> Any:
        try:
            pickle.dump(sent, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise WorkerLost from None

    def _kill(self) -> None:
        """Also ends what the function has started, since that is in the worker's process group."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self._kill()
        self._process.wait()
        for stream in (self._process.stdin, self._process.stdout):
            with contextlib.suppress(OSError):
                stream.close()


def _end_with_parent() -> None:
    """A function that hangs would never notice that its parent has closed the pipe."""
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK_SECONDS)
    os._exit(0)


def _serve() -> None:
    """Runs in the worker: reads the function, and then answers one argument after another."""
    requests = sys.stdin.buffer
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the function prints must not get among the replies.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    function = pickle.load(requests)
    result = None
    while True:
        pickle.dump(result, replies)
        replies.flush()
        result = function(pickle.load(requests))


if __name__ == "__main__":
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):  # The parent has ended.
        _serve()

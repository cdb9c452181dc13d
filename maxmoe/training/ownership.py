"""Keeps a second job out of a live run's folder. A dead job leaves nothing that blocks its restart."""

import contextlib
import fcntl
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator

from etils import epath

from maxmoe.errors import InputError
from maxmoe.paths import is_remote

logger = logging.getLogger(__name__)

BEAT_SECONDS = 5.0
_MISSED_BEATS = 4


def _taken(folder: epath.Path, owner: bytes) -> InputError:
    who = owner.decode(errors="replace").partition("\n")[0]
    return InputError(f"Another job ({who}) is running in {folder}. Stop it, or choose another run_name.")


def _signature() -> bytes:
    return f"process {os.getpid()} on {socket.gethostname()}\n{uuid.uuid4()}".encode()


@contextlib.contextmanager
def owning(folder: epath.Path) -> Iterator[None]:
    """By a lock, which the system frees when its process dies. Where there are no locks, by a heartbeat."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        if is_remote(folder) or not _lock(folder, stack):
            stack.enter_context(beating(folder))
        yield


def _lock(folder: epath.Path, stack: contextlib.ExitStack) -> bool:
    file = stack.enter_context(open(folder / ".lock", "a+b", buffering=0))  # noqa: SIM115
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise _taken(folder, (folder / ".lock").read_bytes()) from None
    except OSError:
        return False
    with contextlib.suppress(OSError):  # It only names the owner, and a full disk must not block a restart.
        file.truncate(0)
        file.write(_signature())
    return True


@contextlib.contextmanager
def beating(folder: epath.Path) -> Iterator[None]:
    """A live job keeps rewriting a file. Only its changes count, so clocks need not agree."""
    path, done = folder / ".heartbeat", threading.Event()

    def read() -> bytes:
        with contextlib.suppress(FileNotFoundError):
            return path.read_bytes()
        return b""

    def watch(seen: bytes, beats: float) -> None:
        for _ in range(round(4 * beats)):
            time.sleep(BEAT_SECONDS / 4)
            if (now := read()) not in (seen, b""):
                raise _taken(folder, now)

    def beat() -> None:
        while not done.wait(BEAT_SECONDS):
            with contextlib.suppress(Exception):  # The next beat tries again, and a lasting fault fails a save.
                path.write_bytes(_signature())

    if left := read():
        logger.info("Waiting %.0f s to see whether the last job here is alive", _MISSED_BEATS * BEAT_SECONDS)
        watch(left, _MISSED_BEATS)
    path.write_bytes(own := _signature())
    watch(own, 0.25)  # Of two jobs that start together, the later writer stays.
    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        path.unlink(missing_ok=True)

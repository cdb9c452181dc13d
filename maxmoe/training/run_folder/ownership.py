"""Keeps a second job out of a live run's folder. A dead job leaves nothing that blocks its restart."""

import contextlib
import itertools
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator

import filelock
from etils import epath

from maxmoe.io import faults, stopping
from maxmoe.io.errors import InputError, RunError
from maxmoe.io.paths import is_remote, make_folder, read_if_present, remove, write_bytes, written_whole

logger = logging.getLogger(__name__)

BEAT_SECONDS = 5.0
_MISSED_BEATS = 4
_ADVICE = "Set base_output_directory."


def _taken(folder: epath.Path, owner: bytes | None) -> InputError:
    who = (owner or b"unnamed").decode(errors="replace").partition("\n")[0]
    return InputError(f"Another job ({who}) is running in {folder}. Stop it, or choose another run_name.")


def _this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


@contextlib.contextmanager
def owning(folder: epath.Path) -> Iterator[Callable[[], None]]:
    """Holds the folder, and gives a function to call before each write, which raises if another job has taken it.

    It is held by a lock, which the system frees when its process dies, or where there are no locks by a heartbeat.
    """
    make_folder(folder, _ADVICE)
    lock = None if is_remote(folder) else faults.attempt(f"write to {folder}", lambda: _lock(folder), _ADVICE)
    if lock is None:
        with contextlib.closing(Heartbeat(folder)) as heartbeat:
            yield heartbeat.check
        return
    try:
        yield lambda: None
    finally:
        lock.release()


def _lock(folder: epath.Path) -> filelock.BaseFileLock | None:
    """Locks the folder, or returns None if its file system has no locks."""
    path = folder / ".lock"
    path.touch()  # This tells a folder that cannot be written from a file system that has no locks.
    # The library's stand-in for a lock is a file, which a killed job would leave behind.
    lock = filelock.FileLock(os.fspath(path), blocking=False, fallback_to_soft=False, thread_local=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise _taken(folder, read_if_present(folder / ".owner")) from None
    except (OSError, NotImplementedError):
        return None
    with contextlib.suppress(OSError):  # It only names the owner, and a full disk must not block a restart.
        (folder / ".owner").write_text(_this_process())
    return lock


class Heartbeat:
    """A stand-in for a lock: a file that a live job keeps rewriting. Only changes count, so clocks need not agree.

    A job that could not beat for a while may have been taken for dead, so each beat first reads whose the file is.
    """

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._path = folder / ".heartbeat"
        self._job = f"{_this_process()}\n{uuid.uuid4()}\n".encode()
        self._counter = itertools.count()
        self._done = threading.Event()
        self._beating = threading.Lock()
        self._is_lost = False
        if left := read_if_present(self._path):
            logger.info("Waiting %.0f s to see whether the last job here is alive", _MISSED_BEATS * BEAT_SECONDS)
            self._watch(left, _MISSED_BEATS)
        write_bytes(self._path, first := self._next_beat(), _ADVICE)
        self._last_beat = time.monotonic()
        self._watch(first, 0.25)  # Of two jobs that start together, the later writer stays.
        for work in (self._keep_beating, self._end_if_cut_off):
            threading.Thread(target=work, daemon=True).start()

    def _watch(self, seen: bytes, beats: float) -> None:
        """Waits for so many beats, and refuses the folder if another job changes the file meanwhile."""
        for _ in range(round(4 * beats)):
            time.sleep(BEAT_SECONDS / 4)
            if (now := read_if_present(self._path)) not in (seen, None):
                raise _taken(self._folder, now)

    def _next_beat(self) -> bytes:
        return self._job + str(next(self._counter)).encode()

    def _is_still_held(self) -> bool:
        self._is_lost = self._is_lost or not (read_if_present(self._path) or b"").startswith(self._job)
        return not self._is_lost

    def _beat(self) -> None:
        with self._beating:
            if not self._done.is_set() and self._is_still_held():
                started = time.monotonic()
                # This write is tried once. A later try could replace the heartbeat of a job that has come since.
                with written_whole(self._path) as file:
                    file.write(self._next_beat())
                self._last_beat = started

    def _keep_beating(self) -> None:
        while not self._done.wait(BEAT_SECONDS) and not self._is_lost:
            with contextlib.suppress(Exception):  # The next beat tries again.
                self._beat()

    def _end_if_cut_off(self) -> None:
        """Bounds an outage, during which Orbax and TensorStore would go on retrying a save for much longer."""
        while not self._done.wait(BEAT_SECONDS / 4) and not self._is_lost:
            silence = time.monotonic() - self._last_beat
            if silence > faults.patience() + 10 * BEAT_SECONDS:
                stopping.abort(
                    f"{self._folder} could not be written for {silence:.0f} s, so nothing more can be saved. "
                    "This may pass, so run the same command again."
                )

    def check(self) -> None:
        """Raises RunError if another job has taken the folder."""
        is_overdue = time.monotonic() - self._last_beat > (_MISSED_BEATS - 1) * BEAT_SECONDS
        if self._is_lost or (is_overdue and not self._is_still_held()):
            raise RunError(f"Another job has taken {self._folder}, so this one stops and writes nothing more there.")

    def close(self) -> None:
        self._done.set()
        with self._beating, contextlib.suppress(InputError, RunError):  # One that is left only delays the next start.
            if self._is_still_held():
                remove(self._path)

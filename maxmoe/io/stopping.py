"""Handles a signal to stop: by an exit while there is nothing to save, and otherwise by a request to the loop."""

import atexit
import contextlib
import itertools
import math
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_REPEAT_SECONDS = 0.25
_GENTLE_TRIES = 8
_SHUTDOWN_SECONDS = 5


class Request:
    """A request to stop, as `deferred` notes it. `signal_number` is 0 until a signal comes."""

    signal_number = 0


class Interrupted(BaseException):
    """The exception that ends work under `interruptibly`. Like KeyboardInterrupt, it passes `except Exception`."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


_listening: list[Request] = []
_answering: list[socket.socket] = []
_is_guest = False  # The process is that of a caller of `fit`, and not ours to end.


@contextlib.contextmanager
def handling_signals() -> Iterator[None]:
    """Handles signals for a command. A thread does it, since Python's handlers would wait minutes for the compiler."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    # Under nohup a hang-up is ignored, and the run must go on after its terminal has closed.
    answered = [x for x in _SIGNALS if (x, signal.getsignal(x)) != (signal.SIGHUP, signal.SIG_IGN)]
    handlers = {number: signal.signal(number, _interrupt) for number in answered}
    previous = signal.set_wakeup_fd(writer.fileno())
    threading.Thread(target=_answer, args=[reader], daemon=True).start()
    _answering.append(writer)
    try:
        yield
    finally:
        _answering.pop()
        signal.set_wakeup_fd(previous)
        writer.close()
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _leave_signals_to_child() -> None:
    """Detaches a forked child from the signal socket, so that a SIGTERM to the child does not end its parent."""
    if _answering:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_leave_signals_to_child)


def _answer(reader: socket.socket) -> None:
    with reader:
        while received := reader.recv(1):
            if received[0] in _SIGNALS:
                if not _listening:
                    os._exit(128 + received[0])
                for request in _listening:
                    request.signal_number = request.signal_number or received[0]


@contextlib.contextmanager
def borrowing_signals() -> Iterator[None]:
    """Handles signals for a run inside its caller's process.

    The caller's handler gets a signal once the run has saved. It gets it at once if there is nothing to save, or if the
    signal is the second.
    """
    global _is_guest
    held: list[int] = []
    handlers: dict[int, Any] = {}

    def give_back() -> None:
        while handlers:
            signal.signal(*handlers.popitem())

    def answer(number: int, frame: FrameType | None) -> None:
        if held or not _listening:
            held.clear()
            give_back()
            return signal.raise_signal(number)
        held.append(number)
        for request in _listening:
            request.signal_number = number
        _interrupt(number, frame)

    if threading.current_thread() is threading.main_thread():
        # None stands for a handler that was not installed from Python, which could not be put back.
        taken = [number for number in _SIGNALS if signal.getsignal(number) not in (signal.SIG_IGN, None)]
        handlers |= {number: signal.signal(number, answer) for number in taken}
    _is_guest = True
    try:
        yield
    finally:
        _is_guest = False
        give_back()
        if held:
            signal.raise_signal(held[0])


def abort(message: str) -> NoReturn:
    """Ends the process with 1 from another thread, since the main one may be stuck in a library.

    Under `fit` it ends only that thread, and the run fails by itself when the library gives up.
    """
    with contextlib.suppress(OSError):
        print(f"Error: {message}", file=sys.stderr, flush=True)
    if _is_guest:
        raise SystemExit
    os._exit(1)


def limit_shutdown(code: int) -> None:
    """Ends the process with `code` if Python's exit goes on waiting for a thread, such as a user's hung one."""
    timer = threading.Timer(_SHUTDOWN_SECONDS, os._exit, [code])
    timer.daemon = True
    timer.start()
    atexit.register(timer.cancel)  # The threads have ended by then, and JAX may take its time to wait for other hosts.


def requested_signal() -> int:
    """Gives the number of the signal to stop that has come within `deferred`, or 0."""
    return max((request.signal_number for request in _listening), default=0)


def is_requested() -> bool:
    """Says whether a signal to stop has come within `deferred`."""
    return bool(requested_signal())


def interruptibly(action: Callable[[], None], seconds: float = 0) -> None:
    """Runs a user's code, which may hang, and raises Interrupted if a signal to stop comes before or during it.

    If `seconds` is not 0 and the code takes longer, it raises TimeoutError.

    The code stays on the main thread, where it can set its own timeouts by SIGALRM. It may catch the exception, or wait
    again as it unwinds, so a thread repeats the interruption by SIGURG, which does nothing outside this function.
    """
    if number := requested_signal():
        raise Interrupted(number)
    if threading.current_thread() is not threading.main_thread():
        return action()
    main_thread = threading.get_ident()
    has_ended = threading.Event()
    is_overdue = threading.Event()
    deadline = time.monotonic() + (seconds or math.inf)
    tries = itertools.count(1)

    def repeat() -> None:
        while not has_ended.wait(_REPEAT_SECONDS):
            if time.monotonic() > deadline:
                is_overdue.set()
            if is_requested() or is_overdue.is_set():
                signal.pthread_kill(main_thread, signal.SIGURG)

    def answer(_: int, frame: FrameType | None) -> None:
        if is_requested() or is_overdue.is_set():
            _interrupt(requested_signal(), frame, by_force=next(tries) > _GENTLE_TRIES)

    previous = signal.signal(signal.SIGURG, answer)
    tracer = sys.gettrace()
    threading.Thread(target=repeat, daemon=True).start()
    try:
        _run_interruptible(action)
    except Interrupted as interruption:
        if interruption.signal_number:
            raise
    finally:
        has_ended.set()
        signal.signal(signal.SIGURG, previous or signal.SIG_DFL)
        if sys.gettrace() is not tracer:
            sys.settrace(tracer)
    # The code may have caught the interruption, and gone on to a wrong result.
    if number := requested_signal():
        raise Interrupted(number)
    if is_overdue.is_set():
        raise TimeoutError


def _run_interruptible(action: Callable[[], None]) -> None:
    """Runs the action in a frame that marks the part of the stack which `_interrupt` may unwind."""
    action()


def _interrupt(number: int, frame: FrameType | None, by_force: bool = False) -> None:
    """A signal's handler, which raises Interrupted if the main thread is within `interruptibly`."""
    if frame is None or all(x.f_code is not _run_interruptible.__code__ for x, _ in traceback.walk_stack(frame)):
        return
    for request in _listening:
        request.signal_number = request.signal_number or number
    if by_force:  # A bare `except` in a loop catches each try, so the line that handles this one must raise as well.

        def raise_again(_frame: FrameType, event: str, _argument: Any) -> Any:
            if event == "line":
                raise Interrupted(number)
            return raise_again

        for inner, _ in traceback.walk_stack(frame):
            if inner.f_code is _run_interruptible.__code__:
                break
            inner.f_trace = raise_again
        sys.settrace(lambda *_: None)
    raise Interrupted(number)


@contextlib.contextmanager
def deferred() -> Iterator[Request]:
    """Yields a Request, in which a signal to stop is only noted, for as long as the context lasts."""
    _listening.append(Request())
    try:
        yield _listening[-1]
    finally:
        _listening.pop()

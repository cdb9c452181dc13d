"""Runs the user's code beside the engine, on one host for each call, and gives every host each result."""

import itertools
import queue
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from maxmoe.io import stopping
from maxmoe.io.errors import InputError, RunError
from maxmoe.parallel.process import hosts

_WAIT_SECONDS = 0.05  # An idle host looks for signals and deadlines this often.
_ERRORS: dict[str, type[Exception]] = {kind.__name__: kind for kind in (InputError, RunError, TimeoutError)}

_Outcome = tuple[int, str, Any]  # A call's ticket, the name of its error or nothing, and its value or message.


class NeedsMainThread(Exception):
    """A call raises this to be run again in the main thread."""


class Call(NamedTuple):
    """A function that returns JSON, or raises InputError or RunError."""

    function: Callable[[], Any]
    host: int
    # Calls with the same value here run in the same thread, until `Calls.release`. With None, a call runs in the main
    # thread, and so stops the engine.
    thread: Hashable | None
    seconds: float = 0  # Unless this is 0, a call that takes longer ends with TimeoutError.


class Calls:
    """The calls that are under way. All hosts start the same ones in the same order, and call `finished` together."""

    def __init__(self) -> None:
        self._tickets = itertools.count()
        self._pending: dict[int, Call] = {}
        self._deadlines: dict[int, float] = {}
        self._for_main_thread: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[_Outcome | None] = queue.SimpleQueue()  # None only ends a wait.
        self._threads: dict[Hashable, queue.SimpleQueue[Any]] = {}
        self._idle_threads: list[queue.SimpleQueue[Any]] = []
        self._has_long_work = False

    def __bool__(self) -> bool:
        return bool(self._pending)

    def start(self, call: Call) -> int:
        """Gives the ticket under which `finished` will have the call's result."""
        ticket = next(self._tickets)
        self._pending[ticket] = call
        self._has_long_work |= call.thread is None
        if call.host != hosts.index():
            return ticket
        if call.thread is None:
            self._for_main_thread.put(ticket)
            return ticket
        if call.thread not in self._threads:
            self._threads[call.thread] = self._idle_threads.pop() if self._idle_threads else self._new_thread()
        if call.seconds:
            self._deadlines[ticket] = time.monotonic() + call.seconds
        self._threads[call.thread].put((ticket, call.function))
        return ticket

    def release(self, thread: Hashable) -> None:
        """Lets other calls have a thread."""
        if thread in self._threads:
            self._idle_threads.append(self._threads.pop(thread))

    def _new_thread(self) -> queue.SimpleQueue[Any]:
        inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def work() -> None:
            while task := inbox.get():
                try:
                    self._outcomes.put(_outcome(*task))
                except NeedsMainThread:
                    self._for_main_thread.put(task[0])
                    self._outcomes.put(None)
                del task  # It holds an episode's environment.

        threading.Thread(target=work, daemon=True).start()
        return inbox

    def finished(self, waits: bool) -> list[tuple[int, Any]]:
        """Gives the ticket and the value or exception of each call that has ended. With `waits` it waits a moment.

        If any host has had a signal to stop, all raise `stopping.Interrupted`.
        """
        outcomes = self._run_in_main_thread()
        try:
            outcome = self._outcomes.get(waits and not outcomes, _WAIT_SECONDS)
            while True:
                outcomes += [outcome] if outcome and outcome[0] in self._pending else []
                outcome = self._outcomes.get_nowait()
        except queue.Empty:
            pass
        outcomes += self._overdue({ticket for ticket, *_ in outcomes})
        if self._has_long_work:  # A collective between devices would give up on a host that is still at it.
            hosts.wait_for_all()
            self._has_long_work = False
        news = [(stopping.requested_signal(), outcomes)]
        signals, of_hosts = zip(*(hosts.from_every_host(news[0]) if hosts.count() > 1 else news), strict=True)
        if max(signals):
            raise stopping.Interrupted(max(signals))
        results = []
        for ticket, error, value in sorted(itertools.chain(*of_hosts), key=lambda outcome: outcome[0]):
            del self._pending[ticket]
            results.append((ticket, _ERRORS[error](value) if error else value))
        return results

    def _run_in_main_thread(self) -> list[_Outcome]:
        outcomes: list[_Outcome] = []
        while not self._for_main_thread.empty() and not stopping.requested_signal():
            if call := self._pending.get(ticket := self._for_main_thread.get()):
                try:
                    outcomes.append(_outcome_in_time(ticket, call))
                except stopping.Interrupted:  # `finished` tells the other hosts.
                    break
        return outcomes

    def _overdue(self, ended: set[int]) -> list[_Outcome]:
        """Gives up on the calls that are past their deadline. Nothing can stop a thread, so each is left behind."""
        for ticket in ended:
            self._deadlines.pop(ticket, None)
        now = time.monotonic()
        overdue = list(itertools.takewhile(lambda ticket: self._deadlines[ticket] < now, self._deadlines))
        for ticket in overdue:
            del self._deadlines[ticket]
            self._threads.pop(self._pending[ticket].thread).put(None)
        return [(ticket, TimeoutError.__name__, "") for ticket in overdue]

    def close(self) -> None:
        for inbox in [*self._threads.values(), *self._idle_threads]:
            inbox.put(None)
        self._threads.clear()
        self._idle_threads.clear()
        self._pending.clear()


def _outcome(ticket: int, function: Callable[[], Any]) -> _Outcome:
    try:
        return ticket, "", function()
    except (InputError, RunError) as error:
        return ticket, (InputError if isinstance(error, InputError) else RunError).__name__, str(error)
    except NeedsMainThread:
        raise
    except Exception as error:  # Otherwise a thread would end, and its call never would.
        return ticket, RunError.__name__, f"A call of your code has failed with {type(error).__name__}: {error}"


def _outcome_in_time(ticket: int, call: Call) -> _Outcome:
    outcomes = []
    try:
        stopping.interruptibly(lambda: outcomes.append(_outcome(ticket, call.function)), call.seconds)
    except TimeoutError:
        return ticket, TimeoutError.__name__, ""
    return outcomes[0]

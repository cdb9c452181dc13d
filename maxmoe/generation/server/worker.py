"""Runs the engine for a server, whose handlers are in another thread, and on all hosts of a job alike."""

import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from maxmoe.generation.engine.engine import Engine
from maxmoe.generation.engine.request import Request, Scored, Strategy
from maxmoe.generation.server.orders import MOST_TEXTS
from maxmoe.generation.server.protocol import ApiError
from maxmoe.parallel.process import hosts

_IDLE_SECONDS = 0.2
_SENT_FIELDS = ("prompt", "max_new_tokens", "strategy", "seed", "stream", "stop_ids", "scores_prompt", "top_count")


class Progress(NamedTuple):
    """What one step has added to a request."""

    request: Request
    ids: list[int]
    scores: list[Scored]
    finish_reason: str


class _Listener:
    def __init__(self, number: int, notify: Callable[[Progress], None]) -> None:
        self.number = number
        self.notify = notify
        self.tokens_sent = 0


class Worker:
    """The one thread that touches the engine. On the first host, other threads submit and cancel requests."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._inbox: queue.SimpleQueue[tuple[int, Request | None]] = queue.SimpleQueue()  # None cancels that number.
        self._lock = threading.Lock()
        self._listeners: dict[Request, _Listener] = {}
        self._submitted = 0
        self._in_engine: dict[int, Request] = {}
        self.status = {"running": 0, "waiting": 0, "pages_in_use": 0}

    def submit(self, requests: Sequence[Request], notify: Callable[[Progress], None]) -> None:
        """Takes all of these requests or none. `notify` is called in the worker's thread."""
        with self._lock:
            if len(self._listeners) + len(requests) > MOST_TEXTS:
                raise ApiError(f"The server holds its limit of {MOST_TEXTS:,} texts. Try again later.", status=429)
            for request in requests:
                self._submitted += 1
                self._listeners[request] = _Listener(self._submitted, notify)
                self._inbox.put((self._submitted, request))

    def cancel(self, request: Request) -> None:
        """Frees a request's pages before the next step, unless it has ended."""
        with self._lock:
            if listener := self._listeners.pop(request, None):
                self._inbox.put((listener.number, None))

    def run(self, should_end: Callable[[], bool]) -> None:
        """Steps the engine until `should_end` is true on the first host."""
        while True:
            changes = self._changes()
            ends = should_end()
            if jax.process_count() > 1:
                changes, ends = _from_first_host(changes, ends)
            if ends:
                return
            for number, request in changes:
                if request:
                    self._engine.add(request)
                    self._in_engine[number] = request
                elif number in self._in_engine:
                    self._engine.cancel(self._in_engine.pop(number))
            advanced = self._engine.step() if self._engine.has_work else []
            if any(request.finish_reason for request in advanced):
                self._in_engine = {number: x for number, x in self._in_engine.items() if not x.finish_reason}
            waiting = len(self._engine.scheduler.waiting)
            running = len(self._in_engine) - waiting
            self.status = {"running": running, "waiting": waiting, "pages_in_use": self._engine.pages_in_use}
            for request in advanced:
                self._report(request)

    def _changes(self) -> list[tuple[int, Request | None]]:
        """An idle engine waits for a request, but not so long that the other hosts would give up on this one."""
        changes = []
        try:
            if not self._engine.has_work and jax.process_index() == 0:
                changes.append(self._inbox.get(timeout=_IDLE_SECONDS))
            while True:
                changes.append(self._inbox.get_nowait())
        except queue.Empty:
            return changes

    def _report(self, request: Request) -> None:
        with self._lock:
            listener = self._listeners.pop(request, None) if request.finish_reason else self._listeners.get(request)
        if listener:
            new = slice(listener.tokens_sent, None)
            listener.tokens_sent = len(request.ids)
            listener.notify(Progress(request, request.ids[new], request.scores[new], request.finish_reason))


def _from_first_host(changes: list[tuple[int, Request | None]], ends: bool) -> tuple[list[Any], bool]:
    sent = [(number, request and [getattr(request, name) for name in _SENT_FIELDS]) for number, request in changes]
    received, ends = hosts.from_every_host([sent, ends])[0]
    if jax.process_index() == 0:
        return changes, ends

    def request_of(values: list[Any]) -> Request:
        fields = dict(zip(_SENT_FIELDS, values, strict=True))
        fields["strategy"] = Strategy(*fields["strategy"])
        return Request(**fields)

    return [(number, values and request_of(values)) for number, values in received], ends

"""Lets the sampler live on hosts of its own, which play rounds on the trainer's orders.

Orders and replies pass through the store of JAX's coordination service, so that they never wait for a device. The
weights cross a `Bridge`.
"""

import contextlib
import itertools
import json
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import serialization

from maxmoe.config.sections.tuning import LoraConfig
from maxmoe.data.encoding.prompts import Prompt
from maxmoe.generation.engine.request import Strategy
from maxmoe.generation.weights import trained_names
from maxmoe.io import stopping
from maxmoe.io.errors import InputError, RunError
from maxmoe.model.decoder import Decoder
from maxmoe.model.rounding import as_rounded
from maxmoe.model.sources.in_memory import InMemory
from maxmoe.parallel.bridge import Bridge
from maxmoe.parallel.process import hosts
from maxmoe.parallel.roles import Roles
from maxmoe.rl.actor import Actor, LocalActor
from maxmoe.rl.episode import Episode
from maxmoe.rl.reward_arguments import TrainerState
from maxmoe.rl.rounds import Order, Played

_POLL_SECONDS = 0.005
_FAREWELL_SECONDS = 10
_PART_BYTES = 1 << 20  # A message is stored in parts of this size.
_ERRORS: dict[str, Callable[[Any], BaseException]] = {
    "input": InputError,
    "run": RunError,
    "signal": stopping.Interrupted,
}
_jobs = itertools.count()  # A process may train more than once.


class _Mail:
    """The numbered orders of one run, and the replies to them. A message is a tree of plain values and arrays."""

    def __init__(self) -> None:
        self._store = hosts.coordinator()
        self._folder = f"maxmoe/{next(_jobs)}"
        self.number = 0  # That of the present order.
        self._kept_from = 0

    def put(self, name: str, message: Any) -> None:
        content = serialization.msgpack_serialize(message)
        starts = range(0, len(content), _PART_BYTES)
        for part, start in enumerate(starts):
            self._store.key_value_set_bytes(f"{self._key(name)}-{part}", content[start : start + _PART_BYTES], True)
        self._store.key_value_set(self._key(name), str(len(starts)), True)

    def has(self, name: str) -> bool:
        try:
            return bool(self._store.key_value_try_get(self._key(name)))
        except jax.errors.JaxRuntimeError as error:
            if "NOT_FOUND" not in str(error):
                raise
            return False

    def get(self, name: str) -> Any:
        parts = range(int(self._store.key_value_try_get(self._key(name))))
        return serialization.msgpack_restore(
            b"".join(self._store.key_value_try_get_bytes(f"{self._key(name)}-{part}") for part in parts)
        )

    def delete_earlier(self) -> None:
        """Deletes the earlier orders and replies, which every host must have read."""
        for number in range(self._kept_from, self.number):
            self._store.key_value_delete(f"{self._folder}/{number}")
        self._kept_from = self.number

    def _key(self, name: str) -> str:
        return f"{self._folder}/{self.number}/{name}"


class RemoteActor(Actor):
    """The trainer's end. Its hosts all read each reply, and the first of them writes the orders."""

    def __init__(self, roles: Roles, lora: LoraConfig) -> None:
        self._lora = lora
        self._mail = _Mail()
        self._bridge = Bridge(roles)
        self._unsent: list[Any] = []  # Rounds travel with the next order.

    def _ask(self, order: dict[str, Any], seconds: float = float("inf")) -> Any:
        """Sends an order, and waits for its reply. A signal goes to the sampler, so that all hosts hear of it alike."""
        mail = self._mail
        mail.number += 1
        if hosts.index() == 0:
            mail.put("order", order | {"rounds": self._unsent})
        self._unsent = []
        deadline = time.monotonic() + seconds
        while not mail.has("reply"):
            if time.monotonic() > deadline:
                return None
            if stopping.requested_signal() and not mail.has("signal"):
                mail.put("signal", stopping.requested_signal())
            time.sleep(_POLL_SECONDS)
        kind, value = mail.get("reply")
        if kind:
            raise _ERRORS[kind](value)
        return value

    def sync(self, model: Decoder, step: int) -> None:
        source = InMemory(as_rounded(model), self._lora)
        for name, at, dtype in self._ask({"kind": "sync", "step": step, "changed": trained_names(model)}):
            self._bridge.send(source.copy(name, tuple(at), dtype), model.context.layout.mesh)
        hosts.wait_for_all()
        if hosts.index() == 0:
            self._mail.delete_earlier()

    def start(self, number: int, order: Order) -> None:
        prompts = [prompt.as_document() for prompt in order.prompts]
        self._unsent.append({"number": number, "prompts": prompts, "others": json.dumps(order[1:])})

    def finish(self, number: int) -> Played:
        reply = self._ask({"kind": "finish", "number": number})
        return Played([list(map(Episode.unpacked, group)) for group in reply["groups"]], *json.loads(reply["others"]))

    def work_beside(self, update: jax.Array) -> None:
        """The sampler's hosts go on by themselves. They must only not be made to wait for these weights."""
        update.block_until_ready()

    def make_way(self, frees_weights: bool = False) -> None:
        if self._unsent:
            self._ask({"kind": "start"})

    def close(self, exit_code: int) -> None:
        # The other hosts may be gone, or may repeat the failure that has ended the run.
        with contextlib.suppress(jax.errors.JaxRuntimeError, InputError, RunError, stopping.Interrupted):
            self._ask({"kind": "stop", "exit_code": exit_code}, _FAREWELL_SECONDS)


class Service:
    """The sampler's end, on each of its hosts. A failure waits for the trainer's next order, and is the reply to it."""

    def __init__(self, roles: Roles, new_actor: Callable[[], LocalActor]) -> None:
        self._mail = _Mail()
        self._bridge = Bridge(roles)
        self._failure: list[Any] = []
        self._new_actor = new_actor
        self._actor: Any = None

    def run(self) -> int:
        """Serves until the trainer has ended, and returns its exit code."""
        self._actor = self._guarded(lambda: hosts.on_every_host(self._new_actor))
        try:
            while True:
                self._mail.number += 1
                while not self._has_come("order"):
                    self._work()
                order = self._mail.get("order")
                if order["kind"] == "stop":
                    self._reply(None)
                    return order["exit_code"]
                self._obey(order)
        finally:
            if self._actor:
                self._actor.close(0)

    def _obey(self, order: dict[str, Any]) -> None:
        for sent in () if self._failure else order["rounds"]:
            size, strategy, *others, state = json.loads(sent["others"])
            prompts = list(map(Prompt.from_document, sent["prompts"]))
            strategy = Strategy._make(strategy)._replace(logit_bias=())
            self._actor.start(sent["number"], Order._make([prompts, size, strategy, *others, TrainerState(*state)]))
        if order["kind"] == "sync" and not self._failure:
            weights = self._actor.model.weights
            self._reply([[name, list(at), x.dtype.name] for name, at, x in weights.needs(order["changed"])])

            def receive() -> None:
                weights.take(lambda _name, _at, declared: self._bridge.receive(declared), order["changed"])

            self._guarded(lambda: self._actor.take_weights(receive, order["step"]))
        else:
            self._reply(self._finished(order["number"]) if order["kind"] == "finish" else None)

    def _finished(self, number: int) -> Any:
        while not self._failure and not self._actor.has_finished(number):
            if self._has_come("signal"):
                self._failure = ["signal", self._mail.get("signal")]
            self._work()
        if self._failure:
            return None
        played = self._actor.finish(number)
        return {"groups": [[x.packed() for x in group] for group in played.groups], "others": json.dumps(played[1:])}

    def _has_come(self, name: str) -> bool:
        """Says whether the trainer has written this, and notes a signal to any of the sampler's own hosts."""
        news = np.array([hosts.index() == 0 and self._mail.has(name), stopping.requested_signal()], np.int64)
        has_come, signal_number = hosts.largest_of_hosts(news).tolist()
        if signal_number and not self._failure:
            self._failure = ["signal", signal_number]
        return bool(has_come)

    def _work(self) -> None:
        if not self._failure and self._actor.has_work:
            self._guarded(self._actor.advance)
        else:
            time.sleep(_POLL_SECONDS)

    def _guarded(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except (InputError, RunError) as error:
            self._failure = ["input" if isinstance(error, InputError) else "run", str(error)]
        except stopping.Interrupted as interruption:
            self._failure = ["signal", interruption.signal_number]

    def _reply(self, value: Any) -> None:
        if hosts.index() == 0:
            self._mail.put("reply", self._failure or ["", value])

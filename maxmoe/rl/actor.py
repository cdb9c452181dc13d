"""The actor: it drives the engine and the user's code, so that each episode goes at its own pace."""

import abc
import functools
import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax

from maxmoe.config.groups.generation import EpisodeSettings
from maxmoe.generation.engine.engine import Engine
from maxmoe.generation.engine.request import Request
from maxmoe.generation.engine.sizes import Sizes, choose_sizes
from maxmoe.generation.inference_model import InferenceModel
from maxmoe.model.decoder import Decoder
from maxmoe.parallel.process import hosts
from maxmoe.parallel.roles import sampler_sizes
from maxmoe.rl.calls import Calls
from maxmoe.rl.play import Player, Rules, Steps
from maxmoe.rl.rounds import Order, Played, Round
from maxmoe.rl.scoring import Scorer


class Actor(abc.ABC):
    """The interface of what plays rounds for a trainer. All of the trainer's hosts make the same calls.

    Any method may raise InputError, RunError or `stopping.Interrupted`, on all hosts together. The run must then end.
    """

    @abc.abstractmethod
    def sync(self, model: Decoder, step: int) -> None:
        """Takes the weights that have had `step` updates. Episodes that are under way go on with them."""

    @abc.abstractmethod
    def start(self, number: int, order: Order) -> None:
        """Starts a round, whose episodes come after those of earlier rounds."""

    @abc.abstractmethod
    def finish(self, number: int) -> Played:
        """Waits for a round. Later ones go on meanwhile."""

    @abc.abstractmethod
    def work_beside(self, update: jax.Array) -> None:
        """Goes on with the rounds while the trainer computes this array, if the sampler has devices of its own."""

    @abc.abstractmethod
    def make_way(self, frees_weights: bool = False) -> None:
        """Gives the devices and the cache's memory back to the trainer, if the two share them."""

    @abc.abstractmethod
    def close(self, exit_code: int) -> None:
        """Ends all rounds, threads and processes."""


def rollout_model(settings: EpisodeSettings, devices: Sequence[jax.Device], is_empty: bool = True) -> InferenceModel:
    """Declares the sampler's model on its mesh. It has no prediction layer, which GRPO does not train."""
    sizes = sampler_sizes(settings.rollouts, len(devices), settings.mesh.sizes("ici"))
    keys = {f"ici_{axis}_parallelism": size for axis, size in sizes.items()}
    return InferenceModel(settings.with_values(**keys), devices=devices, starts_empty=is_empty)


def rollout_sizes(settings: EpisodeSettings, model: InferenceModel, rows: int) -> Sizes:
    """Gives an engine room for a batch of `rows`, and for those that run ahead of it, if the memory allows."""
    return choose_sizes(model, texts=rows * settings.batches_in_sampler, longest=settings.batch.max_target_length)


class _Task(NamedTuple):
    """An episode or a scoring that is under way."""

    steps: Steps
    number: int  # That of its round.
    thread: Hashable  # As its calls name it.


class LocalActor(Actor):
    """An actor whose sampler is on this job's present hosts. It works only within its methods, in the main thread.

    `rows` is the size of a batch, or 0 where nothing is trained on the episodes.
    """

    def __init__(
        self,
        settings: EpisodeSettings,
        rules: Rules,
        scorer: Scorer,
        model: InferenceModel,
        rows: int,
        shares_devices: bool,
    ) -> None:
        self.model = model
        self._settings = settings
        self._rules = rules
        self._scorer = scorer
        self._rows = rows
        self._shares_devices = shares_devices
        self._weights_step = 0
        self._calls = Calls()
        self._rounds: dict[int, Round] = {}
        self._unfinished: dict[int, int] = {}  # The number of episodes or scorings that each round waits for.
        self._scored: set[int] = set()
        self._unstarted: deque[tuple[int, Player]] = deque()
        self._free_seats = settings.episodes.max_concurrency * hosts.count() if rules.has_turns else math.inf
        self._waiting: dict[Request | int, _Task] = {}  # By the request, or by the ticket of the call.

    @functools.cached_property
    def _engine(self) -> Engine:
        """It is made after the first sync, since its cache takes a share of the memory that the weights leave."""
        sizes = rollout_sizes(self._settings, self.model, self._rows)
        engine = Engine(self.model, sizes, gives_routing=bool(self._rows))
        if self._rows:
            engine.warm_up()
        return engine

    def sync(self, model: Decoder, step: int) -> None:
        self.take_weights(lambda: self.model.sync(model, only_trained=True), step)

    def take_weights(self, fill: Callable[[], None], step: int) -> None:
        """Lets `fill` replace the weights. Each turn under way keeps its tokens so far, with their routing."""
        fill()
        self._weights_step = step
        requests = [request for request in self._waiting if isinstance(request, Request)]
        for request in requests:
            self._engine.cancel(request)
        for request in requests:
            self._resume(self._waiting.pop(request))

    def start(self, number: int, order: Order) -> None:
        self._rounds[number] = Round(order, self._rules, self._scorer, lambda: self._weights_step)
        self._unfinished[number] = len(self._rounds[number].players)
        self._unstarted += ((number, player) for player in self._rounds[number].players)

    def has_finished(self, number: int) -> bool:
        return number not in self._unfinished

    def finish(self, number: int) -> Played:
        while not self.has_finished(number):
            self.advance()
        self._scored.remove(number)
        return self._rounds.pop(number).result()

    def work_beside(self, update: Any) -> None:
        while not self._shares_devices and self.has_work and not update.is_ready():
            self.advance()

    def make_way(self, frees_weights: bool = False) -> None:
        """Later rounds first go as far as they can, so that their tools run during the update."""
        if not self._shares_devices:
            return
        while self._engine.has_work or (self._unstarted and self._free_seats):
            self.advance()
        self._engine.free_memory()
        if frees_weights:
            self.model.weights.free_memory()

    @property
    def has_work(self) -> bool:
        return bool(self._unfinished)

    def advance(self) -> None:
        """Runs one step of the engine, and resumes each episode whose turn or call has ended."""
        while self._unstarted and self._free_seats:
            number, player = self._unstarted.popleft()
            self._free_seats -= 1
            self._resume(_Task(player.play(), number, player))
        for request in self._engine.step() if self._engine.has_work else ():
            if request.finish_reason:
                self._resume(self._waiting.pop(request))
        if self._calls or hosts.count() == 1:  # One host can also look for a signal at no cost.
            for ticket, result in self._calls.finished(waits=bool(self._calls) and not self._engine.has_work):
                self._resume(self._waiting.pop(ticket), result)

    def _resume(self, task: _Task, result: Any = None) -> None:
        try:
            awaited = task.steps.throw(result) if isinstance(result, Exception) else task.steps.send(result)
        except StopIteration:
            self._end(task)
            return
        if isinstance(awaited, Request):
            self._engine.add(awaited)
            self._waiting[awaited] = task
        else:
            self._waiting[self._calls.start(awaited)] = task

    def _end(self, task: _Task) -> None:
        """Once a round's episodes have ended, it starts each host's scoring. Once those have, the round is finished."""
        number = task.number
        self._calls.release(task.thread)
        self._free_seats += isinstance(task.thread, Player)
        self._unfinished[number] -= 1
        if self._unfinished[number]:
            return
        if number in self._scored:
            del self._unfinished[number]
            return
        self._scored.add(number)
        self._unfinished[number] = hosts.count()
        for host in range(hosts.count()):
            self._resume(_Task(self._rounds[number].score(host), number, (self._rounds[number], host)))

    def close(self, exit_code: int) -> None:
        self._calls.close()
        self._scorer.close()

"""Scores one host's share of some episodes: in its own process or in workers, and within a time limit."""

import logging
import math
import os
import queue
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from maxmoe.config.sections.episodes import EpisodeConfig
from maxmoe.io import stopping
from maxmoe.io.errors import InputError, RunError
from maxmoe.io.worker import Worker, WorkerLost
from maxmoe.rl.reward_arguments import Sample, TrainerState
from maxmoe.rl.rewards import RewardFunctions
from maxmoe.rl.user_code import UserFiles

logger = logging.getLogger(__name__)


class Scores(NamedTuple):
    """What one call of the reward functions has given. It is JSON, so that hosts can share it."""

    rewards: list[list[float]]  # As [samples, functions], with NaN where a function has given none.
    metrics: dict[str, list[float]]  # These are from `log_metric`.
    columns: dict[str, list[str]]  # These are from `log_extra`.
    hung: str = ""  # If the call was given up, this says what had not returned.


class _Job(NamedTuple):
    samples: list[Sample]
    columns: Collection[str]
    state: TrainerState


def _scores(functions: RewardFunctions, job: _Job) -> Scores:
    rewards, log = functions(*job)
    columns = {name: list(map(str, values)) for name, values in log.columns.items()}
    return Scores(rewards.tolist(), dict(log.metrics), columns)


class Scorer:
    """The reward functions of a config, with the processes that run them."""

    def __init__(self, config: EpisodeConfig, files: UserFiles) -> None:
        self.functions = RewardFunctions(config, files)
        self._config = config
        self.names = config.reward_functions
        count = config.reward_num_workers * bool(config.reward_functions)
        self.worker_count = (os.cpu_count() or 1) if count == -1 else count
        for name in self.functions.taking("environments"):
            if not config.environment:
                raise InputError(f"The reward function {name} takes environments, and no environment is named.")
            if self.worker_count:
                raise InputError(f"The reward function {name} takes environments, so it needs reward_num_workers=0.")
        self._workers: list[Worker] = []
        self._idle: queue.LifoQueue[Worker | None] = queue.LifoQueue()  # None stands for one that is yet to start.
        for _ in range(self.worker_count):
            self._idle.put(None)

    def score(self, groups: list[list[Sample]], columns: Collection[str], state: TrainerState) -> list[Scores]:
        """Gives the scores of the samples in their order, from one call or from one for each group."""
        if not self.worker_count:
            return [self._score_here(_Job([sample for group in groups for sample in group], columns, state))]
        jobs = [_Job([x._replace(environment=None) for x in group], columns, state) for group in groups]
        with ThreadPoolExecutor(self.worker_count) as threads:
            return list(threads.map(self._score_in_worker, jobs))

    def _score_here(self, job: _Job) -> Scores:
        scores = []
        try:
            seconds = self._config.reward_worker_timeout_seconds
            stopping.interruptibly(lambda: scores.append(_scores(self.functions, job)), seconds)
        except TimeoutError:
            return self._given_up(job, self.functions.running)
        return scores[0]

    def _score_in_worker(self, job: _Job) -> Scores:
        names = " or ".join(self._config.reward_functions)
        worker = self._idle.get()
        try:
            if worker is None:
                worker = Worker(_InWorker(self._config))
                self._workers.append(worker)
                worker.call(None)  # The time that its imports take does not count against a function.
            result = worker.call(job, self._config.reward_worker_timeout_seconds)
        except (TimeoutError, WorkerLost) as error:
            if worker in self._workers:
                self._workers.remove(worker)
                worker.close()
            worker = None
            if isinstance(error, WorkerLost):
                raise RunError(f"A process has died while it ran the reward function {names}.") from None
            return self._given_up(job, names)
        finally:
            self._idle.put(worker)
        if isinstance(result, Exception):
            raise result
        return result

    def _given_up(self, job: _Job, name: str) -> Scores:
        return Scores([[math.nan] * len(self._config.reward_functions)] * len(job.samples), {}, {}, name)

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()


class _InWorker:
    """The function of a worker process. It returns an error, where its parent would raise it."""

    def __init__(self, config: EpisodeConfig) -> None:
        self._config = config
        self._functions: RewardFunctions | None = None

    def __call__(self, job: _Job | None) -> Any:
        try:
            self._functions = self._functions or RewardFunctions(self._config, UserFiles())
            return job and _scores(self._functions, job)
        except (InputError, RunError) as error:
            return error

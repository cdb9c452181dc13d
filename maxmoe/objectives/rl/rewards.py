"""Loads and calls the user's reward functions, and computes the advantages from their scores."""

import asyncio
import contextlib
import functools
import inspect
import logging
import math
import os
import sys
import threading
import traceback
import types
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np

from maxmoe.config.sections.tuning import GrpoConfig
from maxmoe.config.sources import SHIPPED
from maxmoe.io import faults
from maxmoe.io.errors import InputError, RunError, did_you_mean
from maxmoe.io.paths import as_path, exists, is_remote, read_bytes
from maxmoe.objectives.rl.reward_arguments import MessageProbe, Parameters, Sample, TrainerState

logger = logging.getLogger(__name__)

_MODULE = "maxmoe_rewards"
_SPREAD_FLOOR = 1e-4
_LARGEST_REWARD = 1e30  # The step holds rewards in float32, and adds them up over a batch.


def total_rewards(rewards_CF: np.ndarray) -> np.ndarray:
    """Sums over the functions that apply to each completion. One to which none applies gets NaN."""
    return np.where(np.isnan(rewards_CF).all(axis=1), np.nan, np.nansum(rewards_CF, axis=1))


def advantages(rewards_PG: np.ndarray) -> np.ndarray:
    """Standardizes each group's rewards. A group of equal ones gets exactly 0, however their mean is rounded.

    A completion whose reward is NaN is left out of its group's statistics, and gets 0.
    """
    rewards = np.ma.masked_invalid(rewards_PG)
    centered = rewards - rewards.mean(axis=1, keepdims=True)
    standardized = centered / (rewards.std(axis=1, ddof=1, keepdims=True) + _SPREAD_FLOOR)
    return (standardized * (rewards.ptp(axis=1, keepdims=True) > 0)).filled(0)


def rewards_file(name: str) -> str:
    """Returns the file's path. As with a config, one that is not in the working folder may be one that maxmoe ships."""
    shipped = SHIPPED / name.removeprefix("configs/")
    return os.fspath(shipped if not exists(name) and shipped.is_file() else as_path(name))


class RewardLog:
    """The values that reward functions report about a batch through their arguments `log_metric` and `log_extra`."""

    def __init__(self) -> None:
        self.metrics: dict[str, list[float]] = defaultdict(list)
        self.columns: dict[str, list[Any]] = defaultdict(list)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics[name].append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.columns[column].extend(values)


class _Call:
    """One call of a reward function. That of an `async` one runs in the background until `result` is read."""

    def __init__(
        self,
        function: Callable[..., Any],
        parameters: Parameters,
        samples: list[Sample],
        columns: Collection[str],
        state: TrainerState,
        probe: MessageProbe | None,
    ) -> None:
        self.probe = probe
        self.log = RewardLog()
        self.error: BaseException | None = None
        self._result: Any = None
        self._running: Future[None] | None = None
        extras = {"trainer_state": state, "log_metric": self.log.log_metric, "log_extra": self.log.log_extra}
        positional, keywords = parameters.bind(samples, columns, probe, extras)
        with self._noting_error():
            result = function(*positional, **keywords)
            if inspect.isawaitable(result):
                self._running = asyncio.run_coroutine_threadsafe(self._await(result), _event_loop())
            else:
                self._result = _as_list(result)

    async def _await(self, awaitable: Awaitable[Any]) -> None:
        with self._noting_error():
            self._result = _as_list(await awaitable)

    @contextlib.contextmanager
    def _noting_error(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            self.error = error

    def result(self) -> Any:
        """Waits for the function, and gives what it returned. If it raised, `error` is set instead."""
        if self._running:
            try:
                self._running.result()
            finally:  # If a signal has cut the wait short, the function must not go on in the background.
                self._running.cancel()
        return self._result


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Returns the one loop of all async calls, since a client that a function keeps is bound to its loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


class RewardFunctions:
    """The functions that `reward_functions` names, from the user's file. Calling this scores completions with each."""

    def __init__(self, config: GrpoConfig) -> None:
        self._path = rewards_file(config.reward_functions_path)
        defined = {name: value for name, value in vars(self._run_file()).items() if callable(value)}
        for name in config.reward_functions:
            if name not in defined:
                raise InputError(f"reward_functions: {self._path} has no function {name}.{did_you_mean(name, defined)}")
        self._functions = {name: defined[name] for name in config.reward_functions}
        self._parameters = {name: Parameters(function) for name, function in self._functions.items()}
        self._take_messages = {
            name for name, x in self._parameters.items() if config.reward_functions_take_messages or x.declares_messages
        }

    def _run_file(self) -> types.ModuleType:
        source = read_bytes(self._path, advice="It is the reward_functions_path.")
        module = sys.modules[_MODULE] = types.ModuleType(_MODULE)  # Dataclasses and pickle look a module up by name.
        module.__file__ = self._path
        if not is_remote(self._path) and (folder := os.path.dirname(self._path)) not in sys.path:
            sys.path.append(folder)  # The file may import those beside it.
        try:
            exec(compile(source, self._path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            raise self._failure("reward_functions_path", error) from None
        return module

    def find_columns(self, rounds: Iterable[Iterable[str]], data: str) -> list[str]:
        """Returns the columns that functions are offered, and refuses a function that needs one which no record has.

        Each of the `rounds` holds the columns of some more records of `data`. They are read only while one is missing.
        """
        columns: dict[str, None] = {}
        missing: dict[str, str] = {}
        for names in rounds:
            columns |= dict.fromkeys(names)
            required = {x: name for name, found in self._parameters.items() for x in found.required_columns(columns)}
            if not (missing := {column: name for column, name in required.items() if column not in columns}):
                break
        for column, name in missing.items():
            raise InputError(
                f"The reward function {name} takes {column}, and no record of {data} has such a column. "
                f"{_listed(columns)}{did_you_mean(column, columns)}"
            )
        return list(columns)

    def __call__(
        self, samples: list[Sample], known_columns: Collection[str], state: TrainerState
    ) -> tuple[np.ndarray, RewardLog]:
        """Returns [samples, functions], with NaN where a function returned None, and what the functions logged."""
        columns = list(dict.fromkeys([*known_columns, *(name for x in samples for name in x.prompt.columns)]))

        def start(name: str, is_watched: bool = True) -> _Call:
            probe = None if name in self._take_messages else MessageProbe(is_watched)
            return _Call(self._functions[name], self._parameters[name], samples, columns, state, probe)

        scores = []
        log = RewardLog()
        for name, call in [(name, start(name)) for name in self._functions]:
            call.result()
            if call.probe and call.probe.reads_messages:
                logger.info("The reward function %s reads messages, so it gets those in place of text.", name)
                self._take_messages.add(name)
                call = start(name)
            elif call.probe and call.probe.has_misled:
                call = start(name, is_watched=False)
            result = call.result()
            if call.error:
                got_text = bool(call.probe) and any(x.prompt.messages is not None for x in samples)
                raise self._failure(f"The reward function {name}", call.error, _hint(call.error, columns, got_text))
            scores.append(_checked(name, result, samples))
            for metric, values in call.log.metrics.items():
                log.metrics[metric] += values
            log.columns |= call.log.columns
        return np.stack(scores, axis=1), log

    def _failure(self, what: str, error: BaseException, hint: str = "") -> InputError | RunError:
        """Describes an error in the user's code. A restart repeats it, unless a server or a disk was the cause."""
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == self._path]
        where = f"{self._path}, line {lines[-1]}" if lines else self._path
        kind = RunError if faults.classify(error) is faults.Fault.PASSING else InputError
        return kind(f"{what} ({where}) raised {type(error).__name__}: {str(error).rstrip('.')}.{hint}")


def _listed(columns: Iterable[str]) -> str:
    return f"The records' other columns are: {', '.join(columns) or 'none'}."


def _hint(error: BaseException, columns: list[str], got_text: bool) -> str:
    hint = f" {_listed(columns)}" if isinstance(error, KeyError | TypeError) else ""
    if got_text:
        hint += " It was passed text. If it expects lists of messages, set reward_functions_take_messages=true."
    return hint


def _as_list(result: Any) -> Any:
    """Unpacks an array or a generator. Anything else is left for `_checked` to refuse."""
    result = result.tolist() if hasattr(result, "tolist") else result
    return (
        list(result) if isinstance(result, Iterable) and not isinstance(result, str | bytes | set | Mapping) else result
    )


def _checked(name: str, values: Any, samples: list[Sample]) -> np.ndarray:
    """Returns a function's results as floats, with NaN for None, and refuses what is no reward for each sample."""
    if not isinstance(values, list):
        raise InputError(f"The reward function {name} returned {_shown(values)}, and not a list of numbers.")
    if len(values) != len(samples):
        raise InputError(f"The reward function {name} returned {len(values)} rewards for {len(samples)} texts.")
    for value, sample in zip(values, samples, strict=True):
        if value is not None and (fault := _fault_of(value)):
            raise InputError(
                f"The reward function {name} returned {_shown(value)} for the completion {sample.text!r:.200}. {fault}"
            )
    return np.array([math.nan if value is None else float(value) for value in values])


def _fault_of(reward: Any) -> str:
    """Says why a value is no valid reward. The text is empty if it is one."""
    try:
        size = math.fabs(reward)
    except OverflowError:
        size = sys.float_info.max
    except (TypeError, ValueError, RuntimeError):  # PyTorch raises the last for a tensor of several numbers.
        size = math.nan
    if not math.isfinite(size):
        return "That is no finite number. Where the function does not apply, return None."
    return f"A reward must lie between -{_LARGEST_REWARD:g} and {_LARGEST_REWARD:g}." if size > _LARGEST_REWARD else ""


def _shown(value: Any) -> str:
    try:
        return f"{value!r:.80}"
    except (ValueError, RecursionError):  # Python refuses to print an integer of thousands of digits.
        return f"a huge {type(value).__name__}"

"""Loads and calls the user's reward functions, and computes the advantages from their scores."""

import asyncio
import contextlib
import inspect
import logging
import math
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np

from maxmoe.config.sections.episodes import EpisodeConfig
from maxmoe.io.errors import InputError, did_you_mean
from maxmoe.rl.reward_arguments import MessageProbe, Parameters, Sample, TrainerState
from maxmoe.rl.user_code import USER_ERRORS, UserFiles, event_loop

logger = logging.getLogger(__name__)

_SPREAD_FLOOR = 1e-4
_LARGEST_REWARD = 1e30  # The step holds rewards in float32, and adds them up over a batch.


def advantages(rewards_PG: np.ndarray, scale: str = "group") -> np.ndarray:
    """Centers each group's rewards, and divides as `scale_rewards` says. A group of equal ones gets exactly 0.

    A completion whose reward is NaN is left out of its group's statistics, and gets 0.
    """
    rewards = np.ma.masked_invalid(rewards_PG)
    centered = rewards - rewards.mean(axis=1, keepdims=True)
    if scale != "none":
        centered /= rewards.std(axis=1 if scale == "group" else None, ddof=1, keepdims=True) + _SPREAD_FLOOR
    return (centered * (rewards.ptp(axis=1, keepdims=True) > 0)).filled(0)


def exact_match(last_words: list[str], answer: list[Any]) -> list[float | None]:
    """The built-in reward: whether the model's last words are the record's answer, or one of a list of answers."""

    def matches(words: str, wanted: Any) -> bool:
        choices = wanted if isinstance(wanted, list) else [wanted]
        return any(_after_reasoning(words) == _after_reasoning(str(choice)) for choice in choices)

    return [None if x is None else float(matches(words, x)) for words, x in zip(last_words, answer, strict=True)]


def _after_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2].strip()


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
                self._running = asyncio.run_coroutine_threadsafe(self._await(result), event_loop())
            else:
                self._result = _as_list(result)

    async def _await(self, awaitable: Awaitable[Any]) -> None:
        with self._noting_error():
            self._result = _as_list(await awaitable)

    @contextlib.contextmanager
    def _noting_error(self) -> Iterator[None]:
        try:
            yield
        except USER_ERRORS as error:
            self.error = error

    def result(self) -> Any:
        """Waits for the function, and gives what it returned. If it raised, `error` is set instead."""
        if self._running:
            try:
                self._running.result()
            finally:  # If a signal has cut the wait short, the function must not go on in the background.
                self._running.cancel()
        return self._result


class RewardFunctions:
    """The functions that `reward_functions` names, from the user's file. Calling this scores completions with each."""

    def __init__(self, config: EpisodeConfig, files: UserFiles) -> None:
        self._file = (
            files.open(config.reward_functions_path, "reward_functions_path") if config.reward_functions_path else None
        )
        self._functions = {name: self._find(name) for name in config.reward_functions}
        self.running = ""  # The name of the function that was called or awaited last.
        self._parameters = {name: Parameters(function) for name, function in self._functions.items()}
        self._take_messages = {
            name for name, x in self._parameters.items() if config.reward_functions_take_messages or x.declares_messages
        }

    def _find(self, name: str) -> Callable[..., Any]:
        if self._file is None or (name == exact_match.__name__ and not self._file.defines(name)):
            return exact_match
        return self._file.find(name, "reward_functions")

    def taking(self, argument: str) -> list[str]:
        """Names the functions that have a parameter of this name."""
        return [
            name for name, function in self._functions.items() if argument in inspect.signature(function).parameters
        ]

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
            self.running = name
            probe = None if name in self._take_messages else MessageProbe(is_watched)
            return _Call(self._functions[name], self._parameters[name], samples, columns, state, probe)

        scores = []
        log = RewardLog()
        for name, call in [(name, start(name)) for name in self._functions]:
            self.running = name
            call.result()
            if call.probe and call.probe.reads_messages:
                logger.info("The reward function %s reads messages, so it gets those in place of text.", name)
                self._take_messages.add(name)
                call = start(name)
            elif call.probe and call.probe.has_misled:
                call = start(name, is_watched=False)
            result = call.result()
            if call.error:
                assert self._file
                got_text = bool(call.probe) and any(x.prompt.messages is not None for x in samples)
                hint = _hint(call.error, columns, got_text)
                raise self._file.failure(f"The reward function {name}", call.error, hint)
            scores.append(_checked(name, result, samples))
            for metric, values in call.log.metrics.items():
                log.metrics[metric] += values
            log.columns |= call.log.columns
        return np.array(scores).reshape(len(scores), len(samples)).T, log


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
        raise InputError(f"The reward function {name} returned {shown(values)}, and not a list of numbers.")
    if len(values) != len(samples):
        raise InputError(f"The reward function {name} returned {len(values)} rewards for {len(samples)} texts.")
    for value, sample in zip(values, samples, strict=True):
        if value is not None and (fault := fault_of_reward(value)):
            raise InputError(
                f"The reward function {name} returned {shown(value)} for the completion {sample.text!r:.200}. {fault}"
            )
    return np.array([math.nan if value is None else float(value) for value in values])


def fault_of_reward(reward: Any) -> str:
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


def shown(value: Any) -> str:
    """Gives the start of a value that the user's code has returned, for an error message."""
    try:
        return f"{value!r:.80}"
    except (ValueError, RecursionError):  # Python refuses to print an integer of thousands of digits.
        return f"a huge {type(value).__name__}"

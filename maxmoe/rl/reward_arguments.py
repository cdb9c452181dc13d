"""Decides what a reward function is called with, so that those written for TRL and those that read text both work."""

import copy
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from maxmoe.data.encoding.prompts import Prompt
from maxmoe.data.records.conversations import Message

# TRL passes these to every function, beside the prompts, the completions and the columns.
_TRL_EXTRAS = ("completion_ids", "trainer_state", "log_metric", "log_extra", "environments")
_PROVIDED = ("prompts", "completions", "ended", "last_words", *_TRL_EXTRAS)
_MESSAGE_FIELDS = ("role", "content", "tool_calls")


class Sample(NamedTuple):
    """One completion to score, with its prompt."""

    prompt: Prompt
    text: str  # These are the model's turns, a line apart. Each has special tokens, but not the one that ended it.
    ids: list[int]  # These include the token that ended it, and any observations.
    has_ended: bool
    last_words: str = ""  # This is the model's last turn, without its reasoning, its calls and any stop string.
    messages: list[Message] | None = None  # Where something answers the model, these are all that follow the prompt.
    environment: Any = None


class TrainerState(NamedTuple):
    """The progress of the run, under the names that transformers' `TrainerState` has for it."""

    global_step: int
    max_steps: int
    epoch: float
    num_train_epochs: int
    is_world_process_zero: bool = True


class Parameters:
    """A reward function's signature, and the arguments that follow from it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._all = inspect.signature(function).parameters
        self._catch_all = next((name for name, x in self._all.items() if x.kind is x.VAR_KEYWORD), None)
        # It is a decorator's wrapper that is called, and its positional parameters may differ from the function's.
        outer = inspect.signature(function, follow_wrapped=False).parameters
        called = self._all if any(x.kind is x.VAR_POSITIONAL for x in outer.values()) else outer
        self._first_two = [name for name, x in called.items() if x.kind <= x.POSITIONAL_OR_KEYWORD][:2]
        self._has_varargs = any(x.kind is x.VAR_POSITIONAL for x in called.values())
        annotations = [self._all[name].annotation for name in ("prompts", "completions") if name in self._all]
        self.declares_messages = any("dict" in str(annotation).lower() for annotation in annotations)

    def _is_positional(self, columns: Collection[str]) -> bool:
        """Says whether the first two parameters stand for the prompts and the completions, whatever their names."""
        if "completions" in self._all:
            return self._first_two[1:] == ["completions"] and self._first_two[0] not in _PROVIDED[1:]
        if len(self._first_two) < 2:
            return self._has_varargs and not self._catch_all
        are_all_known = all(name in _PROVIDED or name in columns for name in self._first_two)
        return not (set(self._first_two) & {*_TRL_EXTRAS, "last_words"} or (self._catch_all and are_all_known))

    def required_columns(self, columns: Collection[str]) -> list[str]:
        """Returns the parameters that only a column can fill. `columns` are those known to exist."""
        filled = (*_PROVIDED, *(self._first_two if self._is_positional(columns) else ()))
        named = [x for x in self._all.values() if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
        return [x.name for x in named if x.default is x.empty and x.name not in filled]

    def bind(
        self, samples: list[Sample], columns: Collection[str], probe: "MessageProbe | None", extras: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Returns the positional and keyword arguments. They are copies, so no function can change what another sees.

        With a `probe`, a conversation is passed as its text, and otherwise as messages.
        """
        prompts, completions = map(list, zip(*(_prompt_and_completion(x, probe) for x in samples), strict=True))
        offered = extras | {"ended": [x.has_ended for x in samples], "last_words": [x.last_words for x in samples]}
        offered |= {name: [x.prompt.columns.get(name) for x in samples] for name in columns}
        offered |= {"prompts": prompts, "completions": completions, "completion_ids": [x.ids for x in samples]}

        is_positional = self._is_positional(columns)
        wanted = set(self._all)
        if self._catch_all:
            wanted |= {*columns, "prompts", "completions", *(() if self._catch_all == "columns" else _TRL_EXTRAS)}
        if is_positional:
            wanted -= {*self._first_two, "prompts", "completions"}
        keywords = {
            name: copy.deepcopy(x) if isinstance(x, list) else x for name, x in offered.items() if name in wanted
        }
        if "environments" in wanted and "environments" not in columns and samples[0].environment is not None:
            keywords["environments"] = [x.environment for x in samples]
        return [prompts, completions] if is_positional else [], keywords


def _prompt_and_completion(sample: Sample, probe: "MessageProbe | None") -> tuple[Any, Any]:
    prompt = sample.prompt
    if prompt.messages is None:
        return prompt.text, sample.text
    if probe is None:
        return copy.deepcopy((prompt.messages, sample.messages or [{"role": "assistant", "content": sample.text}]))
    return probe.text(prompt.text), probe.text(sample.text)


class MessageProbe:
    """A probe that finds out whether a function reads its texts as messages, as in `completion[0]["content"]`.

    A signature does not tell, and neither does an error, since many functions catch theirs and return 0. So the texts
    are of a subclass of `str` that reports such a read here.
    """

    def __init__(self, is_watching: bool = True) -> None:
        self._is_watching = is_watching
        self.reads_messages = False
        # The function indexed an empty text. It got a blank in place of IndexError, to show what it would do next.
        self.has_misled = False

    def text(self, text: str) -> str:
        return _Text(text, self) if self._is_watching else text


class _Probed(str):
    """A string that belongs to a probe. It is pickled as a plain one."""

    _probe: MessageProbe

    def __new__(cls, text: str, probe: MessageProbe | None = None) -> Any:
        self = super().__new__(cls, text)
        self._probe = probe or MessageProbe()
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def __deepcopy__(self, _: Any) -> "_Probed":
        return self


class _Text(_Probed):
    """A text that stands where TRL has a list of messages."""

    def __getitem__(self, index: Any) -> str:
        if not self and index in (0, -1):
            self._probe.has_misled = True
            return _Character("", self._probe)
        return (_Text if isinstance(index, slice) else _Character)(super().__getitem__(index), self._probe)

    def __add__(self, other: Any) -> str:
        self._probe.reads_messages |= isinstance(other, list)
        return _Text(super().__add__(other), self._probe) if isinstance(other, str) else NotImplemented

    def __iter__(self) -> Iterator[str]:
        return (_Character(character, self._probe) for character in super().__iter__())


class _Character(_Probed):
    """A character that stands where TRL has one message. It behaves as any other, and notes being taken for a dict."""

    def __getitem__(self, index: Any) -> str:
        self._probe.reads_messages |= isinstance(index, str)
        return super().__getitem__(index)

    def __contains__(self, part: Any) -> bool:
        self._probe.reads_messages |= part in _MESSAGE_FIELDS
        return super().__contains__(part)

    def __getattr__(self, name: str) -> Any:
        self._probe.reads_messages |= name == "get"
        raise AttributeError(f"'str' object has no attribute '{name}'")

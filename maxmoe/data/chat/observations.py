"""Encodes what a tool or an environment answers, as the ids that go between two turns of the model.

The model's own turns are never rendered or tokenized again. The template gets a made-up turn in their place, and only
what it writes after that turn is used.
"""

import functools
import json
import re
from typing import Any, NamedTuple

from maxmoe.data.chat.sandbox import QUESTION, RESERVED_TEXTS
from maxmoe.data.chat.template import ChatTemplate
from maxmoe.data.records.conversations import Conversation, Message
from maxmoe.data.tokenization.backends import Tokenizer

_STAND_IN = "Q7c1e94Text"  # With a number and a Z, this stands for a marker that an observation spells out.
_NUMBERED_STAND_IN = re.compile(rf"{_STAND_IN}(\d+)Z")
_ANSWER = {"role": "assistant", "content": "So."}
_REMEMBERED = 1024
_REMEMBERED_OPENINGS = 16  # A group's episodes start together, and mostly alike.


class Observation(NamedTuple):
    """The ids from the end of one turn of the model to the start of its next."""

    closer: list[int]  # These end a turn that the model has not ended itself.
    ids: list[int]


class ObservationEncoder:
    """An encoder of observations, under which text that spells a special token stays text."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer = tokenizer
        self._template = template
        markers = [*(token for token in tokenizer.added_tokens if token.strip()), _STAND_IN, *RESERVED_TEXTS]
        self._markers = sorted(markers, key=len, reverse=True)
        self._numbers = {marker: number for number, marker in enumerate(self._markers)}
        self._any_marker = re.compile("|".join(map(re.escape, self._markers)))
        self._encode = functools.lru_cache(_REMEMBERED)(self._encode_json)
        self._encode_opening = functools.lru_cache(_REMEMBERED_OPENINGS)(self._encode_opening_json)

    def encode(self, opening: Conversation, calls: list[dict[str, Any]], replies: list[Message]) -> Observation:
        """Encodes the replies to a turn with these calls. `opening` has the episode's tools and variables.

        It raises ValueError if the template refuses a reply or leaves it out.
        """
        # A template may repeat a call's name and id with its output, and none repeats the arguments.
        bare = [call | {"function": {"name": call["function"]["name"], "arguments": {}}} for call in calls]
        answer = {"role": "assistant", "content": "", "tool_calls": bare} if calls else _ANSWER
        return self._encode(json.dumps([self._masked([QUESTION, answer, *replies]), opening.tools, opening.variables]))

    def _encode_json(self, conversation: str) -> Observation:
        closer, text = self._template.after_answer(Conversation(*json.loads(conversation)))
        return Observation(self._tokenizer.encode_with_specials(closer), self._ids(text))

    def encode_opening(self, opening: Conversation, addition: str) -> tuple[str, list[int]]:
        """Gives the text and the ids of a prompt to whose last message an environment has added some text."""
        *earlier, last = opening.messages
        messages = [*earlier, last | {"content": last["content"] + self._masked(addition)}]
        return self._encode_opening(json.dumps(opening._replace(messages=messages)))

    def _encode_opening_json(self, conversation: str) -> tuple[str, list[int]]:
        text = self._template.text(Conversation(*json.loads(conversation)), asks=True)
        return _NUMBERED_STAND_IN.sub(lambda found: self._markers[int(found[1])], text), self._ids(text)

    def _masked(self, value: Any) -> Any:
        """Replaces each marker in the texts of a JSON value by its stand-in."""
        if isinstance(value, dict):
            return {self._masked(key): self._masked(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._masked, value))
        if not isinstance(value, str):
            return value
        text = value.encode(errors="replace").decode()  # No tokenizer takes half of a surrogate pair.
        return self._any_marker.sub(lambda found: f"{_STAND_IN}{self._numbers[found[0]]}Z", text)

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = []
        for number, part in enumerate(_NUMBERED_STAND_IN.split(text)):
            if number % 2:  # In two halves, not even a marker that is no special token is recognized.
                marker = self._markers[int(part)]
                ids += [int(x) for half in self._tokenizer.encode_plain([marker[:1], marker[1:]]) for x in half]
            else:
                ids += self._tokenizer.encode_with_specials(part)
        return ids

"""Renders a conversation, proves that the text holds all of it, and finds where each of its pieces ends.

Searching for a message's words proves nothing, since a short answer also occurs in the template's own words. So the
conversation is rendered a second time, with a numbered probe after each piece: a message's text, its reasoning, the
name in a call or in a tool's definition. Without the probes, that text must be the real one. A probe that is missing
shows a piece that was dropped, and each other probe shows where its piece ends.
"""

import bisect
import functools
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from maxmoe.data.chat.dialect import Dialect, arguments_of
from maxmoe.data.chat.sandbox import PROBE, Template
from maxmoe.data.records.conversations import Conversation, Message, check_size, excerpt, functions_called

_NUMBERED_PROBE = re.compile(rf"{PROBE}(\d+)Z")
_THINK_TAG = re.compile(r"</?think>")
_WORD = re.compile(r"\w+")
_UNKNOWN = -1  # This is the place of a piece that is in the text, where a probe changes what follows it.


class _Piece(NamedTuple):
    """One thing that the text must hold: a message's text or reasoning, a call, or a tool's definition."""

    turn: int  # It is -1 for a tool's definition.
    field: str
    item: int = 0  # This counts a message's calls, or the tools.


def words_of(text: str) -> str:
    """Returns the part of a message's text that its probe follows, so that the template trims the rest as before."""
    # Qwen's templates take a user's message that ends in this tag for a tool's.
    return text.rstrip().removesuffix("</tool_response>").rstrip()


class Rendering:
    """A conversation's text, and the places of its pieces in it.

    Making one raises ValueError that names a piece which the template has left out. The exception is the reasoning of a
    message that others follow, which many templates drop by design.
    """

    def __init__(self, template: Template, dialect: Dialect, conversation: Conversation, asks: bool) -> None:
        self._template = template
        self._dialect = dialect
        self._conversation = conversation
        self._asks = asks
        self.messages = conversation.messages
        self.text, self.tagged_spans = template.text_and_tags(conversation, asks)
        if PROBE in check_size(self.text):
            raise ValueError(f"the text holds {PROBE!r}, which is kept for finding the assistant's turns")
        self.words_ends: dict[int, int] = {}  # This says, by message, where its words end.
        self.name_ends: dict[int, int] = {}  # This says where the name in its last call ends.
        self.drops_trained_reasoning = False

        self._pieces = list(self._find_pieces())
        self._places = self._locate(range(len(self._pieces)))
        for number, piece in enumerate(self._pieces):
            self._prove(piece, self._places.get(number))

    def _find_pieces(self) -> Iterator[_Piece]:
        for item in range(len(self._conversation.tools or ())):
            yield _Piece(-1, "tools", item)
        for turn, message in enumerate(self.messages):
            is_answer = message["role"] == "assistant"
            if is_answer and len(message) > 2 and self._dialect.reasoning_field in message:
                yield _Piece(turn, self._dialect.reasoning_field)
            calls = message.get("tool_calls", ())
            # Empty text has nothing to prove, but an answer's start and end are found from it.
            if message["content"].strip() or (not calls and (is_answer or self._is_answered(turn))):
                yield _Piece(turn, "content")
            for item in range(len(calls)):
                yield _Piece(turn, "tool_calls", item)

    def _is_answered(self, turn: int) -> bool:
        return turn + 1 < len(self.messages) and self.messages[turn + 1]["role"] == "assistant"

    def _locate(self, numbers: range) -> dict[int, int]:
        """Returns the places of those pieces that are in the text. Halving finds a probe that changes the text."""
        parts = _NUMBERED_PROBE.split(self._template.text(self._probed(numbers), self._asks))
        texts = parts[::2]
        if "".join(texts) == self.text:
            found = zip(map(int, parts[1::2]), itertools.accumulate(map(len, texts)), strict=False)
            return dict(reversed(list(found)))  # The first place counts, since a call's name recurs with its output.
        if len(numbers) > 1:
            half = len(numbers) // 2
            return self._locate(numbers[:half]) | self._locate(numbers[half:])
        if len(parts) == 1:
            return {}
        rest = "".join(texts[1:])
        if self.text.endswith(rest):
            return {numbers[0]: len(self.text) - len(rest)}
        is_name = self._pieces[numbers[0]].field == "tool_calls"
        return {numbers[0]: len(texts[0]) if is_name and self.text.startswith(texts[0]) else _UNKNOWN}

    def _probed(self, numbers: range) -> Conversation:
        """Returns a copy of the conversation with a numbered probe after each of these pieces."""
        messages = [dict(message) for message in self.messages]
        tools = self._conversation.tools and list(self._conversation.tools)
        for number in numbers:
            turn, field, item = self._pieces[number]
            probe = f"{PROBE}{number}Z"
            if field == "tools":
                assert tools
                tools[item] = _with_probed_name(tools[item], probe)
            elif field == "tool_calls":
                if messages[turn][field] is self.messages[turn][field]:
                    messages[turn][field] = list(messages[turn][field])
                messages[turn][field][item] = _with_probed_name(messages[turn][field][item], probe)
            else:
                text = messages[turn][field]
                words = words_of(text)
                messages[turn][field] = type(text)(words + probe + text[len(words) :])
        return Conversation(messages, tools)

    def _prove(self, piece: _Piece, place: int | None) -> None:
        """Raises ValueError unless the text holds a piece. `place` is where its probe was, or None if nowhere."""
        turn, field, item = piece
        if field == "tools":
            if place is None:
                name = (self._conversation.tools or [])[item]["function"]["name"]
                raise _left_out(f"the definition of the tool {name}")
            return
        message = self.messages[turn]
        if field == "tool_calls":
            self._prove_call(functions_called(message)[item], place)
            if place is not None and place != _UNKNOWN:
                self.name_ends[turn] = place
            return
        words = words_of(message[field]).lstrip()
        if place is None or not self.text.endswith(words, 0, place):
            self._prove_changed_text(turn, field, words, place)
        if field == "content" and place is not None and place != _UNKNOWN:
            self.words_ends[turn] = place

    def _prove_changed_text(self, turn: int, field: str, words: str, place: int | None) -> None:
        """Proves a text that the template has not copied exactly, as when it escapes it or drops its reasoning."""
        message = self.messages[turn]
        region = "" if place is None else self._around(place, reaches_on=False)
        if field != "content" or ("tool_calls" in message and self._dialect.takes_words_for_reasoning):
            reasoning = words
            answer = ""
        elif message["role"] == "assistant":
            reasoning, _, answer = words.rpartition("</think>")
        else:
            reasoning = ""
            answer = words
        if not _holds(region, answer):
            raise _left_out(f"the {message['role']} message {excerpt(answer.strip())}")
        if not all(_holds(region, part) for part in _THINK_TAG.split(reasoning)):
            if turn == len(self.messages) - 1:
                raise _left_out(f"the last message's reasoning {excerpt(_THINK_TAG.sub('', reasoning).strip())}")
            self.drops_trained_reasoning |= bool(message.get("weight", 1))

    def _prove_call(self, function: dict[str, Any], place: int | None) -> None:
        if place is None:
            raise _left_out(f"the call of {function['name']} with {excerpt(arguments_of(function))}")
        region = self._around(place, reaches_on=True)
        if not all(_holds(region, text) for text in _leaves(arguments_of(function))):
            raise _left_out(f"arguments of the call of {function['name']} with {excerpt(arguments_of(function))}")

    @functools.cached_property
    def _sorted_places(self) -> list[int]:
        return sorted({0, len(self.text), *self._places.values()} - {_UNKNOWN})

    def previous_place(self, place: int) -> int:
        return self._sorted_places[max(bisect.bisect_left(self._sorted_places, place) - 1, 0)]

    def next_place(self, place: int) -> int:
        places = self._sorted_places
        return places[min(bisect.bisect_right(places, place), len(places) - 1)]

    def _around(self, place: int, reaches_on: bool) -> str:
        """Returns the text from the end of the previous piece, to this place or to the end of the next piece."""
        if place == _UNKNOWN:
            return self.text
        return self.text[self.previous_place(place) : self.next_place(place) if reaches_on else place]


def _with_probed_name(wrapped: Message, probe: str) -> Message:
    return wrapped | {"function": wrapped["function"] | {"name": wrapped["function"]["name"] + probe}}


def _leaves(value: Any) -> Iterator[str]:
    """Yields the keys, texts and integers of a JSON value. Templates spell other values in ways of their own."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield key
            yield from _leaves(item)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    elif type(value) in (str, int):
        yield str(value)


def _holds(region: str, text: str) -> bool:
    """Says whether a region has every word of a text, which a template may quote, escape or space differently."""
    if text.strip() in region or json.dumps(text, ensure_ascii=False)[1:-1] in region:
        return True
    missing = set(_WORD.findall(text)).difference(_WORD.findall(region))
    return all(word in region or json.dumps(word)[1:-1] in region for word in missing)


def _left_out(what: str) -> ValueError:
    return ValueError(f"the chat template leaves out {what}. Give a chat_template that renders it")

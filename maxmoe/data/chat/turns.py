"""Finds where each of the assistant's turns starts and ends in a conversation's text, under any chat template.

A template may rewrite a turn once others follow it: it drops the reasoning, or closes the turn with another token. So
the text of the first few messages need not be the start of the whole text. A `Rendering` instead tells where each
message's words end. A turn starts after as much of the generation prompt as follows the previous message's words, and
ends with the marker that follows its own. Made-up exchanges show those prompts and markers once for each template.
"""

import functools
import json
import os
import re
from collections.abc import Iterable
from typing import Any

from maxmoe.data.chat.dialect import Dialect
from maxmoe.data.chat.rendering import Rendering, words_of
from maxmoe.data.chat.sandbox import PROBE, QUESTION, Template
from maxmoe.data.records.conversations import Conversation, Message, excerpt, functions_called

_TAG = r"<[^<>\s]+>"
_PROBED_ANSWER = {"role": "assistant", "content": PROBE}


class TurnFinder:
    """A finder of the assistant's turns in the text of one template.

    A marker is one of the tokenizer's added tokens, or a tag in angle brackets that the tokenizer spells out.
    """

    def __init__(self, template: Template, dialect: Dialect, added_tokens: Iterable[str]) -> None:
        self._template = template
        self._dialect = dialect
        others = sorted((x for x in added_tokens if x.strip() and not re.fullmatch(_TAG, x)), key=len, reverse=True)
        marker = "|".join([*map(re.escape, others), _TAG])
        self._marker = re.compile(marker)
        self._next_marker = re.compile(rf"\s*(?:{marker})")
        self._marker_or_word = re.compile(rf"{marker}|\w+")
        self._prompts: dict[str, tuple[str, str] | None] = {}

    @functools.cached_property
    def _after_last_answer(self) -> str:
        return self._template.sample(QUESTION, _PROBED_ANSWER).rpartition(PROBE)[2]

    @functools.cached_property
    def _around_earlier_answer(self) -> tuple[str, str]:
        before, _, after = self._template.sample(QUESTION, _PROBED_ANSWER, QUESTION).rpartition(PROBE)
        return before, after

    @functools.cached_property
    def _closer(self) -> str:
        """The text that closes a last turn. It is empty where the template leaves that turn open."""
        last = self._after_last_answer
        # What only a last turn has, after the part that all turns share, ends the conversation and not the turn.
        return last[: self._shared_length(last, self._around_earlier_answer[1])].rstrip() or last.rstrip()

    @functools.cached_property
    def generation_prompt(self) -> str:
        """The text that the template appends to ask for an answer."""
        prompt = self._template.sample(QUESTION, asks=True)
        return prompt[self._shared_length(prompt, self._template.sample(QUESTION)) :]

    @functools.cached_property
    def end_marker(self) -> str:
        """The marker at which a model stops after an answer, or empty text if there is none."""
        markers = self._marker.findall(self._closer or self._opening(self._around_earlier_answer[1], 0))
        return markers[-1] if markers else ""

    def end_marker_of_call(self) -> str:
        """Returns the marker at which a model stops after a tool call, or empty text if there is none."""
        calling = Conversation([QUESTION, self._dialect.sample_call()])
        return self.missing_closer(calling) or self.last_marker(self._after_sample_call)

    def missing_closer(self, conversation: Conversation) -> str:
        """Returns the marker that ends a last turn which the template leaves open, as a next message would."""
        last = conversation.messages[-1]
        if last["role"] != "assistant" or self._closer:
            return ""
        if "tool_calls" not in last:
            return self._opening(self._around_earlier_answer[1], 0).removeprefix(self._after_last_answer)
        answered = conversation._replace(messages=[*conversation.messages, self._dialect.sample_output(PROBE)])
        before_output = self._template.text(answered).partition(PROBE)[0]
        marker = self.last_marker(self._template.text(conversation).rstrip())
        return self._opening(before_output.rpartition(marker)[2], 0).lstrip() if marker else ""

    def spans(self, rendering: Rendering) -> list[tuple[int, int]]:
        """Returns where in the text each of the assistant's turns starts and ends. It raises ValueError if unsure."""
        spans: list[tuple[int, int]] = []
        for turn, message in enumerate(rendering.messages):
            if message["role"] != "assistant":
                continue
            earlier_end = spans[-1][1] if spans else 0
            has_calls = "tool_calls" in message
            if (within := (rendering.name_ends if has_calls else rendering.words_ends).get(turn)) is None:
                raise _unsure(message)
            start = self._start(rendering, turn, within, earlier_end)
            end = self._end_of_calls(rendering, turn) if has_calls else self._end_of_words(rendering, turn)
            if not earlier_end <= start <= end:
                raise _unsure(message)
            spans.append((start, end))
        return spans

    def _prompt_after(self, role: str) -> tuple[str, str] | None:
        """Returns the text between a message of this role and its answer, split before the first marker.

        The result is None where the template asks for no answer after such a message.
        """
        if role not in self._prompts:
            messages = [{"role": role, "content": PROBE}]
            if role == self._dialect.tool_role:
                messages = [QUESTION, self._dialect.sample_call(), self._dialect.sample_output(PROBE)]
            elif role not in ("user", "system", "developer"):
                messages = [QUESTION, *messages]
            _, probe, prompt = self._template.sample_or_nothing(*messages, asks=True).rpartition(PROBE)
            cut = found.start() if (found := self._marker.search(prompt)) else len(prompt)
            self._prompts[role] = (prompt[:cut], prompt[cut:]) if probe else None
        return self._prompts[role]

    def _start(self, rendering: Rendering, turn: int, within: int, earlier_end: int) -> int:
        """Returns where a turn starts. `within` is a place inside it, and `earlier_end` ends the turn before."""
        previous = rendering.messages[turn - 1]
        if not turn or previous["role"] == "assistant" or not (prompt := self._prompt_after(previous["role"])):
            return self._start_after_header(rendering, turn, within, earlier_end)
        if (place := rendering.words_ends.get(turn - 1)) is None:
            raise _unsure(rendering.messages[turn])
        text = rendering.text
        if place < earlier_end or place > within:  # The template has moved the message, as it may a system message.
            return self._start_after_header(rendering, turn, within, earlier_end)
        whole = "".join(prompt)
        ends = _ends_of_text(text, place, previous["content"])
        for end in ends:
            if text.startswith(whole, end):
                return end + len(whole)
        # What precedes the first marker may depend on the message, as when it holds the id of a call.
        marker = self._marker.match(prompt[1])
        if marker and (found := text.find(marker[0], place, within)) >= 0:
            return found + self._shared_length(prompt[1], text[found : found + len(prompt[1])])
        return max(end + self._shared_length(whole, text[end : end + len(whole)]) for end in ends)

    @functools.cached_property
    def _header(self) -> str:
        """The part of the generation prompt that a turn keeps once others follow it."""
        prompt = self.generation_prompt
        after_question = self._around_earlier_answer[0].rpartition(QUESTION["content"])[2]
        header = next(x for x in (prompt[:n] for n in range(len(prompt), -1, -1)) if x in after_question)
        return header[: self._shared_length(prompt, header)]

    def _start_after_header(self, rendering: Rendering, turn: int, within: int, earlier_end: int) -> int:
        """Returns the start of a turn that follows no question: the first message, or one after another answer."""
        text = rendering.text
        message = rendering.messages[turn]
        if not self._header.strip():
            if turn not in rendering.words_ends:
                return earlier_end
            words = words_of(message["content"])
            kept = words if text.endswith(words, 0, rendering.words_ends[turn]) else words.lstrip()
            return max(rendering.words_ends[turn] - len(kept), earlier_end)
        # In a template that leaves turns open, the header is also what has ended the turn before.
        earliest = max(earlier_end - len(self._header), rendering.words_ends.get(turn - 1, 0) if turn else 0)
        if (found := text.find(self._header, earliest, within)) < 0:
            raise _unsure(message)
        prompt = self.generation_prompt
        return found + self._shared_length(prompt, text[found : found + len(prompt)])

    def _end_of_words(self, rendering: Rendering, turn: int) -> int:
        """Returns where a turn without calls ends, which is after the marker that closes it."""
        text = rendering.text
        ends = _ends_of_text(text, rendering.words_ends[turn], rendering.messages[turn]["content"])
        for end in ends:
            if self._closer and text.startswith(self._closer, end):
                return end + len(self._closer)
        for end in ends:
            for closer in (self._opening(text, end), self._after_last_answer):
                if closer and text.startswith(closer, end):
                    return end + len(closer)
        return ends[0]

    def _after_name(self, message: Message) -> str:
        """Returns the text from the name in a message's last call to the end of its turn, where that is the last."""
        *calls, last = message["tool_calls"]
        probed = last | {"function": last["function"] | {"name": last["function"]["name"] + PROBE}}
        said = self._template.sample(QUESTION, message | {"tool_calls": [*calls, probed]}).partition(PROBE)[2]
        said = said.replace(PROBE, "").rstrip()
        if self._closer and said.endswith(whole_closer := self._after_last_answer.rstrip()):
            return said.removesuffix(whole_closer) + self._closer
        return said

    @functools.cached_property
    def _after_sample_call(self) -> str:
        return self._after_name(self._dialect.sample_call())

    @functools.cached_property
    def _call_closer(self) -> str:
        """The marker that ends a turn with calls, if that is its only place after the last call's name."""
        marker = self.last_marker(self._after_sample_call)
        return marker if marker and self._after_sample_call.count(marker) == 1 else ""

    def _end_of_calls(self, rendering: Rendering, turn: int) -> int:
        """Returns where a turn with calls ends.

        No probe fits after a call. But templates keep the end of a call as it was when that turn was the last.
        """
        text = rendering.text
        message = rendering.messages[turn]
        # A few templates put a message's words after its calls.
        name_end = rendering.name_ends[turn]
        limit = rendering.next_place(max(name_end, rendering.words_ends.get(turn, 0)))
        closer = self._call_closer
        holds_closer = closer in json.dumps(
            [message["content"], functions_called(message)[-1]], ensure_ascii=False, default=str
        )
        if not holds_closer and (found := text.find(closer, name_end, limit)) >= 0:
            end = found + len(closer)
        else:
            said = self._after_name(message)
            if self._closer and said.endswith(self._closer) and text.find(self._closer, name_end, limit) < 0:
                # Such a template closes an earlier turn with another marker than the last.
                said = said.removesuffix(self._closer) + self._opening(self._around_earlier_answer[1], 0)
            ending = self.last_marker(said) or said[-1:]
            occurrences = re.compile(re.escape(ending)).finditer(text, name_end, limit)
            ends = [found.end() for found, _ in zip(occurrences, range(said.count(ending)), strict=False)]
            if not ending or not ends:
                raise _unsure(message)
            end = max(ends, key=lambda end: common_length(said[::-1], text[name_end:end][::-1]))
        return end if self._closer else end + len(self._opening(text, end))

    def _opening(self, text: str, place: int) -> str:
        """Returns the marker that comes next, with any white space before it, or empty text if words come first."""
        found = self._next_marker.match(text, place)
        return found[0] if found else ""

    def last_marker(self, text: str) -> str:
        """Returns the marker with which a text ends, or empty text."""
        markers = self._marker.findall(text[-256:])
        return markers[-1] if markers and text.endswith(markers[-1]) else ""

    def _shared_length(self, first: str, second: str) -> int:
        """Counts the characters that both start with, short of a marker or word of `first` in which they part."""
        length = common_length(first, second)
        parted = (x.start() for x in self._marker_or_word.finditer(first) if x.start() < length < x.end())
        return next(parted, length)


def common_length(first: Any, second: Any) -> int:
    """Counts the items that two sequences start with alike."""
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def _ends_of_text(text: str, place: int, content: str) -> list[int]:
    """Returns where a message's text may end, whose words end at `place`: as it is stored, or trimmed."""
    if not (rest := content[len(words_of(content)) :]):
        return [place]
    return [place + len(kept) for kept in (rest, rest.rstrip(), "") if text.startswith(kept, place)]


def _unsure(message: Message) -> ValueError:
    said = message["content"] or [function["name"] for function in functions_called(message)]
    return ValueError(
        f"the chat template does not show for sure where the assistant's message {excerpt(said)} starts and ends. "
        "Mark the assistant's turns in chat_template with {% generation %}"
    )

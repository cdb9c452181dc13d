"""Splits a model's answer, as it streams, into its reasoning, its words and its tool calls."""

from collections.abc import Iterator

from maxmoe.generation.answers.tool_calls import HARMONY_MARKERS, Call, CallFormat, Schemas
from maxmoe.generation.text_stream import begun_length

REASONING = "reasoning_content"
CONTENT = "content"
# These three parts of an answer are held back until it is clear what they are.
_START = "start"
_HEADER = "header"
_CALLS = "calls"

_END_OF_REASONING = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}

Delta = tuple[str, str]  # The field of a message, and some more of its text.


class AnswerSplitter:
    """Reads one answer. The result is the same however the text is cut into pieces.

    `prompt_end` is the last of the prompt's text, which may have opened the reasoning, or one of gpt-oss's messages.
    Without a `format`, a tool call stays in the words.
    """

    def __init__(self, prompt_end: str, format: CallFormat | None = None, schemas: Schemas | None = None) -> None:
        self.calls: list[Call] = []
        self.has_malformed_call = False
        self._format = format
        self._schemas = schemas or {}
        self._text = ""
        self._is_after_marker = False  # The blank space after a marker is dropped, as is that before one.
        self._has_channels = prompt_end.endswith("<|start|>assistant")
        self._part = _HEADER if self._has_channels else _START
        self._end_of_reasoning = ""
        for opener in _END_OF_REASONING:
            if prompt_end.rstrip().endswith(opener):
                self._begin_reasoning(opener)

    @property
    def markers(self) -> list[str]:
        """The marks that it must see, even where they are special tokens."""
        of_calls = (*self._format.openers, *self._format.markers) if self._format else ()
        of_reasoning = (mark.removesuffix("thought") for pair in _END_OF_REASONING.items() for mark in pair)
        return [*of_reasoning, *of_calls, *HARMONY_MARKERS * self._has_channels]

    def add(self, text: str) -> Iterator[Delta]:
        self._text += text
        while self._part != _CALLS:
            part = self._part
            if part == _START:
                self._read_start()
            elif part == _HEADER:
                self._read_header()
            elif words := self._read_words():
                yield part, words
            if self._part == part:
                return

    def finish(self) -> Iterator[Delta]:
        """Gives what was held back, and reads the calls."""
        text = self._text
        if self._part == _CALLS and self._format:
            self.calls, text = self._format.calls_in(text, self._schemas)
            self.has_malformed_call = sum(map(self._text.count, self._format.openers)) > len(self.calls)
        elif self._part == _HEADER and any(marker in text for marker in HARMONY_MARKERS):
            return  # The answer was cut within the header of a message.
        if text:
            yield REASONING if self._part == REASONING else CONTENT, text

    def _begin_reasoning(self, opener: str) -> None:
        self._part = REASONING
        self._end_of_reasoning = _END_OF_REASONING[opener]
        self._is_after_marker = True

    def _read_start(self) -> None:
        text = self._text.lstrip()
        if opener := next((opener for opener in _END_OF_REASONING if text.startswith(opener)), None):
            self._text = text.removeprefix(opener)
            self._begin_reasoning(opener)
        elif not any(opener.startswith(text) for opener in _END_OF_REASONING):
            self._part = CONTENT

    def _read_header(self) -> None:
        header, found, text = self._text.partition("<|message|>")
        if found and self._format and self._format.opener in header:
            self._part = _CALLS
        elif found:
            self._part = REASONING if "<|channel|>analysis" in header else CONTENT
            self._text = text

    def _read_words(self) -> str:
        """Gives the text up to the marker that ends the present part, or up to where that marker may have begun."""
        if self._has_channels:
            markers = ["<|end|>"]
            following = _HEADER
        elif self._part == REASONING:
            markers = [self._end_of_reasoning]
            following = CONTENT
        else:
            markers = list(self._format.openers) if self._format else []
            following = _CALLS
        text = self._text.lstrip() if self._is_after_marker else self._text
        if found := [(text.find(marker), marker) for marker in markers if marker in text]:
            place, marker = min(found)
            self._part = following
            self._text = text[place:] if following == _CALLS else text[place + len(marker) :]
            self._is_after_marker = following == CONTENT
            return text[:place].rstrip()
        words = text[: len(text) - begun_length(text, markers)].rstrip() if markers else text
        self._text = text[len(words) :]
        self._is_after_marker = self._is_after_marker and not words
        return words

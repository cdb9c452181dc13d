"""Turns a text's tokens into characters as they come, and finds its stop strings."""

from collections.abc import Callable, Collection, Sequence

from maxmoe.data.tokenization.backends import Tokenizer

_TOKENS_OF_CONTEXT = 4


class TextStream:
    """The text of a completion. No part of a stop string, and no half of a character, is ever given out.

    `before` is the text's prompt, where the completion must keep the space that it starts with. Special tokens are left
    out, except for those that are part of a stop string or of one of the `markers`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop_strings: Collection[str] = (),
        before: Sequence[int] = (),
        markers: Collection[str] = (),
    ) -> None:
        self.has_stopped = False
        self._tokenizer = tokenizer
        self._stops = stop_strings
        self._kept = [*stop_strings, *markers]
        # A token's text can depend on the one before it, so a few tokens that are out already are decoded again.
        self._ids = list(before[-_TOKENS_OF_CONTEXT:])
        self._decoded = len(self._ids)
        self._held = ""

    def add(self, token: int) -> str:
        """Gives the characters that this token has made certain."""
        if self.has_stopped:
            return ""
        spelling = self._tokenizer.decode([token], keep_special=True)
        if spelling and not self._tokenizer.decode([token]):
            is_kept = any(spelling in text for text in self._kept)
            return self._checked(self._new_text(is_last=True) + spelling) if is_kept else ""
        self._ids.append(token)
        return self._checked(self._new_text(is_last=False))

    def finish(self) -> str:
        """Gives what was held back in case more tokens came."""
        text = "" if self.has_stopped else self._checked(self._new_text(is_last=True))
        held = self._held
        self._held = ""
        return text + held

    def _new_text(self, is_last: bool) -> str:
        text = self._tokenizer.decode(self._ids)
        if self._decoded == len(self._ids) or (text.endswith("\ufffd") and not is_last):
            return ""
        earlier = self._tokenizer.decode(self._ids[: self._decoded])
        new_ids = self._ids[self._decoded :]
        self._ids = new_ids
        self._decoded = len(new_ids)
        return text.removeprefix(earlier) if text.startswith(earlier) else self._tokenizer.decode(new_ids)

    def _checked(self, new: str) -> str:
        text = self._held + new
        if found := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.has_stopped = True
            self._held = ""
            return text[: min(found)]
        certain = len(text) - begun_length(text, self._stops)
        self._held = text[certain:]
        return text[:certain]


def stop_conditions(tokenizer: Tokenizer | None, stop_strings: Collection[str]) -> list[Callable[[list[int]], bool]]:
    """Gives the `Request.stop_conditions` that end one text at any of these strings."""
    if not (tokenizer and stop_strings):
        return []
    stream = TextStream(tokenizer, stop_strings)

    def has_stopped(ids: list[int]) -> bool:
        stream.add(ids[-1])
        return stream.has_stopped

    return [has_stopped]


def begun_length(text: str, markers: Collection[str]) -> int:
    """Gives the length of the longest end of the text with which one of the markers begins."""
    longest = min(len(text), max(map(len, markers), default=0))
    return next((size for size in range(longest, 0, -1) if any(x.startswith(text[-size:]) for x in markers)), 0)

"""Conversations through a chat template, with the assistant's turns marked."""

import datetime
import json
import os
import re
from typing import Any, NoReturn

import numpy as np

from maxmoe.data.documents import Conversation
from maxmoe.data.tokenizers import Tokenizer
from maxmoe.errors import InputError, first_line, require

# Some templates print the day. The real one would give a resumed run other tokens.
_TODAY = datetime.datetime(2025, 1, 1)
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"  # Around what such tags enclose. Unicode keeps them for uses such as this.


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, needs_answer: bool = False) -> None:
        require("jinja2", "A chat template", extra="hf")
        from jinja2 import TemplateError, sandbox

        if not tokenizer.chat_template:
            raise InputError("The tokenizer has no chat template. Give one in chat_template.")
        # Set up as transformers does it, so that a template gives the same text.
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        environment.filters["generated"] = lambda text: _OPEN + text + _CLOSE
        environment.globals |= {"raise_exception": _refuse, "strftime_now": _TODAY.strftime}
        source = _GENERATION_TAG.sub(
            lambda tag: tag[1] + ("endfilter" if tag[2] else "filter generated") + tag[3], tokenizer.chat_template
        )
        try:
            self._template = environment.from_string(source)
        except TemplateError as error:
            raise InputError(f"The chat template is not valid Jinja: {first_line(error)}") from None
        self._tokenizer, self._needs_answer, self.identity = tokenizer, needs_answer, [source, needs_answer]

    def _marked_text(self, conversation: Conversation, asks: bool) -> str:
        tokens = self._tokenizer.named_tokens | {"bos_token": self._tokenizer.bos, "eos_token": self._tokenizer.eos}
        messages, tools = conversation
        # Templates ask whether a field is there.
        given = [{key: value for key, value in x.items() if value is not None or key == "content"} for x in messages]
        try:
            return self._template.render(
                messages=given, add_generation_prompt=asks, tools=tools, documents=None, **tokens
            )
        except Exception as error:  # A template can raise anything.
            raise InputError(
                f"The chat template refuses {json.dumps(messages, default=str)[:200]}: {first_line(error)}"
            ) from None

    def text(self, conversation: Conversation, asks: bool = False) -> str:
        """With `asks`, it ends where the assistant is to go on."""
        return self._marked_text(conversation, asks).replace(_OPEN, "").replace(_CLOSE, "")

    def check(self, conversation: Conversation) -> None:
        if re.search(f"[{_OPEN}{_CLOSE}]", json.dumps(conversation, ensure_ascii=False, default=str)):
            raise ValueError("the text holds U+FDD0 or U+FDD1, which are no characters")
        if not self._with_turns(conversation)[1] and self._needs_answer:
            raise ValueError(
                "no message has the role assistant, so nothing would be trained. "
                "To train on every turn, set sft_train_on_completion_only=false"
            )

    def _with_turns(self, conversation: Conversation) -> tuple[str, list[int]]:
        """The text, and where each of the assistant's turns starts and ends."""
        parts = re.split(f"[{_OPEN}{_CLOSE}]", self._marked_text(conversation, asks=False))
        text, bounds = "".join(parts), np.cumsum([len(part) for part in parts[:-1]]).tolist()
        if not bounds:
            turns = (turn for turn, message in enumerate(conversation.messages) if message["role"] == "assistant")
            bounds = [bound for turn in turns for bound in self._span(conversation, turn, text)]
        return text, bounds

    def encode(self, conversation: Conversation) -> tuple[np.ndarray, np.ndarray]:
        """The whole conversation's ids, and which of them are the assistant's."""
        text, bounds = self._with_turns(conversation)
        ids = self._tokenizer.encode_with_specials(text)
        places = [_common_length(ids, self._tokenizer.encode_with_specials(text[:bound])) for bound in bounds]
        is_own = np.zeros(len(ids), bool)
        for start, end in zip(places[::2], places[1::2], strict=False):
            is_own[start:end] = True
        return np.array(ids, np.int32), is_own

    def _span(self, conversation: Conversation, turn: int, text: str) -> tuple[int, int]:
        """From the end of the prompt for a turn, to the end of what closes it."""
        messages, tools = conversation
        so_far = self.text(Conversation(messages[: turn + 1], tools))
        said = _after_reasoning(str(messages[turn].get("content") or ""))
        if turn:
            start = _common_length(text, self.text(Conversation(messages[:turn], tools), asks=True))
        else:
            start = max(0, text.find(said))
        if text.startswith(so_far):
            return start, len(so_far)
        # The template rewrites earlier turns, as those do that drop old reasoning.
        said = said or _after_reasoning(so_far[_common_length(so_far, text[:start]) :])  # Such as a call of a tool.
        if (found := text.find(said, start)) < 0:
            raise InputError(
                f"The chat template hides the assistant's turn {said[:80]!r}. Mark it with {{% generation %}}."
            )
        end = found + len(said)
        return start, end + _common_length(text[end:], so_far[so_far.rfind(said) + len(said) :])


def _after_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2].strip()


def _common_length(first: Any, second: Any) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071

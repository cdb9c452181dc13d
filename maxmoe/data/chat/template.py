"""Puts conversations through a tokenizer's chat template, and marks the tokens that are trained."""

import bisect
import contextlib
import functools
import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from maxmoe.data.chat.dialect import Dialect
from maxmoe.data.chat.rendering import Rendering, words_of
from maxmoe.data.chat.sandbox import Template, compiled
from maxmoe.data.chat.turns import TurnFinder, common_length
from maxmoe.data.records.conversations import Conversation, excerpt
from maxmoe.data.tokenization.tokenizers import Tokenizer
from maxmoe.io.errors import InputError

_SET_BY_THE_RECORD = ("messages", "tools", "add_generation_prompt")
_SHORT_TEXT = 128  # The ids of a text of up to this many characters are remembered, since each turn has a header.


class Encoded(NamedTuple):
    """A conversation's ids, and which of them are trained."""

    ids: np.ndarray
    is_trained: np.ndarray
    whole_length: int  # The conversation has this many ids, before any turn is cut off.
    drops_reasoning: bool  # The template has dropped the reasoning of an earlier turn that is trained.


class _Setup(NamedTuple):
    """One template with one choice of variables, and what probing has found out about it."""

    template: Template
    dialect: Dialect
    turns: TurnFinder


class ChatTemplate:
    """A tokenizer's chat templates. `variables` are chat_template_kwargs, which a conversation's own override.

    Its methods raise ValueError with a reason, for a conversation that the template refuses or does not render whole.
    """

    def __init__(self, tokenizer: Tokenizer, variables: Mapping[str, Any] | None = None) -> None:
        self._sources = {name: x for name, x in tokenizer.chat_templates.items() if name in ("default", "tool_use")}
        if not self._sources:
            raise InputError("The tokenizer has no chat template. Give one in chat_template.")
        for source in self._sources.values():
            compiled(source)
        self._tokenizer = tokenizer
        self._markers = {number: token for token, number in tokenizer.added_tokens.items() if token.strip()}
        self._is_marker = np.isin(np.arange(tokenizer.vocab_size), list(self._markers))
        self._words = frozenset(re.findall(r"\w+", " ".join(self._sources.values())))
        if unread := self.unread(variables or {}):
            raise InputError(f"The chat template does not take {unread[0]}. Remove it from chat_template_kwargs.")
        tokens = tokenizer.named_tokens | {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
        self._variables = tokens | dict(variables or {})
        self._setup_for = functools.lru_cache(64)(self._new_setup)
        self._short_ids = functools.lru_cache(256)(tokenizer.encode_with_specials)

    def unread(self, variables: Mapping[str, Any]) -> list[str]:
        """Names the variables that would have no effect."""
        return [name for name in variables if name not in self._words or name in _SET_BY_THE_RECORD]

    def _setup(self, conversation: Conversation) -> _Setup:
        """Selects a conversation's template. As in transformers, one with tools takes tool_use, if there is such."""
        name = "tool_use" if conversation.tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise InputError("The tokenizer has a chat template only for tools. Give another in chat_template.")
        variables = conversation.variables
        return self._setup_for(name, json.dumps(variables, default=str) if variables else "{}")

    def _new_setup(self, name: str, variables_as_json: str) -> _Setup:
        variables = json.loads(variables_as_json)
        if taken := [key for key in _SET_BY_THE_RECORD if key in variables]:
            raise ValueError(f"chat_template_kwargs must not hold {taken[0]}, which comes from the record's columns")
        # A switch that the template lacks leaves all of the record in the text. Any other value would be lost.
        if lost := [key for key in self.unread(variables) if variables[key] and variables[key] is not True]:
            raise ValueError(f"the chat template does not take {lost[0]} of chat_template_kwargs, and would drop it")
        template = Template(self._sources[name], self._variables | variables)
        dialect = Dialect(template)
        return _Setup(template, dialect, TurnFinder(template, dialect, self._markers.values()))

    @property
    def turns(self) -> TurnFinder:
        return self._setup(Conversation([])).turns

    def text(self, conversation: Conversation, asks: bool = False) -> str:
        """Renders a conversation. With `asks`, the text ends with the generation prompt."""
        setup = self._setup(conversation)
        return Rendering(setup.template, setup.dialect, self._spelled(setup, conversation), asks).text

    def after_answer(self, conversation: Conversation) -> tuple[str, str]:
        """Renders what follows a conversation's second message, which is the assistant's, up to the next answer.

        It gives that in two parts: the marker that ends the assistant's turn, and the rest.
        """
        setup = self._setup(conversation)
        question, answer, *replies = conversation.messages
        if "tool_calls" in answer and not setup.dialect.takes_parallel_calls:  # It would make a turn of each.
            answer = answer | {"tool_calls": answer["tool_calls"][:1]}
        spelled = setup.dialect.spell(conversation._replace(messages=[question, answer, *replies]))
        rendering = Rendering(setup.template, setup.dialect, spelled, asks=True)
        start, end = setup.turns.spans(rendering)[0]
        return setup.turns.last_marker(rendering.text[start:end]), rendering.text[end:]

    def _spelled(self, setup: _Setup, conversation: Conversation) -> Conversation:
        """Spells a conversation in the template's dialect, without any BOS or end token that the template adds."""
        conversation = setup.dialect.spell(conversation)
        messages = conversation.messages
        bos = self._tokenizer.bos
        eos = self._tokenizer.eos
        if bos and messages[0]["content"].startswith(bos):
            messages[0] = messages[0] | {"content": messages[0]["content"].removeprefix(bos)}
        for turn, message in enumerate(messages):
            if not (text := message["content"].rstrip()).endswith((">", "]", "assistant", eos or ">")):
                continue
            with contextlib.suppress(InputError):  # The template may take no plain exchange.
                if message["role"] == "assistant":
                    if end := next((x for x in (setup.turns.end_marker, eos) if x and text.endswith(x)), ""):
                        messages[turn] = message | {"content": text.removesuffix(end)}
                elif message["role"] == "user" and self._is_templated(text, setup.turns):
                    raise ValueError(f"the prompt {excerpt(text)} has been through the chat template already")
        return conversation

    def _is_templated(self, text: str, turns: TurnFinder) -> bool:
        """Says whether a text ends with the generation prompt, and so has been rendered already."""
        prompt = turns.generation_prompt.strip()
        return text.endswith(prompt) and any(marker in prompt for marker in self._markers.values())

    def encode(self, conversation: Conversation, answers_only: bool = True, most_ids: float = math.inf) -> Encoded:
        """Tokenizes a conversation, and marks the assistant's turns as trained, or all without `answers_only`.

        A conversation of more than `most_ids` keeps the whole turns that fit. It has no ids if no answer does.
        """
        setup = self._setup(conversation)
        conversation = self._spelled(setup, conversation)
        encoded, rendering, ids = self._encode(setup, conversation, answers_only)
        if len(ids) <= most_ids:
            return encoded
        # A turn may grow once it is the last, so each that might fit is tried, from the latest back.
        ends = sorted((rendering.words_ends | rendering.name_ends).items(), key=lambda item: item[1])
        ends = [(turn, end) for turn, end in ends if _is_trained_answer(conversation.messages[turn])]
        places = self._token_places(rendering.text, ids, encoded.ids, [end for _, end in ends])
        for turn in reversed([turn for (turn, _), place in zip(ends, places, strict=True) if place <= most_ids]):
            shorter = self._encode(setup, conversation.up_to(turn + 1), answers_only)[0]
            if len(shorter.ids) <= most_ids:
                return shorter._replace(whole_length=len(ids))
        return Encoded(encoded.ids[:0], encoded.is_trained[:0], len(ids), False)

    def _encode(
        self, setup: _Setup, conversation: Conversation, answers_only: bool
    ) -> tuple[Encoded, Rendering, list[int]]:
        rendering = Rendering(setup.template, setup.dialect, conversation, asks=False)
        text = rendering.text + setup.turns.missing_closer(conversation)
        spans = _weighted_spans(setup.turns, rendering, answers_only, len(text))
        ids = self._tokenizer.encode_with_specials(text)
        id_array = np.fromiter(ids, np.int32, len(ids))
        places = self._token_places(text, ids, id_array, [bound for start, end, _ in spans for bound in (start, end)])
        is_trained = np.zeros(len(ids), bool) if answers_only else np.ones(len(ids), bool)
        for start, end, (_, _, weight) in zip(places[::2], places[1::2], spans, strict=True):
            is_trained[start:end] = weight
        return Encoded(id_array, is_trained, len(ids), rendering.drops_trained_reasoning), rendering, ids

    def _token_places(self, text: str, ids: list[int], id_array: np.ndarray, bounds: list[int]) -> list[int]:
        """Counts the tokens that lie wholly before each of the bounds, which are in order.

        No token reaches over a marker, so only the text from the last marker to a bound is tokenized again. Where the
        previous bound is nearer and lies between two tokens, that is tried first.
        """
        anchors = self._anchors(text, id_array)[::-1]
        places = []
        marker = clean_bound = (0, 0)
        for bound in bounds:
            while anchors and anchors[-1][0] < bound:
                marker = anchors.pop()
            for start, first in (max(marker, clean_bound), marker, (0, 0)):
                encode = self._short_ids if bound - start <= _SHORT_TEXT else self._tokenizer.encode_with_specials
                alone = encode(text[start:bound])
                if not alone or alone[0] in ids[first : first + 1]:
                    break
            if ids[first : first + len(alone)] == alone:
                clean_bound = (bound, first + len(alone))
                places.append(first + len(alone))
            else:
                places.append(self._tokens_within(ids, first, alone))
        return places

    def _anchors(self, text: str, ids: np.ndarray) -> list[tuple[int, int]]:
        """Returns each marker's place in the text and among the ids, if it occurs equally often in both."""
        (places,) = self._is_marker.take(ids).nonzero()
        tokens = [self._markers[number] for number in ids.take(places).tolist()]
        sure = {token for token in set(tokens) if text.count(token) == tokens.count(token)}
        anchors = []
        searched = 0
        for token, place in zip(tokens, places.tolist(), strict=True):
            if token in sure:
                start = text.find(token, searched)
                anchors.append((start, place))
                searched = start + len(token)
        return anchors

    def _tokens_within(self, ids: list[int], first: int, alone: list[int]) -> int:
        """Counts the tokens up to the end of a text that starts at `first`, and has the ids `alone` by itself.

        Those may differ at its end from the ids that it has in the whole, as when one token takes two line ends.
        """
        decode = self._tokenizer.decode
        alike = common_length(ids[first : first + len(alone)], alone)
        rest = decode(alone[alike:])
        count = shared = first + alike
        while decode(ids[count : count + 1]) and rest.startswith(decode(ids[shared : count + 1])):
            count += 1
        return count


def _is_trained_answer(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1)


def _weighted_spans(
    turns: TurnFinder, rendering: Rendering, answers_only: bool, length: int
) -> list[tuple[int, int, int]]:
    """Returns the start, end and weight of each stretch of text that has a weight. `length` counts an added closer."""
    messages = rendering.messages
    weights = [message.get("weight", 1) for message in messages if message["role"] == "assistant"]
    spans = rendering.tagged_spans
    if not spans and (answers_only or not all(weights)):
        spans = turns.spans(rendering)
    if answers_only and not spans:
        raise ValueError(
            "no message has the role assistant, so nothing would be trained. "
            "To train on every turn, set sft_train_on_completion_only=false"
        )
    if len(spans) != len(weights):
        weights = [1] * len(spans) if all(weights) else _weights_of_tags(spans, turns.spans(rendering), weights)
    weighted = [(start, end, weight) for (start, end), weight in zip(spans, weights, strict=True)]
    if weighted and length > len(rendering.text):
        weighted[-1] = (weighted[-1][0], length, weights[-1])
    for turn, message in enumerate(messages):
        if "weight" not in message or message["role"] == "assistant":
            continue
        if message["weight"] and answers_only:
            raise ValueError(
                f"the {message['role']} message {excerpt(message['content'])} asks to be trained, and only the "
                "assistant's are. Set sft_train_on_completion_only=false"
            )
        if not message["weight"] and not answers_only and (end := rendering.words_ends.get(turn)):
            weighted.append((max(end - len(words_of(message["content"])), rendering.previous_place(end)), end, 0))
    return sorted(weighted)


def _weights_of_tags(tags: list[tuple[int, int]], turns: list[tuple[int, int]], weights: list[int]) -> list[int]:
    """Returns the weight of each generation tag, which may enclose part of a turn or several turns."""
    starts, ends = zip(*turns, strict=True)
    found = []
    for start, end in tags:
        last = bisect.bisect_left(starts, end)
        covered = set(weights[bisect.bisect_right(ends, start) : last])
        if len(covered) > 1:
            raise ValueError("the chat template's generation tags enclose a message of weight 0 and another at once")
        # Tags between two turns hold a header, which counts only if both are trained.
        found.append(covered.pop() if covered else min(weights[max(last - 1, 0) : last + 1]))
    return found


def end_of_turn_id(tokenizer: Tokenizer) -> int | None:
    """Returns the token that ends the assistant's turn under the tokenizer's chat template, if one token does."""
    return _marker_id(tokenizer, lambda turns: turns.end_marker)


def end_of_call_id(tokenizer: Tokenizer) -> int | None:
    """Returns the token that ends a turn with a tool call, if one token does."""
    return _marker_id(tokenizer, TurnFinder.end_marker_of_call)


def _marker_id(tokenizer: Tokenizer, find: Callable[[TurnFinder], str]) -> int | None:
    if not tokenizer.chat_template:
        return None
    turns = ChatTemplate(tokenizer).turns
    try:
        ids = tokenizer.encode_with_specials(find(turns))
    except InputError:  # The template takes no such exchange.
        return None
    return ids[0] if len(ids) == 1 else None

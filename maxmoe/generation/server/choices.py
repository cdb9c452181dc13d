"""Writes each choice of an answer in OpenAI's form, a chunk at a time. A whole answer is its chunks, joined."""

import json
import secrets
from typing import Any

from maxmoe.data.tokenization.backends import Tokenizer
from maxmoe.generation.answers.splitter import CONTENT, REASONING, AnswerSplitter
from maxmoe.generation.answers.tool_calls import Call
from maxmoe.generation.engine.request import Request, Scored
from maxmoe.generation.server.orders import Order
from maxmoe.generation.server.protocol import ChatBody, CompletionBody
from maxmoe.generation.server.worker import Progress
from maxmoe.generation.text_stream import TextStream

Chunk = dict[str, Any]

_LOWEST_LOG_PROB = -9999.0  # JSON has no infinity, and OpenAI gives this in its place.


class Choice:
    """One choice of an answer. It ends at a stop string, and drops any tokens that the engine has made after that."""

    def __init__(self, index: int, request: Request, tokenizer: Tokenizer, stream: TextStream) -> None:
        self.index = index
        self.request = request
        self.token_count = 0
        self.finish_reason: str | None = None
        self._tokenizer = tokenizer
        self._stream = stream

    def chunk(self, progress: Progress) -> Chunk:
        pieces = []
        for token in progress.ids:
            pieces.append("" if token in self.request.stop_ids else self._stream.add(token))
            if self._stream.has_stopped:
                break
        is_first = not self.token_count
        self.token_count += len(pieces)
        rest = ""
        if progress.finish_reason or self._stream.has_stopped:
            rest = self._stream.finish()
            self.finish_reason = "stop" if self._stream.has_stopped else progress.finish_reason
        fields = self._fields(
            "".join(pieces) + rest, list(zip(progress.ids, progress.scores[: len(pieces)], strict=False)), is_first
        )
        return {"index": self.index, **fields, "finish_reason": self.finish_reason}

    def _fields(self, text: str, tokens: list[tuple[int, Scored]], is_first: bool) -> Chunk:
        raise NotImplementedError

    def whole(self, chunks: list[Chunk]) -> Chunk:
        raise NotImplementedError

    def _spelled(self, token: int) -> str:
        """Decoded alone, a token could lose the space that it starts with."""
        before = self.request.prompt[-1:]
        earlier, text = (self._tokenizer.decode(ids, keep_special=True) for ids in (before, [*before, token]))
        is_clean = text.startswith(earlier) and "\ufffd" not in earlier
        return text.removeprefix(earlier) if is_clean else self._tokenizer.decode([token], keep_special=True)

    @staticmethod
    def _joined_log_probs(chunks: list[Chunk]) -> Chunk | None:
        first = chunks[0]["logprobs"]
        return first and {name: [x for chunk in chunks for x in chunk["logprobs"][name]] for name in first}


class TextChoice(Choice):
    """A choice of /v1/completions."""

    def __init__(self, index: int, order: Order, body: CompletionBody, tokenizer: Tokenizer) -> None:
        request = order.requests[index]
        super().__init__(index, request, tokenizer, TextStream(tokenizer, order.stop_strings, request.prompt))
        self._body = body
        self._offset = 0 if body.echo else len(tokenizer.decode(request.prompt))

    def _fields(self, text: str, tokens: list[tuple[int, Scored]], is_first: bool) -> Chunk:
        request = self.request
        scored: list[tuple[int, Scored | None]] = list(tokens)
        if is_first and self._body.echo:
            text = self._tokenizer.decode(request.prompt) + text
            scored[:0] = zip(request.prompt, [None, *request.prompt_scores], strict=False)
        if self._body.logprobs is None:
            return {"text": text, "logprobs": None}
        logprobs: Chunk = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, score in scored:
            spelled = self._spelled(token)
            # Several tokens may be spelled alike, and then the likeliest must be the one that stays.
            top = sorted({(token, score.log_prob), *score.top}, key=lambda pair: pair[1]) if score else []
            logprobs["tokens"].append(spelled)
            logprobs["token_logprobs"].append(score and _finite(score.log_prob))
            logprobs["top_logprobs"].append({self._spelled(x): _finite(value) for x, value in top} or None)
            logprobs["text_offset"].append(self._offset)
            self._offset += len(spelled) if self._tokenizer.decode([token]) else 0
        return {"text": text, "logprobs": logprobs}

    def whole(self, chunks: list[Chunk]) -> Chunk:
        return chunks[-1] | {"text": "".join(x["text"] for x in chunks), "logprobs": self._joined_log_probs(chunks)}


class ChatChoice(Choice):
    """A choice of /v1/chat/completions. Its tool calls come whole, in the last chunk."""

    def __init__(
        self, index: int, order: Order, body: ChatBody, tokenizer: Tokenizer, splitter: AnswerSplitter
    ) -> None:
        stream = TextStream(tokenizer, order.stop_strings, markers=splitter.markers)
        super().__init__(index, order.requests[index], tokenizer, stream)
        self._body = body
        self._splitter = splitter

    def _fields(self, text: str, tokens: list[tuple[int, Scored]], is_first: bool) -> Chunk:
        delta: Chunk = {"role": "assistant", CONTENT: ""} if is_first else {}
        for field, words in [*self._splitter.add(text), *(self._splitter.finish() if self.finish_reason else ())]:
            delta[field] = delta.get(field, "") + words
        if calls := self._splitter.calls:
            delta["tool_calls"] = [{"index": number} | _tool_call(call) for number, call in enumerate(calls)]
            self.finish_reason = "tool_calls" if self.finish_reason == "stop" else self.finish_reason
        entries = [
            self._entry(token, score.log_prob) | {"top_logprobs": [self._entry(*pair) for pair in score.top]}
            for token, score in tokens
            if self._body.logprobs
        ]
        return {"delta": delta, "logprobs": {CONTENT: entries} if self._body.logprobs else None}

    def _entry(self, token: int, log_prob: float) -> Chunk:
        spelled = self._spelled(token)
        whole_bytes = None if "\ufffd" in spelled else list(spelled.encode())
        return {"token": spelled, "logprob": _finite(log_prob), "bytes": whole_bytes}

    def whole(self, chunks: list[Chunk]) -> Chunk:
        content, reasoning = ("".join(x["delta"].get(field, "") for x in chunks) for field in (CONTENT, REASONING))
        calls = [_tool_call(call) for call in self._splitter.calls]
        message: Chunk = {
            "role": "assistant",
            CONTENT: content or (None if calls else ""),
            REASONING: reasoning or None,
        }
        return {
            "index": self.index,
            "message": message | ({"tool_calls": calls} if calls else {}),
            "logprobs": self._joined_log_probs(chunks),
            "finish_reason": self.finish_reason,
        }


def choices_of(order: Order, tokenizer: Tokenizer) -> list[Choice]:
    body = order.body
    indices = range(len(order.requests))
    if isinstance(body, ChatBody) and order.new_splitter:
        return [ChatChoice(index, order, body, tokenizer, order.new_splitter()) for index in indices]
    assert isinstance(body, CompletionBody)
    return [TextChoice(index, order, body, tokenizer) for index in indices]


def usage_of(order: Order, choices: list[Choice]) -> Chunk:
    """A prompt counts once, however many choices it has."""
    firsts = order.requests[:: order.body.n]
    prompt_tokens = sum(len(request.prompt) for request in firsts)
    completion_tokens = sum(choice.token_count for choice in choices)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(request.cached_tokens for request in firsts)},
    }


def _tool_call(call: Call) -> Chunk:
    """Mistral's templates take only ids of nine letters or digits."""
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id or secrets.token_hex(5)[:9], "type": "function", "function": function}


def _finite(log_prob: float) -> float:
    return max(log_prob, _LOWEST_LOG_PROB)

"""Turns the body of a request into the engine's requests, or refuses it if the model cannot do as it asks."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from maxmoe.data.records import reader
from maxmoe.data.records.conversations import Conversation, messages_in
from maxmoe.generation.answers.splitter import AnswerSplitter
from maxmoe.generation.answers.tool_calls import require_format, schemas_of
from maxmoe.generation.engine.request import Request, Strategy, seed_of
from maxmoe.generation.sampler import Sampler
from maxmoe.generation.server.protocol import ApiError, Body, ChatBody, CompletionBody
from maxmoe.generation.text import TextCodec
from maxmoe.io.errors import InputError

MOST_TEXTS = 4096  # The server holds this many at once, whether they run or wait.
_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions.
_PROMPT_END = 32  # So many tokens hold any mark with which a template opens an answer.


@dataclass
class Order:
    """One HTTP request, as the engine's requests for its choices: `n` for each prompt in turn."""

    body: Body
    requests: list[Request]
    stop_strings: list[str]
    new_splitter: Callable[[], AnswerSplitter] | None = None  # Only a chat has one.


class OrderReader:
    """Reads requests for one model, whose texts have at most `context` tokens. `chat_stop_ids` end an answer."""

    def __init__(self, sampler: Sampler, codec: TextCodec, context: int, chat_stop_ids: list[int]) -> None:
        self.context = context
        self._sampler = sampler
        self._settings = sampler.config.sampling
        self._codec = codec
        self._chat_stop_ids = chat_stop_ids

    def read(self, kind: type[Body], content: bytes) -> Order:
        body = kind.parse(content)
        try:
            return self._chat(body) if isinstance(body, ChatBody) else self._completion(body)  # type: ignore[arg-type]
        except (ValueError, RecursionError) as error:
            reason = str(error).rstrip(".")
            raise ApiError(f"{reason[:1].upper()}{reason[1:]}.") from None

    def _completion(self, body: CompletionBody) -> Order:
        given: Any = body.prompt
        prompts = given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
        if len(prompts) * body.n > MOST_TEXTS:
            raise ApiError(f"A request may ask for {MOST_TEXTS:,} texts, counting n for each prompt.", "prompt")
        count = body.max_tokens
        if count is None and self._settings.max_new_tokens == -1:
            count = min(_COMPLETION_TOKENS, self.context)
        ids = [self._codec.encode(prompt) if isinstance(prompt, str) else prompt for prompt in prompts]
        requests = self._requests(body, ids, count, body.max_tokens is not None, self._sampler.stop_ids)
        for request in requests:
            request.top_count = body.logprobs or 0
            request.scores_prompt = body.echo and body.logprobs is not None
        return Order(body, requests, self._stop_strings(body))

    def _chat(self, body: ChatBody) -> Order:
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        counts = {body.max_tokens, body.max_completion_tokens} - {None}
        if len(counts) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ.", "max_tokens")
        conversation = self._conversation(body)
        try:
            format = require_format(self._codec.tokenizer.chat_templates.values()) if conversation.tools else None
        except InputError as error:
            raise ApiError(str(error), "tools") from None
        prompt = self._codec.conversation_ids(conversation, always_asks=True)
        requests = self._requests(body, [prompt], next(iter(counts), None), bool(counts), self._chat_stop_ids)
        for request in requests:
            request.top_count = body.top_logprobs
        prompt_end = self._codec.tokenizer.decode(prompt[-_PROMPT_END:], keep_special=True)
        schemas = schemas_of(conversation.tools or ())
        return Order(body, requests, self._stop_strings(body), lambda: AnswerSplitter(prompt_end, format, schemas))

    def _conversation(self, body: ChatBody) -> Conversation:
        variables = body.chat_template_kwargs | (
            {"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}
        )
        if unread := self._codec.template.unread(variables):
            raise ApiError(f"The chat template does not take {unread[0][:100]}.", "chat_template_kwargs")
        tools = body.tools if body.tool_choice == "auto" else None
        return reader.in_context(
            messages_in(body.messages, "messages"), {"tools": tools, "chat_template_kwargs": variables}
        )

    def _stop_strings(self, body: Body) -> list[str]:
        return [*self._settings.stop_strings, *([body.stop] if isinstance(body.stop, str) else body.stop)]

    def _requests(
        self, body: Body, prompts: list[list[int]], count: int | None, is_asked: bool, stop_ids: list[int]
    ) -> list[Request]:
        """`count` bounds the new tokens. Unless the client has asked for that many, the context may bound them more."""
        strategy = self._strategy(body)
        seed = secrets.randbits(64) if body.seed is None else body.seed % 2**64
        if count is None:
            count = self.context if self._settings.max_new_tokens == -1 else self._settings.max_new_tokens
        requests = []
        for prompt in prompts:
            # The last new token is never read, so it needs no position.
            room = self.context + 1 - len(prompt)
            if room < max(count if is_asked else 1, 1):
                wanted = f" and asks for {count:,} more" if is_asked else ""
                message = f"The context is {self.context:,} tokens, and the request has {len(prompt):,}{wanted}."
                raise ApiError(
                    message, "messages" if isinstance(body, ChatBody) else "prompt", code="context_length_exceeded"
                )
            ids = self._sampler.checked(prompt)
            text_seed = seed_of([seed], ids)
            requests += [Request(ids, min(count, room), strategy, text_seed, copy, stop_ids) for copy in range(body.n)]
        return requests

    def _strategy(self, body: Body) -> Strategy:
        top_k = None if body.top_k is None else max(body.top_k, 0)
        strategy = self._sampler.strategy(body.temperature, top_k, body.top_p, body.repetition_penalty)
        if body.min_p and body.temperature is None:  # Asking for a cut is asking to sample.
            strategy = strategy._replace(temperature=strategy.temperature or 1.0)
        biases = {int(token): bias for token, bias in body.logit_bias.items()}
        if max(biases, default=0) >= (vocab_size := self._sampler.config.model.vocab_size):
            raise ApiError(f"logit_bias names a token past the vocabulary of {vocab_size:,}.", "logit_bias")
        return strategy._replace(
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            min_p=body.min_p,
            logit_bias=tuple(biases.items()),
        )

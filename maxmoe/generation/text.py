"""A model's tokenizer for one text at a time, as `decode` uses it and `maxmoe.load_tokenizer` gives it."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from maxmoe.checkpoint.provenance import as_trained
from maxmoe.config.schema import Config
from maxmoe.data.chat.template import ChatTemplate
from maxmoe.data.encoding.tuning_encoder import asks_as_chat, text_ids
from maxmoe.data.records import reader
from maxmoe.data.records.conversations import MAX_CHARACTERS, Conversation, messages_in
from maxmoe.data.tokenization import tokenizers
from maxmoe.generation.limits import check_prompt_length
from maxmoe.generation.text_stream import TextStream
from maxmoe.io.errors import InputError


def load_tokenizer(config: Config) -> "TextCodec":
    """Gives the tokenizer of the weights that `load_model` would read."""
    return TextCodec(as_trained(config))


class TextCodec:
    """Turns one text or conversation into the ids that the model expects, and ids back into text."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.tokenizer = tokenizers.load_tokenizer(config)
        self.asks_as_chat = asks_as_chat(config)

    def encode(self, text: str, *, add_bos: bool | None = None) -> list[int]:
        """By default a BOS comes first if the model expects one. No EOS is added."""
        if not isinstance(text, str):
            raise TypeError(f"Expected one text, not {type(text).__name__}.")
        tokenizer = self.tokenizer
        if add_bos is None:
            return text_ids(tokenizer, tokenizers.prompt_start(self._config, tokenizer, text), text)
        return text_ids(tokenizer, tokenizer.marker(tokenizer.bos, add_bos), text)

    def decode(self, ids: Iterable[int]) -> str:
        """Leaves out special tokens."""
        return self.tokenizer.decode([int(x) for x in ids])

    def chat(self, messages: list[dict[str, Any]], *, tools: Any = None) -> list[int]:
        """Unless the last message is the assistant's, the ids end with the prompt for its answer."""
        try:
            return self.conversation_ids(reader.in_context(messages_in(messages, "messages"), {"tools": tools}))
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"Cannot use the conversation: {error}.") from None

    def conversation_ids(self, conversation: Conversation, always_asks: bool = False) -> list[int]:
        conversation = conversation.with_system(self._config.sampling.system_prompt)
        text = self.template.text(conversation, asks=always_asks or conversation.messages[-1]["role"] != "assistant")
        return self.tokenizer.encode_with_specials(text)

    def prompt(self, text: str) -> list[int]:
        """Gives the ids that `decode` starts from."""
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"The prompt has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}.")
        if not (ids := self.chat([{"role": "user", "content": text}]) if self.asks_as_chat else self.encode(text)):
            raise InputError("prompt is empty, and there is no BOS to start from.")
        return self.within_context(ids)

    def within_context(self, ids: list[int]) -> list[int]:
        check_prompt_length(self._config, len(ids))
        return ids

    def stream(self, before: Sequence[int] = ()) -> TextStream:
        """Gives a decoder that ends before any of `stop_strings`. `before` is a prompt that the text continues."""
        return TextStream(self.tokenizer, self._config.sampling.stop_strings, before)

    def completion(self, ids: Iterable[int], before: Sequence[int] = ()) -> str:
        stream = self.stream(before)
        return "".join(map(stream.add, ids)) + stream.finish()

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self._config.tokenizer.chat_template_kwargs)

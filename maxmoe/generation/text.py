"""A model's tokenizer for one text at a time, as `decode` uses it and `maxmoe.load_tokenizer` gives it."""

import functools
from collections.abc import Iterable
from typing import Any

from maxmoe.checkpoint.provenance import as_trained
from maxmoe.config.schema import Config
from maxmoe.data.chat.template import ChatTemplate
from maxmoe.data.encoding.tuning_encoder import asks_as_chat, text_ids
from maxmoe.data.records import reader
from maxmoe.data.records.conversations import MAX_CHARACTERS, Conversation, messages_in
from maxmoe.data.tokenization import tokenizers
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

    def conversation_ids(self, conversation: Conversation) -> list[int]:
        conversation = conversation.with_system(self._config.sampling.system_prompt)
        text = self.template.text(conversation, asks=conversation.messages[-1]["role"] != "assistant")
        return self.tokenizer.encode_with_specials(text)

    def prompt(self, text: str) -> list[int]:
        """Gives the ids that `decode` starts from."""
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"The prompt has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}.")
        if not (ids := self.chat([{"role": "user", "content": text}]) if self.asks_as_chat else self.encode(text)):
            raise InputError("prompt is empty, and there is no BOS to start from.")
        return self.within_context(ids)

    @property
    def context(self) -> int:
        """The most tokens that a prompt may have: the model's positions, or the rows that the config asks for."""
        return max(self._config.rope.max_position_embeddings, self._config.batch.max_target_length)

    def within_context(self, ids: list[int]) -> list[int]:
        if len(ids) > self.context:
            raise InputError(
                f"The prompt has {len(ids):,} tokens, and the model has {self.context:,} positions, which is the "
                "larger of max_position_embeddings and max_target_length."
            )
        return ids

    def continuation(self, prompt: list[int], new: list[int]) -> str:
        """Gives the text that follows the prompt's. Decoded alone, it could lose the space that it starts with."""
        before, whole = self.decode(prompt), self.decode([*prompt, *new])
        return whole.removeprefix(before) if whole.startswith(before) else self.decode(new)

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self._config.tokenizer.chat_template_kwargs)

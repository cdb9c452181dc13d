"""The base of the encoders of preference pairs and of prompts, whose prompt is plain text or a conversation."""

from typing import Any

from maxmoe.config.groups.data import DataSettings
from maxmoe.config.groups.generation import GenerationSettings
from maxmoe.data.encoding.encoder import Encoder
from maxmoe.data.formats.base import DataFile
from maxmoe.data.records import reader
from maxmoe.data.tokenization.tokenizers import Tokenizer, prompt_start


def asks_as_chat(settings: DataSettings | GenerationSettings) -> bool:
    """Says whether even a prompt of plain text goes through the chat template."""
    return settings.sampling.use_chat_template or bool(settings.sampling.system_prompt)


def text_ids(tokenizer: Tokenizer, start: list[int], text: str) -> list[int]:
    """Returns a prompt's ids after `start`, which is a BOS or nothing.

    The text may come from a template. So it may spell special tokens, and it gets no second BOS.
    """
    ids = tokenizer.encode_with_specials(text)
    return ids if ids[: len(start)] == start else start + ids


class TuningEncoder(Encoder):
    """An encoder of records that have a prompt."""

    def identity(self, file: DataFile) -> list[Any]:
        return [*super().identity(file), asks_as_chat(self._settings), self._text_ids("?")]

    def _is_chat(self, record: reader.Record, *columns: reader.Turns | None) -> bool:
        return asks_as_chat(self._settings) or reader.is_chat(record, *columns)

    def _text_ids(self, text: str) -> list[int]:
        return text_ids(self.tokenizer, prompt_start(self._settings, self.tokenizer, text), text)

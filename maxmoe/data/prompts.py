"""Prompts to sample from. An index holds each as a document: its ids, and then its text and columns as packed JSON."""

import dataclasses
import json
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from maxmoe.config import Config
from maxmoe.data.conversations import Message
from maxmoe.data.documents import SEGMENT_BIT, Field
from maxmoe.data.formats.base import DataFile
from maxmoe.data.index import PASSAGE_TOKENS
from maxmoe.data.tuning_encoder import TuningEncoder, as_messages, prompt_columns, turns_in

_PLACES = np.array([0, 8, 16], np.uint32)  # Three bytes go into an id, which leaves its marks free.


class Prompt(NamedTuple):
    """One record's prompt, with what the reward functions get to see of that record."""

    ids: np.ndarray
    text: str  # This is what the model reads, so messages have been through the chat template.
    columns: dict[str, Any]  # These are the record's other columns, for the reward functions.
    messages: list[Message] | None = None  # The template made the text from these. Plain text has none.

    def as_document(self) -> np.ndarray:
        fields = [self.text, self.columns, *([self.messages] if self.messages else [])]
        content = json.dumps(fields, default=str).encode()
        in_threes = np.frombuffer(content + b" " * (-len(content) % 3), np.uint8).reshape(-1, 3)
        packed = np.sum(in_threes << _PLACES, axis=1, dtype=np.uint32) | SEGMENT_BIT
        return np.concatenate([self.ids, packed], dtype=np.uint32)

    @classmethod
    def from_document(cls, document: np.ndarray) -> "Prompt":
        is_packed = document >= SEGMENT_BIT
        content = (document[is_packed, None] >> _PLACES).astype(np.uint8).tobytes()
        return cls(document[~is_packed].astype(np.int32), *json.loads(content))


@dataclasses.dataclass(frozen=True)
class PromptField(Field):
    @classmethod
    def of(cls, config: Config, is_training: bool) -> "PromptField":
        (column,) = config.data.train_data_columns if is_training else config.data.eval_data_columns
        return cls(column, "prompts", config.model.vocab_size, "train" if is_training else "eval")

    @property
    def known_columns(self) -> tuple[str, ...]:
        return (*prompt_columns(self.column), "system", "tools")

    def document(self, record: Any) -> dict[str, Any] | None:
        if not isinstance(record, dict):
            raise ValueError(f'expected an object such as {{"{self.column}": "..."}}')
        self.check_present(record)
        return record if any(record.get(name) is not None for name in prompt_columns(self.column)) else None

    def columns_of(self, present: Collection[str]) -> list[str]:
        self.check_present(present)
        return list(present)

    def is_in(self, columns: Collection[str]) -> bool:
        return any(name in columns for name in prompt_columns(self.column))


class PromptEncoder(TuningEncoder):
    def identity(self, file: DataFile) -> list[Any]:
        return [*super().identity(file), self._config.batch.max_target_length]

    def encoded(self, record: dict[str, Any]) -> np.ndarray:
        column = next(name for name in prompt_columns(self.field.column) if record.get(name) is not None)
        turns, others = turns_in(record, column), {name: x for name, x in record.items() if name != column}
        if self._is_chat(record, turns):
            messages = as_messages(turns, "user")
            if messages[-1]["role"] == "assistant":
                raise ValueError("the prompt ends with a message of the assistant, so there is nothing to answer")
            text = self._chat.text(self._conversation(messages, record), asks=True)
            prompt = Prompt(np.array(self.tokenizer.encode_with_specials(text), self.dtype), text, others, messages)
        else:
            prompt = Prompt(
                np.concatenate([self._bos_before(str(turns)), self._text_ids(str(turns))]), str(turns), others
            )
        if not len(prompt.ids):
            raise ValueError("the prompt is empty, and there is no BOS to start from")
        if len(prompt.ids) >= (length := self._config.batch.max_target_length):
            raise ValueError(
                f"the prompt has {len(prompt.ids):,} tokens, which leaves no room for a completion in "
                f"max_target_length={length}"
            )
        if len(document := prompt.as_document()) > PASSAGE_TOKENS:
            raise ValueError("a prompt and its other columns are past their limit, which is about 750 KB together")
        return document

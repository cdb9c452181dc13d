"""Encodes prompts to sample from. An index holds each as its ids, and then its text and columns as packed JSON."""

import dataclasses
import json
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from maxmoe.data.encoding.encoder import EncodedRecord
from maxmoe.data.encoding.tuning_encoder import TuningEncoder
from maxmoe.data.formats.base import DataFile
from maxmoe.data.records import reader
from maxmoe.data.records.conversations import Message
from maxmoe.data.records.documents import PASSAGE_TOKENS, SEGMENT_BIT, Field

_PLACES = np.array([0, 8, 16], np.uint32)  # Three bytes go into an id, which leaves its marks free.


class Prompt(NamedTuple):
    """One record's prompt, with what the reward functions get to see of that record."""

    ids: np.ndarray
    text: str  # This is what the model reads, so messages have been through the chat template.
    columns: dict[str, Any]  # These are the record's other columns, for the reward functions.
    messages: list[Message] | None = None  # The template made the text from these. Plain text has none.
    stored: dict[str, Any] | None = None  # For an environment, this is the prompt's column as the record has it.

    def as_document(self) -> np.ndarray:
        """Packs the prompt into one array of ids, which `from_document` unpacks."""
        fields = [self.text, self.columns, *filter(None, [self.messages, self.stored])]
        content = json.dumps(fields, default=str).encode()
        if len(self.ids) + len(content) / 3 > PASSAGE_TOKENS:
            raise ValueError("a prompt and its other columns are past their limit, which is about 750 KB together")
        in_threes = np.frombuffer(content + b" " * (-len(content) % 3), np.uint8).reshape(-1, 3)
        packed = np.sum(in_threes << _PLACES, axis=1, dtype=np.uint32) | SEGMENT_BIT
        return np.concatenate([self.ids.astype(np.uint32), packed])

    @classmethod
    def from_document(cls, document: np.ndarray) -> "Prompt":
        is_packed = document >= SEGMENT_BIT
        content = (document[is_packed, None] >> _PLACES).astype(np.uint8).tobytes()
        return cls(document[~is_packed].astype(np.int32), *json.loads(content))


@dataclasses.dataclass(frozen=True)
class PromptField(Field):
    """The column of a prompt. All other columns are read too, for the reward functions."""

    @property
    def known_columns(self) -> tuple[str, ...]:
        return (*reader.prompt_columns(self.column), *reader.CONTEXT_COLUMNS)

    def _document(self, record: reader.Record) -> reader.Record | None:
        reader.check_depth(record)
        return record if any(record.get(name) is not None for name in self._names) else None

    def columns_of(self, present: Collection[str]) -> list[str]:
        self.check_present(present)
        return list(present)

    def is_in(self, columns: Collection[str]) -> bool:
        return any(name in columns for name in self._names)

    @property
    def _names(self) -> tuple[str, ...]:
        return (*reader.prompt_columns(self.column), *(["instruction"] if self.column == "prompt" else []))


class PromptEncoder(TuningEncoder):
    """An encoder that turns each record into a packed `Prompt`."""

    def identity(self, file: DataFile) -> list[Any]:
        episodes = self._settings.episodes
        turns = [bool(episodes.environment)] if episodes.have_turns else []
        return [*super().identity(file), self._settings.batch.max_target_length, *turns]

    def encode(self, record: reader.Record) -> EncodedRecord:
        return self._encode_prompt(record, self.field.column)

    def _encode_prompt(self, record: reader.Record, named_column: str) -> EncodedRecord:
        unread_variables: list[str] = []
        episodes = self._settings.episodes
        column, turns = reader.prompt_of(record, named_column)
        others = {name: value for name, value in record.items() if name != column}
        if episodes.have_turns or self._is_chat(record, turns):
            conversation = reader.in_context(reader.asking(turns or "", record), record)
            if conversation.messages[-1]["role"] == "assistant":
                raise ValueError("the prompt ends with a message of the assistant, so there is nothing to answer")
            text = self._chat.text(conversation.with_system(self._settings.sampling.system_prompt), asks=True)
            unread_variables = self._chat.unread(conversation.variables)
            ids = self.tokenizer.encode_with_specials(text)
            stored = {column: record[column]} if column and episodes.environment else None
            prompt = Prompt(np.array(ids, self.dtype), text, others, conversation.messages, stored)
        else:
            text = str(turns or "")
            prompt = Prompt(np.array(self._text_ids(text), self.dtype), text, others)
        if not len(prompt.ids):
            raise ValueError("the prompt is empty, and there is no BOS to start from")
        if len(prompt.ids) >= (length := self._settings.batch.max_target_length):
            raise ValueError(
                f"the prompt has {len(prompt.ids):,} tokens, which leaves no room for a completion in "
                f"max_target_length={length}"
            )
        return EncodedRecord(prompt.as_document(), unread_variables=unread_variables)

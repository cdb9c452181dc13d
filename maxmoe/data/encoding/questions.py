"""Encodes records as prompts to answer, whichever objective they were written for."""

import dataclasses
from collections.abc import Collection
from typing import Any

from maxmoe.config.groups.data import DataSettings
from maxmoe.data.encoding.encoder import EncodedRecord
from maxmoe.data.encoding.prompts import PromptEncoder, PromptField
from maxmoe.data.formats.base import DataFile
from maxmoe.data.records import reader

_ANSWER_COLUMNS = ("completion", "output", "chosen")


@dataclasses.dataclass(frozen=True)
class _ConversationField(PromptField):
    """The columns of a conversation of SFT, in any of its forms."""

    def _document(self, record: reader.Record) -> reader.Record | None:
        reader.check_depth(record)
        return record if reader.conversation_of(record, self.column, *self.answers) else None

    def is_in(self, columns: Collection[str]) -> bool:
        return self.column in columns or reader.holds_conversation(columns)


class QuestionEncoder(PromptEncoder):
    """An encoder that takes a record's own answer off its prompt, and offers that as the column `answer`."""

    def __init__(self, settings: DataSettings, is_training: bool) -> None:
        data = settings.data
        named = (data.train_data_columns,) if is_training else (data.eval_data_columns, data.train_data_columns)
        columns = next((x for x in named if x != ("text",)), ("prompt",))
        if settings.record_kind() == "pairs" and len(columns) == 2:
            columns = ("prompt", *columns)
        kind = _ConversationField if data.use_sft else PromptField
        split = "train" if is_training else "eval"
        super().__init__(settings, kind(columns[0], "prompts", settings.model.vocab_size, split, columns[1:2]))

    def identity(self, file: DataFile) -> list[Any]:
        return [*super().identity(file), type(self.field).__name__, "questions"]

    def encode(self, record: reader.Record) -> EncodedRecord:
        field = self.field
        column, turns = reader.prompt_of(record, field.column)
        if isinstance(field, _ConversationField):
            conversation = reader.conversation_of(record, field.column, *field.answers)
            column = "prompt"
            turns = conversation and conversation.messages
        if isinstance(turns, list) and len(turns) > 1 and turns[-1]["role"] == "assistant":
            return self._encode_prompt(_with_answer(record, turns) | {column: turns[:-1]}, column)
        if isinstance(field, _ConversationField):
            return self._encode_prompt(record | {column: turns}, column)
        stated = (record[name] for name in (*field.answers, *_ANSWER_COLUMNS) if record.get(name) is not None)
        return self._encode_prompt(_with_answer(record, next(stated, None)), field.column)


def _with_answer(record: reader.Record, answer: Any) -> reader.Record:
    """Adds an answer, which is text or ends some messages, unless the record has that column already."""
    if isinstance(answer, list) and answer and isinstance(answer[-1], dict):
        answer = answer[-1].get("content") or None
    return record if answer is None or record.get("answer") is not None else record | {"answer": answer}

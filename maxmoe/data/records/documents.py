"""Takes a document out of a record: its text, its stored ids or its conversation."""

import dataclasses
import json
from collections.abc import Collection
from typing import Any

import numpy as np

from maxmoe.config.groups.data import RecordKind
from maxmoe.data.records.conversations import excerpt
from maxmoe.data.records.reader import CONVERSATION_COLUMNS, columns_to_read, conversation_of, holds_conversation

MAX_RECORD_BYTES = 256 << 20
# An id is stored with this bit set where it is only context, such as a user's turn.
CONTEXT_BIT = np.uint32(1 << 31)
# This bit marks where a second part of a document starts, such as the rejected side of a pair.
SEGMENT_BIT = np.uint32(1 << 30)
IGNORED_LABEL = -100
PASSAGE_TOKENS = 1 << 18  # No document is seen as longer. Saved positions rely on this limit, so it must not change.

_IDS_COLUMN = "input_ids"
_MASK_COLUMNS = ("completion_mask", "assistant_masks")
_COLUMNS_BESIDE_IDS = ("labels", "attention_mask", *_MASK_COLUMNS)
_DEFAULT_COLUMNS = ("text", "messages")


@dataclasses.dataclass(frozen=True)
class Field:
    """The columns to take from each record, and the kind of document that they hold.

    Its methods raise ValueError with a reason, to which the caller adds the file and the record.
    """

    column: str
    kind: RecordKind
    vocab_size: int
    split: str = "train"  # It is train or eval, as in the names of the keys.
    answers: tuple[str, ...] = ()  # Where `column` holds a prompt, these hold its completion or a pair's two sides.

    @property
    def known_columns(self) -> tuple[str, ...]:
        """The column names that have a meaning for this kind of record."""
        return (*CONVERSATION_COLUMNS, self.column, *self.answers)

    def document(self, record: Any) -> Any:
        """Returns text, ids or a conversation, or None for a record whose document is null."""
        if not isinstance(record, dict):
            raise ValueError(
                f"expected an object such as {json.dumps(dict.fromkeys((self.column, *self.answers), '...'))}"
            )
        if self.column not in record or self.answers:
            self.check_present(record)
        return self._document(record)

    def _document(self, record: dict[str, Any]) -> Any:
        if self.kind == "messages":
            if isinstance(text := record.get(self.column), str) and not (self.answers or text.lstrip().startswith("[")):
                raise ValueError(
                    f"the column {self.column} holds {excerpt(text)}, not a list of messages. {self._naming}"
                )
            return conversation_of(record, self.column, *self.answers)
        column = self.column if self.column in record else _IDS_COLUMN
        if (value := record[column]) is None:
            return None
        return self._text(value) if self.kind == "text" else self._masked(self.ids(value, column), record)

    def columns_of(self, present: Collection[str]) -> list[str]:
        """Says which columns of a table must be read."""
        self.check_present(present)
        if self.kind in ("messages", "pairs"):
            return columns_to_read(present, self.known_columns)
        others = (_IDS_COLUMN, *_COLUMNS_BESIDE_IDS) if self.kind == "ids" else ()
        return [name for name in present if name == self.column or name in others]

    def is_in(self, columns: Collection[str]) -> bool:
        """Says whether these columns hold a document. Usual alternatives count only if the user named no column."""
        if self.column in columns or self.column not in _DEFAULT_COLUMNS or self.answers:
            return all(name in columns for name in self._needed_columns)
        return {"text": False, "ids": _IDS_COLUMN in columns, "messages": holds_conversation(columns)}[self.kind]

    @property
    def _naming(self) -> str:
        key = f"{self.split}_data_columns"
        return f"Name one in {key} that holds messages, or a prompt's and its completion's, as in {key}=question,answer"

    def check_present(self, columns: Collection[str]) -> None:
        """Raises ValueError, with advice, unless these columns hold a document."""
        if not self.is_in(columns):
            missing = next(name for name in self._needed_columns if name not in columns)
            present = ", ".join(columns)[:300] or "none"
            raise ValueError(f"no column {missing}. There are: {present}. {self._advice(columns)}")

    @property
    def _needed_columns(self) -> tuple[str, ...]:
        return (self.column, *self.answers)

    def _advice(self, columns: Collection[str]) -> str:
        """Returns a sentence on how to read a record that has these columns, and lacks a needed one."""
        advice = self._naming if self.kind == "messages" else f"Name one in {self.split}_data_columns"
        if self.kind == "text" and holds_conversation(columns):
            advice += ", or set use_sft=true to read conversations"
        elif self.kind in ("text", "messages") and "chosen" in columns:
            advice += ", or set use_dpo=true to read preference pairs"
        elif self.kind in ("text", "messages") and _IDS_COLUMN in columns:
            advice += f", or set tokenize_{self.split}_data=false to read ids"
        return advice

    def _text(self, value: Any) -> str:
        if not isinstance(value, str):
            first = value[0] if isinstance(value, list) and value else None
            hints = {int: f". For ids, set tokenize_{self.split}_data=false", dict: ". For messages, set use_sft=true"}
            raise ValueError(f"the column {self.column} holds {excerpt(value)}, not text{hints.get(type(first), '')}")
        try:
            size = len(value) if value.isascii() else len(value.encode())
        except UnicodeEncodeError:
            raise ValueError("the text holds half of a surrogate pair, which is no character") from None
        if size > MAX_RECORD_BYTES:
            raise ValueError("a record is larger than 256 MiB")
        return value

    def ids(self, value: Any, column: str) -> np.ndarray:
        hint = f". For text, set tokenize_{self.split}_data=true" if isinstance(value, str) else ""
        return self.checked_ids(_integers(value, column, hint)).astype(np.uint32)

    def checked_ids(self, ids: np.ndarray) -> np.ndarray:
        if ids.size and (ids.min() < 0 or ids.max() >= self.vocab_size):
            bad = ids[(ids < 0) | (ids >= self.vocab_size)][0]
            raise ValueError(f"the id {bad} is out of range for vocab_size={self.vocab_size}")
        return ids

    def _masked(self, ids: np.ndarray, record: dict[str, Any]) -> np.ndarray:
        """Marks the ids that the record's other columns keep from the loss, and takes out its padding."""
        beside = {name: _integers(record[name], name) for name in _COLUMNS_BESIDE_IDS if record.get(name) is not None}
        for name, values in beside.items():
            if len(values) != len(ids):
                raise ValueError(f"the column {name} has {len(values)} values for {len(ids)} ids")
        labels = beside.get("labels", ids)
        is_context = labels == IGNORED_LABEL if "labels" in beside else np.zeros(len(ids), bool)
        if np.any((labels != ids) & ~is_context):
            raise ValueError("each of the labels must be the id in its place, or -100. They must not be shifted")
        for name in set(_MASK_COLUMNS) & set(beside):
            is_context |= beside[name] == 0
        marked = with_context_marked(ids, ~is_context)
        return marked[beside["attention_mask"] != 0] if "attention_mask" in beside else marked


def with_context_marked(ids: np.ndarray, is_trained: np.ndarray) -> np.ndarray:
    """Returns the ids with CONTEXT_BIT set on each one that is not trained."""
    return ids.astype(np.uint32) | ~is_trained * CONTEXT_BIT


def whole_answers(marked_ids: np.ndarray, most_ids: int) -> np.ndarray:
    """Cuts stored ids after the last run of trained ones that fits. Ids with no context are text, and stay whole."""
    is_context = marked_ids[1:] >= CONTEXT_BIT
    if len(marked_ids) <= most_ids or not is_context.any():
        return marked_ids
    ends = np.flatnonzero(~is_context[: most_ids - 1] & is_context[1:most_ids])
    return marked_ids[: ends[-1] + 2 if len(ends) else 0]


def _integers(value: Any, column: str, hint: str = "") -> np.ndarray:
    if not isinstance(value, list) or not set(map(type, value)) <= {int}:
        raise ValueError(f"the column {column} holds {excerpt(value)}, not a list of ids{hint}")
    return np.array(value or np.zeros(0, int))

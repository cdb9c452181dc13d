"""Encodes preference pairs. A pair is one document, so that no row splits it, and packing makes two segments of it."""

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np

from maxmoe.data.chat.turns import common_length
from maxmoe.data.encoding.encoder import EncodedRecord
from maxmoe.data.encoding.tuning_encoder import TuningEncoder
from maxmoe.data.formats.base import DataFile
from maxmoe.data.records import reader
from maxmoe.data.records.documents import CONTEXT_BIT, SEGMENT_BIT, Field, with_context_marked


@dataclasses.dataclass(frozen=True)
class PairField(Field):
    """The columns of a preference pair: `column` holds the prompt, and `answers` the chosen and the rejected one."""

    @property
    def known_columns(self) -> tuple[str, ...]:
        return (*reader.prompt_columns(self.column), *self.answers, *reader.CONTEXT_COLUMNS)

    def _document(self, record: reader.Record) -> reader.Record | None:
        return None if any(record[name] is None for name in self.answers) else record

    @property
    def _needed_columns(self) -> tuple[str, ...]:
        """The answers, and the prompt if the user has named it. Otherwise it may be the answers' shared start."""
        return self.answers if self.column == "prompt" else (self.column, *self.answers)

    def _advice(self, columns: Collection[str]) -> str:
        return f"Name the columns of the prompt, the chosen and the rejected answer in {self.split}_data_columns"


class PairEncoder(TuningEncoder):
    """An encoder of preference pairs, whose ids are the prompt and the chosen answer, then the prompt and the other."""

    def identity(self, file: DataFile) -> list[Any]:
        return [*super().identity(file), self._row_length if self._settings.data.skip_bad_records else None]

    def encode(self, record: reader.Record) -> EncodedRecord:
        prompt, answers = reader.pair_of(record, self.field.column, self.field.answers)
        if self._is_chat(record, prompt, *answers):
            sides = [self._encode_conversation(side) for side in reader.sides_of(record, prompt, answers)]
        else:
            sides = [EncodedRecord(ids) for ids in self._text_sides(str(prompt or ""), list(map(str, answers)))]
        chosen, rejected = (side.ids for side in sides)
        if min(len(chosen), len(rejected)) < 2:
            raise ValueError("a side of the pair has no token to predict")
        rejected[0] |= CONTEXT_BIT | SEGMENT_BIT
        ids = np.concatenate([chosen, rejected])
        # Without that key the whole file is measured first, so that the error can say what length would do.
        if self._settings.data.skip_bad_records and len(ids) - 1 > self._row_length:
            raise ValueError(f"the pair has {len(ids) - 1:,} tokens, and a row holds {self._row_length:,}")
        return sides[0]._replace(ids=ids, drops_reasoning=any(side.drops_reasoning for side in sides))

    def _text_sides(self, prompt: str, answers: list[str]) -> list[np.ndarray]:
        """Tokenizes each answer joined to its prompt, as TRL does. Training starts where either side's ids differ."""
        if not prompt and not common_length(*answers):
            raise ValueError(f"{reader.NO_PROMPT}. Name its column in {self.field.split}_data_columns")
        eos = self.tokenizer.eos
        sides = [
            self._text_ids(prompt + answer) + ([] if eos and answer.rstrip().endswith(eos) else self._eos.tolist())
            for answer in answers
        ]
        start = self._text_ids(prompt) if prompt else sides[0][: min(map(len, sides)) - 1]
        context = min(common_length(start, side) for side in sides)
        return [with_context_marked(np.array(ids, self.dtype), np.arange(len(ids)) >= context) for ids in sides]

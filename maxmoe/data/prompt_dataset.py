"""The prompts of reinforcement learning. They are shuffled and mixed like any data, but counted by record."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from maxmoe.data.cache.parts import Part
from maxmoe.data.dataset import Dataset, Progress
from maxmoe.data.encoding.encoder import Encoder
from maxmoe.data.encoding.prompts import Prompt
from maxmoe.data.encoding.questions import QuestionEncoder
from maxmoe.data.order.positions import Position
from maxmoe.data.order.rows import Order, Rules

_RECORDS_IN_ROUND = 512


@dataclasses.dataclass
class _ByRecord:
    """A view of a part in which each record is one token, whose place is the record's number."""

    part: Part

    def __getattr__(self, name: str) -> Any:
        return getattr(self.part, name)

    keeps_whole = False

    @property
    def tokens(self) -> int:
        return self.part.passage_count

    def passages(self, numbers: np.ndarray) -> list[tuple[int, int]]:
        return [(number, 1) for number in numbers.tolist()]


class PromptDataset(Dataset):
    """The prompts of a run's rollouts, with a position that can be saved, or any run's held-out prompts."""

    def _new_encoder(self) -> Encoder:
        if self.is_training and self.settings.learns_from_rewards:
            return super()._new_encoder()
        return QuestionEncoder(self.settings, self.is_training)

    def columns_by_round(self) -> Iterator[list[str]]:
        """Yields the columns of evenly spaced records of each part, and then those of others, until all are read."""
        strides = [math.ceil(part.passage_count / _RECORDS_IN_ROUND) for part in self.parts]
        for offset in range(max(strides, default=0)):
            names: dict[str, Any] = {}
            for part, stride in zip(self.parts, strides, strict=True):
                if offset < stride:
                    starts, tokens = np.array(part.passages(np.arange(offset, part.passage_count, stride))).T
                    for document in part.ids(starts, tokens + 1):
                        names |= Prompt.from_document(document).columns
            yield list(names)

    def describe(self) -> str:
        count = sum(part.passage_count for part in self.parts)
        kind = self.settings.tokenizer.tokenizer_type
        return f"{'; '.join(part.name for part in self.parts)} ({count:,} prompts), {kind} tokenizer"

    def _order(self, progress: Progress) -> Order:
        data = self.settings.data
        seed = data.data_shuffle_seed if data.enable_data_shuffling else None
        pass_limit = float(data.num_epoch)
        if not self.is_training:  # It is shuffled so that a few eval_steps sample the whole set.
            seed = 0
            pass_limit = 1
        elif data.is_built_in:
            pass_limit = math.inf
        rules = Rules(
            1, True, seed, pass_limit, uses=self.settings.completions_per_prompt * self.settings.uses_per_batch
        )
        return Order([cast(Part, _ByRecord(part)) for part in self.parts], rules, progress.places, progress.mixed)

    def prompts(self, position: Position | None, count: int) -> Iterator[tuple[list[Prompt], Progress]]:
        """Yields `count` prompts at a time, or at the end fewer, and the progress after them. Every host gets all."""
        progress = self.progress(position)
        order = self._order(progress)
        while records := [row[0] for row in (order.next_row() for _ in range(count)) if row]:
            prompts: list[Prompt] = []
            for part, number, _ in records:
                ((start, tokens),) = self.parts[part].passages(np.array([number]))
                prompts += map(Prompt.from_document, self.parts[part].ids(np.array([start]), np.array([tokens + 1])))
            progress = Progress(progress.rows + len(prompts), order.places(), tuple(order.mixed))
            yield prompts, progress

"""The source through which a pipeline's stages read their weights."""

from dataclasses import dataclass

import numpy as np

from maxmoe.config.pipeline_plan import PipelinePlan
from maxmoe.model.pipeline.slots import EMPTY, slots_of
from maxmoe.model.sources.source import Index, Source


@dataclass(frozen=True)
class Staged:
    """A source of the stacks of `base` as a pipeline's stages hold them, so each host reads only its own layers."""

    base: Source
    pipeline: PipelinePlan | None

    def describe(self) -> str:
        return self.base.describe()

    def read(self, name: str, index: Index, out: np.ndarray) -> None:
        if not (slots := slots_of(self.pipeline, name)):
            return self.base.read(name, index, out)
        for place, layer in zip(slots[index[0]], out[:, None], strict=True):
            if place == EMPTY:
                layer[...] = 0
            else:
                self.base.read(name, (slice(place, place + 1), *index[1:]), layer)

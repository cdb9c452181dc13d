"""The table with which DeepSeek-V4's first layers route each token by its id."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from maxmoe.config.specs.layer import ExpertsSpec
from maxmoe.model.layers.weights import Fixed, WeightInfo, declare


@dataclass(frozen=True)
class _EvenTable:
    """Makes the table of a new model. Neighbouring ids, which are about as frequent, start at different experts."""

    spec: ExpertsSpec

    def __call__(self) -> np.ndarray:
        count = self.spec.count
        top_k = self.spec.router.top_k
        ids = np.arange(self.spec.router.table_ids)
        # No step is so long that a token would come round to its first expert again.
        steps = 1 + ids // count % max((count - 1) // max(top_k - 1, 1), 1)
        return (ids + np.arange(top_k)[:, None] * steps) % count


def declare_table(spec: ExpertsSpec) -> Any:
    """Declares [top-k, ids]. Like every weight it is float32, which holds each expert's number exactly."""
    info = WeightInfo((None, None), mean=0, std=0, is_precise=True, start=_EvenTable(spec))
    return declare((spec.router.top_k, spec.router.table_ids), info, Fixed)

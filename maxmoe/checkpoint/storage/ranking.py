"""Ranks a run's evaluated steps by one held-out metric. The run's folder keeps the values, as best.json."""

import dataclasses
import json
import math
from collections.abc import Container

from maxmoe.io.errors import InputError
from maxmoe.io.paths import as_path, read_if_present, write_bytes

_FILE = "best.json"


@dataclasses.dataclass
class Ranking:
    """The values of one metric, by the number of finished steps.

    The file is written before the checkpoint of a new best step. So a reader asks for the best of those that exist.
    """

    metric: str
    greater_is_better: bool
    values: dict[int, float] = dataclasses.field(default_factory=dict)

    def best_step(self, among: Container[int] | None = None) -> int | None:
        """Gives the earliest step with the best value, or None if no value is a number."""
        sign = -1 if self.greater_is_better else 1
        steps = [x for x, value in self.values.items() if not math.isnan(value) and (among is None or x in among)]
        return min(steps, key=lambda step: (sign * self.values[step], step), default=None)

    @property
    def evaluations_since_best(self) -> int:
        best = self.best_step() or 0
        return sum(step > best for step in self.values)

    def write(self, directory: str) -> None:
        values = {step: None if math.isnan(value) else value for step, value in self.values.items()}
        content = dataclasses.asdict(self) | {"values": values, "best_step": self.best_step()}
        write_bytes(as_path(directory) / _FILE, json.dumps(content, indent=1).encode())

    @classmethod
    def read(cls, directory: str) -> "Ranking | None":
        """Gives the ranking of the run in this folder, or None if it keeps none."""
        if (content := read_if_present(path := as_path(directory) / _FILE)) is None:
            return None
        try:
            saved = json.loads(content)
            values = {int(step): math.nan if x is None else float(x) for step, x in saved["values"].items()}
            return cls(saved["metric"], saved["greater_is_better"], values)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{path} is damaged. Delete it to rank the run's later evaluations afresh.") from None

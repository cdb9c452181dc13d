"""Keeps a thinned record of the whole run, across restarts."""

import contextlib
import json
from typing import Any

import numpy as np
from etils import epath

from maxmoe.io.paths import read_if_present, write_bytes
from maxmoe.training.reporting.hook import EvaluationReport
from maxmoe.training.reporting.metrics import StepReport, Tracker

_MOST_POINTS = 1024
_LOAD_MEMORY = 0.95  # The heat map shows about the last twenty steps.


class History(Tracker):
    """The tracker that keeps history.json, from which report.png is drawn. It merges points as the run grows."""

    def __init__(self, folder: epath.Path, first_step: int) -> None:
        self._folder = folder
        # Points are [last step, steps, mean loss, mean seconds], and evaluations [step, loss].
        self._kept: dict[str, Any] = {"points": [], "evaluations": [], "span": 1, "load": []}
        content = read_if_present(folder / "history.json") if first_step else None
        with contextlib.suppress(ValueError, KeyError, TypeError):  # Only the plot depends on it.
            saved = json.loads(content) if content else self._kept
            self._kept = saved | {
                name: [x for x in saved[name] if x[0] < first_step] for name in ("points", "evaluations")
            }
        self.load = np.array(self._kept["load"])

    @property
    def points(self) -> list[Any]:
        return self._kept["points"]

    @property
    def evaluations(self) -> list[Any]:
        return self._kept["evaluations"]

    def log_step(self, report: StepReport) -> None:
        step, scalars, counts_LE, *_ = report
        if not np.isfinite(loss := scalars["learning/loss"]):
            return
        points = self.points
        point = [step, 1, loss, scalars["perf/step_time_seconds"]]
        points.append(_merged(points.pop(), point) if points and points[-1][1] < self._kept["span"] else point)
        if len(points) == _MOST_POINTS:
            points[:] = map(_merged, points[::2], points[1::2])
            self._kept["span"] *= 2
        self.load = _LOAD_MEMORY * self.load + counts_LE if self.load.shape == counts_LE.shape else counts_LE

    def log_evaluation(self, report: EvaluationReport) -> None:
        self.evaluations.append([report.step, report.loss])

    def flush(self) -> None:
        content = json.dumps(self._kept | {"load": self.load.round(1).tolist()})
        write_bytes(self._folder / "history.json", content.encode())


def last_evaluated(folder: epath.Path, first_step: int) -> int:
    """Returns the number of finished steps at a resumed run's last evaluation."""
    return max((step + 1 for step, _ in History(folder, first_step).evaluations), default=0)


def _merged(first: list[float], second: list[float]) -> list[float]:
    """Merges two neighbouring points into one, whose means are weighted by their steps."""
    count = first[1] + second[1]
    return [
        second[0],
        count,
        *((a * first[1] + b * second[1]) / count for a, b in zip(first[2:], second[2:], strict=True)),
    ]

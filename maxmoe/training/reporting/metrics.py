"""Defines the report of a step, and `Tracker`, the interface of all that receives reports."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from maxmoe.io.errors import InputError, RunError
from maxmoe.training.reporting.hook import EvaluationReport

OnStep = Callable[[int, dict[str, Any]], object]


class StepReport(NamedTuple):
    """The results of a finished step, on the host."""

    step: int
    scalars: dict[str, Any]  # Each is a number or a list of numbers.
    expert_counts: np.ndarray  # Tokens as [MoE layers, experts].
    texts: dict[str, str]  # Markdown, from the batch's source.
    episodes: Sequence[dict[str, Any]] = ()  # As `Episode.as_log` gives them.


class Tracker:
    """A receiver of a run's metrics, such as the console or TensorBoard.

    One that needs only numbers overrides `log_scalars`, which gets those of both kinds of report. Reports come in the
    order of their steps. A resumed run reports again those after its checkpoint.
    """

    # An error that is set here makes the run save and stop. One that is raised ends it without a checkpoint.
    error: InputError | RunError | None = None

    def log_step(self, report: StepReport) -> None:
        self.log_scalars(report.step, report.scalars)

    def log_evaluation(self, report: EvaluationReport) -> None:
        self.log_scalars(report.step, report.scalars)

    def log_scalars(self, step: int, scalars: dict[str, Any]) -> None: ...

    def flush(self) -> None:
        """Writes out what it has buffered. It is called before each checkpoint."""

    def finish(self, is_complete: bool) -> None:
        """Is called after the last checkpoint. A run that a signal or an error has stopped is not complete."""


class Writers(Tracker):
    """The trackers that write files, as one. A write that fails is kept in `error`, so that the run can still save.

    `check_folder` raises if the run's folder is no longer this job's to write to.
    """

    def __init__(self, writers: Sequence[Tracker], check_folder: Callable[[], None]) -> None:
        self._writers = writers
        self._check_folder = check_folder

    def log_step(self, report: StepReport) -> None:
        self._write(lambda writer: writer.log_step(report))

    def log_evaluation(self, report: EvaluationReport) -> None:
        self._write(lambda writer: writer.log_evaluation(report))
        self.flush()

    def flush(self) -> None:
        self._write(lambda writer: writer.flush())

    def finish(self, is_complete: bool) -> None:
        self._write(lambda writer: writer.finish(is_complete))

    def _write(self, write: Callable[[Tracker], None]) -> None:
        if self.error:
            return
        try:
            self._check_folder()
            for writer in self._writers:
                write(writer)
        except (InputError, RunError) as error:
            self.error = error


class StepCallback(Tracker):
    """The tracker that passes each step's number and scalars to a function, such as the `on_step` of `fit`."""

    def __init__(self, function: OnStep) -> None:
        self._function = function

    def log_step(self, report: StepReport) -> None:
        self._function(report.step, report.scalars)


def max_load_ratios(counts_LE: np.ndarray) -> np.ndarray:
    """Returns each layer's busiest expert's load over the mean load. 1 is perfect balance."""
    return counts_LE.max(axis=1) * counts_LE.shape[1] / np.maximum(counts_LE.sum(axis=1), 1)


def without_lists(scalars: dict[str, Any]) -> dict[str, float]:
    """Flattens lists, so that each of their numbers has a curve, such as data/tokens_by_part/0."""
    lists = {name: value for name, value in scalars.items() if isinstance(value, list)}
    items = {f"{name}/{number}": item for name, value in lists.items() for number, item in enumerate(value)}
    return {name: value for name, value in scalars.items() if name not in lists} | items

"""Defines the interface through which reporters, the profiler and watchdogs follow the training loop."""

from typing import Any, NamedTuple

import jax

from maxmoe.io.errors import InputError, RunError


class LaunchedStep(NamedTuple):
    """A step that the devices have been given, and that may still be running."""

    step: int
    metrics: dict[str, jax.Array]  # Reading these waits for the step.
    rows: int  # The size of its global batch.
    source_metrics: dict[str, Any]  # Numbers and texts from the batch's source.


class SetLoss(NamedTuple):
    """The result on one evaluation set."""

    name: str
    loss: float
    tokens: int


class Hook:
    """An observer of the training loop. Every host calls its hooks at the same points, and in the same order.

    Each method does nothing by default. An exception ends the run at once, with no checkpoint. To have all hosts save
    first, a hook gives the exception as its `error` instead.
    """

    @property
    def error(self) -> InputError | RunError | None:
        return None

    def on_progress(self) -> None:
        """Is called before each training batch, evaluation batch and checkpoint."""

    def before_step(self, step: int, state: Any) -> None:
        """Is called before a step's batch is taken. `state` is from the previous step, which may still be running."""

    def after_launch(self, launched: LaunchedStep) -> None:
        """Is called once a step is launched. It must not wait for that step, or the devices would idle after it."""

    def catch_up(self) -> None:
        """Waits for the last step and deals with its results. It is called before an evaluation or a checkpoint."""

    def after_evaluation(self, step: int, sets: list[SetLoss]) -> None:
        """Is called with each evaluation set's result. `step` is the last one that was trained."""

    def before_save(self) -> dict[str, Any]:
        """Writes out all that a resumed run will not repeat, and gives entries for the checkpoint's JSON record."""
        return {}

    def after_run(self, is_complete: bool) -> None:
        """Is called after the last checkpoint. A run that a signal or an error has stopped is not complete."""

"""Defines the interface through which reporters, the profiler and watchdogs follow the training loop."""

from typing import Any, NamedTuple

import jax

from maxmoe.io.errors import InputError, RunError
from maxmoe.rl.held_out import Answers


class LaunchedStep(NamedTuple):
    """A step that the devices have been given, and that may still be running."""

    step: int
    metrics: dict[str, jax.Array]  # Reading these waits for the step.
    rows: int  # The size of its global batch.
    source_metrics: dict[str, Any]  # Numbers and texts from the batch's source, and any logged "episodes".


class SetLoss(NamedTuple):
    """The result on one evaluation set."""

    name: str
    loss: float
    tokens: int


class EvaluationReport(NamedTuple):
    """The results of an evaluation that followed `step`."""

    step: int
    sets: list[SetLoss]
    answers: Answers | None = None

    @property
    def tokens(self) -> int:
        return sum(x.tokens for x in self.sets)

    @property
    def loss(self) -> float:
        return sum(x.loss * x.tokens for x in self.sets) / self.tokens

    @property
    def scalars(self) -> dict[str, Any]:
        of_answers: dict[str, Any] = {}
        if self.answers:
            of_answers = {f"eval/{name}": value for name, value in self.answers.figures.items()}
            of_answers["eval/reward_by_set"] = [x.figures["reward"] for x in self.answers.sets]
        return of_answers | {
            "eval/avg_loss": self.loss,
            "eval/total_weights": self.tokens,
            "eval/loss_by_set": [x.loss for x in self.sets],
            "eval/tokens_by_set": [x.tokens for x in self.sets],
        }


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

    def after_evaluation(self, report: EvaluationReport) -> None:
        """Is called with the results of each evaluation."""

    def before_save(self) -> dict[str, Any]:
        """Writes out all that a resumed run will not repeat, and gives entries for the checkpoint's JSON record."""
        return {}

    def after_run(self, is_complete: bool) -> None:
        """Is called after the last checkpoint. A run that a signal or an error has stopped is not complete."""

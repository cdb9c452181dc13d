"""Holds all that a run has reached, which the loop advances and a checkpoint records."""

from dataclasses import dataclass
from typing import Any

from maxmoe.checkpoint.storage.store import Checkpoint
from maxmoe.data.dataset import Dataset
from maxmoe.model.layers import weights
from maxmoe.objectives.objective import Present
from maxmoe.rl.held_out import HeldOutAnswers
from maxmoe.training.best import BestStep
from maxmoe.training.duration import Duration
from maxmoe.training.state import TrainState
from maxmoe.training.step import Steps


@dataclass
class Run:
    """A training run as this job holds it. `resume/start_point.py` makes it, and the loop advances it in place."""

    steps: Steps
    train_set: Dataset
    eval_set: Dataset | None
    duration: Duration
    state: TrainState
    frozen_record: dict[str, Any]  # Checkpoints hold this record of the frozen weights' origin in their place.
    checkpoint: Checkpoint | None = None  # The job has started from this: the run's newest, or an earlier stage's.
    is_resumed: bool = False  # Whether `checkpoint` belongs to this run.
    unfinished_batch: Any = None  # The checkpoint's batch, if that has uses left.
    answers: HeldOutAnswers | None = None  # Each evaluation also scores the model's answers to these prompts.
    best: BestStep | None = None

    def __post_init__(self) -> None:
        self.step = self.checkpoint.step if self.checkpoint else 0  # The number of steps that have been launched.
        self.evaluated_step = self.step  # The value of `step` at the last evaluation.

    @property
    def end_step(self) -> int:
        return self.duration.end_step

    @property
    def has_stopped_early(self) -> bool:
        return self.best is not None and self.best.has_stalled

    def present(self) -> Present:
        return Present(self.step, self.end_step, weights.with_values(self.steps.model, self.state.weights))

    def is_evaluation_due(self, eval_interval: int) -> bool:
        """Says whether the present step is still to be evaluated, as it is after a signal has cut that short."""
        if not self.eval_set or self.evaluated_step == self.step:
            return False
        return self.step % eval_interval == 0 or self.step == self.end_step

    def checkpoint_groups(self) -> dict[str, dict[str, Any]]:
        """Returns the arrays to save, by group and name."""
        saved = self.state._replace(weights=self.steps.saved_weights(self.state.weights, self.frozen_record))
        return saved.checkpoint_groups() | self.steps.saved_frozen_models(self.state)

    def checkpoint_facts(self) -> dict[str, Any]:
        """Returns the run's entries for a checkpoint's JSON record."""
        duration = self.duration
        facts = {"pacing": duration.pacing.record(), "steps_fit_data": duration.fits_data, "frozen": self.frozen_record}
        return facts | self.steps.objective.checkpoint_facts()

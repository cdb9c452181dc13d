"""Finds where a run starts: at its newest checkpoint, at that of an earlier stage, or at step 0."""

import logging
from dataclasses import dataclass
from typing import Any

import jax

from maxmoe.checkpoint.storage.store import Checkpoint, checkpoints_folder, newest_readable, saved_steps, step_folder
from maxmoe.checkpoint.weights import load_arrays, load_at_start, saved_weights
from maxmoe.config.schema import Config
from maxmoe.data.dataset import Dataset
from maxmoe.data.order import positions
from maxmoe.io.errors import InputError
from maxmoe.io.paths import as_path
from maxmoe.migrations.positions import migrate_position
from maxmoe.model.layers import weights
from maxmoe.parallel.process import hosts
from maxmoe.training.batches import restore_unfinished
from maxmoe.training.duration import Duration, find_duration, log_duration
from maxmoe.training.reporting.history import last_evaluated
from maxmoe.training.resume import changes
from maxmoe.training.resume.newest_checkpoint import restore_newest
from maxmoe.training.run import Run
from maxmoe.training.state import TrainState, new_state, restored_state
from maxmoe.training.step import Steps

logger = logging.getLogger(__name__)


def find_earlier_stage(config: Config) -> Checkpoint | None:
    """Returns the checkpoint of `load_full_state_path`, unless the run has saved one itself by now."""
    if not (name := config.checkpoints.load_full_state_path):
        return None
    if step_folder(name).parent == checkpoints_folder(config):
        raise InputError(
            f"load_full_state_path={name} is this run's own checkpoint. To go back to it, use a new run_name."
        )
    return hosts.on_every_host(lambda: None if newest_readable(config) else Checkpoint(step_folder(name)))


def start_run(
    config: Config, steps: Steps, train_set: Dataset, eval_set: Dataset | None, earlier_stage: Checkpoint | None
) -> Run:
    """Loads the state from which this job trains, and logs how long the run will last. All hosts call it together."""
    start = _Start(config, steps, train_set, eval_set)
    run = start.resumed() or (start.next_stage(earlier_stage) if earlier_stage else start.new())
    config = config.with_values(steps=run.end_step)
    if run.duration.fits_data:  # The step holds the schedule, which has only now got its length.
        run.steps = Steps(config, steps.mesh, steps.objective)
    if run.checkpoint:
        changes.log_changes(run.checkpoint, config)
    log_duration(config, run.duration, run.step)
    return run


@dataclass
class _Start:
    """The three ways to make a `Run`. Each does all that can refuse a checkpoint before it reads any array."""

    config: Config
    steps: Steps
    train_set: Dataset
    eval_set: Dataset | None

    def new(self) -> Run:
        duration = find_duration(self.config, self.steps.layout, self.train_set)
        model, frozen_record = load_at_start(self.steps.model, self.config)
        state = new_state(self.steps.state, weights.values(model), self.steps.initial_moments)
        state = self.steps.with_frozen_models(state)
        return Run(self.steps, self.train_set, self.eval_set, duration, state, frozen_record)

    def next_stage(self, checkpoint: Checkpoint) -> Run:
        changes.check_next_stage(checkpoint, self.config, self.steps.trainable.names)
        duration = self._duration_after(checkpoint, is_resumed=False)
        if duration.order and duration.order.has_ended:
            part = duration.order.parts[duration.order.first_to_end()]
            raise InputError(
                f"{part.name} has had its num_epoch={self.config.data.num_epoch} passes in the earlier run. "
                "Raise num_epoch, or take it out of the mixture."
            )
        if duration.end_step <= checkpoint.step:
            raise InputError(
                f"load_full_state_path is at step {checkpoint.step} already, and the run would end at step "
                f"{duration.end_step}. Steps count from the start of the first stage, so raise steps."
            )
        logger.info("Weights, optimizer state and data position: from %s", checkpoint.path)
        model, frozen_record = load_at_start(self.steps.model, self.config)
        state = self._restore(checkpoint, weights.values(model), is_resumed=False)
        return Run(self.steps, self.train_set, self.eval_set, duration, state, frozen_record, checkpoint)

    def resumed(self) -> Run | None:
        """Returns None if the run has no checkpoint."""
        run = restore_newest(hosts.on_every_host(lambda: saved_steps(self.config)), self._resume_from)
        if run and run.checkpoint:
            # The frozen weights are loaded apart, since a fault in their files is no damage to the checkpoint.
            checkpoint = run.checkpoint
            source = hosts.on_every_host(lambda: saved_weights(checkpoint, self.config))
            logger.info("Weights: from %s", source.describe())
            frozen = load_arrays(self.steps.model, source, without=run.state.weights.keys())
            run.state = run.state._replace(weights=run.state.weights | frozen)
            run.evaluated_step = last_evaluated(as_path(self.config.directory), run.step)
        return run

    def _resume_from(self, checkpoint: Checkpoint) -> Run:
        steps = self.steps
        changes.check_same_run(checkpoint, self.config, steps.global_batch, steps.trainable.names)
        duration = self._duration_after(checkpoint, is_resumed=True)
        saved = steps.saved_weights(steps.state.weights, checkpoint.frozen_record)
        arrays = checkpoint.restore("weights", saved, steps.layout.pipeline)
        state = self._restore(checkpoint, arrays, is_resumed=True)
        run = Run(steps, self.train_set, self.eval_set, duration, state, checkpoint.frozen_record, checkpoint)
        run.is_resumed = True
        run.unfinished_batch = restore_unfinished(checkpoint, steps.batch)
        return run

    def _duration_after(self, checkpoint: Checkpoint, is_resumed: bool) -> Duration:
        """Moves the checkpoint's position to this run's data. That of an objective's own source stays as it is."""
        position: dict[str, Any] = checkpoint.data_position
        if positions.is_of_dataset(position):
            position = migrate_position(checkpoint.facts, self.train_set, is_resumed)
            if hosts.count() > 1:  # Hosts with indexes on their own disks may have found different ones.
                position = hosts.from_every_host(position)[0]
            if not is_resumed:
                position = self.train_set.next_stage(position)
        return find_duration(self.config, self.steps.layout, self.train_set, position, checkpoint, is_resumed)

    def _restore(self, checkpoint: Checkpoint, arrays: dict[str, jax.Array], is_resumed: bool) -> TrainState:
        """Completes the weights in `arrays` to a state, with the checkpoint's optimizer state and frozen models."""
        state = restored_state(self.steps.state, checkpoint, self.steps.layout, arrays)
        return self.steps.with_frozen_models(state, checkpoint, is_resumed)

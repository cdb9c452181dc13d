"""Finds where a run starts: at its own newest checkpoint, at another run's, or at step 0."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import jax

from maxmoe.checkpoint.storage.orbax_arrays import Damaged
from maxmoe.checkpoint.storage.store import Checkpoint, checkpoints_folder, newest_readable, step_folder
from maxmoe.checkpoint.weights import load_arrays, load_at_start, saved_weights
from maxmoe.config.schema import Config
from maxmoe.config.sections.host import step_ranges
from maxmoe.data.dataset import Dataset
from maxmoe.data.order import positions
from maxmoe.io.errors import InputError
from maxmoe.io.paths import as_path
from maxmoe.migrations.positions import migrate_position
from maxmoe.model.layers import weights
from maxmoe.parallel.process import hosts
from maxmoe.planning.size import measure
from maxmoe.training import duration, guards
from maxmoe.training.advice import warn_of_likely_mistakes
from maxmoe.training.pacing import Pacing
from maxmoe.training.reporting.history import last_evaluated
from maxmoe.training.resume import changes
from maxmoe.training.resume.newest_checkpoint import resume
from maxmoe.training.resume.saved_batch import restored_batch
from maxmoe.training.run_folder import claims
from maxmoe.training.run_folder.ownership import owning
from maxmoe.training.state import TrainState, new_state, restored_state
from maxmoe.training.step import Steps
from maxmoe.training.summary import log_summary

logger = logging.getLogger(__name__)


class Start:
    """The start of a run. It does all that can refuse the config, before anything is compiled or overwritten."""

    def __init__(self, config: Config, steps: Steps, cleanup: ExitStack) -> None:
        self.config, self._steps, self._cleanup = config, steps, cleanup
        hosts.on_first_host(lambda: claims.check_outputs(config))
        self.size = measure(steps.model, config.batch.max_target_length)
        guards.check_host_memory("the model with its optimizer", guards.bytes_of(steps.state) // jax.process_count())
        earlier_stage = self._open_datasets()
        log_summary(config, steps, self.size, data=self.train_set.describe(), output=config.directory)
        warn_of_likely_mistakes(config, steps)

        self.check_folder: Callable[[], None] = lambda: None
        hosts.on_first_host(self._take_folder)
        self.resumed: Checkpoint | None = None
        self.unfinished_batch: Any = None
        if found := resume(config, self._resume_from):
            self.resumed, self.state = found
            self._add_frozen_weights(self.resumed)
        elif earlier_stage:
            self.state = self._go_on_from(earlier_stage)
        else:
            self._plan(None, None)
            self.state = steps.with_frozen_models(
                new_state(steps.state, self._starting_weights(), steps.initial_moments)
            )
        self.config = config.with_values(steps=self._end_step)  # From here on, -1 has its number.
        if checkpoint := self.resumed or earlier_stage:
            changes.log_changes(checkpoint, self.config)
        self.evaluated_step = last_evaluated(as_path(config.directory), self.step) if self.resumed else self.step
        self._report()

    def checkpoint_groups(self, state: TrainState) -> dict[str, dict[str, Any]]:
        """Gives the arrays to save. In place of the frozen weights, a checkpoint has `self.frozen_record`."""
        return state._replace(weights={name: state.weights[name] for name in self._saved_names}).checkpoint_groups()

    def _open_datasets(self) -> Checkpoint | None:
        """It also gives the checkpoint of `load_full_state_path`, unless the run has one of its own by now."""
        config, objective, rows = self.config, self._steps.objective, self._steps.global_batch
        own, earlier_stage = hosts.on_every_host(lambda: newest_readable(config)), None
        if name := config.checkpoints.load_full_state_path:
            if step_folder(name).parent == checkpoints_folder(config):
                raise InputError(
                    f"load_full_state_path={name} is this run's own checkpoint. To go back to it, use a new run_name."
                )
            earlier_stage = None if own else hosts.on_every_host(lambda: Checkpoint(step_folder(name)))
        self.train_set = objective.open_dataset(rows, True)
        self.eval_set = objective.open_dataset(rows, False) if config.evaluation.eval_interval > 0 else None
        return earlier_stage

    def _take_folder(self) -> None:
        self.check_folder = self._cleanup.enter_context(owning(as_path(self.config.directory)))
        claims.claim_metrics_file(self.config)

    def _resume_from(self, checkpoint: Checkpoint) -> TrainState:
        changes.check_same_run(checkpoint, self.config, self._steps.global_batch)
        changes.check_same_trainable_set(checkpoint, sum(self._steps.trainable, ()))
        self._plan(checkpoint, self._position_after(checkpoint, is_own=True), is_own=True)
        self.frozen_record, declared = checkpoint.frozen_record, weights.named_weights(self._steps.model)
        # A checkpoint that lists no frozen weights holds them all.
        self._saved_names = [x for x in declared if not (declared[x].info.is_frozen and checkpoint.frozen)]
        saved = {name: self._steps.state.weights[name] for name in self._saved_names}
        arrays = hosts.on_every_host(lambda: checkpoint.restore("weights", saved, self._steps.layout.slots_of), Damaged)
        self.unfinished_batch = restored_batch(checkpoint, self._steps.batch)
        return self._steps.with_frozen_models(self._restore(checkpoint, arrays), checkpoint, is_resumed=True)

    def _add_frozen_weights(self, checkpoint: Checkpoint) -> None:
        """This is no part of restoring, since a fault in their files is no damage to the checkpoint."""
        source = hosts.on_every_host(lambda: saved_weights(checkpoint, self.config, is_own=True))
        logger.info("Weights: from %s", source.describe())
        frozen = load_arrays(self._steps.model, source, without=self._saved_names)
        self.state = self.state._replace(weights=self.state.weights | frozen)

    def _starting_weights(self) -> dict[str, jax.Array]:
        model, self.frozen_record = load_at_start(self._steps.model, self.config)
        self._saved_names = [name for name, x in weights.named_weights(model).items() if not x.info.is_frozen]
        return weights.values(model)

    def _go_on_from(self, checkpoint: Checkpoint) -> TrainState:
        changes.check_next_stage(checkpoint, self.config)
        changes.check_same_trainable_set(checkpoint, sum(self._steps.trainable, ()))
        self._plan(checkpoint, self._position_after(checkpoint, is_own=False))
        if self._order is not None and self._order.has_ended:
            raise InputError(
                f"{self._order.parts[self._order.first_to_end()].name} has had its "
                f"num_epoch={self.config.data.num_epoch} "
                "passes in the earlier run. Raise num_epoch, or take it out of the mixture."
            )
        if self._end_step <= self.step:
            raise InputError(
                f"load_full_state_path is at step {self.step} already, and the run would end at step "
                f"{self._end_step}. Steps count from the start of the first stage, so raise steps."
            )
        logger.info("Weights, optimizer state and data position: from %s", checkpoint.path)
        return self._steps.with_frozen_models(self._restore(checkpoint, self._starting_weights()), checkpoint)

    def _position_after(self, checkpoint: Checkpoint, is_own: bool) -> dict[str, Any]:
        """Gives the position in this run's data. That of an objective with a source of its own stays as it is."""
        if not (isinstance(self.train_set, Dataset) and positions.is_of_dataset(checkpoint.data_position)):
            return checkpoint.data_position
        position = migrate_position(checkpoint.facts, self.train_set, is_own)
        if jax.process_count() > 1:  # Hosts with indexes on their own disks may have found different ones.
            position = hosts.from_every_host(position)[0]
        return position if is_own else self.train_set.next_stage(position)

    def _plan(self, checkpoint: Checkpoint | None, position: dict[str, Any] | None, is_own: bool = False) -> None:
        """This can refuse a checkpoint, and so comes before any of its arrays is read."""
        config, dataset, self.position = self.config, self.train_set, position
        self.step = checkpoint.step if checkpoint else 0
        self.idle_experts = checkpoint.idle_experts if checkpoint else []
        saved, saved_config = (checkpoint.pacing, checkpoint.config) if checkpoint else ({}, {})
        skipped = step_ranges(config.data.skip_data_steps)
        self.pacing = Pacing(config.batch, config.rampup, skipped, self._steps.layout, self.step, saved, saved_config)
        self._order = None
        if position is None or positions.is_of_dataset(position):  # An objective may have a source of its own.
            if position is not None and not dataset.can_resume(position):
                self.position = None
            self._order = dataset.order(self.position) if isinstance(dataset, Dataset) and dataset.parts else None
        self.steps_fit_data = duration.ends_with_data(config, self._order, self.pacing, self.step, checkpoint)
        resumed = checkpoint if is_own else None
        if resumed and self._order and self.position and self.position["files"] != resumed.data_position["files"]:
            # The position has moved to other ids, so steps that were counted from the data are counted again.
            self.steps_fit_data |= resumed.steps_fit_data and resumed.config["steps"] == config.run.steps
            resumed = None
        self._end_step = duration.default_end(config)
        if self.steps_fit_data:
            self._end_step = duration.count_steps(config, self._order, self.pacing, self.step, resumed)
            if not self._end_step:
                raise InputError("skip_data_steps passes over all of the data.")

    def _restore(self, checkpoint: Checkpoint, arrays: dict[str, jax.Array]) -> TrainState:
        steps = self._steps
        state = hosts.on_every_host(lambda: restored_state(steps.state, checkpoint, steps.layout, arrays), Damaged)
        for group in ("weights", "optimizer") if jax.process_count() > 1 else ():
            checkpoint.verify(group, self.checkpoint_groups(state)[group], steps.layout.slots_of)
        return state

    def _report(self) -> None:
        config = self.config
        if config.rampup.enable_rampup_batch_size:
            logger.info("Ramp-up: %s", ", ".join(f"{x.rows} rows from step {x.first_step}" for x in self.pacing.phases))
        if self.steps_fit_data:
            logger.info("Steps:   %d, which end with the data", config.run.steps)
        if self._order is not None and self.step < config.run.steps:
            duration.report(config, self._order, self.pacing, self.step, self.steps_fit_data)
        changes.warn_of_steps_at_rate_zero(config, self.step)

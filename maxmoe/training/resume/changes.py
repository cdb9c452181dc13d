"""Compares a resumed run with the one that was saved: refuses what cannot change, and logs all that has."""

import logging
from collections.abc import Collection

import numpy as np

from maxmoe.checkpoint.differences import adapter_changes, check_same_model, check_same_start
from maxmoe.checkpoint.storage.store import Checkpoint
from maxmoe.config.schema import Config
from maxmoe.config.sections.step import ScheduleConfig
from maxmoe.io.errors import InputError
from maxmoe.training.optim.schedule import learning_rate, schedule_steps

logger = logging.getLogger(__name__)


def check_same_run(checkpoint: Checkpoint, config: Config, global_batch: int) -> None:
    check_same_model(checkpoint, config)
    check_same_start(checkpoint, config)
    if checkpoint.global_batch != global_batch:
        raise InputError(
            f"The run was saved with a global batch of {checkpoint.global_batch} rows, and this config gives "
            f"{global_batch}. Keep per_device_batch_size x gradient_accumulation_steps x devices at "
            f"{checkpoint.global_batch}, or go on under a new run_name with load_full_state_path={checkpoint.path}."
        )
    _check_same_optimizer(checkpoint, config)


def check_next_stage(checkpoint: Checkpoint, config: Config) -> None:
    """Refuses a stage that cannot take over the checkpoint's optimizer state."""
    _check_same_optimizer(checkpoint, config)
    if changes := adapter_changes(checkpoint, config):
        raise InputError(
            f"load_full_state_path has other adapters: {changes}. To change them, use load_parameters_path instead."
        )


def check_same_trainable_set(checkpoint: Checkpoint, trainable: Collection[str]) -> None:
    moments = checkpoint.groups["optimizer"]
    has_moments = [name for name in checkpoint.groups["weights"] if any(x.endswith(f"mu/{name}") for x in moments)]
    if moved := sorted(checkpoint.frozen.keys() & set(trainable) | set(has_moments) - set(trainable)):
        raise InputError(
            f"The run was saved with trainable_parameters_mask={checkpoint.config['trainable_parameters_mask']}"
            f", under which {moved[0]} {'was frozen' if moved[0] in trainable else 'trained'}. "
            "To change what trains, start a new run_name with load_parameters_path."
        )


def _check_same_optimizer(checkpoint: Checkpoint, config: Config) -> None:
    if (saved := checkpoint.config["opt_type"]) != config.optimizer.opt_type:
        raise InputError(
            f"The run was saved with opt_type={saved}. To change it, start a new run_name with load_parameters_path."
        )


def log_changes(checkpoint: Checkpoint, config: Config) -> None:
    """Logs each key that differs from the checkpoint's, and what a new schedule does to the learning rate."""
    saved = checkpoint.config
    for key, value in config.to_dict().items():
        if saved[key] != value:
            logger.info("Changed since the checkpoint: %s was %r and is %r", key, saved[key], value)

    step, old_steps = checkpoint.step, saved["steps"]
    old_schedule = ScheduleConfig(**{key: saved[key] for key in ScheduleConfig.model_fields})
    if (old_schedule, schedule_steps(old_schedule, old_steps)) != (
        config.schedule,
        schedule_steps(config.schedule, config.run.steps),
    ):
        before = learning_rate(old_schedule, old_steps, step - 1, np)
        after = learning_rate(config.schedule, config.run.steps, step, np)
        if f"{before:.3g}" == f"{after:.3g}":
            logger.info("The schedule has changed from step %d on. The learning rate there stays %.3g.", step, after)
        else:
            logger.warning(
                "The schedule has changed: the learning rate was %.3g at step %d, and is %.3g at step %d.",
                *(before, step - 1, after, step),
            )


def warn_of_steps_at_rate_zero(config: Config, first_step: int) -> None:
    schedule, steps = config.schedule, config.run.steps
    first_idle = max(first_step, schedule_steps(schedule, steps) if schedule.learning_rate else 0)
    if first_idle < steps:
        cause = (
            f"learning_rate_schedule_steps={schedule.learning_rate_schedule_steps}"
            if schedule.learning_rate
            else "learning_rate=0"
        )
        logger.warning(
            "With %s, steps %d to %d have a learning rate of 0, and learn nothing.", cause, first_idle, steps - 1
        )

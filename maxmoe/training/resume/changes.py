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


def check_same_run(checkpoint: Checkpoint, config: Config, global_batch: int, trainable: Collection[str]) -> None:
    """Refuses a config under which the run cannot resume from its checkpoint."""
    check_same_model(checkpoint, config)
    check_same_start(checkpoint, config)
    if checkpoint.global_batch != global_batch:
        raise InputError(
            f"The run was saved with a global batch of {checkpoint.global_batch} rows, and this config gives "
            f"{global_batch}. Keep per_device_batch_size x gradient_accumulation_steps x devices at "
            f"{checkpoint.global_batch}, or go on under a new run_name with load_full_state_path={checkpoint.path}."
        )
    _check_same_optimizer(checkpoint, config.optimizer.opt_type)
    _check_same_trainable_set(checkpoint, trainable)


def check_next_stage(checkpoint: Checkpoint, config: Config, trainable: Collection[str]) -> None:
    """Refuses a stage that cannot take over the checkpoint's optimizer state."""
    _check_same_optimizer(checkpoint, config.optimizer.opt_type)
    if changes := adapter_changes(checkpoint, config):
        raise InputError(
            f"load_full_state_path has other adapters: {changes}. To change them, use load_parameters_path instead."
        )
    _check_same_trainable_set(checkpoint, trainable)


def _check_same_trainable_set(checkpoint: Checkpoint, trainable: Collection[str]) -> None:
    moments = checkpoint.groups["optimizer"]
    has_moments = [name for name in checkpoint.groups["weights"] if any(x.endswith(f"mu/{name}") for x in moments)]
    if moved := sorted(checkpoint.frozen.keys() & set(trainable) | set(has_moments) - set(trainable)):
        raise InputError(
            f"The run was saved with trainable_parameters_mask={checkpoint.config['trainable_parameters_mask']}"
            f", under which {moved[0]} {'was frozen' if moved[0] in trainable else 'trained'}. "
            "To change what trains, start a new run_name with load_parameters_path."
        )


def _check_same_optimizer(checkpoint: Checkpoint, opt_type: str) -> None:
    if (saved := checkpoint.config["opt_type"]) != opt_type:
        raise InputError(
            f"The run was saved with opt_type={saved}. To change it, start a new run_name with load_parameters_path."
        )


def log_changes(checkpoint: Checkpoint, config: Config) -> None:
    """Logs each key that differs from the checkpoint's, and what a new schedule does to the learning rate."""
    saved = checkpoint.config
    for key, value in config.to_dict().items():
        if saved[key] != value:
            logger.info("Changed since the checkpoint: %s was %r and is %r", key, saved[key], value)
    old_schedule = ScheduleConfig(**{key: saved[key] for key in ScheduleConfig.model_fields})
    _log_new_schedule((old_schedule, saved["steps"]), (config.schedule, config.run.steps), checkpoint.step)


def _log_new_schedule(old: tuple[ScheduleConfig, int], new: tuple[ScheduleConfig, int], step: int) -> None:
    """Logs how the learning rate changes at `step`. Each schedule comes with the `steps` of its run."""
    if old[0] == new[0] and schedule_steps(*old) == schedule_steps(*new):
        return
    before = learning_rate(*old, step - 1, np)
    after = learning_rate(*new, step, np)
    if f"{before:.3g}" == f"{after:.3g}":
        logger.info("The schedule has changed from step %d on. The learning rate there stays %.3g.", step, after)
    else:
        logger.warning(
            "The schedule has changed: the learning rate was %.3g at step %d, and is %.3g at step %d.",
            *(before, step - 1, after, step),
        )

"""Finds the newest checkpoint that is whole, and sets damaged ones aside."""

import itertools
import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from etils import epath

from maxmoe.checkpoint.orbax_arrays import Damaged
from maxmoe.checkpoint.store import Checkpoint, saved_steps
from maxmoe.checkpoint.weights import check_same_model
from maxmoe.errors import InputError
from maxmoe.parallel.hosts import largest_of_hosts
from maxmoe.training.state import TrainState, restored_state
from maxmoe.training.step import Steps

logger = logging.getLogger(__name__)


def resume(steps: Steps, open_data: Callable[[Checkpoint], None]) -> tuple[Checkpoint, TrainState] | None:
    """None for a new run. `open_data` can refuse a checkpoint before its arrays are read."""
    damaged: list[tuple[epath.Path, Damaged]] = []
    for path in saved_steps(steps.config):
        try:
            checkpoint = _on_all_hosts(Checkpoint, path)
            _check_same_run(checkpoint, steps)
            open_data(checkpoint)
            state = _on_all_hosts(restored_state, steps.state, checkpoint)
            for group in ("weights", "optimizer") if jax.process_count() > 1 else ():
                checkpoint.verify(group, state.checkpoint_groups()[group])
        except Damaged as error:
            damaged.append((path, error.with_traceback(None)))  # Its frames hold arrays.
            continue
        for newer, reason in damaged:
            _set_aside(newer, reason)
        largest_of_hosts(np.zeros(1, np.int64))  # No host goes on before they are out of the way.
        return checkpoint, state
    if damaged:  # Starting afresh in silence could cost weeks, and the fault may pass.
        raise InputError(
            f"The run's checkpoints are all damaged, and are left as they are. {damaged[0][1]}\n"
            "To start again, move the checkpoints folder away, or choose a new run_name."
        )
    return None


def _on_all_hosts(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        result, failure = function(*arguments), None
    except Damaged as error:
        result, failure = None, error
    if largest_of_hosts(np.array([failure is not None], np.int64))[0]:
        raise failure or Damaged("Another host cannot read its part.")
    return result


def _check_same_run(checkpoint: Checkpoint, steps: Steps) -> None:
    check_same_model(checkpoint, steps.config)
    if checkpoint.global_batch != steps.global_batch:
        raise InputError(
            f"The run was saved with a global batch of {checkpoint.global_batch} rows, and this config gives "
            f"{steps.global_batch}. Keep per_device_batch_size x gradient_accumulation_steps x devices at "
            f"{checkpoint.global_batch}, or choose a new run_name."
        )
    if (saved := checkpoint.config["opt_type"]) != steps.config.optimizer.opt_type:
        raise InputError(
            f"The run was saved with opt_type={saved}. To change it, start a new run_name with load_parameters_path."
        )


def _set_aside(path: epath.Path, reason: Damaged) -> None:
    if jax.process_index() == 0:
        folder = path.parent.parent / "damaged"
        folder.mkdir(exist_ok=True)
        names = itertools.chain([path.name], (f"{path.name}.{count}" for count in itertools.count(2)))
        target = next(folder / name for name in names if not (folder / name).exists())
        (folder / f"{target.name}.txt").write_bytes(f"{reason}\n".encode())  # In a bucket, this makes the folder.
        path.rename(target)
        logger.warning("The checkpoint of step %s is damaged, and was moved to %s. %s", path.name, target, reason)

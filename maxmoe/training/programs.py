"""Compiles all the programs of a run before its first step, while a signal can still end it at once."""

import logging
from collections.abc import Iterable
from typing import Any

import jax

from maxmoe.parallel.process import allocator, runtime
from maxmoe.training import guards
from maxmoe.training.executable import compile_step, load_step
from maxmoe.training.optim.optimizer import Arrays
from maxmoe.training.pacing import Phase
from maxmoe.training.state import TrainState
from maxmoe.training.step import Steps

logger = logging.getLogger(__name__)


class Programs:
    """The compiled train step at each batch size of `phases`, and the evaluation step if the run `evaluates`.

    With a `step_file` from `train_compile`, the step at the full size is loaded from there.
    """

    def __init__(self, steps: Steps, phases: Iterable[Phase], evaluates: bool, step_file: str = "") -> None:
        logger.info("%s", f"Loading the step from {step_file}" if step_file else "Compiling the step")
        full_step = load_step(steps, step_file) if step_file else compile_step(steps.lower_train())
        self.eval_step = compile_step(steps.lower_eval()) if evaluates else None
        self._has_large_scratch = _prepare_host_memory(steps, full_step.memory_analysis())

        self.batches = {steps.global_batch: steps.batch}  # The declared batch, by its number of rows.
        self._train_steps = {steps.global_batch: full_step}
        for phase in phases:
            if phase.rows not in self.batches:
                logger.info("Compiling the step for the ramp-up's %d rows", phase.rows)
                smaller = steps.with_batch_size(phase.per_device_batch_size)
                self.batches[phase.rows] = smaller.batch
                self._train_steps[phase.rows] = compile_step(smaller.lower_train())

    def launch(self, rows: int, state: TrainState, batch: Any) -> tuple[TrainState, Arrays]:
        """Starts the train step on a batch of `rows`, and does not wait for its results. `state` is donated."""
        if not self._has_large_scratch:
            return self._train_steps[rows](state, batch)
        jax.block_until_ready(state.step)  # A step that waits in the queue would hold its scratch memory already.
        results = self._train_steps[rows](state, batch)
        allocator.return_moved_scratch()
        return results


def _prepare_host_memory(steps: Steps, memory: Any) -> bool:
    """Refuses a step that a CPU host cannot hold, and says whether its scratch memory is large enough to manage."""
    devices = len(steps.mesh.local_devices)
    scratch = memory.temp_size_in_bytes
    needed = devices * (memory.argument_size_in_bytes + scratch)
    guards.check_host_memory("a step", needed)
    is_large = steps.layout.target.is_host and scratch > allocator.LARGE_BYTES
    # While freed memory is kept, two steps' scratch can be resident for a moment.
    if is_large and needed + devices * scratch > runtime.host_memory_bytes() * 0.8:
        logger.info("Memory is tight, so each step returns its scratch memory and the next is slower to start.")
        allocator.return_freed_memory()
    return is_large

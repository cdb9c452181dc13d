"""Turns obscure failures into messages: no memory, a lost host, a step that is not finite or that never finishes."""

import contextlib
import faulthandler
import logging
import math
import re
from collections.abc import Iterator
from typing import Any

import jax

from maxmoe.io.errors import InputError, RunError, first_line
from maxmoe.parallel.process.runtime import host_memory_bytes
from maxmoe.parallel.target import Target
from maxmoe.planning.report import MEMORY_ADVICE, short_bytes
from maxmoe.training.reporting.hook import Hook
from maxmoe.training.reporting.metrics import StepReport, Tracker

logger = logging.getLogger(__name__)

_LOST_HOST = re.compile("gloo|nccl|coordination|heartbeat|UNAVAILABLE", re.IGNORECASE)


@contextlib.contextmanager
def advising_on_memory() -> Iterator[None]:
    """Turns running out of memory into an InputError that names the keys which save some."""
    try:
        yield
    except (MemoryError, ValueError, jax.errors.JaxRuntimeError) as error:
        if isinstance(error, MemoryError) or re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)):
            raise InputError(f"Out of memory ({first_line(error)[:200]}). {MEMORY_ADVICE}") from None
        raise


@contextlib.contextmanager
def reporting_lost_hosts() -> Iterator[None]:
    """Turns a collective that has failed between hosts into a RunError, so that the cluster restarts the job."""
    try:
        yield
    except (ValueError, jax.errors.JaxRuntimeError) as error:
        if jax.process_count() > 1 and _LOST_HOST.search(str(error)):
            raise RunError(
                f"Another host has been lost ({first_line(error)[:200]}). The same command resumes."
            ) from None
        raise


def bytes_of(declared: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(declared))


def check_host_memory(what: str, device_bytes: int) -> None:
    """Refuses what a CPU cannot hold, since Linux would grant the memory and then kill the process without a word."""
    if Target.local().is_host and device_bytes > (limit := host_memory_bytes()):
        needs = f"{what} needs {short_bytes(device_bytes)}, and this host has {short_bytes(limit)}"
        raise InputError(f"Out of memory: {needs}. {MEMORY_ADVICE}")


class FiniteCheck(Tracker):
    """The tracker that stops a run at a step that is not finite, or after `most_faults` skipped ones in a row."""

    def __init__(self, most_faults: int) -> None:
        self._most_faults = most_faults
        self._faults_in_a_row = 0

    def log_step(self, report: StepReport) -> None:
        step, scalars, *_ = report
        watched = {name: scalars[f"learning/{name}"] for name in ("loss", "raw_grad_norm", "param_norm")}
        faults = [f"learning/{name} is {value}" for name, value in watched.items() if not math.isfinite(value)]
        self._faults_in_a_row = self._faults_in_a_row + 1 if faults else 0
        is_skipped = scalars["learning/step_skipped"]
        if is_skipped and self._faults_in_a_row < self._most_faults:
            logger.warning(
                "Skipped step %d, with a loss of %.4g and a gradient norm of %.4g.",
                step,
                watched["loss"],
                watched["raw_grad_norm"],
            )
        elif is_skipped:
            raise RunError(
                f"{faults[0]} at step {step}, after {self._most_faults - 1} skipped steps that were not finite."
            )
        elif faults:
            raise RunError(
                f"{faults[0]} at step {step}. Nothing from this step on was saved. "
                "Lower learning_rate, or skip such steps with skip_step_on_spikes=true."
            )


class StallWatch(Hook):
    """The hook that prints every thread's stack when progress stops, even if the GIL is held. The run goes on."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def on_progress(self) -> None:
        if self._seconds:
            faulthandler.dump_traceback_later(self._seconds, file=2)

    def close(self) -> None:
        faulthandler.cancel_dump_traceback_later()

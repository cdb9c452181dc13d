"""Writes traces of the devices' work, for `profiler=xplane`."""

import logging
import os

import jax

from maxmoe.config.sections.host import ReportingConfig
from maxmoe.training.reporting.hook import Hook

logger = logging.getLogger(__name__)


class Profiler(Hook):
    """The hook that traces `profiler_steps` steps, after the first few of this process."""

    def __init__(self, settings: ReportingConfig, run_folder: str, first_step: int, end_step: int) -> None:
        self._folder = os.path.join(run_folder, "tensorboard")
        # A run that is shorter than the steps to skip has its last step traced.
        self._start = min(first_step + settings.skip_first_n_steps_for_profiler, end_step - 1)
        self._steps = settings.profiler_steps
        self._period = settings.profile_periodically_period
        self._is_tracing = False

    def before_step(self, step: int, state: object) -> None:
        if self._is_tracing and step == self._start + self._steps:
            jax.block_until_ready(state)
            self.close()
            self._start = max(step, self._start + self._period) if self._period > 0 else -1
        if step == self._start:
            jax.block_until_ready(state)
            jax.profiler.start_trace(self._folder)
            self._is_tracing = True

    def close(self) -> None:
        if self._is_tracing:
            self._is_tracing = False
            jax.profiler.stop_trace()
            logger.info("Wrote a profile under %s", self._folder)

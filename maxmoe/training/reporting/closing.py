"""Logs the lines with which a finished run ends: its result, its files, and the commands that can follow."""

import logging
import os
import shlex
import statistics
from collections import deque

from maxmoe.config.sections.host import ReportingConfig
from maxmoe.training.reporting.hook import EvaluationReport
from maxmoe.training.reporting.metrics import StepReport, Tracker

logger = logging.getLogger(__name__)

_LAST_STEPS = 10  # One batch's figure is noisy, so the result is a mean of this many.


class Result(Tracker):
    """The tracker that sums up a finished run in one line, with `learning/<metric>` and the last evaluation."""

    def __init__(self, metric: str) -> None:
        self._metric = metric
        self._values: deque[float] = deque(maxlen=_LAST_STEPS)
        self._held_out = ""

    def log_step(self, report: StepReport) -> None:
        if (value := report.scalars.get(f"learning/{self._metric}")) is not None:
            self._values.append(value)

    def log_evaluation(self, report: EvaluationReport) -> None:
        figures = {} if self._metric == "reward" else {"loss": report.loss}
        if report.answers:
            figures["reward"] = report.answers.figures["reward"]
        self._held_out = "".join(f", held-out {name} {value:z.3f}" for name, value in figures.items())

    def finish(self, is_complete: bool) -> None:
        if is_complete and self._values:
            steps = f"{len(self._values)} steps" if len(self._values) > 1 else "step"
            mean = f"{statistics.fmean(self._values):z.3f}"
            logger.info("Result:  %s %s over the last %s%s", self._metric, mean, steps, self._held_out)


def log_files(directory: str, reporting: ReportingConfig, saved_step: int | None) -> None:
    """Names the files of the run in `directory`. `saved_step` is that of its newest checkpoint, if it has one."""
    names = ["config.yml"]
    names += [] if saved_step is None else [f"checkpoints/{saved_step}"]
    names += ["report.png"] * reporting.enable_report + ["tensorboard"] * reporting.enable_tensorboard
    metrics = f". The metrics are in {reporting.metrics_file}" if reporting.metrics_file else ""
    logger.info("Files:   %s holds %s%s", directory, ", ".join(names), metrics)


def log_next_commands(directory: str, is_chat_model: bool) -> None:
    """Gives the commands that try and export the model of the run in `directory`."""
    config = os.path.join(directory, "config.yml")
    request = "interactive=true" if is_chat_model else "prompt=TEXT"
    logger.info("Next:    %s", shlex.join(["python", "-m", "maxmoe.decode", config, request]))
    logger.info("         %s", shlex.join(["python", "-m", "maxmoe.export", config, "export_path=FOLDER"]))

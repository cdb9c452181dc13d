"""Shows each step: as a progress bar on a terminal, and as one line elsewhere."""

import logging
import statistics
from collections import deque

import jax
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from maxmoe.training.reporting.hook import EvaluationReport
from maxmoe.training.reporting.metrics import StepReport, Tracker

logger = logging.getLogger(__name__)

_STEPS_IN_SUMMARY = 1000
_SHORT_NAMES = {"completion_length": "length", "cut_share": "cut"}  # The bar must fit one line.


class StepDisplay(Tracker):
    """The tracker that prints to the console. It shows the metrics `learning/NAME` whose names are in `shown`.

    `steps` are those that this job will take.
    """

    def __init__(
        self,
        steps: range,
        devices: int,
        peak_tflops: float | None = None,
        shown: tuple[str, ...] = ("loss",),
        shows_flops: bool = True,
    ) -> None:
        self._devices = devices
        self._peak_tflops = peak_tflops if shows_flops else None
        self._shown = shown
        self._shows_flops = shows_flops
        self._bar = None
        self._recent_tflops: deque[float] = deque(maxlen=_STEPS_IN_SUMMARY)
        console = Console(highlight=False)
        if jax.process_index() == 0 and console.file.isatty() and console.is_interactive:
            columns = (BarColumn(24), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn())
            self._bar = Progress("Training", *columns, "left", console=console, refresh_per_second=2)
            self._task = self._bar.add_task("", total=steps.stop, completed=steps.start)
            self._bar.start()

    def log_step(self, report: StepReport) -> None:
        step, scalars, *_ = report
        rate = scalars["perf/per_device_tokens_per_sec"]
        tflops = scalars["perf/per_device_tflops_per_sec"]
        self._recent_tflops.append(tflops)
        shown = {name: f"{scalars[key]:z.3f}" for name in self._shown if (key := f"learning/{name}") in scalars}
        if self._bar:
            parts = [f"{_SHORT_NAMES.get(name, name)} {value}" for name, value in shown.items()]
            parts += [f"{rate * self._devices:,.0f} tokens/s"] if self._shows_flops else []
            parts += [f"{tflops / self._peak_tflops:.0%} of peak"] if self._peak_tflops else []
            self._bar.update(self._task, completed=step + 1, description="  ".join(parts))
            return
        fields = {"completed step": str(step), "seconds": f"{scalars['perf/step_time_seconds']:.3f}"}
        if self._shows_flops:
            fields |= {"TFLOP/s/device": f"{tflops:.3f}", "Tokens/s/device": f"{rate:.3f}"}
        fields |= {"total_weights": f"{scalars['learning/total_weights']:.0f}"} | shown
        logger.info("%s", ", ".join(f"{name}: {value}" for name, value in fields.items()))

    def log_evaluation(self, report: EvaluationReport) -> None:
        logger.info("eval metrics after step: %d, loss=%.3f, total_weights=%d", report.step, report.loss, report.tokens)
        for result in report.sets if len(report.sets) > 1 else ():
            logger.info("  %s: loss=%.3f, total_weights=%d", *result)
        if report.answers:
            figures = {name: x for name, x in report.answers.figures.items() if not name.startswith("reward_")}
            logger.info("  answers: %s", ", ".join(f"{name}={value:z.3f}" for name, value in figures.items()))

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def finish(self, is_complete: bool) -> None:
        self.close()
        if self._peak_tflops and self._recent_tflops:
            tflops = statistics.median(self._recent_tflops)  # A save or an evaluation makes some steps look slow.
            share = 100 * tflops / self._peak_tflops
            logger.info("Speed:   %.1f TFLOP/s a device, which is %.1f%% of its peak (MFU)", tflops, share)

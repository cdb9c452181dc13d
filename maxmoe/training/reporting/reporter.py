"""Reads each step's metrics from the devices while the next step runs, and hands them to the trackers."""

import time
from collections.abc import Sequence
from typing import Any

import jax

from maxmoe.io.errors import InputError, RunError
from maxmoe.training.reporting.hook import EvaluationReport, Hook, LaunchedStep
from maxmoe.training.reporting.metrics import StepReport, Tracker, max_load_ratios
from maxmoe.training.reporting.router_health import RouterHealth


class Reporter(Hook):
    """The hook that adds speed and expert load to each step's metrics, and sends them to each tracker in turn.

    `device_tokens_per_row` is the length of a row over the number of devices.
    """

    def __init__(
        self, trackers: Sequence[Tracker], health: RouterHealth, device_tokens_per_row: float, flops_per_token: int
    ) -> None:
        self._trackers = trackers
        self._health = health
        self._device_tokens_per_row = device_tokens_per_row
        self._flops_per_token = flops_per_token
        self._running: LaunchedStep | None = None
        self._last_finish = time.perf_counter()

    @property
    def error(self) -> InputError | RunError | None:
        return next((tracker.error for tracker in self._trackers if tracker.error), None)

    def after_launch(self, launched: LaunchedStep) -> None:
        self.catch_up()
        self._running = launched

    def catch_up(self) -> None:
        if (launched := self._running) is None:
            return
        self._running = None
        report = self._report(launched)
        for tracker in self._trackers:
            tracker.log_step(report)

    def _report(self, launched: LaunchedStep) -> StepReport:
        step, on_devices, rows, of_source = launched
        device_tokens = rows * self._device_tokens_per_row
        metrics = jax.device_get(on_devices)
        now = time.perf_counter()
        seconds = now - self._last_finish
        self._last_finish = now
        counts = metrics.pop("expert_counts")
        scalars = {name: value.item() for name, value in metrics.items()} | {
            "learning/moe_max_load_ratio": float(max_load_ratios(counts).max(initial=0)),
            "learning/moe_dead_experts": self._health.add_step(step, counts),
            "perf/step_time_seconds": seconds,
            "perf/per_device_tokens_per_sec": device_tokens / seconds,
            "perf/per_device_tflops_per_sec": device_tokens * self._flops_per_token / 1e12 / seconds,
        }
        texts = {name: value for name, value in of_source.items() if isinstance(value, str)}
        scalars |= {name: value for name, value in of_source.items() if name not in (*texts, "episodes")}
        return StepReport(step, scalars, counts, texts, of_source.get("episodes", ()))

    def after_evaluation(self, report: EvaluationReport) -> None:
        for tracker in self._trackers:
            tracker.log_evaluation(report)

    def before_save(self) -> dict[str, Any]:
        for tracker in self._trackers:
            tracker.flush()
        return {"idle_experts": self._health.record()}

    def after_run(self, is_complete: bool) -> None:
        for tracker in self._trackers:
            tracker.finish(is_complete)

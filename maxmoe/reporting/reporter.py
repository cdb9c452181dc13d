"""Reads each step's metrics from the devices while the next step runs, and hands them on."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from maxmoe.config import Config
from maxmoe.errors import RunError
from maxmoe.reporting.metrics import MetricsWriter, max_load_ratios
from maxmoe.reporting.progress import StepDisplay
from maxmoe.reporting.router_health import RouterHealth

logger = logging.getLogger(__name__)

OnStep = Callable[[int, dict[str, Any]], object]


class SetLoss(NamedTuple):
    """The result on one evaluation set."""

    name: str
    loss: float
    tokens: int


class Reporter:
    """Sends each step's and evaluation's metrics to the console, the writers and `on_step`, and checks them for NaN."""

    def __init__(
        self,
        config: Config,
        writer: MetricsWriter,
        display: StepDisplay,
        health: RouterHealth,
        flops_per_token: int,
        on_step: OnStep | None = None,
    ) -> None:
        self._writer = writer
        self._display = display
        self._health = health
        self._on_step = on_step
        self._flops_per_token = flops_per_token
        self._running: tuple[int, dict[str, jax.Array], float, dict[str, Any]] | None = None
        self._last_finish = time.perf_counter()
        self._faults_in_a_row = 0
        self._most_faults = config.optimizer.skip_step_interval

    def step_started(
        self, step: int, metrics: dict[str, jax.Array], device_tokens: float, of_data: dict[str, Any]
    ) -> None:
        """`device_tokens` counts padding too. `of_data` holds the metrics that the batch's source has given."""
        self.finish_step()
        self._running = step, metrics, device_tokens, of_data

    def finish_step(self) -> None:
        """Waits for the step that is running, if any, and reports it."""
        if self._running is None:
            return
        step, on_devices, device_tokens, of_data = self._running
        self._running = None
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
        self._display.show_step(step, scalars)
        texts = {name: value for name, value in of_data.items() if isinstance(value, str)}
        self._writer.write_texts(step, texts)
        of_data = {name: value for name, value in of_data.items() if name not in texts}
        self._writer.write_step(step, scalars | of_data, counts)
        self._check_finite(step, scalars)
        if self._on_step:
            self._on_step(step, scalars | of_data)

    def _check_finite(self, step: int, scalars: dict[str, float]) -> None:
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

    def evaluated(self, step: int, sets: list[SetLoss]) -> None:
        tokens = sum(x.tokens for x in sets)
        loss = sum(x.loss * x.tokens for x in sets) / tokens
        logger.info("eval metrics after step: %d, loss=%.3f, total_weights=%d", step, loss, tokens)
        for result in sets if len(sets) > 1 else ():
            logger.info("  %s: loss=%.3f, total_weights=%d", *result)
        by_set = {"eval/loss_by_set": [x.loss for x in sets], "eval/tokens_by_set": [x.tokens for x in sets]}
        self._writer.write_evaluation(step, {"eval/avg_loss": loss, "eval/total_weights": tokens} | by_set)

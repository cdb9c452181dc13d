"""What a run shows: a progress bar on a terminal, and one line for each step elsewhere."""

import logging
import sys

import jax
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from maxmoe.config import Config
from maxmoe.planning.report import short_count
from maxmoe.planning.size import ModelSize
from maxmoe.training.step import Steps

logger = logging.getLogger(__name__)


def log_summary(config: Config, steps: Steps, size: ModelSize, **more_lines: str) -> None:
    model, moe, context = config.model, config.moe, steps.model.context
    experts = f", {moe.num_experts_per_tok} of {moe.num_experts} experts" if config.moe_layer_count else ""
    precision = " and ".join(filter(None, [context.dtype, config.numerics.quantization]))
    lines = {
        "model": f"{config.run.model_name}, {model.base_num_decoder_layers} layers{experts}, "
        f"{short_count(size.total_params)} parameters ({short_count(size.active_params)} active)",
        "mesh": steps.layout.describe(),
        "kernel": f"{context.backends.wi.describe()}, with {context.attention.describe()} attention, in {precision}",
        "batch": f"{steps.global_batch} x {config.batch.max_target_length} tokens a step",
    }
    for label, text in (lines | more_lines).items():
        logger.info("%-8s %s", f"{label.capitalize()}:", text)


class StepDisplay:
    def __init__(self, first_step: int, steps: int, devices: int) -> None:
        self._devices, self._bar = devices, None
        console = Console(highlight=False)
        if jax.process_index() == 0 and sys.stdout.isatty() and console.is_interactive:
            columns = (BarColumn(24), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn())
            self._bar = Progress("Training", *columns, "left", console=console, refresh_per_second=2)
            self._task = self._bar.add_task("", total=steps, completed=first_step)
            self._bar.start()

    def show_step(self, step: int, scalars: dict[str, float]) -> None:
        loss, rate = scalars["learning/loss"], scalars["perf/per_device_tokens_per_sec"]
        if self._bar:
            description = f"loss {loss:.3f}  {rate * self._devices:,.0f} tokens/s"
            self._bar.update(self._task, completed=step + 1, description=description)
            return
        logger.info(
            "%s",
            f"completed step: {step}, seconds: {scalars['perf/step_time_seconds']:.3f}, "
            f"TFLOP/s/device: {scalars['perf/per_device_tflops_per_sec']:.3f}, Tokens/s/device: {rate:.3f}, "
            f"total_weights: {scalars['learning/total_weights']:.0f}, loss: {loss:.3f}",
        )

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

"""Computes the learning rate at each step: a warm-up, and then a cosine or warmup-stable-decay schedule."""

from typing import Any

import jax.numpy as jnp

from maxmoe.config.sections.step import ScheduleConfig


def schedule_steps(config: ScheduleConfig, run_steps: int) -> int:
    """Returns the length of the schedule, which by default is that of the run."""
    return run_steps if config.learning_rate_schedule_steps == -1 else config.learning_rate_schedule_steps


def learning_rate(config: ScheduleConfig, run_steps: int, step: Any, numpy: Any = jnp) -> Any:
    """Returns the rate at `step`. It rises from 0 to the peak, and falls to its final fraction on the last step.

    The host passes NumPy itself as `numpy`, to know a rate without compiling anything.
    """
    steps = schedule_steps(config, run_steps)
    warmup = int(steps * config.warmup_steps_fraction)
    is_wsd = config.lr_schedule_type == "wsd"
    decay = int(steps * config.wsd_decay_steps_fraction) if is_wsd else steps - warmup
    progress = numpy.clip((step - (steps - decay)) / max(decay - 1, 1), 0, 1)
    left = 1 - progress if is_wsd and config.wsd_decay_style == "linear" else (1 + numpy.cos(numpy.pi * progress)) / 2
    final = config.learning_rate_final_fraction
    fraction = numpy.where(step < warmup, step / max(warmup, 1), final + (1 - final) * left)
    return numpy.where(step < steps, config.learning_rate * fraction, 0)

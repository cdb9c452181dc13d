"""The learning-rate schedule and the optimizer."""

import logging
import re
from collections.abc import Collection

import jax
import jax.numpy as jnp
import optax

from maxmoe.config import Config
from maxmoe.config.sections.step import ScheduleConfig

logger = logging.getLogger(__name__)


def learning_rate(config: ScheduleConfig, run_steps: int, step: jax.Array) -> jax.Array:
    """Rises from 0 to the peak, and falls to its final fraction on the schedule's last step."""
    steps = run_steps if config.learning_rate_schedule_steps == -1 else config.learning_rate_schedule_steps
    warmup = int(steps * config.warmup_steps_fraction)
    is_wsd = config.lr_schedule_type == "wsd"
    decay = int(steps * config.wsd_decay_steps_fraction) if is_wsd else steps - warmup
    progress = jnp.clip((step - (steps - decay)) / max(decay - 1, 1), 0, 1)
    left = 1 - progress if is_wsd and config.wsd_decay_style == "linear" else (1 + jnp.cos(jnp.pi * progress)) / 2
    final = config.learning_rate_final_fraction
    fraction = jnp.where(step < warmup, step / max(warmup, 1), final + (1 - final) * left)
    return jnp.where(step < steps, config.learning_rate * fraction, 0)


def decay_mask(patterns: Collection[str], names: Collection[str]) -> dict[str, bool]:
    """Which parameters decay."""
    for pattern in patterns:
        if not any(re.search(pattern, name) for name in names):
            logger.warning("adamw_mask: %s matches no parameter. They are: %s.", pattern, ", ".join(names))
    return {name: not any(re.search(pattern, name) for pattern in patterns) for name in names}


def build_optimizer(
    config: Config, decays: dict[str, bool], matrices: Collection[str], rate: jax.Array | float
) -> optax.GradientTransformation:
    """The rate is a value rather than a schedule, so that the optimizer's state does not depend on the schedule."""
    settings, mu_dtype = config.optimizer, config.numerics.mu_dtype or None
    moments = {
        "b1": settings.adam_b1,
        "b2": settings.adam_b2,
        "eps": settings.adam_eps,
        "eps_root": settings.adam_eps_root,
    }
    adam = optax.adamw(rate, **moments, mu_dtype=mu_dtype, weight_decay=settings.adam_weight_decay, mask=decays)
    if settings.opt_type == "adamw":
        return adam
    muon = optax.contrib.muon(
        rate,
        beta=settings.muon_beta,
        weight_decay=settings.muon_weight_decay,
        mu_dtype=mu_dtype,
        consistent_rms=settings.muon_consistent_rms,
        # Leading axes are layers and experts, which Optax then treats one by one.
        muon_weight_dimension_numbers=lambda params: jax.tree.map(
            lambda x: optax.contrib.MuonDimensionNumbers(x.ndim - 2, x.ndim - 1), params
        ),
    )
    labels = {name: "muon" if name in matrices and name != "head" else "adam" for name in decays}
    return optax.partition({"muon": muon, "adam": adam}, labels)


def global_norm(arrays: dict[str, jax.Array]) -> jax.Array:
    return jnp.sqrt(sum(jnp.sum(jnp.square(array.astype(jnp.float32))) for array in arrays.values()))


def clipping_factor(norm: jax.Array, threshold: float) -> jax.Array:
    return threshold / jnp.maximum(norm, threshold) if threshold else jnp.ones(())

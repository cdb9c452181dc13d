"""Tells a spike from the recent steps' losses and gradient norms, for `skip_step_on_spikes`."""

import jax
import jax.numpy as jnp

from maxmoe.config.sections.step import OptimizerConfig


def judge(config: OptimizerConfig, recent_2W: jax.Array, watched_2: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Says whether to skip this step, and gives the window with it. Unused places in the window hold NaN.

    A finite spike enters the window too, so that a lasting change of level is soon accepted.
    """
    is_finite = jnp.isfinite(watched_2).all()
    is_known = jnp.isfinite(recent_2W)
    limit = jnp.mean(recent_2W, axis=1, where=is_known) + config.skip_step_scaling_factor * jnp.std(
        recent_2W, axis=1, where=is_known
    )
    is_spike = (is_known[0].sum() >= max(2, config.skip_step_interval // 2)) & (watched_2 > limit).any()
    moved = jnp.concatenate([recent_2W[:, 1:], watched_2[:, None]], axis=1)
    return is_spike | ~is_finite, jnp.where(is_finite, moved, recent_2W)

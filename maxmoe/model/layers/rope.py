"""Rotary position embeddings, plain, or stretched by YaRN (arXiv:2309.00071) or as in Llama 3.1."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.config.sections.architecture import RopeConfig
from maxmoe.kernels.ops.rotary_pairs import swap_pairs


def frequencies(config: RopeConfig, size: int) -> np.ndarray:
    """Gives the angle by which each of the size / 2 pairs turns from one position to the next, in radians."""
    is_turned = np.arange(size // 2) < int(config.global_rope_proportion * size // 2)
    return np.where(is_turned, _of_all_pairs(config, size), 0)


def _of_all_pairs(config: RopeConfig, size: int) -> np.ndarray:
    pairs = np.arange(size // 2)
    plain = config.rope_max_timescale ** (-2 * pairs / size)
    if config.rope_type == "default":
        return plain / config.rope_linear_scaling_factor
    if config.rope_type == "llama3.1":
        turns = config.llama3_original_context * plain / (2 * math.pi)
        low = config.llama3_low_freq_factor
        plain_share = np.clip((turns - low) / (config.llama3_high_freq_factor - low), 0, 1)
        return plain * plain_share + plain / config.llama3_rope_factor * (1 - plain_share)

    def pair_that_turns(times: float) -> float:
        wavelength = config.original_max_position_embeddings / times
        return size / 2 * math.log(wavelength / (2 * math.pi), config.rope_max_timescale)

    low, high = pair_that_turns(config.beta_fast), pair_that_turns(config.beta_slow)
    if config.rope_truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    stretched_share = np.clip((pairs - low) / ((high - low) or 1e-3), 0, 1)
    return plain * (1 - stretched_share) + plain / config.rope_factor * stretched_share


def rotate(config: RopeConfig, x_BLHD: jax.Array, positions_BL: jax.Array) -> jax.Array:
    """Rotates each pair of a head's elements by its frequency times the token's position."""
    if config.rope_type == "nope":
        return x_BLHD
    size = x_BLHD.shape[-1]
    pairs_shape, pair_axis = ((size // 2, 2), -1) if config.rope_interleave else ((2, size // 2), -2)
    first, second = np.moveaxis(np.arange(size).reshape(pairs_shape), pair_axis, 0)
    rates = np.empty(size, np.float32)
    signs = np.ones(size, np.float32)
    rates[first] = rates[second] = frequencies(config, size)
    signs[first] = -1

    angles = positions_BL[:, :, None, None] * rates
    cosines = config.rotary_gain * jnp.cos(angles)
    sines = config.rotary_gain * signs * jnp.sin(angles)
    return (x_BLHD * cosines + swap_pairs(x_BLHD, pairs_shape, pair_axis) * sines).astype(x_BLHD.dtype)


def rotate_first(config: RopeConfig, x_BLHD: jax.Array, positions_BL: jax.Array, size: int) -> jax.Array:
    """Rotates only the first `size` elements of each head."""
    if size == x_BLHD.shape[-1]:
        return rotate(config, x_BLHD, positions_BL)
    rotary, plain = jnp.split(x_BLHD, [size], axis=-1)
    return jnp.concatenate([rotate(config, rotary, positions_BL), plain], axis=-1)


def rotate_last(config: RopeConfig, x_BLHD: jax.Array, positions_BL: jax.Array, size: int) -> jax.Array:
    """Rotates only the last `size` elements of each head."""
    plain, rotary = jnp.split(x_BLHD, [x_BLHD.shape[-1] - size], axis=-1)
    return jnp.concatenate([plain, rotate(config, rotary, positions_BL)], axis=-1)

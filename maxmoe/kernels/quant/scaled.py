"""Arrays of 8-bit values with float32 scales, and how to make them."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from maxmoe.parallel.collectives import Split, gather

BLOCK = 128
WHOLE = 0
# For each axis, how many neighbours share a scale: 1, BLOCK or WHOLE.
Sharing = tuple[int, ...]

# Keeps an all-zero block from dividing 0 by 0, and has a finite reciprocal.
_SMALLEST_SCALE = 1e-36


class Scaled(NamedTuple):
    """An array that stands for values x scale.

    Along each axis the scale has one entry, one for each BLOCK, or one for each value.
    """

    values: jax.Array
    scale: jax.Array | None = None

    def spread_scale(self, *axes: int) -> jax.Array:
        """Gives the scale, repeated along these axes until it broadcasts against the values."""
        scale = jnp.ones((1,) * self.values.ndim) if self.scale is None else self.scale
        for axis in axes:
            if scale.shape[axis] not in (1, size := self.values.shape[axis]):
                scale = jax.lax.slice_in_dim(jnp.repeat(scale, BLOCK, axis), 0, size, axis=axis)
        return scale

    def dequantized(self) -> jax.Array:
        return widened(self.values, jnp.float32) * self.spread_scale(*range(self.values.ndim))


@dataclass(frozen=True)
class Quantizer:
    """A rounding to one 8-bit type, with the rule for its scales."""

    dtype: str
    fixed_range: tuple[float, float] | None = None  # None scales by the largest magnitude.

    @property
    def largest(self) -> float:
        return 127.0 if self.dtype == "int8" else float(jnp.finfo(self.dtype).max)

    def __call__(self, x: jax.Array, sharing: Sharing, split: Split = (), axis_by_axis: bool = False) -> Scaled:
        """Quantizes `x`. With a split, `x` is this device's shard, and the whole array is gathered in 8 bits."""
        x = x.astype(jnp.float32)
        split = split or ((),) * x.ndim
        if self.fixed_range:
            scale = jnp.full((1,) * x.ndim, max(map(abs, self.fixed_range)) / self.largest, jnp.float32)
            scaled = jnp.clip(x, *self.fixed_range) / scale
        else:
            scale = jnp.maximum(_largest_magnitudes(x, sharing, split) / self.largest, _SMALLEST_SCALE)
            scaled = x / _scale_of_shard(scale, x.shape, sharing, split)
        # E4M3 has no infinity, so a value that rounds past its range would become NaN.
        scaled = jnp.clip(jnp.round(scaled) if self.dtype == "int8" else scaled, -self.largest, self.largest)
        return Scaled(gather(narrowed(scaled, self.dtype), split, axis_by_axis), scale)


def narrowed(x: jax.Array, dtype: str) -> jax.Array:
    """Casts float32 values that lie within an 8-bit type's range."""
    if dtype == "int8":
        return x.astype(dtype)
    return jax.lax.platform_dependent(x, cpu=lambda x: _float8_by_bits(x, dtype), default=lambda x: x.astype(dtype))


def widened(values: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Casts 8-bit values to a wider type, and keeps the rounding that made them."""
    return kept_rounded(values).astype(dtype)


def kept_rounded(values: jax.Array) -> jax.Array:
    """Returns the values behind a barrier, except on a CPU, where they are rounded by integer operations.

    The GPU compiler of JAX 0.11 deletes a cast to float8 that a cast to a wider type follows, and the rounding with it.
    """
    return jax.lax.platform_dependent(values, cpu=lambda x: x, default=jax.lax.optimization_barrier)


def _float8_by_bits(x: jax.Array, dtype: str) -> jax.Array:
    """Rounds to nearest even, in a third of the operations of XLA:CPU's own cast."""
    info = jnp.finfo(dtype)
    bits_of = functools.partial(jax.lax.bitcast_convert_type, new_dtype=jnp.int32)
    dropped = 23 - info.nmant
    size = jnp.abs(x)
    rounded = (bits_of(size) + (1 << dropped - 1) - 1 + (bits_of(size) >> dropped & 1)) >> dropped
    normal = rounded - ((126 + info.minexp) << info.nmant)
    carrier = jnp.float32(2.0 ** (info.minexp + dropped))  # Its last place is the subnormals' step.
    code = jnp.where(size < 2.0**info.minexp, bits_of(size + carrier) - bits_of(carrier), jnp.minimum(normal, 127))
    return jax.lax.bitcast_convert_type((code | (bits_of(x) >> 24 & 128)).astype(jnp.uint8), dtype)


def _block_maxima(x: jax.Array, axis: int, block: int) -> jax.Array:
    if block == 1:
        return x
    padded = jnp.pad(x, [(0, -size % block if index == axis else 0) for index, size in enumerate(x.shape)])
    return padded.reshape(*x.shape[:axis], -1, block, *x.shape[axis + 1 :]).max(axis=axis + 1)


def _largest_magnitudes(shard: jax.Array, sharing: Sharing, split: Split) -> jax.Array:
    """Gives each block's largest magnitude, for the whole array.

    A block may span devices, so each device reduces what it can before the rest is gathered.
    """
    whole_axes = tuple(axis for axis, size in enumerate(sharing) if size == WHOLE)
    maxima = jnp.abs(shard).max(axis=whole_axes, keepdims=True)
    maxima = jax.lax.pmax(maxima, sum((split[axis] for axis in whole_axes), ()))
    blocks = {axis: size for axis, size in enumerate(sharing) if size != WHOLE}
    local = {axis: math.gcd(size, shard.shape[axis]) if split[axis] else size for axis, size in blocks.items()}
    for axis in blocks:
        maxima = _block_maxima(maxima, axis, local[axis])
    maxima = gather(maxima, tuple(axes if axis in blocks else () for axis, axes in enumerate(split)))
    for axis in blocks:
        maxima = _block_maxima(maxima, axis, blocks[axis] // local[axis])
    return maxima


def _scale_of_shard(scale: jax.Array, shape: tuple[int, ...], sharing: Sharing, split: Split) -> jax.Array:
    for axis, (size, shared) in enumerate(zip(shape, sharing, strict=True)):
        if shared != WHOLE:
            start = jax.lax.axis_index(split[axis]) * size if split[axis] else 0
            scale = jax.lax.dynamic_slice_in_dim(jnp.repeat(scale, shared, axis), start, size, axis)
    return scale

"""Rounds stochastically to bfloat16, which keeps an update that is smaller than the gap between two values.

Rounding to the nearest value would drop such an update at every step. Rounding up with a probability equal to the
remainder keeps it on average.
"""

import zlib

import jax
import jax.numpy as jnp
import numpy as np

_DROPPED_BITS = 16  # bfloat16 is the upper half of a float32.


def round_stochastically(exact: jax.Array, name: str, step: jax.Array) -> jax.Array:
    """Rounds float32 to bfloat16. The random bits depend on the name, the step and the index, and not on the mesh."""
    seed = _mix(_mix(step.astype(jnp.uint32)) ^ np.uint32(zlib.crc32(name.encode())))
    noise = _mix(_mix(_flat_index(exact.shape)) + seed) >> _DROPPED_BITS
    kept_bits = (jax.lax.bitcast_convert_type(exact, jnp.uint32) + noise) >> _DROPPED_BITS
    rounded = jax.lax.bitcast_convert_type(kept_bits.astype(jnp.uint16), jnp.bfloat16)
    return jnp.where(jnp.isfinite(exact), rounded, exact.astype(jnp.bfloat16))  # A carry could turn a NaN into 0.


def _flat_index(shape: tuple[int, ...]) -> jax.Array:
    """Returns each element's index modulo 2**32. It is built axis by axis, so a device computes only its shard."""
    index = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        index = index * np.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    return index


def _mix(bits: jax.Array) -> jax.Array:
    """Hashes with MurmurHash3's finalizer, which fuses into the update, and costs far less than JAX's generators."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)

"""The arithmetic of tiles, which kernels of every kind need."""

import jax
import jax.numpy as jnp


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def divide(number: jax.Array, divisor: int) -> tuple[jax.Array, jax.Array]:
    """Gives the quotient and remainder of a number that is not negative, without the corrections of `divmod`."""
    return jax.lax.div(number, jnp.int32(divisor)), jax.lax.rem(number, jnp.int32(divisor))


def padded(array: jax.Array, *sizes: int) -> jax.Array:
    """Gives the array with zeros after each of its last axes, up to these sizes."""
    shape = (*array.shape[: array.ndim - len(sizes)], *sizes)
    return jnp.pad(array, [(0, wanted - size) for wanted, size in zip(shape, array.shape, strict=True)])

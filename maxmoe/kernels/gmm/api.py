"""The one VJP above every back end, and the public function."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from maxmoe.kernels.gmm.backend import Backend
from maxmoe.kernels.gmm.selection import choose_backend
from maxmoe.parallel.layout import Split, gather, scatter_sum, vary_alike


@dataclass(frozen=True)
class Matmul:
    """All that is fixed about one grouped matmul."""

    backend: Backend
    rhs_split: Split = ()  # How `rhs` is stored, if each device passes only its shard.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def multiply(matmul: Matmul, lhs_MK: jax.Array, rhs_GKN: jax.Array, sizes_G: jax.Array) -> jax.Array:
    """Computes in the type of `lhs`, to which `rhs` is cast before it is gathered."""
    return _forward(matmul, lhs_MK, rhs_GKN, sizes_G)[0]


def _forward(
    matmul: Matmul, lhs: jax.Array, stored_rhs: jax.Array, sizes: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    rhs = gather(stored_rhs.astype(lhs.dtype), matmul.rhs_split)
    stored_type = jnp.zeros((0,), stored_rhs.dtype)  # Residuals must be arrays.
    return matmul.backend.forward(lhs, rhs, sizes, lhs.dtype), (lhs, rhs, sizes, stored_type)


def _backward(matmul: Matmul, residuals: tuple[jax.Array, ...], dout: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    lhs, rhs, sizes, stored_type = residuals
    dlhs = matmul.backend.dlhs(dout, rhs, sizes, dout.dtype)
    # A gradient that stays on this device need not be rounded to the type in which it would travel.
    drhs = matmul.backend.drhs(lhs, dout, sizes, dout.dtype if any(matmul.rhs_split) else stored_type.dtype)
    return dlhs, scatter_sum(drhs, matmul.rhs_split).astype(stored_type.dtype), None


multiply.defvjp(_forward, _backward)


def grouped_matmul(lhs: ArrayLike, rhs: ArrayLike, group_sizes: ArrayLike) -> jax.Array:
    """Multiplies each run of rows of `lhs` by its own matrix: [m, k] x [groups, k, n] -> [m, n].

    Rows past the last group come out as 0. Works under jit, grad and shard_map, in float32 and bfloat16.
    """
    lhs, rhs, sizes = jnp.asarray(lhs), jnp.asarray(rhs), jnp.asarray(group_sizes)
    if lhs.ndim != 2 or rhs.ndim != 3 or lhs.shape[1] != rhs.shape[1] or sizes.shape != rhs.shape[:1]:
        raise ValueError(f"Expected [m, k], [groups, k, n] and [groups], not {lhs.shape}, {rhs.shape}, {sizes.shape}.")
    dtype = jnp.result_type(lhs, rhs)
    if dtype not in (jnp.float32, jnp.bfloat16) or not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"Expected float32 or bfloat16 operands and integer sizes, not {dtype} and {sizes.dtype}.")
    if not isinstance(sizes, jax.core.Tracer) and (
        np.any(np.asarray(sizes) < 0) or np.sum(np.asarray(sizes)) > len(lhs)
    ):
        raise ValueError(f"group_sizes must not be negative, nor sum to more than the {len(lhs)} rows: {sizes}.")
    if not lhs.size or not rhs.size:
        return jnp.zeros((len(lhs), rhs.shape[2]), dtype)
    operands = vary_alike(lhs.astype(dtype), rhs.astype(dtype), sizes.astype(jnp.int32))
    return multiply(Matmul(choose_backend("auto", jax.default_backend())), *operands)

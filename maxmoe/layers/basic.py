"""What every layer uses: the norm and the dense projection."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from maxmoe.kernels.gmm.api import Matmul, multiply
from maxmoe.kernels.gmm.backend import one_group
from maxmoe.layers.context import Context

# For elementwise work, which is cheaper to redo in the backward pass than to keep in float32.
recomputed = functools.partial(jax.checkpoint, prevent_cse=False)


def rms_norm(context: Context, x: jax.Array, scale: nnx.Param) -> jax.Array:
    @recomputed
    def norm(x: jax.Array, scale: jax.Array) -> jax.Array:
        precise = x.astype(jnp.float32)
        normed = precise * jax.lax.rsqrt(jnp.mean(precise**2, axis=-1, keepdims=True) + context.norm_epsilon)
        return (normed * scale).astype(x.dtype)

    return norm(x, scale[...])


def project(context: Context, x: jax.Array, kernel: nnx.Param) -> jax.Array:
    """A dense projection of the last axis."""
    rows = x.reshape(-1, x.shape[-1])
    matmul = Matmul(context.backends.dense, context.recipe)
    return multiply(matmul, rows, kernel[...][None], one_group(rows)).reshape(*x.shape[:-1], -1)

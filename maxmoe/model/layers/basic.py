"""The RMS norm and the dense projection, which every layer uses."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from maxmoe.kernels.gmm.api import Matmul, multiply
from maxmoe.kernels.gmm.backend import one_group
from maxmoe.kernels.passes.xla import recomputed
from maxmoe.model.layers.context import Context
from maxmoe.model.layers.tuned import Adapted, unadapted
from maxmoe.model.layers.weights import scale_of


def rms_norm(
    context: Context, x: jax.Array, scale: nnx.Variable | jax.Array, epsilon: float | None = None
) -> jax.Array:
    """Normalizes the last axis by its root mean square, and scales it. `epsilon` is by default the model's."""
    return context.passes.rms_norm(x, scale_of(scale), epsilon or context.norm_epsilon)


def norm_each_stream(context: Context, x: jax.Array, scale: nnx.Variable, streams: int) -> jax.Array:
    """Is `rms_norm` for an axis that holds several streams, each with its own part of the scale."""
    pairs = zip(jnp.split(x, streams, axis=-1), jnp.split(scale_of(scale), streams), strict=True)
    return jnp.concatenate([rms_norm(context, *pair) for pair in pairs], axis=-1)


def project(context: Context, x: jax.Array, kernel: nnx.Param | Adapted, bias: nnx.Param | None = None) -> jax.Array:
    """Multiplies the last axis by a matrix, and adds the output of its adapter and its bias if it has them."""
    rows = x.reshape(-1, x.shape[-1])

    def product(matmul: Matmul, rows: jax.Array, matrix: nnx.Param, addend: jax.Array | None = None) -> jax.Array:
        return multiply(matmul, rows, matrix[...][None], one_group(rows), None, addend)

    matrix = unadapted(kernel)
    dense: Callable[..., jax.Array] = functools.partial(product, Matmul(context.backends.dense, context.recipe))
    if isinstance(matrix, nnx.Variable) and matrix.info.is_frozen and not context.recipe:
        dense = recomputed(dense)  # Nothing runs again, and a loop over layers keeps no copy of the matrix.
    change = None
    if isinstance(kernel, Adapted):  # Like the head, an adapter is never quantized.
        narrow = scaled(product(Matmul(context.backends.head), kernel.after_dropout(rows), kernel.lora_a), kernel.scale)
        change = product(Matmul(context.backends.head), narrow, kernel.lora_b)
    result = dense(rows, matrix, change).reshape(*x.shape[:-1], -1)
    return result if bias is None else (result + bias_share(context, bias)).astype(x.dtype)


def bias_share(context: Context, bias: nnx.Param) -> jax.Array:
    """Gives the bias that this device adds. Where tensor-parallel peers sum their products, only the first adds it."""
    axes = context.layout.tensor_axes
    return bias[...] * (jax.lax.axis_index(axes) == 0) if axes and bias.info.axes[-1] == "summed" else bias[...]


def scaled(x: jax.Array, factor: float) -> jax.Array:
    """Multiplies in float32, since rounding the factor itself to bfloat16 would bias every element."""
    return x if factor == 1 else (x.astype(jnp.float32) * factor).astype(x.dtype)

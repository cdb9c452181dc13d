"""The one VJP above every back end, and the public function."""

import functools
from dataclasses import dataclass
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import config as jax_config
from jax.typing import ArrayLike, DTypeLike

from maxmoe.config.defaults import base_config
from maxmoe.kernels.gmm.backend import Backend, InStack, Product, StackReader, without_spare_rows
from maxmoe.kernels.gmm.selection import choose_backends
from maxmoe.kernels.quant.recipes import Recipe
from maxmoe.kernels.quant.scaled import Scaled
from maxmoe.parallel.collectives import Split, gather, scatter_sum, vary_alike
from maxmoe.parallel.target import Target


@dataclass(frozen=True)
class Matmul:
    """All that is fixed about one grouped matmul."""

    backend: Backend
    recipe: Recipe | None = None
    rhs_split: Split = ()  # How `rhs` is stored, if each device passes only its shard.
    axis_by_axis: bool = False  # Gather it by one collective for each mesh axis.


class _Residuals(NamedTuple):
    """What the forward pass keeps for the backward pass."""

    lhs: Scaled  # In 8 bits under a recipe, as is the next.
    rhs: Scaled | InStack
    sizes: jax.Array
    like_stored_rhs: jax.Array  # Empty. It carries the type, since residuals must be arrays.
    like_addend: jax.Array | None = None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def multiply(
    matmul: Matmul,
    lhs_MK: jax.Array,
    rhs_GKN: jax.Array,
    sizes_G: jax.Array,
    in_stack: InStack | None = None,
    addend_MN: jax.Array | None = None,
) -> jax.Array:
    """Computes in the type of `lhs`, or as the recipe says. `rhs` is cast or quantized before it is gathered.

    A back end may read the values of `rhs` from `in_stack` instead. The gradient still goes to `rhs`.
    `addend_MN` is added before the product is rounded. Added afterwards, a small one would round back to nothing.
    """
    return _forward(matmul, lhs_MK, rhs_GKN, sizes_G, in_stack, addend_MN)[0]


def _forward(
    matmul: Matmul, lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, in_stack: InStack | None, addend: jax.Array | None
) -> tuple[jax.Array, _Residuals]:
    if addend is None:
        return _product(matmul, lhs, rhs, sizes, in_stack, lhs.dtype)
    out, residuals = _product(matmul, lhs, rhs, sizes, in_stack, jnp.float32)
    return (out + addend).astype(lhs.dtype), residuals._replace(like_addend=jnp.zeros(0, addend.dtype))


def _product(
    matmul: Matmul, lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, in_stack: InStack | None, dtype: DTypeLike
) -> tuple[jax.Array, _Residuals]:
    like_rhs = jnp.zeros(0, rhs.dtype)
    if matmul.recipe:  # Spare rows must not reach a scale.
        left, right = matmul.recipe.forward(without_spare_rows(lhs, sizes), rhs, matmul.rhs_split, matmul.axis_by_axis)
        out = matmul.backend.multiply(Product.FWD, left, right, sizes, dtype)
        # Kept as bytes, since XLA:CPU widens a whole stack of 8-bit floats to write one layer of it.
        return out, _Residuals(_viewed(left, "uint8"), _viewed(right, "uint8"), sizes, like_rhs)
    if in_stack and isinstance(matmul.backend, StackReader) and not any(matmul.rhs_split):
        weights: Scaled | InStack = in_stack
    else:
        weights = Scaled(gather(rhs.astype(lhs.dtype), matmul.rhs_split, matmul.axis_by_axis))
    out = _by_weights(matmul.backend, Product.FWD, lhs, weights, sizes, dtype)
    return out, _Residuals(Scaled(lhs), weights, sizes, like_rhs)


def _by_weights(
    backend: Backend, product: Product, rows: jax.Array, weights: Scaled | InStack, sizes: jax.Array, dtype: DTypeLike
) -> jax.Array:
    if isinstance(weights, InStack):
        return cast(StackReader, backend).multiply_in_stack(product, rows, weights, sizes, dtype)
    return backend.multiply(product, Scaled(rows), weights, sizes, dtype)


def _viewed(operand: Scaled, dtype: str) -> Scaled:
    return Scaled(jax.lax.bitcast_convert_type(operand.values, dtype), operand.scale)


def _backward(matmul: Matmul, residuals: _Residuals, dout: jax.Array) -> tuple[jax.Array | None, ...]:
    lhs, rhs, sizes, like_stored_rhs, like_addend = residuals
    daddend = None if like_addend is None else dout.astype(like_addend.dtype)
    if recipe := matmul.recipe:
        lhs, rhs = _viewed(lhs, recipe.activations.dtype), _viewed(cast(Scaled, rhs), recipe.weights.dtype)
        dout = without_spare_rows(dout, sizes)
        dlhs = matmul.backend.multiply(Product.DLHS, *recipe.dlhs(dout, rhs), sizes, dout.dtype)
        for_drhs = recipe.drhs(lhs, dout)
    else:
        dlhs = _by_weights(matmul.backend, Product.DLHS, dout, rhs, sizes, dout.dtype)
        for_drhs = lhs, Scaled(dout)
    # Weights that were cast get their gradient in that type too, which halves what the optimizer must read.
    drhs_type = like_stored_rhs.dtype if isinstance(rhs, InStack) else dout.dtype
    drhs = matmul.backend.multiply(Product.DRHS, *for_drhs, sizes, drhs_type)
    drhs = scatter_sum(drhs, matmul.rhs_split, matmul.axis_by_axis).astype(like_stored_rhs.dtype)
    return dlhs, drhs, None, None, daddend


multiply.defvjp(_forward, _backward)


@dataclass(frozen=True)
class _InAnyShardMap:
    """A back end for a caller's shard_map, which may track the values that differ between devices. Pallas does not."""

    inner: Backend
    name = "wrapped"

    def describe(self) -> str:
        return self.inner.describe()

    def multiply(
        self, product: Product, first: Scaled, second: Scaled, sizes_G: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        with jax_config._check_vma(False):
            result = self.inner.multiply(product, first, second, sizes_G, dtype)
        return vary_alike(result, first.values)[0]


def grouped_matmul(lhs: ArrayLike, rhs: ArrayLike, group_sizes: ArrayLike) -> jax.Array:
    """Multiplies each run of rows of `lhs` by its own matrix: [m, k] x [groups, k, n] -> [m, n].

    Rows past the last group come out as 0. Works under jit, grad and shard_map, in float32 and bfloat16.
    """
    lhs = jnp.asarray(lhs)
    rhs = jnp.asarray(rhs)
    sizes = jnp.asarray(group_sizes)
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
    backends = choose_backends(base_config().kernels, base_config().tiles, "", Target.local(), dtype.name)
    is_pallas = backends.wi.name not in ("cpu", "xla")
    return multiply(Matmul(_InAnyShardMap(backends.wi) if is_pallas else backends.wi), *operands)

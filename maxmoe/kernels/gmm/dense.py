"""One group that holds every row: a dense projection, as XLA's own matmul."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from maxmoe.kernels.gmm.backend import Product, ScalesOutside


def matrix_product(product: Product, first: jax.Array, second: jax.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """Computes one group's product, summed in float32. Unlike einsum, dot_general leaves two 8-bit types as they are.

    It rounds its own result, since cuBLAS would otherwise write all of it out in float32.
    """
    first_axes, second_axes = product.equation.split("->")[0].split(",")
    contracted = ([first_axes.index(product.depth)], [second_axes.index(product.depth)])
    if first.dtype == jnp.int8 and first.shape[contracted[0][0]] * 127**2 >= 2**31:
        first, second = first.astype(jnp.bfloat16), second.astype(jnp.bfloat16)  # Exact, where int32 could overflow.
    result_type = {"int8": jnp.int32, "float32": jnp.float32}.get(first.dtype.name, dtype)
    return jax.lax.dot_general(
        first,
        second,
        (contracted, ([], [])),
        precision="highest" if first.dtype == jnp.float32 else None,
        preferred_element_type=result_type,
    ).astype(dtype)


@dataclass(frozen=True)
class DenseBackend(ScalesOutside):
    """The back end for a single group, which is a dense projection."""

    name = "dense"

    def describe(self) -> str:
        return "xla"

    def multiply_values(
        self, product: Product, first: jax.Array, second: jax.Array, sizes_G: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        result = matrix_product(product, first, second.reshape(second.shape[-2:]), dtype)
        return result.reshape(product.result_shape(first, second, sizes_G))

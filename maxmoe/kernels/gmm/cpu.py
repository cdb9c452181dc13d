"""The grouped matmul as a C++ kernel. The kernel itself is kernels/native/grouped.h."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from maxmoe.io.errors import InputError
from maxmoe.kernels.gmm.backend import InStack, Product, ScalesOutside
from maxmoe.kernels.gmm.request import Request
from maxmoe.kernels.native.library import Library, load


@dataclass(frozen=True)
class CpuBackend(ScalesOutside):
    """The grouped matmul in C++, for a CPU."""

    library: Library
    name = "cpu"

    def describe(self) -> str:
        return f"cpu (C++, {self.library.name})"

    def multiply_values(
        self, product: Product, first: jax.Array, second: jax.Array, sizes_G: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        result = jax.ShapeDtypeStruct(product.result_shape(first, second, sizes_G), dtype)
        return self._call(product, result, first, second, sizes_G, jnp.int32(0))

    def multiply_in_stack(
        self, product: Product, rows: jax.Array, weights: InStack, sizes_G: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        """Computes the forward product or dlhs. The kernel rounds each weight to the rows' type as it reads it."""
        width = weights.stack.shape[-1 if product is Product.FWD else -2]
        result = jax.ShapeDtypeStruct((len(rows), width), dtype)
        return self._call(product, result, rows, weights.stack, sizes_G, jnp.int32(weights.layer))

    def _call(self, product: Product, result: jax.ShapeDtypeStruct, *operands: jax.Array) -> jax.Array:
        number = list(Product).index(product)  # As `Product` in grouped.h.
        return self.library.run("grouped_matmul", result, *operands, settings=[number])


def build(_: Request) -> CpuBackend:
    if not isinstance(native := load(), Library):
        raise InputError(f"gmm_backend=cpu cannot be built: {native}.")
    return CpuBackend(native)

"""The grouped matmul as a C++ kernel. The kernel itself is kernels/native/grouped.h."""

from dataclasses import dataclass

import jax
import numpy as np
from jax.typing import DTypeLike

from maxmoe.kernels.gmm.backend import Product, ScalesOutside
from maxmoe.kernels.native.library import Library


@dataclass(frozen=True)
class CpuBackend(ScalesOutside):
    library: Library
    name = "cpu"

    def describe(self) -> str:
        return f"cpu (C++, {self.library.name})"

    def multiply_values(
        self, product: Product, first: jax.Array, second: jax.Array, sizes_G: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        result = jax.ShapeDtypeStruct(product.result_shape(first, second, sizes_G), dtype)
        number = np.int32(list(Product).index(product))  # As `Product` in grouped.h.
        return self.library.call("grouped_matmul", result, first, second, sizes_G, product=number)

"""The grouped matmul as a C++ kernel. The kernel itself is kernels/native/grouped.h."""

from dataclasses import dataclass

import jax
import numpy as np
from jax.typing import DTypeLike

from maxmoe.kernels.native.library import Library

_FORWARD, _DLHS, _DRHS = range(3)  # As `Product` in grouped.h.


@dataclass(frozen=True)
class CpuBackend:
    library: Library

    def describe(self) -> str:
        return f"cpu (C++, {self.library.name})"

    def forward(self, lhs_MK: jax.Array, rhs_GKN: jax.Array, sizes_G: jax.Array, dtype: DTypeLike) -> jax.Array:
        return self._call(_FORWARD, (len(lhs_MK), rhs_GKN.shape[2]), dtype, lhs_MK, rhs_GKN, sizes_G)

    def dlhs(self, dout_MN: jax.Array, rhs_GKN: jax.Array, sizes_G: jax.Array, dtype: DTypeLike) -> jax.Array:
        return self._call(_DLHS, (len(dout_MN), rhs_GKN.shape[1]), dtype, dout_MN, rhs_GKN, sizes_G)

    def drhs(self, lhs_MK: jax.Array, dout_MN: jax.Array, sizes_G: jax.Array, dtype: DTypeLike) -> jax.Array:
        return self._call(_DRHS, (len(sizes_G), lhs_MK.shape[1], dout_MN.shape[1]), dtype, lhs_MK, dout_MN, sizes_G)

    def _call(self, product: int, shape: tuple[int, ...], dtype: DTypeLike, *operands: jax.Array) -> jax.Array:
        result = jax.ShapeDtypeStruct(shape, dtype)
        return self.library.call("grouped_matmul", result, *operands, product=np.int32(product))

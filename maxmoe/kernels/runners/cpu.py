"""The runner that reads packed weights in C++. Its handlers are in kernels/native/sampling.cc."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.config.sections.architecture import MlpConfig
from maxmoe.kernels.native.library import Library
from maxmoe.kernels.ops.activation import Gating
from maxmoe.kernels.quant.formats import Packed, dequantize

# As `Element` and `Scale` in packed_product.h.
_ELEMENTS = ("float32", "bfloat16", "e4m3", "e2m1", "int4")
_SCALES = ("", "float32", "e8m0", "e4m3", "offset")


@dataclass(frozen=True)
class CpuRunner:
    """The runner of CPUs. A row's bits do not depend on the other rows."""

    library: Library

    def __call__(
        self,
        rows_MK: Packed,
        weights_GNK: Packed,
        sizes_G: jax.Array,
        gated: MlpConfig | None = None,
        bias_GN: jax.Array | None = None,
    ) -> jax.Array:
        format = weights_GNK.format
        rows = dequantize(rows_MK)
        if rows_MK.format.element == "bfloat16" or rows_MK.format.scale == "e8m0":
            rows = rows.astype(jnp.bfloat16)  # It is exact, and AMX takes no other type.
        optional = (weights_GNK.scales, 3), (weights_GNK.matrix_scale, 1), (bias_GN, 2)
        operands = (jnp.zeros((0,) * rank) if array is None else array for array, rank in optional)
        result = jax.ShapeDtypeStruct((len(rows), weights_GNK.values.shape[1] // (2 if gated else 1)), jnp.float32)
        layout = [_ELEMENTS.index(format.element), _SCALES.index(format.scale), format.block, format.block_rows]
        gating = Gating.of(gated) if gated else Gating(0, 0, 0, 0)
        attributes = {"format": np.array(layout, np.int32), "gating": np.array(gating, np.float32)}
        return self.library.call("packed_matmul", result, rows, weights_GNK.values, *operands, sizes_G, **attributes)

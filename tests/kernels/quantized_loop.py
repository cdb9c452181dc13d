"""The quantized recipes in NumPy, from their description in the docs."""

import ml_dtypes
import numpy as np

from tests.kernels.dense_loop import dense_loop

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
LARGEST = {E4M3: 448, E5M2: 57344, np.int8: 127}
TYPES = {"fp8_full": (E4M3, E5M2), "fp8": (E4M3, E4M3), "fp8_block": (E4M3, E4M3), "int8": (np.int8, np.int8)}


def quantize(x, dtype, block, bound=None):
    """The rounded values, and each one's scale. `block` gives the extent that shares a scale; None is a whole axis."""
    x, block = np.float32(x), [extent or size for extent, size in zip(block, x.shape, strict=True)]
    scale = np.empty_like(x)
    for corner in np.ndindex(*(-(-size // extent) for size, extent in zip(x.shape, block, strict=True))):
        part = tuple(slice(i * extent, (i + 1) * extent) for i, extent in zip(corner, block, strict=True))
        scale[part] = max(np.float32(bound or np.abs(x[part]).max()) / np.float32(LARGEST[dtype]), 1e-36)
    scaled = np.clip(x / scale, -LARGEST[dtype], LARGEST[dtype])
    return np.float64((np.rint(scaled) if dtype == np.int8 else scaled).astype(dtype)), scale


def quantized_loop(recipe, lhs, rhs, dout, sizes, bound=None):
    """`bound` is a fixed range for weights and activations."""
    if not recipe:
        return dense_loop(lhs, rhs, dout, sizes)
    forward_type, gradient_type = TYPES[recipe]
    lhs, dout = (np.where(np.arange(len(x))[:, None] < sizes.sum(), np.float32(x), 0) for x in (lhs, dout))
    if recipe == "fp8_block":
        left, right = (
            np.multiply(*quantize(lhs, E4M3, (1, 128), bound)),
            np.multiply(*quantize(rhs, E4M3, (1, 128, 128), bound)),
        )
        out, dlhs, _ = dense_loop(left, right, np.multiply(*quantize(dout, E4M3, (1, 128))), sizes)
        left, dout = np.multiply(*quantize(left, E4M3, (128, 1), bound)), np.multiply(*quantize(dout, E4M3, (128, 1)))
        return out, dlhs, dense_loop(left, right, dout, sizes)[2]

    left, row_scale = quantize(lhs, forward_type, (1, None), bound)
    right, column_scale = quantize(rhs, forward_type, (None, None, 1), bound)

    def folded(scale, block):
        return np.multiply(*quantize(dout * (scale / scale.max()), gradient_type, block)) * scale.max()

    return (
        dense_loop(left * row_scale, right * column_scale, dout, sizes)[0],
        dense_loop(left, right, folded(column_scale[0, :1], (1, None)), sizes)[1],
        dense_loop(left, right, folded(row_scale[:, :1], (None, 1)), sizes)[2],
    )

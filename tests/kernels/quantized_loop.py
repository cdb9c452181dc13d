"""The quantized recipes in NumPy, from their description in the docs."""

import jax
import ml_dtypes
import numpy as np

from tests.kernels.dense_loop import dense_loop

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
LARGEST = {E4M3: 448, E5M2: 57344, np.int8: 127}
TYPES = {"fp8_full": (E4M3, E5M2), "fp8": (E4M3, E4M3), "fp8_block": (E4M3, E4M3), "int8": (np.int8, np.int8)}
# A chip's quotient may be off by 4 units in float32's last place: 2 from a GPU's division, and 2 from the scale, for
# which the compiler multiplies by a rounded reciprocal.
QUOTIENT_ERROR = 2.0**-21


def quantize(x, dtype, block, bound=None, nudge=0):
    """The rounded values, and each one's scale. `block` gives the extent that shares a scale; None is a whole axis.

    `nudge` is a relative error, which each quotient gets before it is rounded.
    """
    x, block = np.float32(x), [extent or size for extent, size in zip(block, x.shape, strict=True)]
    scale = np.empty_like(x)
    for corner in np.ndindex(*(-(-size // extent) for size, extent in zip(x.shape, block, strict=True))):
        part = tuple(slice(i * extent, (i + 1) * extent) for i, extent in zip(corner, block, strict=True))
        scale[part] = max(np.float32(bound or np.abs(x[part]).max()) / np.float32(LARGEST[dtype]), 1e-36)
    scaled = np.clip(x / scale * np.float32(1 + nudge), -LARGEST[dtype], LARGEST[dtype])
    return np.float64((np.rint(scaled) if dtype == np.int8 else scaled).astype(dtype)), scale


def rounded_operands(recipe, lhs, rhs, dout, sizes, bound=None, nudge=0):
    """The lhs, rhs and dout of each of the three products. `bound` is a fixed range for weights and activations."""
    forward_type, gradient_type = TYPES[recipe]
    lhs, dout = (np.where(np.arange(len(x))[:, None] < sizes.sum(), np.float32(x), 0) for x in (lhs, dout))

    def rounded(x, dtype, block, bound=None):
        return np.multiply(*quantize(x, dtype, block, bound, nudge))

    if recipe == "fp8_block":
        left = rounded(lhs, E4M3, (1, 128), bound)
        right = rounded(rhs, E4M3, (1, 128, 128), bound)
        by_row = (left, right, rounded(dout, E4M3, (1, 128)))
        return by_row, by_row, (rounded(left, E4M3, (128, 1), bound), right, rounded(dout, E4M3, (128, 1)))

    left, row_scale = quantize(lhs, forward_type, (1, None), bound, nudge)
    right, column_scale = quantize(rhs, forward_type, (None, None, 1), bound, nudge)

    def folded(scale, block):
        return rounded(dout * (scale / scale.max()), gradient_type, block) * scale.max()

    return (
        (left * row_scale, right * column_scale, dout),
        (left, right, folded(column_scale[0, :1], (1, None))),
        (left, right, folded(row_scale[:, :1], (None, 1))),
    )


def products_of(operands, sizes):
    return [dense_loop(*of_product, sizes)[number] for number, of_product in enumerate(operands)]


def quantized_loop(recipe, lhs, rhs, dout, sizes, bound=None):
    """The product and both gradients, in float64."""
    if not recipe:
        return dense_loop(lhs, rhs, dout, sizes)
    return products_of(rounded_operands(recipe, lhs, rhs, dout, sizes, bound), sizes)


def error_bounds(recipe, lhs, rhs, dout, sizes, sum_bits):
    """The most by which each entry of a right kernel's three results may differ from `quantized_loop`'s.

    The format leaves two freedoms. A quotient within QUOTIENT_ERROR of a tie may round either way. And each addition of
    a sum may lose the last of `sum_bits` places of a total that is at most the sum of the terms' magnitudes.
    """
    exact, *nudged = (
        rounded_operands(recipe, lhs, rhs, dout, sizes, nudge=x) for x in (0, -QUOTIENT_ERROR, QUOTIENT_ERROR)
    )
    magnitudes = products_of(jax.tree.map(np.abs, exact), sizes)
    with_ties = products_of(jax.tree.map(lambda x, low, high: abs(x) + abs(high - low), exact, *nudged), sizes)
    depths = (lhs.shape[1], dout.shape[1], sizes[:, None, None])
    of_scales = 4 * QUOTIENT_ERROR  # Each operand's scale is rounded too, as are the products with it.
    return [
        tied - plain + (depth * 2.0**-sum_bits + of_scales) * tied
        for plain, tied, depth in zip(magnitudes, with_ties, depths, strict=True)
    ]

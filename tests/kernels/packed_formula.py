"""The packed formats from their definitions, in NumPy and a block at a time."""

import math

import ml_dtypes
import numpy as np

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def e4m3(x):
    return np.clip(x, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float64)


def e2m1(x):
    return np.clip(x, -6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float64)


def bf16(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float64)


def by_blocks(x, rows, columns, function):
    out = np.zeros(x.shape)
    for row in range(0, x.shape[0], rows):
        for column in range(0, x.shape[1], columns):
            block = x[row : row + rows, column : column + columns].astype(np.float64)
            out[row : row + rows, column : column + columns] = (
                function(block, np.abs(block).max()) if block.any() else 0
            )
    return out


def exponent(amax, largest):
    return math.ceil(math.log2(amax / largest)) if amax else -127


def mxfp4(x):
    return by_blocks(x, 1, 32, lambda b, amax: e2m1(b / 2.0 ** exponent(amax, 6)) * 2.0 ** exponent(amax, 6))


def mxfp8(x):
    return by_blocks(x, 1, 32, lambda b, amax: e4m3(b / 2.0 ** exponent(amax, 448)) * 2.0 ** exponent(amax, 448))


def fp8(rows, columns):
    return lambda x: by_blocks(x, rows, columns, lambda b, amax: e4m3(b / (amax / 448)) * (amax / 448))


def nvfp4(x):
    gain = 448 * 6 / (np.abs(x).max() or 1)

    def block(b, amax):
        scale = e4m3(np.float64(gain * amax / 6))
        return e2m1(b * gain / scale) * scale / gain if scale else 0

    return by_blocks(x, 1, 16, block)


def int4(x):
    return by_blocks(x, 1, 128, lambda b, amax: np.clip(np.round(b / (amax / 7)), -8, 7) * (amax / 7))


def humming(x):
    exponents = [exponent(amax, 6) for amax in np.abs(x).reshape(-1, 32).max(axis=1)]
    lowest = max(min(exponents), max(exponents) - 11)

    def block(b, amax):
        scale = 2.0 ** max(exponent(amax, 6), lowest)
        return e2m1(mxfp4(b) / scale) * scale

    return by_blocks(x, 1, 32, block)


ALL = 10**6
# What is left of weights, and of activations.
FORMULAS = {
    "float32": (np.float64, np.float64),
    "bf16": (bf16, bf16),
    "w4a16": (mxfp4, bf16),
    "nvfp4": (nvfp4, lambda rows: np.concatenate([nvfp4(row[None]) for row in rows])),
    "fp8_per_tensor": (fp8(ALL, ALL), fp8(1, ALL)),
    "fp8_block": (fp8(128, 128), fp8(1, 128)),
    "mxfp8_mxfp4": (mxfp4, mxfp8),
    "mxfp8": (mxfp8, mxfp8),
    "w4a8": (int4, fp8(1, ALL)),
    "humming": (humming, fp8(1, ALL)),
}

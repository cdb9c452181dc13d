"""The GPU's runner: a grouped matmul that unpacks each tile of weights in registers, and ends with the activation.

An element times a narrow scale is exact in bfloat16, so the tensor cores lose nothing. Float32 scales, which hold for
128 inputs or more, are applied to each step's product.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from maxmoe.config.sections.architecture import MlpConfig
from maxmoe.kernels.gmm.visits import plan_visits
from maxmoe.kernels.ops.activation import activated
from maxmoe.kernels.pallas.indexing import divide, padded
from maxmoe.kernels.pallas.triton import Span, dot, launch, load, store
from maxmoe.kernels.quant.formats import Packed, dequantize, e2m1_values

_STEP = 128  # Inputs.
_COLUMNS = 32
_FEWEST_ROWS = 16
_MOST_ROWS = 64
_FOUR_BITS = ("e2m1", "int4")


@dataclass(frozen=True)
class TritonRunner:
    """The runner of NVIDIA cards of the A100's generation or later."""

    is_interpreted: bool = False

    def __call__(
        self,
        rows_MK: Packed,
        weights_GNK: Packed,
        sizes_G: jax.Array,
        gated: MlpConfig | None = None,
        bias_GN: jax.Array | None = None,
    ) -> jax.Array:
        groups, outputs, width = weights_GNK.values.shape
        count = len(rows_MK.values)
        columns = outputs // (2 if gated else 1)
        is_narrow = weights_GNK.format.element in _FOUR_BITS
        rows, row_scales = _exact_rows(rows_MK, steps=pl.cdiv(width * (2 if is_narrow else 1), _STEP))
        # Low halves of bytes meet the even inputs, and high halves the odd.
        parts = [rows[:, 0::2], rows[:, 1::2]] if is_narrow else [rows]
        tile = _FEWEST_ROWS if count <= _FEWEST_ROWS * groups or rows.dtype == jnp.float32 else _MOST_ROWS
        visits = plan_visits(sizes_G, count, tile, alignment=1)[0]
        kernel = launch(
            functools.partial(_kernel, gated, tile),
            f"fused_experts_{weights_GNK.format.element}",
            self.is_interpreted,
            jax.ShapeDtypeStruct((count, columns), jnp.float32),
            grid=(len(visits), pl.cdiv(columns, _COLUMNS)),
            warps=4 if tile == _FEWEST_ROWS and rows.dtype != jnp.float32 else 8,
            stages=2 if rows.dtype == jnp.float32 else 3,
        )
        return kernel(visits, parts, row_scales, weights_GNK, bias_GN)


def _exact_rows(rows: Packed, steps: int) -> tuple[jax.Array, jax.Array]:
    """The rows as values that the products take exactly, and their remaining scales as [rows, steps]."""
    has_wide_scales = rows.format.scale == "float32"
    scales = rows.scales if has_wide_scales else jnp.ones((1, 1))
    if rows.matrix_scale is not None:
        scales *= rows.matrix_scale
    values = dequantize(replace(rows, scales=None if has_wide_scales else rows.scales, matrix_scale=None))
    values = values.astype(jnp.float32 if rows.format.element == "float32" else jnp.bfloat16)
    return padded(values, steps * _STEP), jnp.broadcast_to(scales, (len(values), steps))


def _kernel(
    gated: MlpConfig | None, tile: int, visits: Any, parts: Any, row_scales: Any, weights: Packed, bias: Any, out: Any
) -> None:
    group, row, _, end = (visits[pl.program_id(0), field] for field in range(4))
    rows = Span(row, tile, end)
    column = pl.program_id(1) * _COLUMNS
    is_expert = (group < weights.values.shape[0]) & (row < end)  # Spare rows take no step, and come out as 0.
    group = jnp.minimum(group, weights.values.shape[0] - 1)
    width = out.shape[1]
    halves = [Span(half * width + column, _COLUMNS, (half + 1) * width) for half in range(2 if gated else 1)]

    def add_step(step: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        inputs = Span(step * (_STEP // len(parts)), _STEP // len(parts))
        left = [load(part, rows, inputs) for part in parts]
        by_row = load(row_scales, rows, step)[:, None]
        added = []
        for total, outputs in zip(sums, halves, strict=True):
            right, by_column = _unpacked(weights, group, outputs, step)
            products = (dot(a, b.astype(a.dtype), (1, 1)) for a, b in zip(left, right, strict=True))
            added.append(total + functools.reduce(jnp.add, products) * (by_row * by_column))
        return added

    zeros = [jnp.zeros((tile, _COLUMNS), jnp.float32)] * len(halves)
    sums = jax.lax.fori_loop(0, is_expert.astype(jnp.int32) * row_scales.shape[1], add_step, zeros)
    if weights.matrix_scale is not None:
        sums = [total * weights.matrix_scale[group] for total in sums]
    if bias is not None:
        sums = [total + load(bias, group, outputs) for total, outputs in zip(sums, halves, strict=True)]
    result = activated(gated, *sums) if gated else sums[0]
    store(out, jnp.where(is_expert, result, 0.0), rows, Span.within(column, _COLUMNS, width))


def _unpacked(weights: Packed, group: jax.Array, outputs: Span, step: jax.Array) -> tuple[list[jax.Array], Any]:
    """One step of these outputs' weights, as one matrix for each part of the rows, and their float32 scales."""
    format = weights.format

    def of_step(array: Any, size: int) -> jax.Array:
        stored = load(array, group, outputs, Span.within(step * size, size, array.shape[2]))
        return stored.astype(jnp.int32) if stored.dtype == jnp.uint8 else stored

    stored = of_step(weights.values, _STEP // 2 if format.element in _FOUR_BITS else _STEP)
    if format.element in _FOUR_BITS:
        decode = e2m1_values if format.element == "e2m1" else lambda codes: ((codes ^ 8) - 8).astype(jnp.float32)
        matrices = [decode(stored & 15), decode(stored >> 4)]
    else:
        matrices = [_e4m3_values(stored) if format.element == "e4m3" else stored]
    if not format.scale:
        return matrices, 1.0
    if format.scale == "float32" and format.block_rows == 1:
        return matrices, load(weights.scales, group, outputs, step)[None]
    if format.scale == "float32":  # Gate and up are padded to whole blocks, so a tile lies within one.
        return matrices, weights.scales[group, divide(jnp.int32(outputs.places.start), format.block_rows)[0], step]

    width = stored.shape[1]
    blocks = _STEP // format.block
    if format.scale == "offset":  # Two blocks share each byte.
        is_odd = divide(jnp.arange(width), width // blocks)[0] & 1
        scales = _power_of_two((_repeated(of_step(weights.scales, blocks // 2), width) >> (4 * is_odd) & 15) + 121)
    else:
        decode = _e4m3_values if format.scale == "e4m3" else _power_of_two
        scales = _repeated(decode(of_step(weights.scales, blocks)), width)
    return [matrix * scales for matrix in matrices], 1.0


def _repeated(scales: jax.Array, width: int) -> jax.Array:
    rows, blocks = scales.shape
    return jnp.broadcast_to(scales[:, :, None], (rows, blocks, width // blocks)).reshape(rows, width)


def _power_of_two(exponent_byte: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(exponent_byte << 23, jnp.float32)


def _e4m3_values(codes: jax.Array) -> jax.Array:
    """By way of float16, whose bits E4M3's fit, since an A100 cannot convert it. The two biases differ by 8."""
    bits = ((codes & 127) << 7 | (codes & 128) << 8).astype(jnp.int16)
    return jax.lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32) * 256

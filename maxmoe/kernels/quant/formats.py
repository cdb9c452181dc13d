"""The packed formats of the sampler's experts and of exported files. docs/sampling.md has their table.

A matrix is [outputs, inputs], and its blocks run along the inputs. A stored value means element x its scales.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from maxmoe.kernels.quant.scaled import kept_rounded, narrowed
from maxmoe.parallel.collectives import MeshAxes

_LARGEST = {"e4m3": 448.0, "e2m1": 6.0, "int4": 7.0}
_WHOLE_ROW = -1


class Format(NamedTuple):
    """How a matrix is stored: the type of its elements, and its blocks' scales."""

    element: str  # float32, bfloat16, e4m3, e2m1 or int4.
    scale: str = ""  # Of each block: float32, e8m0, e4m3, or offset (4 bits, from the matrix's own exponent).
    block: int = 1
    block_rows: int = 1
    has_matrix_scale: bool = False


class QuantFormat(NamedTuple):
    """What a value of `moe_quant` means: the formats of the experts' weights and of their inputs."""

    weights: Format
    activations: Format
    multiple: int = 1  # Of the model's width and the expert's.


_BF16, _FLOAT32 = Format("bfloat16"), Format("float32")
_FP8_TENSOR = Format("e4m3", has_matrix_scale=True)
_FP8_TOKEN = Format("e4m3", "float32", _WHOLE_ROW)
MXFP4, _MXFP8 = Format("e2m1", "e8m0", 32), Format("e4m3", "e8m0", 32)
NVFP4 = Format("e2m1", "e4m3", 16, has_matrix_scale=True)
FP8_BLOCK = Format("e4m3", "float32", 128, block_rows=128)

QUANT_FORMATS = {
    "float32": QuantFormat(_FLOAT32, _FLOAT32),
    "bf16": QuantFormat(_BF16, _BF16),
    "w4a16": QuantFormat(MXFP4, _BF16, 32),
    "nvfp4": QuantFormat(NVFP4, NVFP4, 16),
    "fp8_per_tensor": QuantFormat(_FP8_TENSOR, _FP8_TENSOR),
    "fp8_block": QuantFormat(FP8_BLOCK, Format("e4m3", "float32", 128)),
    "mxfp8_mxfp4": QuantFormat(MXFP4, _MXFP8, 32),
    "mxfp8": QuantFormat(_MXFP8, _MXFP8, 32),
    "w4a8": QuantFormat(Format("int4", "float32", 128), _FP8_TOKEN, 128),
    "humming": QuantFormat(Format("e2m1", "offset", 32, has_matrix_scale=True), _FP8_TOKEN, 32),
}


def fp8_blocks_in_files(outputs: int, inputs: int) -> Format:
    """Gives the format in which an exported matrix has blocks of 128 x 128.

    transformers takes a block's size as the axis over its number of scales, and engines as 128. Where the two differ,
    the blocks along that axis share one scale, so that both read the same.
    """
    rows, columns = (size if size % 128 and not size % -(-size // 128) else 128 for size in (outputs, inputs))
    return FP8_BLOCK._replace(block=columns, block_rows=rows)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """One matrix, or a stack of them. It carries its format, so that nothing can read it as another."""

    values: Any  # Narrow elements are uint8. Two 4-bit ones share a byte, the even one in its low half.
    scales: Any  # uint8, unless they are float32.
    matrix_scale: Any
    format: Format = dataclasses.field(metadata={"static": True})


def _power_of_two(exponent_byte: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(exponent_byte.astype(jnp.int32) << 23, jnp.float32)


def _e4m3_bytes(x: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(kept_rounded(narrowed(jnp.clip(x, -448, 448), "float8_e4m3fn")), jnp.uint8)


def _e4m3_values(stored: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(stored, jnp.float8_e4m3fn).astype(jnp.float32)


def _e2m1_codes(x: jax.Array) -> jax.Array:
    size = jnp.abs(x)  # Each comparison sends a tie to the even code.
    steps = [size > 0.25, size >= 0.75, size > 1.25, size >= 1.75, size > 2.5, size >= 3.5, size > 5]
    return sum((step.astype(jnp.uint8) for step in steps), (x < 0).astype(jnp.uint8) << 3)


def e2m1_values(codes: jax.Array) -> jax.Array:
    """Gives the float32 value of each 4-bit code."""
    codes = codes.astype(jnp.int32)
    size = codes & 7
    # No branch is a constant, which a loop over layers would hold at the matrix's full size.
    halves = jnp.where(size < 5, size, jnp.where(size == 7, size + 5, 2 * size - 4))
    return jnp.where(codes > 7, -halves, halves).astype(jnp.float32) * 0.5


def _two_a_byte(codes: jax.Array) -> jax.Array:
    pairs = jnp.pad(codes, [(0, 0), (0, codes.shape[1] % 2)]).reshape(len(codes), -1, 2).astype(jnp.uint8)
    return pairs[..., 0] | pairs[..., 1] << 4


def _one_a_byte(stored: jax.Array, axis: int) -> jax.Array:
    shifts = jnp.expand_dims(jnp.array([0, 4], jnp.uint8), range(1, 2 - axis))
    return jax.lax.collapse(jnp.expand_dims(stored, axis + 1) >> shifts & 15, axis, axis + 2)


def _block_maxima(x: jax.Array, format: Format) -> jax.Array:
    rows = format.block_rows
    columns = x.shape[1] if format.block == _WHOLE_ROW else format.block
    padded = jnp.pad(jnp.abs(x), [(0, -x.shape[0] % rows), (0, -x.shape[1] % columns)])
    return padded.reshape(-1, rows, padded.shape[1] // columns, columns).max(axis=(1, 3))


def _spread(scales: jax.Array, format: Format, shape: tuple[int, ...], inputs_axis: int = 1) -> jax.Array:
    repeated = jnp.repeat(jnp.repeat(scales, format.block_rows, 1 - inputs_axis), max(format.block, 1), inputs_axis)
    return repeated[: shape[0], : shape[1]]


def _exponent_bytes(maxima: jax.Array, largest: float) -> jax.Array:
    """Gives 127 + ceil(log2(maxima / largest)), from the bits, so that no rounding can move it."""
    bits, limit = (jax.lax.bitcast_convert_type(jnp.float32(x), jnp.int32) for x in (maxima, largest))
    return jnp.where(maxima > 0, jnp.clip(127 - ((limit - bits) >> 23), 0, 253), 0)


def quantize(matrix: jax.Array, format: Format, shared_along: MeshAxes = ()) -> Packed:
    """Packs one matrix. Inside shard_map, devices along `shared_along` hold its other parts."""
    if format.element not in _LARGEST:
        return Packed(matrix.astype(format.element), None, None, format)
    x = matrix.astype(jnp.float32)
    largest = _LARGEST[format.element]
    maxima = _block_maxima(x, format)
    scales = None
    matrix_scale = None
    if format.has_matrix_scale and format.scale != "offset":
        top = jax.lax.pmax(maxima.max(), shared_along)
        matrix_scale = jnp.where(top > 1e-30, top / (largest * (448 if format.scale else 1)), 1)
        x, maxima = x / matrix_scale, maxima / matrix_scale

    if format.scale == "float32":
        scales = jnp.maximum(maxima / largest, 1e-12)
        scales = jnp.where(maxima > 0, scales, 1) if format.element == "int4" else scales
        x /= _spread(scales, format, x.shape)
    elif format.scale == "e4m3":
        scales = _e4m3_bytes(maxima / largest)
        x /= _spread(jnp.where(scales > 0, _e4m3_values(scales), jnp.inf), format, x.shape)
    elif format.scale:
        exponents = _exponent_bytes(maxima, largest)
        x = x * _spread(_power_of_two(254 - exponents), format, x.shape)
        scales = exponents.astype(jnp.uint8)
    if format.scale == "offset":  # Twelve exponents at most, so that element x offset is exact in E4M3.
        lowest = jnp.maximum(
            jax.lax.pmin(exponents.min(), shared_along), jax.lax.pmax(exponents.max(), shared_along) - 11
        )
        shrink = _power_of_two(jnp.clip(127 + exponents - lowest, 0, 127))
        x = e2m1_values(_e2m1_codes(x)) * _spread(shrink, format, x.shape)
        scales = _two_a_byte(jnp.maximum(exponents - lowest, 0) + 1)
        matrix_scale = _power_of_two(lowest + 5)

    if format.element == "e4m3":
        return Packed(_e4m3_bytes(x), scales, matrix_scale, format)
    codes = _e2m1_codes(x) if format.element == "e2m1" else jnp.clip(jnp.round(x), -8, 7).astype(jnp.int32) & 15
    return Packed(_two_a_byte(codes), scales, matrix_scale, format)


def dequantize(packed: Packed, inputs_axis: int = 1) -> jax.Array:
    """Unpacks one matrix to float32. If `inputs_axis` is 0, it, its scales and the result are all transposed."""
    format = packed.format
    scales = packed.scales
    if format.element == "e2m1":
        x = e2m1_values(_one_a_byte(packed.values, inputs_axis))
    elif format.element == "int4":
        x = ((_one_a_byte(packed.values, inputs_axis).astype(jnp.int32) ^ 8) - 8).astype(jnp.float32)
    else:
        x = _e4m3_values(packed.values) if format.element == "e4m3" else packed.values.astype(jnp.float32)
    if format.scale == "offset":
        scales = _power_of_two(_one_a_byte(scales, inputs_axis) + 121)
    elif format.scale in ("e4m3", "e8m0"):
        scales = _e4m3_values(scales) if format.scale == "e4m3" else _power_of_two(scales)
    x = x if scales is None else x * _spread(scales, format, x.shape, inputs_axis)
    return x if packed.matrix_scale is None else x * packed.matrix_scale

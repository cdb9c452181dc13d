"""Fused attention in Triton, for every card but Hopper, and for float32. gpu.py describes the three kernels."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from maxmoe.kernels.attention.gpu import LOG2_E, LOWEST, Block, GpuAttention, Operands, capped, count_blocks
from maxmoe.kernels.attention.kernel import Arrays
from maxmoe.kernels.pallas.indexing import divide, round_up
from maxmoe.kernels.pallas.triton import SMALLEST_TILE, dot, launch

# A block of one head. Triton takes only powers of two, so a head of 192 comes in pieces of 128 and 64.
Pieces = list[jax.Array]

_SINCE_HOPPER_BYTES = 227 << 10  # Of shared memory.


@dataclass(frozen=True)
class TritonAttention(GpuAttention):
    """Flash attention in Triton, for NVIDIA cards since the A100."""

    soft_cap: float
    shared_memory_bytes: int
    is_interpreted: bool = False

    def describe(self) -> str:
        return "flash (Triton, interpreted)" if self.is_interpreted else "flash (Triton)"

    def padded_sizes(self, key_size: int, value_size: int) -> tuple[int, int]:
        return round_up(key_size, SMALLEST_TILE), round_up(value_size, SMALLEST_TILE)

    def attend(self, operands: Operands) -> Arrays:
        batch, length, heads, _ = operands.query.shape
        out = jax.ShapeDtypeStruct((batch, length, heads, operands.value.shape[3]), operands.query.dtype)
        sums = jax.ShapeDtypeStruct((batch, heads, length), jnp.float32)
        return self._run(_attend, operands, operands.query, [out, sums, sums], (128, 64))

    def query_gradient(self, operands: Operands) -> jax.Array:
        return self._run(_query_gradient, operands, operands.query, [operands.query], (128, 32))[0]

    def key_and_value_gradients(self, operands: Operands) -> Arrays:
        # Only since Hopper do products read shared memory directly. Earlier cards need the registers for operands.
        largest = (128 if self.shared_memory_bytes >= _SINCE_HOPPER_BYTES else 64, 32)
        return self._run(_key_and_value_gradients, operands, operands.key, [operands.key, operands.value], largest)

    def _run(
        self,
        body: Callable[..., None],
        operands: Operands,
        held: jax.Array,
        results: list[Any],
        largest: tuple[int, int],
    ) -> Arrays:
        """Launches one kernel. Blocks shrink until one that is held, and two that it meets, fit shared memory."""
        size, step = largest
        if held.dtype == jnp.float32:  # Its products run on the plain cores, and keep their operands in registers.
            size = 32
            step = SMALLEST_TILE
        place_bytes = (operands.key.shape[3] + operands.value.shape[3]) * held.dtype.itemsize
        while size > SMALLEST_TILE and (size + 2 * step) * place_bytes > 0.8 * self.shared_memory_bytes:
            size = size // 2
            step = max(step // 2, SMALLEST_TILE)
        return launch(
            functools.partial(body, self.soft_cap, size, step),
            f"flash{body.__name__}",
            self.is_interpreted,
            [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results],
            grid=(count_blocks(held, size),),
            warps=8,
            stages=2,
        )(operands)


def _columns(size: int) -> list[Any]:
    widths = [1 << bit for bit in reversed(range(size.bit_length())) if size >> bit & 1]
    return [pl.ds(sum(widths[:index]), width) for index, width in enumerate(widths)]


def _load(array: Any, row: jax.Array, places: Any, head: jax.Array) -> Pieces:
    return [array[row, places, head, columns] for columns in _columns(array.shape[3])]


def _store(array: Any, block: Block, pieces: Pieces) -> None:
    for columns, piece in zip(_columns(array.shape[3]), pieces, strict=True):
        array[block.row, pl.ds(block.first, len(piece)), block.head, columns] = piece.astype(array.dtype)


def _zeros(size: int, like: Any) -> Pieces:
    return [jnp.zeros((size, columns.size), jnp.float32) for columns in _columns(like.shape[3])]


def _pairs(held: Pieces, met: Pieces) -> jax.Array:
    """Gives the dot product of each held position with each position that it meets."""
    return functools.reduce(jnp.add, (dot(a, b, (1, 1)) for a, b in zip(held, met, strict=True)))


def _plus_weighted(sums: Pieces, weights: jax.Array, met: Pieces) -> Pieces:
    return [total + dot(weights.astype(piece.dtype), piece) for total, piece in zip(sums, met, strict=True)]


def _masker(operands: Operands, block: Block, size: int) -> Callable[[jax.Array, jax.Array], jax.Array]:
    start, end = (operands.ranges[block.row, side, pl.ds(block.first, size)][:, None] for side in range(2))

    def masked(scores: jax.Array, first_met: jax.Array) -> jax.Array:
        met = first_met + jnp.arange(scores.shape[1])[None]
        return jnp.where((met >= start) & (met < end), scores * LOG2_E, -jnp.inf)

    return masked


def _attend(
    soft_cap: float, size: int, step: int, operands: Operands, out: Any, log2_sums: Any, log2_peaks: Any
) -> None:
    block = Block.of(pl.program_id(0), operands.query, operands.ranges, size, step, last_is_longest=True)
    held = pl.ds(block.first, size)
    key_head = divide(block.head, operands.sharing)[0]
    query = _load(operands.query, block.row, held, block.head)
    masked = _masker(operands, block, size)

    def add_step(index: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        sums, largest, total = carry
        met = block.first_met + index * step
        key, value = (_load(x, block.row, pl.ds(met, step), key_head) for x in (operands.key, operands.value))
        scores = masked(capped(_pairs(query, key), soft_cap)[0], met)
        new_largest = jnp.maximum(largest, scores.max(axis=1))
        weights = jnp.exp2(scores - new_largest[:, None])
        shrink = jnp.exp2(largest - new_largest)
        sums = _plus_weighted([piece * shrink[:, None] for piece in sums], weights, value)
        return sums, new_largest, total * shrink + weights.sum(axis=1)

    start = _zeros(size, out), jnp.full(size, LOWEST, jnp.float32), jnp.zeros(size, jnp.float32)
    sums, largest, total = jax.lax.fori_loop(0, block.steps, add_step, start)
    _store(out, block, [piece / total[:, None] for piece in sums])
    log2_sums[block.row, block.head, held] = largest + jnp.log(total) * LOG2_E
    log2_peaks[block.row, block.head, held] = largest


def _query_gradient(soft_cap: float, size: int, step: int, operands: Operands, dquery: Any) -> None:
    block = Block.of(pl.program_id(0), operands.query, operands.ranges, size, step, last_is_longest=True)
    held = pl.ds(block.first, size)
    key_head = divide(block.head, operands.sharing)[0]
    query, dout = (_load(x, block.row, held, block.head) for x in (operands.query, operands.dout))
    log2_sums, offsets = (x[block.row, block.head, held][:, None] for x in (operands.log2_sums, operands.offsets))
    masked = _masker(operands, block, size)

    def add_step(index: jax.Array, sums: Pieces) -> Pieces:
        met = block.first_met + index * step
        key, value = (_load(x, block.row, pl.ds(met, step), key_head) for x in (operands.key, operands.value))
        scores, slope = capped(_pairs(query, key), soft_cap)
        dscores = jnp.exp2(masked(scores, met) - log2_sums) * (_pairs(dout, value) - offsets)
        return _plus_weighted(sums, dscores if slope is None else dscores * slope, key)

    _store(dquery, block, jax.lax.fori_loop(0, block.steps, add_step, _zeros(size, dquery)))


def _key_and_value_gradients(soft_cap: float, size: int, step: int, operands: Operands, dkey: Any, dvalue: Any) -> None:
    block = Block.of(pl.program_id(0), operands.key, operands.ranges, size, step, last_is_longest=False)
    sharing = operands.sharing
    masked = _masker(operands, block, size)
    key, value = (_load(x, block.row, pl.ds(block.first, size), block.head) for x in (operands.key, operands.value))

    def add_step(index: jax.Array, sums: tuple[Pieces, Pieces]) -> tuple[Pieces, Pieces]:
        which_block, which_head = divide(index, sharing)
        met = block.first_met + which_block * step
        head = block.head * sharing + which_head
        query, dout = (_load(x, block.row, pl.ds(met, step), head) for x in (operands.query, operands.dout))
        log2_sums, offsets = (
            x[block.row, head, pl.ds(met, step)][None] for x in (operands.log2_sums, operands.offsets)
        )
        scores, slope = capped(_pairs(key, query), soft_cap)
        weights = jnp.exp2(masked(scores, met) - log2_sums)
        dscores = weights * (_pairs(value, dout) - offsets)
        dscores = dscores if slope is None else dscores * slope
        return _plus_weighted(sums[0], dscores, query), _plus_weighted(sums[1], weights, dout)

    sums = jax.lax.fori_loop(0, block.steps * sharing, add_step, (_zeros(size, dkey), _zeros(size, dvalue)))
    _store(dkey, block, sums[0])
    _store(dvalue, block, sums[1])

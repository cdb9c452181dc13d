"""The bodies of Hopper's three attention kernels, which hopper.py launches.

A block holds 128 places, half for each of two warpgroups, and a third warpgroup loads the places that they
meet. As in FlashAttention-3 (arXiv:2407.08608), exponentials are taken while the tensor cores run other products.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maxmoe.kernels.attention.gpu import LOG2_E, LOWEST, Block, Operands, capped
from maxmoe.kernels.attention.kernel import Arrays
from maxmoe.kernels.pallas.mosaic_gpu import Ring, along_columns, along_rows, load_vector

WORKERS = 2
_ROWS = 64
BLOCK = WORKERS * _ROWS
_MATRIX = plgpu.Layout.WGMMA
_BY_ROW = _MATRIX.reduce(1)
_BY_COLUMN = _MATRIX.reduce(0)


class Stream(NamedTuple):
    """Arrays that pass through shared memory together, a step at a time."""

    ring: Ring
    buffers: list[Any]


class Worker:
    """One warpgroup's view of its block."""

    def __init__(
        self,
        soft_cap: float,
        step: int,
        operands: Operands,
        holds_queries: bool,
        held: list[Any],
        held_filled: Any,
        streams: list[Stream],
    ) -> None:
        self.soft_cap = soft_cap
        self.step = step
        self.operands = operands
        self.streams = streams
        self._holds_queries = holds_queries
        self._held = held
        self._held_filled = held_filled
        self.role = jax.lax.axis_index("role")
        number = jax.lax.axis_index("block")
        held_heads = operands.query if holds_queries else operands.key
        self.block = Block.of(number, held_heads, operands.ranges, BLOCK, step, last_is_longest=holds_queries)
        self.steps = self.block.steps * (1 if holds_queries else operands.sharing)

    def met(self, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Gives the first place and the head that a step meets. Keys start from the last queries, so all read alike."""
        block = self.block
        sharing = jnp.int32(self.operands.sharing)
        if self._holds_queries:
            return block.first_met + index * self.step, jax.lax.div(block.head, sharing)
        from_end = block.steps - 1 - jax.lax.div(index, sharing)
        return block.first_met + from_end * self.step, block.head * sharing + jax.lax.rem(index, sharing)

    def load(self, held: list[str], streams: list[list[str]]) -> None:
        plgpu.set_max_registers(24, action="decrease")

        def copy(name: str, places: Any, head: jax.Array, buffer: Any, filled: Any) -> None:
            source = getattr(self.operands, name)
            index = (places, head) if len(source.shape) == 4 else (head, places)
            plgpu.copy_gmem_to_smem(source.at[self.block.row, *index], buffer, filled)

        for name, buffer in zip(held, self._held, strict=True):
            copy(name, pl.ds(self.block.first, BLOCK), self.block.head, buffer, self._held_filled)

        @pl.loop(0, self.steps)
        def load_step(index: jax.Array) -> None:
            first, head = self.met(index)
            for names, (ring, buffers) in zip(streams, self.streams, strict=True):
                slot = ring.acquire(index)
                for name, buffer in zip(names, buffers, strict=True):
                    copy(name, pl.ds(first, self.step), head, buffer.at[slot], ring.filled.at[slot])

        for stream in self.streams:
            stream.ring.drain(self.steps)

    def compute(self, body: Callable[..., None], results: tuple[Any, ...]) -> None:
        plgpu.set_max_registers(240, action="increase")
        self.places = pl.ds(self.block.first + self.role * _ROWS, _ROWS)
        self.held = [buffer.at[pl.ds(self.role * _ROWS, _ROWS)] for buffer in self._held]
        plgpu.barrier_wait(self._held_filled)
        body(self, *results)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def masked(self, scores: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """Gives a step's scores, capped and masked, and the slope of the cap."""
        scores, slope = capped(scores, self.soft_cap)
        first = self.met(index)[0]

        def mask() -> jax.Array:
            bounds = [load_vector(self.operands.ranges.at[self.block.row, x, self.places], _BY_ROW) for x in range(2)]
            # Eight columns at a time against moving bounds, or the compiler keeps every column's number in a register.
            met = plgpu.broadcasted_iota(jnp.int32, (_ROWS, 8), 1, layout=_MATRIX)
            parts = []
            for column in range(0, self.step, 8):
                start, end = (along_rows(bound - (first + column), met.shape) for bound in bounds)
                parts.append(jnp.where((met >= start) & (met < end), scores[:, column : column + 8], -jnp.inf))
            return jnp.concatenate(parts, axis=1)

        return jax.lax.cond(self.block.needs_mask(first, self.step), mask, lambda: scores), slope

    def store(self, values: jax.Array, buffer: Any, result: Any) -> None:
        """Stores a result through a held buffer that no product reads any more. The copy drops any spare columns."""
        buffer[:, : values.shape[1]] = values.astype(buffer.dtype)
        plgpu.commit_smem()
        columns = pl.ds(self.role * 0, buffer.shape[1])  # Only a start that is not constant may overrun.
        plgpu.copy_smem_to_gmem(buffer, result.at[self.block.row, self.places, self.block.head, columns])


def _sums(width: int) -> Any:
    return plgpu.ACC((_ROWS, width), jnp.float32)


def _filled(shape: tuple[int, ...], value: float) -> jax.Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), _MATRIX if len(shape) == 2 else _BY_ROW)


def attend(worker: Worker, out: Any, log2_sums: Any, log2_peaks: Any) -> None:
    """Computes the forward pass. Each step's scores are issued together with the last step's weighted values."""
    (query,) = worker.held
    (keys, (key,)), (values, (value,)) = worker.streams

    def issue_scores(index: jax.Array, scores: Any) -> None:
        plgpu.wgmma(scores, query, key.at[keys.slot(index)].transpose((1, 0)))

    def softmax(index: jax.Array, scores: jax.Array, largest: jax.Array, total: jax.Array) -> Arrays:
        keys.release(index)
        scores = worker.masked(scores, index)[0]
        new_largest = jnp.maximum(largest, scores.max(axis=1) * LOG2_E)
        weights = jnp.exp2(scores * LOG2_E - along_rows(new_largest, scores.shape))
        shrink = jnp.exp2(largest - new_largest)
        # The barrier and the branch keep the compilers from putting this work off until the products have ended.
        results = jax.lax.optimization_barrier((weights, new_largest, total * shrink + weights.sum(axis=1), shrink))
        pl.when(index + 1 < worker.steps)(lambda: plgpu.barrier_wait(keys.filled.at[keys.slot(index + 1)]))
        return results

    def first_step(scores: Any) -> Arrays:
        issue_scores(jnp.int32(0), scores)
        return softmax(jnp.int32(0), scores[...], _filled((_ROWS,), LOWEST), _filled((_ROWS,), 0))

    def next_step(index: jax.Array, carry: Arrays) -> Arrays:
        sums, last_weights, largest, total = carry

        def overlapped(sums: Any, results: list[Any], scores: Any) -> None:
            issue_scores(index, scores)
            plgpu.wgmma(sums, last_weights, value.at[values.wait(index - 1)])
            found = softmax(index, plgpu.wgmma_accumulator_load(scores, wait_n=1), largest, total)
            for result, values_found in zip(results, found, strict=True):
                result[...] = values_found

        # Only `run_state` adds to sums that exist already, and it returns nothing but the state that it is given.
        state = plgpu.ACC.init(sums), [_filled((_ROWS, worker.step), 0), largest, total, total]
        sums, (weights, largest, total, shrink) = pl.run_state(
            lambda state: pl.run_scoped(functools.partial(overlapped, *state), _sums(worker.step))
        )(state)
        values.release(index - 1)
        return sums * along_rows(shrink, sums.shape), weights.astype(value.dtype), largest, total

    keys.wait(jnp.int32(0))
    weights, largest, total, _ = pl.run_scoped(first_step, _sums(worker.step))
    start = (_filled((_ROWS, out.shape[3]), 0), weights.astype(value.dtype), largest, total)
    sums, weights, largest, total = jax.lax.fori_loop(1, worker.steps, next_step, start)
    slot = values.wait(worker.steps - 1)
    sums = pl.run_state(lambda sums: plgpu.wgmma(sums, weights, value.at[slot]))(plgpu.ACC.init(sums))
    values.release(worker.steps - 1)
    worker.store(sums * along_rows(1 / total, sums.shape), query, out)
    log2_sums[worker.block.row, worker.block.head, worker.places] = largest + jnp.log(total) * LOG2_E
    log2_peaks[worker.block.row, worker.block.head, worker.places] = largest


def query_gradient(worker: Worker, dquery: Any) -> None:
    """Computes the gradient of the queries that the block holds."""
    query, dout = worker.held
    ((ring, buffers),) = worker.streams
    block = worker.block
    log2_sums, offsets = (
        load_vector(x.at[block.row, block.head, worker.places], _BY_ROW)
        for x in (worker.operands.log2_sums, worker.operands.offsets)
    )

    def add_step(sums: Any, index: jax.Array, scores_sums: Any, dweights_sums: Any) -> None:
        slot = ring.wait(index)
        key, value = (buffer.at[slot] for buffer in buffers)
        plgpu.wgmma(scores_sums, query, key.transpose((1, 0)))
        plgpu.wgmma(dweights_sums, dout, value.transpose((1, 0)))
        scores, slope = worker.masked(plgpu.wgmma_accumulator_load(scores_sums, wait_n=1), index)
        weights = jnp.exp2(scores * LOG2_E - along_rows(log2_sums, scores.shape))
        weights = jax.lax.optimization_barrier(weights if slope is None else weights * slope)
        dscores = weights * (dweights_sums[...] - along_rows(offsets, scores.shape))
        plgpu.wgmma(sums, dscores.astype(key.dtype), key)
        plgpu.wgmma_wait(0)
        ring.release(index)

    def add_steps(sums: Any) -> jax.Array:
        step_sums = [_sums(worker.step)] * 2
        pl.loop(0, worker.steps)(lambda index: pl.run_scoped(functools.partial(add_step, sums, index), *step_sums))
        return sums[...]

    worker.store(pl.run_scoped(add_steps, _sums(dquery.shape[3])), query, dquery)


def key_and_value_gradients(wanted: tuple[str, ...], worker: Worker, *results: Any) -> None:
    """Computes the gradients that `wanted` names.

    Scores are [keys, queries] here, so that each product takes its first operand from registers as it lies.
    """
    key, value = worker.held
    ((ring, buffers),) = worker.streams
    shape = (_ROWS, worker.step)
    # With wide heads there are registers for only one step's product at a time.
    overlaps = "key" in wanted and key.shape[1] <= 192 and sum(result.shape[3] for result in results) <= 256

    def add_step(sums: dict[str, Any], index: jax.Array) -> None:
        slot = ring.wait(index)
        query, dout, log2_sums, offsets = (buffer.at[slot] for buffer in buffers)

        # Each product starts from what must be taken away from it, which then needs no registers of its own.
        def minus(vector: Any, factor: float = 1.0) -> jax.Array:
            return plgpu.layout_cast(along_columns(load_vector(vector, _BY_COLUMN) * -factor, shape), _MATRIX)

        def start_of_scores() -> Any:
            return plgpu.ACC.init(_filled(shape, 0) if worker.soft_cap else minus(log2_sums, 1 / LOG2_E))

        def weights_and_slope(scores: jax.Array) -> tuple[jax.Array, jax.Array | None]:
            scores, slope = worker.masked(scores, index)
            return jnp.exp2(scores * LOG2_E + minus(log2_sums) if worker.soft_cap else scores * LOG2_E), slope

        def add_to_keys(weights: jax.Array, slope: jax.Array | None, dweights: jax.Array) -> None:
            dscores = weights * dweights if slope is None else weights * dweights * slope
            plgpu.wgmma(sums["key"], dscores.astype(query.dtype), query)

        def together(products: tuple[Any, Any]) -> None:
            scores, dweights = products
            plgpu.wgmma(scores, key, query.transpose((1, 0)))
            plgpu.wgmma(dweights, value, dout.transpose((1, 0)))
            weights, slope = weights_and_slope(plgpu.wgmma_accumulator_load(scores, wait_n=1))
            if "value" in wanted:
                plgpu.wgmma(sums["value"], weights.astype(dout.dtype), dout)
            add_to_keys(weights, slope, plgpu.wgmma_accumulator_load(dweights, wait_n=int("value" in wanted)))

        def product(held: Any, met: Any, start: Any) -> jax.Array:
            return pl.run_state(lambda partial: plgpu.wgmma(partial, held, met.transpose((1, 0))))(start)

        if overlaps:
            pl.run_state(together)((start_of_scores(), plgpu.ACC.init(minus(offsets))))
        else:
            weights, slope = weights_and_slope(product(key, query, start_of_scores()))
            weights = jax.lax.optimization_barrier(weights.astype(dout.dtype))
            if "key" in wanted:
                dweights = product(value, dout, plgpu.ACC.init(minus(offsets)))
            if "value" in wanted:
                plgpu.wgmma(sums["value"], weights, dout)
            if "key" in wanted:
                add_to_keys(weights.astype(jnp.float32), slope, dweights)
        plgpu.wgmma_wait(0)
        ring.release(index)

    def add_steps(*sums: Any) -> list[jax.Array]:
        pl.loop(0, worker.steps)(functools.partial(add_step, dict(zip(wanted, sums, strict=True))))
        return [total[...] for total in sums]

    gradients = pl.run_scoped(add_steps, *(_sums(result.shape[3]) for result in results))
    for name, gradient, result in zip(wanted, gradients, results, strict=True):
        worker.store(gradient, key if name == "key" else value, result)

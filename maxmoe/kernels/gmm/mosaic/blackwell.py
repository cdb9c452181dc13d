"""The grouped matmul for Blackwell. One warpgroup issues products into tensor memory, and another stores them.

Tensor memory holds two sets of sums, so that one is read while the other is being made. With block scales each step
makes a set of its own, which the writer scales and adds up in its registers.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maxmoe.kernels.gmm.backend import Product
from maxmoe.kernels.gmm.mosaic.loader import load_operands
from maxmoe.kernels.gmm.mosaic.plan import TILE_ROWS, Memory, Plan, Task
from maxmoe.kernels.gmm.mosaic.sums import Factors
from maxmoe.kernels.gmm.mosaic.writer import Writer, WriterScratch
from maxmoe.kernels.pallas.mosaic_gpu import Ring

_WRITER, _MULTIPLIER, _LOADER = range(ROLES := 3)
READS_8_BITS_ACROSS = True
_PIECE = 32  # Columns that the writer adds at a time, which bounds its registers.


def scratch(plan: Plan) -> dict[str, Any]:
    """Declares the kernel's shared memory, tensor memory and barriers."""

    def of_tensor_cores(count: int) -> Any:
        return plgpu.Barrier(num_barriers=count, orders_tensor_core=True)

    return {
        "buffers": plan.operand_buffers(),
        "of_writer": WriterScratch.declare(plan, 1),
        "ring": Ring(plan.filled_barriers(), of_tensor_cores(plan.stages)),
        "sums": plgpu.TMEM((TILE_ROWS, 2 * plan.tiling.columns), plan.sum_type),
        "sums_ring": Ring(of_tensor_cores(2), of_tensor_cores(2)),
    }


def adds_each_step(plan: Plan) -> bool:
    """Says whether the writer adds up the steps: for block scales, and where an int32 sum could overflow."""
    return plan.scales_each_step or (plan.sum_type == jnp.int32 and plan.product is Product.DRHS)


def kernel(
    plan: Plan, memory: Memory, buffers: list[Any], of_writer: WriterScratch, ring: Ring, sums: Any, sums_ring: Ring
) -> None:
    """Runs one block, whose three warpgroups load, multiply and write."""
    role = jax.lax.axis_index("role")

    @pl.when(role == _LOADER)
    def load() -> None:
        plgpu.set_max_registers(40, action="decrease")
        load_operands(plan, memory, buffers, ring)

    @pl.when(role == _MULTIPLIER)
    def multiply() -> None:
        _multiply(plan, memory, buffers, ring, sums, sums_ring)

    @pl.when(role == _WRITER)
    def write() -> None:
        plgpu.set_max_registers(256, action="increase")
        _write(plan, memory, of_writer, sums, sums_ring)


def _sets_of_sums(plan: Plan, task: Task) -> jax.Array:
    return task.steps if adds_each_step(plan) else jnp.minimum(task.steps, 1)


def _multiply(plan: Plan, memory: Memory, buffers: list[Any], ring: Ring, sums: Any, sums_ring: Ring) -> None:
    width = plan.tiling.columns
    each_step = adds_each_step(plan)

    def multiply_task(task: Task, turns: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        first_turn, first_set = turns

        @pl.loop(0, task.steps)
        def multiply_step(step: jax.Array) -> None:
            current_set = first_set + step if each_step else first_set
            opens = each_step | (step == 0)
            closes = each_step | (step == task.steps - 1)

            @pl.when(opens)
            def wait_for_writer() -> None:
                sums_ring.acquire(current_set)

            slot = ring.wait(first_turn + step)
            half = sums_ring.slot(current_set)
            parts = [buffer.at[slot] for buffer in buffers]
            if plan.product is Product.DRHS:

                @pl.when(plan.has_other_rows(task, step))
                def clear_other_rows() -> None:
                    for side, part in enumerate(parts):
                        plan.keep_group_rows(side, part, task, step)

            plgpu.commit_smem()  # This also keeps the warps together, of which only one issues the product.
            first = plan.as_factor(0, parts[0])
            for number, second in enumerate(parts[1:]):
                part = sums.at[:, pl.ds(half * width + number * plan.width, plan.width)]
                emptied = ring.emptied.at[slot] if number == plan.sums - 1 else None  # Products end in their order.
                plgpu.tcgen05_mma(part, first, plan.as_factor(1, second), emptied, accumulate=~opens)
            pl.when(closes)(lambda: plgpu.tcgen05_commit_arrive(sums_ring.filled.at[half]))

        return first_turn + task.steps, first_set + _sets_of_sums(plan, task)

    sums_ring.drain(plan.for_each_task(memory, multiply_task, (jnp.int32(0), jnp.int32(0)))[1])


def _write(plan: Plan, memory: Memory, of_writer: WriterScratch, sums: Any, sums_ring: Ring) -> None:
    layout = plgpu.Layout.TCGEN05
    width = plan.tiling.columns

    def read(half: jax.Array, column: int, size: int) -> jax.Array:
        values = plgpu.async_load_tmem(sums.at[:, pl.ds(half * width + column, size)], layout=layout)
        plgpu.wait_load_tmem()
        return values

    def zeros(size: int) -> jax.Array:
        return plgpu.layout_cast(jnp.zeros((TILE_ROWS, size), jnp.float32), layout)

    def write_task(task: Task, first_set: jax.Array) -> jax.Array:
        writer = Writer(plan, memory, task, of_writer, 0, layout)
        factors = Factors(plan, memory.scales, task, pl.ds(task.row, TILE_ROWS), layout)

        def store(chunk_at: Any) -> None:
            by_row = factors.final_rows()
            writer.store(lambda x: factors.scaled(chunk_at(x), by_row, factors.final_columns(x)))

        def add_step(step: jax.Array, pieces: list[jax.Array]) -> list[jax.Array]:
            by_row = next(iter(factors.of_step(step)), None)
            half = sums_ring.wait(first_set + step)
            added = [
                piece
                + factors.scaled(read(half, column, _PIECE), by_row, factors.columns_of_step(step, column, _PIECE))
                for column, piece in zip(range(0, width, _PIECE), pieces, strict=True)
            ]
            sums_ring.release(first_set + step)
            return added

        if adds_each_step(plan):
            pieces = jax.lax.fori_loop(0, task.steps, add_step, [zeros(_PIECE)] * (width // _PIECE))
            store(lambda column: jnp.concatenate(pieces[column // _PIECE : (column + plan.chunk) // _PIECE], axis=1))
        else:
            pl.when(task.steps == 0)(lambda: store(lambda _: zeros(plan.chunk)))

            @pl.when(task.steps > 0)
            def store_sums() -> None:
                half = sums_ring.wait(first_set)
                store(lambda column: read(half, column, plan.chunk))
                sums_ring.release(first_set)

        return first_set + _sets_of_sums(plan, task)

    plan.for_each_task(memory, write_task, jnp.int32(0))
    plgpu.wait_smem_to_gmem(0)

"""The grouped matmul for Hopper. Two warpgroups each sum half of a tile's rows in their registers, and store them."""

import functools
from collections.abc import Callable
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
from maxmoe.kernels.quant.scaled import BLOCK

_WRITERS = 2
_ROWS = TILE_ROWS // _WRITERS
ROLES = _WRITERS + 1
# Its 8-bit instructions read only operands whose last axis is the contracted one.
READS_8_BITS_ACROSS = False


def scratch(plan: Plan) -> dict[str, Any]:
    """Declares the kernel's shared memory and barriers."""
    counts: dict[str, Any] = {"num_arrivals": _WRITERS, "num_barriers": plan.stages}
    emptied = (
        plgpu.ClusterBarrier(collective_axes=("partner",), **counts)
        if plan.tiling.is_paired
        else plgpu.Barrier(**counts)
    )
    return {
        "buffers": plan.operand_buffers(),
        "of_writers": WriterScratch.declare(plan, _WRITERS),
        "ring": Ring(plan.filled_barriers(), emptied),
        "cleared": plgpu.Barrier(num_arrivals=_WRITERS),
    }


def kernel(plan: Plan, memory: Memory, buffers: list[Any], of_writers: WriterScratch, ring: Ring, cleared: Any) -> None:
    """Runs one block, in which one warpgroup loads, and two multiply and write."""
    role = jax.lax.axis_index("role")
    loader_registers, writer_registers = (40, 232) if plan.gathers else (24, 240)

    @pl.when(role == _WRITERS)
    def load() -> None:
        plgpu.set_max_registers(loader_registers, action="decrease")
        load_operands(plan, memory, buffers, ring)

    def operands(task: Task, first_turn: jax.Array, step: jax.Array) -> tuple[Any, ...]:
        """Gives this writer's rows of the first operand, and all of each second one."""
        slot = ring.wait(first_turn + step)
        first = plan.part_of(0, buffers[0].at[slot], role * _ROWS, _ROWS)
        seconds = [buffer.at[slot] for buffer in buffers[1:]]
        if plan.product is Product.DRHS:

            @pl.when(plan.has_other_rows(task, step))
            def clear_other_rows() -> None:
                half = plan.tiling.columns // _WRITERS
                plan.keep_group_rows(0, first, task, step)
                plan.keep_group_rows(1, plan.part_of(1, seconds[0], role * half, half), task, step)
                plgpu.commit_smem()
                plgpu.barrier_arrive(cleared)
                plgpu.barrier_wait(cleared)

        return plan.as_factor(0, first), *seconds

    def compute_task(task: Task, first_turn: jax.Array) -> jax.Array:
        writer = Writer(plan, memory, task, of_writers, role, plgpu.Layout.WGMMA)
        factors = Factors(plan, memory.scales, task, pl.ds(writer.row, _ROWS), plgpu.Layout.WGMMA)
        add_up = _sum_step_by_step if _needs_float32_sums(plan) else _sum_in_place
        chunk_at = add_up(plan, factors, functools.partial(operands, task, first_turn), ring, first_turn)
        writer.store(chunk_at)
        return first_turn + task.steps

    @pl.when(role < _WRITERS)
    def compute() -> None:
        plgpu.set_max_registers(writer_registers, action="increase")
        plan.for_each_task(memory, compute_task, jnp.int32(0))
        plgpu.wait_smem_to_gmem(0)


def _needs_float32_sums(plan: Plan) -> bool:
    """Says whether steps are added up outside the tensor cores.

    The tensor cores keep only about 14 bits of an FP8 sum, and int32 can overflow. drhs is too deep for either.
    """
    return plan.scales_each_step or (plan.operand_types[0].itemsize == 1 and plan.product is Product.DRHS)


def _sum_in_place(
    plan: Plan, factors: Factors, operands: Callable[..., Any], ring: Ring, first_turn: jax.Array
) -> Callable[[int], jax.Array]:
    """Has the tensor cores add every step to the same sums. Each step is issued before the last one has ended."""
    steps = factors.task.steps
    columns = range(0, plan.tiling.columns, plan.chunk)

    def add_steps(*sums: Any) -> tuple[Any, ...]:
        @pl.loop(0, steps)
        def add_step(step: jax.Array) -> None:
            first, *seconds = operands(step)
            for part, second in zip(sums, seconds, strict=True):
                plgpu.wgmma(part, first, plan.as_factor(1, second))
            plgpu.wgmma_wait(plan.sums)
            pl.when(step > 0)(lambda: ring.release(first_turn + step - 1))

        # The factors travel while the last step runs.
        return factors.final_rows(), {x: factors.final_columns(x) for x in columns}, [part[...] for part in sums]

    by_row, by_column, sums = pl.run_scoped(add_steps, *[plgpu.ACC((_ROWS, plan.width), plan.sum_type)] * plan.sums)
    pl.when(steps > 0)(lambda: ring.release(first_turn + steps - 1))

    def chunk_at(column: int) -> jax.Array:
        part, first = divmod(column, plan.width)
        return factors.scaled(sums[part][:, first : first + plan.chunk], by_row, by_column[column])

    return chunk_at


def _sum_step_by_step(
    plan: Plan, factors: Factors, operands: Callable[..., Any], ring: Ring, first_turn: jax.Array
) -> Callable[[int], jax.Array]:
    """Scales and adds each step's product in float32. One warpgroup does that while the other multiplies."""
    shape = (_ROWS, BLOCK)
    blocks = plan.tiling.columns // BLOCK

    def add_step(step: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        sums, by_row = carry
        next_by_row = factors.of_step(step + 1)
        first, second = operands(step)

        def product(block: int, partial: Any) -> jax.Array:
            plgpu.wgmma(partial, first, plan.as_factor(1, plan.part_of(1, second, block * BLOCK, BLOCK)))
            return partial[...]

        added = []
        for block in range(blocks):
            by_column = factors.columns_of_step(step, block * BLOCK, BLOCK)
            partial = pl.run_scoped(functools.partial(product, block), plgpu.ACC(shape, plan.sum_type))
            if block == blocks - 1:
                ring.release(first_turn + step)
            added.append(sums[block] + factors.scaled(partial, by_row[block] if by_row else None, by_column))
        return added, next_by_row

    zeros = [plgpu.layout_cast(jnp.zeros(shape, jnp.float32), plgpu.Layout.WGMMA)] * blocks
    sums, _ = jax.lax.fori_loop(0, factors.task.steps, add_step, (zeros, factors.of_step(jnp.int32(0))))
    by_row = factors.final_rows()

    def chunk_at(column: int) -> jax.Array:
        block, first = divmod(column, BLOCK)
        return factors.scaled(sums[block][:, first : first + plan.chunk], by_row, factors.final_columns(column))

    return chunk_at

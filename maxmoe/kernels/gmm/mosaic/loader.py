"""The work of the warpgroup that copies operands into the ring."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maxmoe.kernels.gmm.backend import Product
from maxmoe.kernels.gmm.mosaic.gather import await_gathers, start_gather
from maxmoe.kernels.gmm.mosaic.plan import TILE_ROWS, Memory, Plan, Task
from maxmoe.kernels.pallas.indexing import divide
from maxmoe.kernels.pallas.mosaic_gpu import Ring

# A gather signals no barrier by itself, so the loader does that for it this many turns later. A reader gives a slot
# back only once it has the next, so the ring needs more stages than this.
_LAG = 2


def load_operands(plan: Plan, memory: Memory, buffers: list[Any], ring: Ring) -> None:
    """Copies the operands of all of this block's tasks into the ring."""
    assert plan.stages > _LAG

    def signal_gather(turn: jax.Array) -> None:
        pl.when(turn >= 0)(lambda: plgpu.barrier_arrive(ring.filled.at[ring.slot(turn)]))

    def load_step(task: Task, sources: Sequence[Any], first_turn: jax.Array, step: jax.Array) -> None:
        turn = first_turn + step
        if plan.gathers:
            await_gathers(_LAG - 1, plan.is_interpreted)
            signal_gather(turn - _LAG)
        slot = ring.acquire(turn)
        depth = pl.ds(task.depth + step * plan.step, plan.step)
        for number, (source, buffer) in enumerate(zip(sources, buffers, strict=True)):
            side = min(number, 1)
            outer = pl.ds(task.column, plan.width) if side else pl.ds(task.row, TILE_ROWS)
            rows, columns = (outer, depth) if plan.depth_is_minor[side] else (depth, outer)
            if (indices := memory.operands.gathered_by[side]) is not None:
                start_gather(source, indices, rows.start, columns.start, buffer.at[slot], plan.is_interpreted)
                continue
            group = (task.group,) if side and plan.product is not Product.DRHS else ()
            plgpu.copy_gmem_to_smem(
                source.at[*group, rows, columns],
                buffer.at[slot],
                ring.filled.at[slot],
                collective_axes="partner" if side and plan.tiling.is_paired else None,
            )

    def load_task(task: Task, turn: jax.Array) -> jax.Array:
        steps = task.steps if plan.terms == 1 else divide(task.steps, plan.terms)[0]
        for first, seconds in memory.operands.terms():
            pl.loop(0, steps)(functools.partial(load_step, task, [first, *seconds], turn))
            turn += steps
        return turn

    turns = plan.for_each_task(memory, load_task, jnp.int32(0))
    if plan.gathers:
        await_gathers(0, plan.is_interpreted)
        for behind in range(_LAG, 0, -1):
            signal_gather(turns - behind)
    ring.drain(turns)

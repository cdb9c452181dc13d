"""How the kernels of both generations apply the scales of 8-bit operands."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maxmoe.kernels.gmm.mosaic.plan import Plan, Task
from maxmoe.kernels.gmm.scales import Scales
from maxmoe.kernels.pallas.mosaic_gpu import along_columns, along_rows, load_vector
from maxmoe.kernels.quant.scaled import BLOCK


class Factors(NamedTuple):
    """A reader of the scales of one writer's rows of one tile, from global memory and in the layout of its sums."""

    plan: Plan
    scales: Scales
    task: Task
    rows: Any
    layout: Any

    def of_step(self, step: jax.Array) -> tuple[jax.Array, ...]:
        """Reads the rows' factors in one step, for each BLOCK of the tile's columns, if steps have scales."""
        if self.scales.step_rows is None:
            return ()
        block = self._depth_block(step)
        blocks = range(self.plan.tiling.columns // BLOCK)
        by_row = load_vector(self.scales.step_rows.at[block, self.rows], self.layout.reduce(1))
        if self.scales.step_blocks is None:
            return (by_row,) * len(blocks)
        group = jnp.minimum(self.task.group, self.plan.groups - 1)
        first = jax.lax.div(self.task.column, BLOCK)
        return tuple(by_row * self.scales.step_blocks[group, block, first + index] for index in blocks)

    def columns_of_step(self, step: jax.Array, column: int, width: int) -> jax.Array | None:
        if self.scales.step_columns is None:
            return None
        columns = pl.ds(self.task.column + column, width)
        return load_vector(self.scales.step_columns.at[self._depth_block(step), columns], self.layout.reduce(0))

    def final_rows(self) -> jax.Array | None:
        return None if self.scales.rows is None else load_vector(self.scales.rows.at[self.rows], self.layout.reduce(1))

    def final_columns(self, column: int) -> jax.Array | None:
        if self.scales.columns is None:
            return None
        columns = pl.ds(self.task.column + column, self.plan.chunk)
        return load_vector(self.scales.columns.at[columns], self.layout.reduce(0))

    def scaled(self, sums: jax.Array, by_row: jax.Array | None, by_column: jax.Array | None) -> jax.Array:
        sums = sums.astype(jnp.float32)
        if by_column is not None:
            sums *= plgpu.layout_cast(along_columns(by_column, sums.shape), self.layout)
        return sums if by_row is None else sums * plgpu.layout_cast(along_rows(by_row, sums.shape), self.layout)

    def _depth_block(self, step: jax.Array) -> jax.Array:
        return jax.lax.div(self.task.depth, BLOCK) + step

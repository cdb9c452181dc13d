"""How a warpgroup runs the epilogue on its rows of a tile, and stores the results."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maxmoe.kernels.gmm.backend import Product
from maxmoe.kernels.gmm.mosaic.plan import TILE_ROWS, Memory, Plan, Task
from maxmoe.kernels.pallas.indexing import divide
from maxmoe.kernels.pallas.mosaic_gpu import SWIZZLE, along_rows, load_vector, operand_buffer


class WriterScratch(NamedTuple):
    """The shared memory and barriers of a block's writers, with a leading axis of writers."""

    results: Any  # Two buffers each. They are not tiled, so that a copy can take any run of their rows.
    tiles: list[Any]  # A buffer for one chunk of each array that the epilogue reads.
    fetched: Any

    @classmethod
    def declare(cls, plan: Plan, writers: int) -> "WriterScratch":
        shape = (TILE_ROWS // writers, plan.chunk)
        return cls(
            plgpu.SMEM((writers, 2, *shape), plan.result_type, transforms=(SWIZZLE,)),
            [operand_buffer((writers, *shape), plan.result_type)] * plan.tiles,
            plgpu.Barrier(num_arrivals=plan.tiles, num_barriers=writers) if plan.tiles else None,
        )


class Writer:
    """One warpgroup's rows of one task's tile. It is made before the sums are, so that what it reads arrives early."""

    def __init__(
        self, plan: Plan, memory: Memory, task: Task, scratch: WriterScratch, number: jax.Array | int, layout: Any
    ) -> None:
        self.plan = plan
        self.memory = memory
        self.task = task
        self.scratch = scratch
        self.number = number
        self.layout = layout
        self.height = scratch.results.shape[2]
        self.row = task.row + number * self.height
        if plan.tiles:
            pl.when(self._group_rows()[1] > 0)(lambda: self._fetch(0))

    def store(self, chunk_at: Callable[[int], jax.Array]) -> None:
        """Writes the results. `chunk_at(column)` gives a chunk of the sums in float32, as they lie side by side."""
        plan = self.plan
        first, count = self._group_rows()

        def store_chunks() -> None:
            row_sums: Any = 0
            stored = 0
            for column in range(0, plan.width, plan.chunk):
                chunks = [chunk_at(part * plan.width + column) for part in range(plan.sums)]
                if epilogue := plan.epilogue:
                    weights = load_vector(self.memory.operands.weights_M.at[self._rows], self.layout.reduce(1))
                    spread = plgpu.layout_cast(along_rows(weights, chunks[0].shape), self.layout)
                    chunks = epilogue(chunks, self._take_tiles(column), spread)
                    if epilogue.sums_rows:
                        row_sums += chunks.pop().sum(axis=1)
                    # The compiler would otherwise keep their float32 terms until each is stored, and spill.
                    chunks = jax.lax.optimization_barrier([x.astype(plan.result_type) for x in chunks])
                for values, result in zip(chunks, self.memory.results, strict=True):
                    self._store_chunk(values, result, column, stored, first, count)
                    stored += 1
            if self.memory.row_sums is not None:
                place = pl.ds(self.task.visit * TILE_ROWS + self.number * self.height, self.height)
                self.memory.row_sums[divide(self.task.column, plan.width)[0], place] = row_sums

        store_chunks() if plan.product is Product.DRHS else pl.when(count > 0)(store_chunks)

    @property
    def _rows(self) -> Any:
        return pl.ds(self.row, self.height)

    def _group_rows(self) -> tuple[jax.Array, jax.Array]:
        """Gives the first of its rows that is in the task's group, and how many are."""
        first = jnp.maximum(self.task.start - self.row, 0)
        return first, jnp.minimum(self.task.end - self.row, self.height) - first

    def _fetch(self, column: int) -> None:
        columns = pl.ds(self.task.column + column, self.plan.chunk)
        for source, buffer in zip(self.memory.operands.tiles, self.scratch.tiles, strict=True):
            barrier = self.scratch.fetched.at[self.number]
            plgpu.copy_gmem_to_smem(source.at[self._rows, columns], buffer.at[self.number], barrier)

    def _take_tiles(self, column: int) -> list[jax.Array]:
        """Reads the chunks that were fetched for this column, and fetches the next."""
        if not self.plan.tiles:
            return []
        plgpu.barrier_wait(self.scratch.fetched.at[self.number])
        chunks = [plgpu.load(buffer.at[self.number], layout=self.layout) for buffer in self.scratch.tiles]
        plgpu.commit_smem()  # All warps have now read the buffers.
        if column + self.plan.chunk < self.plan.width:
            self._fetch(column + self.plan.chunk)
        return [x.astype(jnp.float32) for x in chunks]

    def _store_chunk(
        self, values: jax.Array, result: Any, column: int, earlier: int, first: jax.Array, count: jax.Array
    ) -> None:
        is_drhs = self.plan.product is Product.DRHS
        buffer = self.scratch.results.at[self.number, earlier % 2]
        columns = pl.ds(self.task.column + column, self.plan.chunk)

        def copy(offset: jax.Array | int, size: int) -> None:
            place = (self.task.group,) * is_drhs + (pl.ds(self.row + offset, size), columns)
            plgpu.copy_smem_to_gmem(buffer.at[pl.ds(offset, size)], result.at[place])

        values = values.astype(self.plan.result_type)
        plgpu.wait_smem_to_gmem(min(earlier, 1), wait_read_only=True)
        buffer[...] = values
        plgpu.commit_smem()
        if is_drhs:
            return copy(0, self.height)
        pl.when(count == self.height)(lambda: copy(0, self.height))

        @pl.when(count < self.height)
        def copy_group_rows() -> None:
            """Copies a group's edge in eights and then in ones, since the size of a copy is fixed."""
            pl.loop(0, count >> 3)(lambda eight: copy(first + 8 * eight, 8))
            pl.loop(count & -8, count)(lambda one: copy(first + one, 1))

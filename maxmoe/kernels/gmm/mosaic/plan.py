"""What the kernels of both generations share: the shapes of tiles and buffers, and the schedule.

The kernels are persistent. Each multiprocessor runs one block, which takes tile after tile of the result, so that the
next tile's operands arrive while the last one's result leaves.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maxmoe.kernels.gmm.backend import Product
from maxmoe.kernels.gmm.fusion import Epilogue, FusedOperands
from maxmoe.kernels.gmm.scales import Scales
from maxmoe.kernels.pallas.indexing import divide
from maxmoe.kernels.pallas.mosaic_gpu import ROW_ALIGNMENT, SWIZZLE_BYTES, operand_buffer

TILE_ROWS = 128
_SHARED_MEMORY_BYTES = 226 << 10  # Both generations have 227 KiB. The rest is for barriers.
_MOST_STAGES = 6


class Tiling(NamedTuple):
    """How the result is cut into the tiles of blocks."""

    columns: int  # Of one block's sums. Where it makes several sums side by side, they share these.
    # Two blocks can take tiles that lie one above the other. The second operand is then fetched once for both.
    is_paired: bool = False


class Task(NamedTuple):
    """One block's tile of the result."""

    group: jax.Array
    row: jax.Array
    column: jax.Array
    depth: jax.Array  # Where its first step starts along the contracted axis.
    steps: jax.Array  # With none, the tile is zeros.
    start: jax.Array  # The group's first row and its end.
    end: jax.Array
    visit: jax.Array  # Its entry in the table.


class Memory(NamedTuple):
    """A kernel's arrays in global memory."""

    table: Any  # From visits.py.
    visits: Any
    operands: FusedOperands
    scales: Scales
    results: list[Any]
    row_sums: Any  # [column tiles, visits x TILE_ROWS], if the epilogue sums its rows.


@dataclass(frozen=True)
class Plan:
    """All that is fixed when a kernel is compiled."""

    product: Product
    tiling: Tiling
    blocks: int
    groups: int
    rows: int  # Of the result, or of one group's result in drhs.
    columns: int
    depth: int
    depth_is_minor: tuple[bool, bool]  # Whether each operand's last axis is the contracted one.
    operand_types: tuple[Any, Any]
    result_type: Any
    scales_each_step: bool
    is_interpreted: bool
    # The rest counts what FusedOperands holds.
    terms: int
    sums: int
    tiles: int
    gathers: bool
    epilogue: Epilogue | None

    @property
    def width(self) -> int:
        """The columns of one block's tile of the result."""
        return self.tiling.columns // self.sums

    @property
    def step(self) -> int:
        """How much of the depth one step takes. In 8 bits this is also the block that shares a scale."""
        return SWIZZLE_BYTES // self.operand_types[0].itemsize

    @property
    def pair_size(self) -> int:
        return 2 if self.tiling.is_paired else 1

    @property
    def pair_shape(self) -> tuple[int, int]:
        """The part of the result that a block and its partner compute together."""
        return TILE_ROWS * self.pair_size, self.width

    @property
    def chunk(self) -> int:
        """The result leaves through shared memory this many columns at a time."""
        return SWIZZLE_BYTES // self.result_type.itemsize

    @property
    def stages(self) -> int:
        for_results = (2 + self.tiles) * TILE_ROWS * SWIZZLE_BYTES
        fitting = (_SHARED_MEMORY_BYTES - for_results) // ((TILE_ROWS + self.tiling.columns) * SWIZZLE_BYTES)
        return min(fitting, _MOST_STAGES)

    @property
    def sum_type(self) -> Any:
        return jnp.int32 if self.operand_types[0] == jnp.int8 else jnp.float32

    def operand_buffers(self) -> list[Any]:
        """Declares the ring's buffers: that of the first operand, and then one of the second for each sum."""

        def of_side(side: int, outer: int) -> Any:
            shape = (outer, self.step) if self.depth_is_minor[side] else (self.step, outer)
            return operand_buffer((self.stages, *shape), self.operand_types[side])

        return [of_side(0, TILE_ROWS), *[of_side(1, self.width)] * self.sums]

    def filled_barriers(self) -> Any:
        """Declares the ring's barriers that its readers wait for. The copy into each buffer arrives once."""
        return plgpu.Barrier(num_arrivals=1 + self.sums, num_barriers=self.stages)

    def for_each_task(self, memory: Memory, work: Callable[[Task, Any], Any], carry: Any) -> Any:
        """Folds `work` over this block's tasks. Every role of a block walks the same ones."""
        pairs = self.blocks // self.pair_size
        pair = jax.lax.axis_index("pair")
        row_tiles, column_tiles = (pl.cdiv(*x) for x in zip((self.rows, self.columns), self.pair_shape, strict=True))
        is_drhs = self.product is Product.DRHS
        count = jnp.int32(self.groups * row_tiles * column_tiles) if is_drhs else memory.visits[0] * column_tiles

        def number(lap: jax.Array) -> jax.Array:
            """Gives a lap's task. Tasks are dealt back and forth, so that no block gets the longest of every lap."""
            return lap * pairs + jax.lax.select(lap & 1 == 0, pair, pairs - 1 - pair)

        def one_task(lap: jax.Array, carry: Any) -> Any:
            entry, column_tile = divide(number(lap), column_tiles)
            column = column_tile * self.width
            if is_drhs:
                entry, row_tile = divide(entry, row_tiles)
                group, start, end = (memory.table[entry, field] for field in range(3))
                row = row_tile * self.pair_shape[0]
                depth = start & -self._depth_alignment
                steps = jax.lax.select(end > start, divide(end - depth + self.step - 1, self.step)[0], jnp.int32(0))
            else:
                group, row, start, end = (memory.table[entry, field] for field in range(4))
                depth = jnp.int32(0)
                steps = (group < self.groups).astype(jnp.int32) * (self.terms * self.depth // self.step)
            if self.tiling.is_paired:
                row += jax.lax.axis_index("partner") * TILE_ROWS
            return work(Task(group, row, column, depth, steps, start, end, entry), carry)

        whole_laps = divide(count, pairs)[0]
        return jax.lax.fori_loop(0, whole_laps + (number(whole_laps) < count).astype(jnp.int32), one_task, carry)

    @property
    def _depth_alignment(self) -> int:
        return self.step if self.scales_each_step or any(self.depth_is_minor) else ROW_ALIGNMENT

    def part_of(self, side: int, buffer: Any, first: jax.Array | int, size: int) -> Any:
        """Gives some of the result's rows (side 0) or columns (side 1), in one slot of that side's operand."""
        return buffer.at[pl.ds(first, size)] if self.depth_is_minor[side] else buffer.at[:, pl.ds(first, size)]

    def as_factor(self, side: int, part: Any) -> Any:
        """Views the part as a product takes it: [rows, depth] or [depth, columns]. No value moves."""
        return part.transpose((1, 0)) if self.depth_is_minor[side] == bool(side) else part

    def keep_group_rows(self, side: int, part: Any, task: Task, step: jax.Array) -> None:
        """Zeroes the rows of other groups, which a group's first and last steps of drhs also hold."""
        axis = int(self.depth_is_minor[side])
        height, width = part.shape
        layout = plgpu.Layout.WGMMA if part.dtype.itemsize == 2 else plgpu.Layout.WGMMA_8BIT
        shape = (64, self.step)
        first = task.depth + step * self.step
        for corner in ((row, column) for row in range(0, height, shape[0]) for column in range(0, width, shape[1])):
            piece = part.at[pl.ds(corner[0], shape[0]), pl.ds(corner[1], shape[1])]
            index = plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout) + corner[axis]
            is_in_group = (index >= task.start - first) & (index < task.end - first)
            values = plgpu.load(piece, layout=layout)
            bits = jax.lax.bitcast_convert_type(values, f"int{8 * values.dtype.itemsize}")
            kept = bits & jnp.where(is_in_group, -1, 0).astype(bits.dtype)  # 8-bit types have only bitwise operations.
            piece[...] = jax.lax.bitcast_convert_type(kept, values.dtype)

    def has_other_rows(self, task: Task, step: jax.Array) -> jax.Array:
        first = task.depth + step * self.step
        return (first < task.start) | (first + self.step > task.end)

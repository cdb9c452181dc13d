"""The copy that gathers rows from global into shared memory, which Pallas lacks on Hopper.

Each thread starts copies of 16 bytes with `cp.async`. Mosaic says where each piece lies in the buffer.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import fragmented_array, utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref, nvvm

from maxmoe.kernels.pallas.mosaic_gpu import SWIZZLE_BYTES, operand_transforms


def start_gather(
    source: Any, indices: Any, row: jax.Array | int, column: jax.Array | int, buffer: Any, is_interpreted: bool
) -> None:
    """Starts to fill the buffer with the rows that `indices` names from `row` on, beginning at `column`.

    Columns past the source's end repeat others. The interpreter knows no `cp.async`, and gets a plain copy.
    """
    height, width = buffer.shape
    if is_interpreted:
        columns = jnp.minimum(column + jnp.arange(width), source.shape[1] - 1)
        buffer[...] = source[...][indices[pl.ds(row, height)]][:, columns]
        return
    scalar = plgpu.Layout.WG_SPLAT(())
    read_only = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()  # For jax 0.11.2.
    types = read_only, read_only, scalar, scalar, plgpu.RefType(operand_transforms(buffer.dtype))

    @plgpu.inline_mgpu(arg_types=types)
    def copy(_: Any, source: ir.Value, indices: ir.Value, row: Any, column: Any, buffer: ir.Value) -> None:
        _emit_copies(source, indices, row.registers.item(), column.registers.item(), buffer, (height, width))

    copy(source, indices, row, column, buffer)


def _emit_copies(
    source: ir.Value, indices: ir.Value, row: ir.Value, column: ir.Value, buffer: ir.Value, shape: tuple[int, int]
) -> None:
    i32, i64 = ir.IntegerType.get_signless(32), ir.IntegerType.get_signless(64)
    source_type = ir.MemRefType(source.type)
    element, row_size = source_type.element_type, source_type.shape[1]
    tiles_down, tiles_across = ir.MemRefType(buffer.type).shape[:2]
    layout = fragmented_array.tiled_copy_smem_gmem_layout(
        tiles_down, tiles_across, SWIZZLE_BYTES, utils.bitwidth(element)
    )

    def of_thread(first: ir.Value, strides: tuple[int, int]) -> ir.Value:
        """Gives the row or the column of this thread's first piece."""
        steps = [mgpu.c(x, i32) for x in layout.tiling.tile_strides(strides)[2:]]
        offset = arith.addi(utils.dyn_dot(layout.lane_indices(), steps), utils.dyn_dot(layout.warp_indices(), steps))
        return arith.addi(first, offset)

    row, column = of_thread(row, (1, 0)), of_thread(column, (0, 1))
    start = llvm.addrspacecast(llvm.PointerType.get(address_space=1), utils.memref_ptr(source))
    pieces = mgpu.FragmentedArray.transfer_tiled(buffer, SWIZZLE_BYTES, layout, shape, optimized=False)
    places = [(*corner(), target) for _, _, corner, target in pieces]
    # All indices are fetched first, so that their latencies overlap.
    source_rows = {
        down: memref.load(indices, [arith.index_castui(ir.IndexType.get(), arith.addi(row, mgpu.c(down, i32)))])
        for down in sorted({down for down, _, _ in places})
    }
    for down, across, target in places:
        in_row = arith.minui(arith.addi(column, mgpu.c(across, i32)), mgpu.c(row_size - layout.vector_length, i32))
        before = arith.muli(arith.extui(i64, source_rows[down]), mgpu.c(row_size, i64))
        piece = utils.getelementptr(start, [arith.addi(before, arith.extui(i64, in_row))], element)
        nvvm.cp_async_shared_global(target, piece, 16, nvvm.LoadCacheModifierKind.CG)
    nvvm.cp_async_commit_group()


def await_gathers(unfinished: int, is_interpreted: bool) -> None:
    """Waits for all gathers but the last `unfinished`, and lets the tensor cores see what they have copied."""

    @plgpu.inline_mgpu()
    def wait(_: Any) -> None:
        nvvm.cp_async_wait_group(unfinished)

    if not is_interpreted:
        wait()
    plgpu.commit_smem()

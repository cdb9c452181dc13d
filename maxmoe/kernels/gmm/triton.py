"""The grouped matmul in Triton, for cards before Hopper and for float32. Each block makes one tile of the result."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from maxmoe.kernels.gmm.backend import Product
from maxmoe.kernels.gmm.fusion import Epilogue, FusedOperands
from maxmoe.kernels.gmm.request import Request
from maxmoe.kernels.gmm.scales import Scales, arrange_scales
from maxmoe.kernels.gmm.visits import largest_first, plan_visits
from maxmoe.kernels.pallas.indexing import divide
from maxmoe.kernels.pallas.triton import Span, dot, launch, load, store, tile_for
from maxmoe.kernels.quant.scaled import BLOCK, Scaled, widened


class Tiling(NamedTuple):
    """One block's tile of the result, and the number of warps that compute it."""

    rows: int
    columns: int
    warps: int


@dataclass(frozen=True)
class TritonBackend:
    """The grouped matmul in Triton, for NVIDIA cards since the A100."""

    has_fp8: bool
    is_interpreted: bool = False
    tuned: tuple[tuple[Product, Tiling], ...] = ()
    name = "triton"

    def describe(self) -> str:
        return "triton (interpreted)" if self.is_interpreted else "triton"

    def tilings(self, product: Product, first: Scaled, second: Scaled, sizes_G: jax.Array) -> list[Tiling]:
        """Lists tilings that all fit an L4's shared memory."""
        if first.values.dtype == jnp.float32:
            return [Tiling(64, 64, 4), Tiling(128, 64, 8)]
        if first.scale is not None:
            return [Tiling(64, 128, 8), Tiling(128, 64, 8)]
        return [Tiling(128, 128, 8), Tiling(128, 128, 4), Tiling(64, 128, 4)]

    def with_tilings(self, tilings: dict[Product, Tiling]) -> "TritonBackend":
        return replace(self, tuned=tuple(tilings.items()))

    def multiply(
        self, product: Product, first: Scaled, second: Scaled, sizes_G: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        tiling = dict(self.tuned).get(product) or self.tilings(product, first, second, sizes_G)[0]
        if not self.has_fp8 and first.scale is not None and first.values.dtype != jnp.int8:
            first, second = (x._replace(values=widened(x.values, jnp.bfloat16)) for x in (first, second))
        *_, rows, columns = product.result_shape(first.values, second.values, sizes_G)
        scales = arrange_scales(product, first, second, rows + tiling.rows, columns + tiling.columns)
        operands = FusedOperands([first.values], [second.values])
        return _multiply(product, tiling, None, jnp.dtype(dtype), self.is_interpreted, operands, scales, sizes_G)[0]

    def multiply_fused(
        self, product: Product, operands: FusedOperands, sizes_G: jax.Array, epilogue: Epilogue | None = None
    ) -> list[jax.Array]:
        first, second = operands.firsts[0], operands.seconds[0]
        tiling = self.tilings(product, Scaled(first), Scaled(second), sizes_G)[0]
        if epilogue:  # It holds several tiles in registers at once.
            tiling = tiling._replace(columns=tiling.columns // 2)
        return _multiply(product, tiling, epilogue, first.dtype, self.is_interpreted, operands, Scales(), sizes_G)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))  # So that equal products are traced and lowered once.
def _multiply(
    product: Product,
    tiling: Tiling,
    epilogue: Epilogue | None,
    dtype: Any,
    is_interpreted: bool,
    operands: FusedOperands,
    scales: Scales,
    sizes: jax.Array,
) -> list[jax.Array]:
    *_, rows, columns = shape = operands.result_shape(product, sizes)
    tiling = tiling._replace(rows=tile_for(rows, tiling.rows), columns=tile_for(columns, tiling.columns))
    column_tiles = pl.cdiv(columns, tiling.columns)
    if product is Product.DRHS:
        table = largest_first(sizes)
        row_tiles = len(table) * pl.cdiv(rows, tiling.rows)
    else:
        table = plan_visits(sizes, rows, tiling.rows, alignment=1)[0]
        row_tiles = len(table)
    count = epilogue.results if epilogue else 1
    row_sums = [jax.ShapeDtypeStruct((column_tiles, rows), jnp.float32)] * bool(epilogue and epilogue.sums_rows)
    kernel = launch(
        functools.partial(_kernel, product, tiling, epilogue),
        f"grouped_{product.name.lower()}",
        is_interpreted,
        [jax.ShapeDtypeStruct(shape, dtype)] * count + row_sums,
        grid=(row_tiles * column_tiles,),
        warps=tiling.warps,
        stages=3,
    )
    results = kernel(table, operands, scales)
    return [*results[:count], *(x.sum(axis=0) for x in results[count:])]


def _kernel(
    product: Product,
    tiling: Tiling,
    epilogue: Epilogue | None,
    table: Any,
    operands: FusedOperands,
    scales: Scales,
    *results: Any,
) -> None:
    shape = results[0].shape
    step_size = 128 // operands.firsts[0].dtype.itemsize  # It divides BLOCK.
    entry, column_tile = divide(pl.program_id(0), pl.cdiv(shape[-1], tiling.columns))
    column = column_tile * tiling.columns
    columns = Span.within(column, tiling.columns, shape[-1])
    if product is Product.DRHS:
        entry, row_tile = divide(entry, pl.cdiv(shape[1], tiling.rows))
        group, start, end = (table[entry, field] for field in range(3))
        rows = Span.within(row_tile * tiling.rows, tiling.rows, shape[1])
        first_step, last_step = divide(start, step_size)[0], divide(end + step_size - 1, step_size)[0]
    else:
        group, row, _, end = (table[entry, field] for field in range(4))
        rows = Span(row, tiling.rows, end)  # Visits past the real ones start past their end, and so have no rows.
        sources = rows.through(operands.gathered_by[0])
        has_work = (group < operands.seconds[0].shape[0]) & (row < end)
        first_step = jnp.int32(0)
        last_step = has_work.astype(jnp.int32) * pl.cdiv(operands.firsts[0].shape[1], step_size)

    def partial_products(first: Any, seconds: Sequence[Any], depth: jax.Array) -> list[jax.Array]:
        if product is Product.DRHS:
            in_group = Span(depth, step_size, end)
            in_group.exists &= depth + jnp.arange(step_size) >= start
            of_first, of_second = map(in_group.through, operands.gathered_by)
            return [dot(load(first, of_first, rows), load(seconds[0], of_second, columns), (0, 0))]
        along = Span.within(depth, step_size, first.shape[1])
        left = load(first, sources, along)
        if product is Product.FWD:
            return [dot(left, load(second, group, along, columns)) for second in seconds]
        return [dot(left, load(second, group, columns, along), (1, 1)) for second in seconds]

    def scaled(partial: jax.Array, block: jax.Array) -> jax.Array:
        if scales.step_columns is not None:
            partial *= load(scales.step_columns, block, columns)
        if scales.step_rows is not None:
            by_block = 1.0 if scales.step_blocks is None else scales.step_blocks[group, block, divide(column, BLOCK)[0]]
            partial *= (load(scales.step_rows, block, rows) * by_block)[:, None]
        return partial

    def add_step(first: Any, seconds: Sequence[Any], step: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        partials = partial_products(first, seconds, step * step_size)
        return [x + scaled(y, divide(step * step_size, BLOCK)[0]) for x, y in zip(sums, partials, strict=True)]

    sums = [jnp.zeros((tiling.rows, tiling.columns), jnp.float32)] * operands.sums
    for term in operands.terms():
        sums = jax.lax.fori_loop(first_step, last_step, functools.partial(add_step, *term), sums)
    if scales.columns is not None:
        sums = [x * load(scales.columns, columns) for x in sums]
    if scales.rows is not None:
        sums = [x * load(scales.rows, rows)[:, None] for x in sums]
    if epilogue:
        tiles = [load(x, rows, columns).astype(jnp.float32) for x in operands.tiles]
        weights = load(operands.weights_M, rows).astype(jnp.float32)
        sums = epilogue(sums, tiles, jnp.broadcast_to(weights[:, None], sums[0].shape))
        if epilogue.sums_rows:
            store(results[-1], sums.pop().sum(axis=1), column_tile, rows)
    for values, result in zip(sums, results, strict=False):
        store(result, values, *((group,) if product is Product.DRHS else ()), rows, columns)


def build(request: Request) -> TritonBackend:
    return TritonBackend("fp8" in request.target.chip.eight_bit_flops, is_interpreted=request.target.is_host)

"""The grouped matmul in Triton, for cards before Hopper and for float32. Each block makes one tile of the result."""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from maxmoe.kernels.gmm.backend import Product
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
        return _multiply(product, tiling, jnp.dtype(dtype), self.is_interpreted, first, second, sizes_G)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))  # So that equal products are traced and lowered once.
def _multiply(
    product: Product, tiling: Tiling, dtype: Any, is_interpreted: bool, first: Scaled, second: Scaled, sizes: jax.Array
) -> jax.Array:
    *_, rows, columns = shape = product.result_shape(first.values, second.values, sizes)
    tiling = tiling._replace(rows=tile_for(rows, tiling.rows), columns=tile_for(columns, tiling.columns))
    scales = arrange_scales(product, first, second, rows + tiling.rows, columns + tiling.columns)
    if product is Product.DRHS:
        table = largest_first(sizes)
        row_tiles = len(table) * pl.cdiv(rows, tiling.rows)
    else:
        table = plan_visits(sizes, rows, tiling.rows, alignment=1)[0]
        row_tiles = len(table)
    kernel = launch(
        functools.partial(_kernel, product, tiling),
        f"grouped_{product.name.lower()}",
        is_interpreted,
        jax.ShapeDtypeStruct(shape, dtype),
        grid=(row_tiles * pl.cdiv(columns, tiling.columns),),
        warps=tiling.warps,
        stages=3,
    )
    return kernel(table, first.values, second.values, scales)


def _kernel(product: Product, tiling: Tiling, table: Any, first: Any, second: Any, scales: Scales, result: Any) -> None:
    step_size = 128 // first.dtype.itemsize  # It divides BLOCK.
    entry, column_tile = divide(pl.program_id(0), pl.cdiv(result.shape[-1], tiling.columns))
    column = column_tile * tiling.columns
    columns = Span.within(column, tiling.columns, result.shape[-1])
    if product is Product.DRHS:
        entry, row_tile = divide(entry, pl.cdiv(result.shape[1], tiling.rows))
        group, start, end = (table[entry, field] for field in range(3))
        rows = Span.within(row_tile * tiling.rows, tiling.rows, result.shape[1])
        first_step, last_step = divide(start, step_size)[0], divide(end + step_size - 1, step_size)[0]
    else:
        group, row, _, end = (table[entry, field] for field in range(4))
        rows = Span(row, tiling.rows, end)  # Visits past the real ones start past their end, and so have no rows.
        first_step = jnp.int32(0)
        last_step = ((group < second.shape[0]) & (row < end)).astype(jnp.int32) * pl.cdiv(first.shape[1], step_size)

    def partial_product(depth: jax.Array) -> jax.Array:
        if product is Product.DRHS:
            in_group = Span(depth, step_size, end)
            in_group.exists &= depth + jnp.arange(step_size) >= start
            return dot(load(first, in_group, rows), load(second, in_group, columns), (0, 0))
        along = Span.within(depth, step_size, first.shape[1])
        if product is Product.FWD:
            return dot(load(first, rows, along), load(second, group, along, columns))
        return dot(load(first, rows, along), load(second, group, columns, along), (1, 1))

    def add_step(step: jax.Array, sums: jax.Array) -> jax.Array:
        partial = partial_product(step * step_size)
        block = divide(step * step_size, BLOCK)[0]
        if scales.step_columns is not None:
            partial *= load(scales.step_columns, block, columns)
        if scales.step_rows is not None:
            by_block = 1.0 if scales.step_blocks is None else scales.step_blocks[group, block, divide(column, BLOCK)[0]]
            partial *= (load(scales.step_rows, block, rows) * by_block)[:, None]
        return sums + partial

    sums = jax.lax.fori_loop(first_step, last_step, add_step, jnp.zeros((tiling.rows, tiling.columns), jnp.float32))
    if scales.columns is not None:
        sums *= load(scales.columns, columns)
    if scales.rows is not None:
        sums *= load(scales.rows, rows)[:, None]
    store(result, sums, *((group,) if product is Product.DRHS else ()), rows, columns)


def build(request: Request) -> TritonBackend:
    return TritonBackend("fp8" in request.target.chip.eight_bit_flops, is_interpreted=request.target.is_host)

"""The grouped matmul as XLA loops over each group's row tiles. It runs anywhere, and its cost follows the rows."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from maxmoe.kernels.gmm.backend import Product, ScalesOutside, row_tile
from maxmoe.kernels.gmm.dense import matrix_product
from maxmoe.kernels.gmm.request import Request


def _fold_tiles(
    visit: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
    carry: jax.Array,
    start: jax.Array,
    size: jax.Array,
    tile: int,
    rows: int,
) -> jax.Array:
    """Calls visit(carry, first row, mask of new rows) for each tile of one group."""

    def step(index: jax.Array, carry: jax.Array) -> jax.Array:
        wanted = start + index * tile
        first = jnp.minimum(wanted, rows - tile)
        row = first + jnp.arange(tile)[:, None]
        return visit(carry, first, (row >= wanted) & (row < start + size))

    return jax.lax.fori_loop(0, (size + tile - 1) // tile, step, carry)


def map_groups(
    product: Callable[[jax.Array, jax.Array], jax.Array],
    lhs: jax.Array,
    by_group: jax.Array,
    sizes: jax.Array,
    columns: int,
    dtype: DTypeLike,
) -> jax.Array:
    """Computes product(by_group[g], rows) for each tile of each group's rows, with 0 past the last group."""
    tile = row_tile(len(lhs), len(sizes), fewest=16)

    def add_group(output: jax.Array, group: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        of_group, start, size = group

        def visit(output: jax.Array, first: jax.Array, mask: jax.Array) -> jax.Array:
            result = product(of_group, jax.lax.dynamic_slice_in_dim(lhs, first, tile)).astype(dtype)
            merged = jnp.where(mask, result, jax.lax.dynamic_slice_in_dim(output, first, tile))
            return jax.lax.dynamic_update_slice_in_dim(output, merged, first, 0)

        return _fold_tiles(visit, output, start, size, tile, len(lhs)), None

    zeros = jnp.zeros_like(lhs, dtype, shape=(len(lhs), columns))
    return jax.lax.scan(add_group, zeros, (by_group, jnp.cumsum(sizes) - sizes, sizes))[0]


def _weights_by_group(lhs: jax.Array, dout: jax.Array, sizes: jax.Array, dtype: DTypeLike) -> jax.Array:
    tile = row_tile(len(lhs), len(sizes), fewest=16)

    def visit(total: jax.Array, first: jax.Array, mask: jax.Array) -> jax.Array:
        # Both sides are masked, since 0 x NaN is NaN.
        left, right = (jnp.where(mask, jax.lax.dynamic_slice_in_dim(x, first, tile), 0) for x in (lhs, dout))
        return total + matrix_product(Product.DRHS, left, right)

    def one_group(group: tuple[jax.Array, jax.Array]) -> jax.Array:
        zeros = jnp.zeros_like(lhs, jnp.float32, shape=(lhs.shape[1], dout.shape[1]))
        return _fold_tiles(visit, zeros, *group, tile, len(lhs)).astype(dtype)

    return jax.lax.map(one_group, (jnp.cumsum(sizes) - sizes, sizes))


@dataclass(frozen=True)
class XlaBackend(ScalesOutside):
    """The grouped matmul in plain XLA, which is the reference for the others."""

    name = "xla"

    def describe(self) -> str:
        return "xla (a loop over row tiles)"

    def multiply_values(
        self, product: Product, first: jax.Array, second: jax.Array, sizes_G: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        if product == Product.DRHS:
            return _weights_by_group(first, second, sizes_G, dtype)
        columns = product.result_shape(first, second, sizes_G)[1]
        return map_groups(
            lambda matrix, rows: matrix_product(product, rows, matrix), first, second, sizes_G, columns, dtype
        )


def build(_: Request) -> XlaBackend:
    return XlaBackend()

"""The grouped matmul as XLA loops over each group's row tiles. It runs anywhere, and its cost follows the rows."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def _tile_rows(rows: int, groups: int) -> int:
    """About half of an average group, so that little of a group's last tile is wasted."""
    half = max(1, rows // groups // 2)
    return min(rows, 512, max(16, 1 << (half.bit_length() - 1)))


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


def _rows_by_group(equation: str, lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, output: jax.Array) -> jax.Array:
    tile = _tile_rows(len(lhs), len(rhs))

    def add_group(output: jax.Array, group: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        matrix, start, size = group

        def visit(output: jax.Array, first: jax.Array, mask: jax.Array) -> jax.Array:
            rows = jax.lax.dynamic_slice_in_dim(lhs, first, tile)
            product = jnp.einsum(equation, rows, matrix, preferred_element_type=jnp.float32).astype(output.dtype)
            merged = jnp.where(mask, product, jax.lax.dynamic_slice_in_dim(output, first, tile))
            return jax.lax.dynamic_update_slice_in_dim(output, merged, first, 0)

        return _fold_tiles(visit, output, start, size, tile, len(lhs)), None

    return jax.lax.scan(add_group, output, (rhs, jnp.cumsum(sizes) - sizes, sizes))[0]


@dataclass(frozen=True)
class XlaBackend:
    def describe(self) -> str:
        return "xla (a loop over row tiles)"

    def forward(self, lhs_MK: jax.Array, rhs_GKN: jax.Array, sizes_G: jax.Array, dtype: DTypeLike) -> jax.Array:
        zeros = jnp.zeros_like(lhs_MK, dtype, shape=(len(lhs_MK), rhs_GKN.shape[2]))
        return _rows_by_group("mk,kn->mn", lhs_MK, rhs_GKN, sizes_G, zeros)

    def dlhs(self, dout_MN: jax.Array, rhs_GKN: jax.Array, sizes_G: jax.Array, dtype: DTypeLike) -> jax.Array:
        zeros = jnp.zeros_like(dout_MN, dtype, shape=(len(dout_MN), rhs_GKN.shape[1]))
        return _rows_by_group("mn,kn->mk", dout_MN, rhs_GKN, sizes_G, zeros)

    def drhs(self, lhs_MK: jax.Array, dout_MN: jax.Array, sizes_G: jax.Array, dtype: DTypeLike) -> jax.Array:
        tile = _tile_rows(len(lhs_MK), len(sizes_G))

        def visit(total: jax.Array, first: jax.Array, mask: jax.Array) -> jax.Array:
            # Both sides are masked, since 0 x NaN is NaN.
            lhs, dout = (jnp.where(mask, jax.lax.dynamic_slice_in_dim(x, first, tile), 0) for x in (lhs_MK, dout_MN))
            return total + jnp.einsum("mk,mn->kn", lhs, dout, preferred_element_type=jnp.float32)

        def one_group(group: tuple[jax.Array, jax.Array]) -> jax.Array:
            zeros = jnp.zeros_like(lhs_MK, jnp.float32, shape=(lhs_MK.shape[1], dout_MN.shape[1]))
            return _fold_tiles(visit, zeros, *group, tile, len(lhs_MK)).astype(dtype)

        return jax.lax.map(one_group, (jnp.cumsum(sizes_G) - sizes_G, sizes_G))

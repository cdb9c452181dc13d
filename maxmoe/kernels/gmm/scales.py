"""The scales of an 8-bit product, laid out as the GPU kernels read them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from maxmoe.kernels.gmm.backend import Product
from maxmoe.kernels.pallas.indexing import padded
from maxmoe.kernels.quant.scaled import BLOCK, Scaled


class Scales(NamedTuple):
    """Factors for the rows and the columns of the result. A kernel gets None for those that it need not apply."""

    # Applied once, to the finished sums.
    rows: jax.Array | None = None
    columns: jax.Array | None = None
    # Applied to each BLOCK of the depth, before it is added to the sums.
    step_rows: jax.Array | None = None  # [depth blocks, rows]
    step_columns: jax.Array | None = None  # [depth blocks, columns], in drhs.
    step_blocks: jax.Array | None = None  # [groups, depth blocks, column blocks], in the other two products.


def arrange_scales(product: Product, first: Scaled, second: Scaled, rows: int, columns: int) -> Scales:
    """Lays out both operands' scales.

    `rows` and `columns` are how far a kernel may read, which is past the result's end.
    """
    if first.scale is None or second.scale is None:
        return Scales()
    left, right = (_by_depth(product, x, axes) for x, axes in zip((first, second), product.value, strict=False))
    height, width = (_outer_size(product, x, axes) for x, axes in zip((first, second), product.value, strict=False))
    if left.shape[0] == 1 and right.size == right.shape[-1]:
        if right.size == 1:
            return Scales(rows=padded(_spread(left[0] * right.ravel(), height), rows))
        if left.size == 1:
            return Scales(columns=padded(_spread(right.ravel() * left[0], width), columns))
        return Scales(padded(_spread(left[0], height), rows), padded(_spread(right.ravel(), width), columns))

    # One block more, since a kernel fetches each step's factors a step ahead.
    steps = -(-first.values.shape[product.value[0].index(product.depth)] // BLOCK)
    step_rows = padded(jnp.broadcast_to(_spread(left, height), (steps, height)), steps + 1, rows)
    if product is Product.DRHS:
        step_columns = padded(jnp.broadcast_to(_spread(right, width), (steps, width)), steps + 1, columns)
        return Scales(step_rows=step_rows, step_columns=step_columns)
    blocks = jnp.broadcast_to(right, (len(second.values), steps, -(-width // BLOCK)))
    return Scales(step_rows=step_rows, step_blocks=padded(blocks, steps + 1, -(-columns // BLOCK)))


def _by_depth(product: Product, operand: Scaled, axes: str) -> jax.Array:
    """Gives the operand's scale, with the contracted axis next to last."""
    scale = operand.spread_scale()
    return scale.mT if axes[-1] == product.depth else scale


def _outer_size(product: Product, operand: Scaled, axes: str) -> int:
    return operand.values.shape[-2 if axes[-1] == product.depth else -1]


def _spread(scale: jax.Array, size: int) -> jax.Array:
    """Gives one factor for each place along the last axis."""
    if scale.shape[-1] not in (1, size):
        return jnp.repeat(scale, BLOCK, axis=-1)[..., :size]
    return jnp.broadcast_to(scale, (*scale.shape[:-1], size))

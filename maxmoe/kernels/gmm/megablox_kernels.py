"""Grouped matmuls in Pallas for TPUs, after MegaBlocks (arXiv:2211.15841).

The grid walks a list of visits, each one group's share of one tile of rows. A tile that spans two groups is visited
twice, and a tile that holds no rows of a group is never multiplied.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from maxmoe.kernels.gmm.backend import Product
from maxmoe.kernels.gmm.tiles import Tiles
from maxmoe.kernels.quant.scaled import BLOCK, Scaled


class Settings(NamedTuple):
    """All that is fixed when a kernel is compiled."""

    product: Product
    tiles: Tiles
    dtype: DTypeLike
    widens: bool  # The chip has no unit for these 8-bit operands. bfloat16 holds them exactly.
    vmem_limit: int
    bytes_read: int
    interpret: bool


class _Visits(NamedTuple):
    """The tables that tell each step of the grid which group and tile of rows it works on."""

    bounds: Any  # [groups + 1] rows
    group: Any  # For each visit, as is the next.
    tile: Any


def plan_visits(sizes: jax.Array, rows: int, tile: int, visits_empty_groups: bool) -> tuple[_Visits, jax.Array]:
    """Gives the tables of visits, and how many of the visits are real."""
    bounds = jnp.cumulative_sum(sizes, include_initial=True)
    last_tile = pl.cdiv(rows, tile) - 1
    first_tiles = jnp.minimum(bounds[:-1] // tile, last_tile)
    counts = jnp.where(sizes > 0, (bounds[1:] - 1) // tile - first_tiles + 1, int(visits_empty_groups))
    ends = jnp.cumsum(counts)
    visit = jnp.arange(last_tile + len(sizes) + 1)
    group = jnp.minimum(jnp.sum(visit[:, None] >= ends, axis=1), len(sizes) - 1)
    return _Visits(bounds, group, jnp.minimum((first_tiles - ends + counts)[group] + visit, last_tile)), ends[-1]


def _keep(x: jax.Array, axis: int, start: Any, end: Any) -> jax.Array:
    """Zeroes all outside [start, end) along an axis. The TPU selects among 32-bit values."""
    index = jax.lax.broadcasted_iota(jnp.int32, x.shape, axis)
    wide = x.astype(jnp.int32 if x.dtype == jnp.int8 else jnp.float32)
    return jnp.where((index >= start) & (index < end), wide, 0).astype(x.dtype)


def _accumulate(settings: Settings, total: Any, operands: list[Any], scales: list[Any], span: Any, depth: int) -> None:
    """Adds the operands' product to `total`. Of the tile's depth only `span` holds values, or all if it is None."""
    depth_axes = [axes.replace("g", "").index(settings.product.depth) for axes in settings.product.value[:2]]
    step = BLOCK if scales and scales[0].shape[1] > 1 else depth

    def add(is_partial: bool) -> None:
        for block, start in enumerate(range(0, depth, step)):
            part = slice(start, min(start + step, depth))
            pair = [ref[:, part] if axis else ref[part, :] for ref, axis in zip(operands, depth_axes, strict=True)]
            if is_partial:  # Both are masked, since 0 x NaN is NaN.
                pair = [
                    _keep(x, axis, span[0] - start, span[1] - start) for x, axis in zip(pair, depth_axes, strict=True)
                ]
            if settings.widens:
                pair = [x.astype(jnp.float32).astype(jnp.bfloat16) for x in pair]
            result = jax.lax.dot_general(
                pair[0],
                pair[1],
                ((depth_axes[:1], depth_axes[1:]), ([], [])),
                precision="highest" if pair[0].dtype == jnp.float32 else None,
                preferred_element_type=jnp.int32 if pair[0].dtype == jnp.int8 else jnp.float32,
            ).astype(jnp.float32)
            if scales:
                result = result * scales[0][:, block : block + 1] * scales[1][block : block + 1, :]
            total[...] += result

    if span is None:
        add(is_partial=False)
    else:
        is_whole = (span[0] <= 0) & (span[1] >= depth)
        pl.when(is_whole)(functools.partial(add, is_partial=False))
        pl.when(~is_whole & (span[1] > span[0]))(functools.partial(add, is_partial=True))


def _rows_kernel(
    settings: Settings, groups: int, depth: int, bounds: Any, group_of: Any, tile_of: Any, *refs: Any
) -> None:
    """Computes the forward product or dlhs, on a grid of (columns, visits, depth).

    Group number `groups` is the rows past the last group.
    """
    first, second, *scales, out, total = refs
    visit = pl.program_id(1)
    step = pl.program_id(2)
    tile_depth = first.shape[1]
    group = group_of[visit]
    first_row = tile_of[visit] * settings.tiles.m

    @pl.when(step == 0)
    def _() -> None:
        total[...] = jnp.zeros_like(total)

    @pl.when(group < groups)
    def _() -> None:
        span = (0, depth - step * tile_depth) if depth % tile_depth else None
        _accumulate(settings, total, [first, second], scales, span, tile_depth)

    @pl.when(step == pl.cdiv(depth, tile_depth) - 1)
    def _() -> None:
        # Visits to one tile are consecutive, so the rows of earlier groups are still in this buffer.
        row = first_row + jax.lax.broadcasted_iota(jnp.int32, out.shape, 0)
        is_in_group = (row >= bounds[group]) & (row < bounds[group + 1])
        out[...] = jnp.where(is_in_group, total[...], out[...].astype(jnp.float32)).astype(out.dtype)


def _weights_kernel(settings: Settings, bounds: Any, group_of: Any, tile_of: Any, *refs: Any) -> None:
    """Computes drhs, on a grid of (k, n, visits)."""
    first, second, *scales, out, total = refs
    visit = pl.program_id(2)
    rows = settings.tiles.m
    group = group_of[visit]
    first_row = tile_of[visit] * rows
    span = (bounds[group] - first_row, bounds[group + 1] - first_row)

    @pl.when(span[0] >= 0)
    def _() -> None:
        total[...] = jnp.zeros_like(total)

    _accumulate(settings, total, [first, second], scales, span, rows)

    @pl.when(span[1] <= rows)
    def _() -> None:
        out[...] = total[...].astype(out.dtype)


def _tiled_scale(operand: Scaled, axes: str, depth: str, tile: int, blocks: int) -> jax.Array:
    """Lays out a scale as [groups or 1, depth tiles or 1, blocks in a tile, outer axis]."""
    (outer,) = set(axes) - {depth, "g"}
    scale = jnp.einsum(f"{axes}->{'g' * ('g' in axes)}{depth}{outer}", operand.spread_scale(axes.index(outer)))
    scale = scale.reshape(-1, *scale.shape[-2:])
    scale = jnp.broadcast_to(scale, (len(scale), blocks, operand.values.shape[axes.index(outer)]))
    per_tile = 1 if blocks == 1 else pl.cdiv(tile, BLOCK)
    return jnp.pad(scale, [(0, 0), (0, -blocks % per_tile), (0, 0)]).reshape(len(scale), -1, per_tile, scale.shape[2])


@functools.partial(jax.jit, static_argnums=0)
def grouped_product(settings: Settings, first: Scaled, second: Scaled, sizes: jax.Array) -> jax.Array:
    """Launches the kernel of one product."""
    product = settings.product
    tile = settings.tiles._asdict()
    size = product.dimensions(first.values, second.values, sizes)
    depth = product.depth
    steps: dict[str, Any] = {axis: pl.cdiv(size[axis], tile[axis]) for axis in "kn"}
    row_axis, column_axis = product.value[2][-2], product.value[2][-1]
    kernel: Callable[..., None]
    if product == Product.DRHS:
        order = "knm"
        kernel = functools.partial(_weights_kernel, settings)
        visits, steps["m"] = plan_visits(sizes, size["m"], tile["m"], visits_empty_groups=True)
    else:
        order = f"{column_axis}m{depth}"
        kernel = functools.partial(_rows_kernel, settings, size["g"], size[depth])
        with_spare_rows = jnp.append(sizes, size["m"] - sizes.sum())
        visits, steps["m"] = plan_visits(with_spare_rows, size["m"], tile["m"], visits_empty_groups=False)

    def spec(axes: str, shape: tuple[int | None, ...], is_input: bool = True) -> pl.BlockSpec:
        """Describes blocks that these axes index. "0" is an axis with only one block."""

        def index(*arguments: Any) -> tuple[Any, ...]:
            at = dict(zip(order, arguments, strict=False))
            visits = _Visits(*arguments[3:])
            group = visits.group[at["m"]]
            at |= {"g": group, "m": visits.tile[at["m"]], "0": 0}
            # Spare rows are not multiplied, and a block whose index does not change is not fetched.
            return tuple(jnp.where(group < size["g"], at[axis], 0) if is_input else at[axis] for axis in axes)

        return pl.BlockSpec(shape, index)

    operands = [first.values, second.values]
    specs = [spec(axes, tuple(map(tile.get, axes))) for axes in product.value[:2]]
    if first.scale is not None:
        pairs = list(zip((first, second), product.value, strict=False))
        blocks = max(operand.spread_scale().shape[axes.index(depth)] for operand, axes in pairs)
        left, right = (_tiled_scale(operand, axes, depth, tile[depth], blocks) for operand, axes in pairs)
        by_depth = depth if blocks > 1 else "0"
        by_group = "g" if len(right) > 1 else "0"
        operands += [left[0].mT, right]
        specs.append(spec(f"{by_depth}{row_axis}0", (None, tile[row_axis], left.shape[2])))
        specs.append(spec(f"{by_group}{by_depth}0{column_axis}", (None, None, right.shape[2], tile[column_axis])))

    result = jax.ShapeDtypeStruct(product.result_shape(first.values, second.values, sizes), settings.dtype)
    semantics = ["arbitrary" if axis in ("m", depth) else "parallel" for axis in order]
    return pl.pallas_call(
        kernel,
        result,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(visits),
            grid=tuple(steps[axis] for axis in order),
            in_specs=specs,
            out_specs=spec(product.value[2], tuple(map(tile.get, product.value[2])), is_input=False),
            scratch_shapes=[pltpu.VMEM((tile[row_axis], tile[column_axis]), jnp.float32)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=semantics, vmem_limit_bytes=settings.vmem_limit),  # type: ignore[arg-type]
        cost_estimate=pl.CostEstimate(
            flops=2 * size["m"] * size["k"] * size["n"],
            transcendentals=0,
            bytes_accessed=settings.bytes_read + result.size * result.dtype.itemsize,
        ),
        interpret=settings.interpret,
        name="megablox_{}_m{}_k{}_n{}".format(product.name.lower(), *settings.tiles),
    )(*visits, *operands)

"""Chooses a product's tiling, lays its operands out, and launches the kernel of the card's generation."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike

from maxmoe.kernels.gmm.backend import Product, has_block_scales
from maxmoe.kernels.gmm.fusion import Epilogue, FusedOperands
from maxmoe.kernels.gmm.mosaic import blackwell, hopper
from maxmoe.kernels.gmm.mosaic.plan import TILE_ROWS, Memory, Plan, Tiling
from maxmoe.kernels.gmm.request import Request
from maxmoe.kernels.gmm.scales import arrange_scales
from maxmoe.kernels.gmm.visits import largest_first, places_in_visits, plan_visits
from maxmoe.kernels.pallas.indexing import padded, round_up
from maxmoe.kernels.pallas.mosaic_gpu import ROW_ALIGNMENT, SWIZZLE_BYTES, launch
from maxmoe.kernels.quant.scaled import BLOCK, Scaled

_GENERATIONS = {"wgmma": ("Hopper", hopper), "tcgen05": ("Blackwell", blackwell)}


@dataclass(frozen=True)
class MosaicBackend:
    """The grouped matmul for the generation of card whose matrix instruction is `instruction`."""

    instruction: str
    multiprocessors: int
    is_interpreted: bool = False  # For tests. The interpreter can hang unless XLA:CPU has a thread for each warpgroup.
    tuned: tuple[tuple[Product, Tiling], ...] = ()
    name = "mosaic_gpu"

    def describe(self) -> str:
        return f"mosaic_gpu (for {_GENERATIONS[self.instruction][0]}{', interpreted' * self.is_interpreted})"

    def tilings(self, product: Product, first: Scaled, second: Scaled, sizes_G: jax.Array) -> list[Tiling]:
        columns = second.values.shape[-2 if product is Product.DLHS else -1]
        by_block = has_block_scales(product, first, second)
        if self.instruction == "tcgen05":
            # Sums that are added up step by step must fit in the writer's registers.
            is_narrow = by_block or (first.values.dtype == jnp.int8 and product is Product.DRHS) or columns <= 128
            return [Tiling(128)] if is_narrow else [Tiling(256), Tiling(128)]
        if columns <= 128:
            return [Tiling(128)]
        if first.scale is not None and product is Product.DRHS:
            return [Tiling(128, is_paired=True), Tiling(128)]
        if by_block:  # The wide tile spills a few scalars, so it is taken only once it has been seen to win.
            return [Tiling(128, is_paired=True), Tiling(256, is_paired=True)]
        return [
            Tiling(256),
            Tiling(256, is_paired=True),
            *[Tiling(192)] * (columns % 256 > 0 and product is not Product.DRHS),
        ]

    def with_tilings(self, tilings: dict[Product, Tiling]) -> "MosaicBackend":
        return replace(self, tuned=tuple(tilings.items()))

    def multiply(
        self, product: Product, first: Scaled, second: Scaled, sizes_G: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        tiling = dict(self.tuned).get(product) or self.tilings(product, first, second, sizes_G)[0]
        operands = FusedOperands([first.values], [second.values])
        return _multiply(self, product, tiling, None, jnp.dtype(dtype), operands, (first, second), sizes_G)[0]

    def multiply_fused(
        self, product: Product, operands: FusedOperands, sizes_G: jax.Array, epilogue: Epilogue | None = None
    ) -> list[jax.Array]:
        first, second = Scaled(operands.firsts[0]), Scaled(operands.seconds[0])
        tilings = self.tilings(product, first, second, sizes_G)
        tiling = Tiling(256) if operands.sums > 1 else tilings[0]
        return _multiply(self, product, tiling, epilogue, first.values.dtype, operands, (first, second), sizes_G)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))  # So that equal products are traced and lowered once.
def _multiply(
    backend: MosaicBackend,
    product: Product,
    tiling: Tiling,
    epilogue: Epilogue | None,
    dtype: Any,
    operands: FusedOperands,
    scaled: tuple[Scaled, Scaled],
    sizes: jax.Array,
) -> list[jax.Array]:
    generation = _GENERATIONS[backend.instruction][1]
    shape = operands.result_shape(product, sizes)
    rows, columns = (round_up(size, ROW_ALIGNMENT) for size in shape[-2:])
    operands, depth, depth_is_minor = _laid_out(product, operands, generation.READS_8_BITS_ACROSS)
    plan = Plan(
        product,
        tiling,
        blocks=backend.multiprocessors,
        groups=len(sizes),
        rows=rows,
        columns=columns,
        depth=depth,
        depth_is_minor=depth_is_minor,
        operand_types=(operands.firsts[0].dtype, operands.seconds[0].dtype),
        result_type=dtype,
        scales_each_step=has_block_scales(product, *scaled),
        is_interpreted=backend.is_interpreted,
        terms=len(operands.firsts),
        sums=operands.sums,
        tiles=len(operands.tiles),
        gathers=any(x is not None for x in operands.gathered_by),
        epilogue=epilogue,
    )
    height, width = plan.pair_shape
    scales = arrange_scales(product, *scaled, rows + height, round_up(columns + width, BLOCK))
    if product is Product.DRHS:
        table = largest_first(sizes)
        visits = jnp.int32(0)
    else:
        table, visits = plan_visits(sizes, rows, height, ROW_ALIGNMENT)
    results = [jax.ShapeDtypeStruct((*shape[:-2], rows, columns), dtype)] * (epilogue.results if epilogue else 1)
    # Each visit has places of its own for its rows' sums, since tiles at the edge of a group overlap.
    row_sums = jax.ShapeDtypeStruct((-(-columns // width), len(table) * TILE_ROWS), jnp.float32)

    def body(*arrays: Any, **scratch: Any) -> None:
        generation.kernel(plan, Memory(*arrays), **scratch)

    kernel = launch(
        body,
        f"grouped_{product.name.lower()}",
        backend.is_interpreted,
        out_type=(results, row_sums if epilogue and epilogue.sums_rows else None),
        scratch_types=generation.scratch(plan),
        grid=(plan.blocks // plan.pair_size,),
        grid_names=("pair",),
        num_threads=generation.ROLES,
        **({"cluster": (2,), "cluster_names": ("partner",)} if tiling.is_paired else {}),
    )
    written, sums = kernel(table, visits[None], operands, scales)
    written = [x[..., : shape[-2], : shape[-1]] for x in written]
    if sums is None:
        return written
    return [*written, sums.sum(axis=0)[places_in_visits(sizes, rows, TILE_ROWS, ROW_ALIGNMENT)[: shape[-2]]]]


def _laid_out(
    product: Product, operands: FusedOperands, reads_8_bits_across: bool
) -> tuple[FusedOperands, int, tuple[bool, bool]]:
    """Gives the arrays as the kernel reads them, their depth, and whether that is each side's last axis.

    Copies move whole lines of the last axis and eight rows at a time. The sizes of real models need no padding.
    """
    sides = [operands.firsts, operands.seconds]
    itemsize = sides[0][0].dtype.itemsize
    is_minor = [axes[-1] == product.depth for axes in product.value[:2]]
    if itemsize == 1 and not reads_8_bits_across:
        sides = [x if minor else list(map(_transposed, x)) for x, minor in zip(sides, is_minor, strict=True)]
        is_minor = [True, True]
    line = SWIZZLE_BYTES // itemsize

    def in_whole_copies(arrays: Sequence[jax.Array], unit: int = ROW_ALIGNMENT) -> list[jax.Array]:
        return [padded(x, round_up(x.shape[-2], unit), round_up(x.shape[-1], line)) for x in arrays]

    def with_a_tile_more(vector: jax.Array | None) -> jax.Array | None:
        """Pads what is read without a check of its bounds."""
        return None if vector is None else padded(vector, round_up(len(vector), ROW_ALIGNMENT) + TILE_ROWS)

    depth_unit = line if any(is_minor) else ROW_ALIGNMENT
    firsts, seconds = (
        in_whole_copies(x, ROW_ALIGNMENT if minor else depth_unit) for x, minor in zip(sides, is_minor, strict=True)
    )
    laid_out = FusedOperands(
        firsts,
        seconds,
        (with_a_tile_more(operands.gathered_by[0]), with_a_tile_more(operands.gathered_by[1])),
        in_whole_copies(operands.tiles),
        with_a_tile_more(None if operands.weights_M is None else operands.weights_M.astype(jnp.float32)),
    )
    return laid_out, firsts[0].shape[-1 if is_minor[0] else -2], (is_minor[0], is_minor[1])


def _transposed(values: jax.Array) -> jax.Array:
    """Swaps the last two axes of 8-bit values, which XLA then does in the quantizer's own pass.

    Without the constraint it would transpose the quantizer's inputs instead, and write the activation out in float32.
    """
    return with_layout_constraint(values, Layout(major_to_minor=tuple(range(values.ndim)))).mT


def build(request: Request) -> MosaicBackend:
    return MosaicBackend(request.target.matrix_instruction, request.target.multiprocessors)

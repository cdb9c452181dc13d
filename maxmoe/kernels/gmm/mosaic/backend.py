"""Chooses a product's tiling, lays its operands out, and launches the kernel of the card's generation."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike

from maxmoe.kernels.gmm.backend import Product, has_block_scales
from maxmoe.kernels.gmm.mosaic import blackwell, hopper
from maxmoe.kernels.gmm.mosaic.plan import Memory, Plan, Tiling
from maxmoe.kernels.gmm.request import Request
from maxmoe.kernels.gmm.scales import arrange_scales
from maxmoe.kernels.gmm.visits import largest_first, plan_visits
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
        return _multiply(self, product, tiling, jnp.dtype(dtype), first, second, sizes_G)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))  # So that equal products are traced and lowered once.
def _multiply(
    backend: MosaicBackend,
    product: Product,
    tiling: Tiling,
    dtype: Any,
    first: Scaled,
    second: Scaled,
    sizes: jax.Array,
) -> jax.Array:
    generation = _GENERATIONS[backend.instruction][1]
    shape = product.result_shape(first.values, second.values, sizes)
    operands = [first.values, second.values]
    depth_is_minor = [axes[-1] == product.depth for axes in product.value[:2]]
    if first.values.dtype.itemsize == 1 and not generation.READS_8_BITS_ACROSS:
        operands = [x if is_minor else _transposed(x) for x, is_minor in zip(operands, depth_is_minor, strict=True)]
        depth_is_minor = [True, True]

    # Copies move whole lines of the last axis and eight rows at a time. The sizes of real models need no padding.
    line = SWIZZLE_BYTES // first.values.dtype.itemsize
    depth = round_up(operands[0].shape[-1 if depth_is_minor[0] else -2], line if any(depth_is_minor) else ROW_ALIGNMENT)
    operands = [
        padded(x, round_up(x.shape[-2], ROW_ALIGNMENT), depth)
        if is_minor
        else padded(x, depth, round_up(x.shape[-1], line))
        for x, is_minor in zip(operands, depth_is_minor, strict=True)
    ]
    rows, columns = (round_up(size, ROW_ALIGNMENT) for size in shape[-2:])
    plan = Plan(
        product,
        tiling,
        blocks=backend.multiprocessors,
        groups=len(sizes),
        rows=rows,
        columns=columns,
        depth=depth,
        depth_is_minor=(depth_is_minor[0], depth_is_minor[1]),
        operand_types=(first.values.dtype, second.values.dtype),
        result_type=dtype,
        scales_each_step=has_block_scales(product, first, second),
    )
    height, width = plan.pair_shape
    scales = arrange_scales(product, first, second, rows + height, round_up(columns + width, BLOCK))
    if product is Product.DRHS:
        table = largest_first(sizes)
        visits = jnp.int32(0)
    else:
        table, visits = plan_visits(sizes, rows, height, ROW_ALIGNMENT)

    def body(*arrays: Any, **scratch: Any) -> None:
        generation.kernel(plan, Memory(*arrays), **scratch)

    kernel = launch(
        body,
        f"grouped_{product.name.lower()}",
        backend.is_interpreted,
        out_type=jax.ShapeDtypeStruct((*shape[:-2], rows, columns), dtype),
        scratch_types=generation.scratch(plan),
        grid=(plan.blocks // plan.pair_size,),
        grid_names=("pair",),
        num_threads=generation.ROLES,
        **({"cluster": (2,), "cluster_names": ("partner",)} if tiling.is_paired else {}),
    )
    return kernel(table, visits[None], *operands, scales)[..., : shape[-2], : shape[-1]]


def _transposed(values: jax.Array) -> jax.Array:
    """Swaps the last two axes of 8-bit values, which XLA then does in the quantizer's own pass.

    Without the constraint it would transpose the quantizer's inputs instead, and write the activation out in float32.
    """
    return with_layout_constraint(values, Layout(major_to_minor=tuple(range(values.ndim)))).mT


def build(request: Request) -> MosaicBackend:
    return MosaicBackend(request.target.matrix_instruction, request.target.multiprocessors)

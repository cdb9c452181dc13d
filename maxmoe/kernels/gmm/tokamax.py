"""tokamax's kernels: two generations for TPUs, and those for NVIDIA GPUs.

Only their three products are called. Their own VJP asks about the host's device, and dequantizes on the way back.
"""

import dataclasses
import functools
import importlib.util
import re
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import tokamax
from jax._src import tpu_info
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from tokamax.ops import tpu

from maxmoe.io.errors import InputError
from maxmoe.kernels.gmm.backend import Product, ScalesOutside, without_spare_rows
from maxmoe.kernels.gmm.request import Request
from maxmoe.kernels.gmm.tiles import LANES, Problem, TileKeys, Tiles, resolve_tiles
from maxmoe.kernels.pallas.indexing import round_up
from maxmoe.kernels.quant.scaled import widened
from maxmoe.parallel.target import Target

_DIMENSION_NUMBERS = {
    Product.FWD: jax.lax.RaggedDotDimensionNumbers((([1], [1]), ([], [])), [0], [0]),
    Product.DLHS: jax.lax.RaggedDotDimensionNumbers((([1], [2]), ([], [])), [0], [0]),
    Product.DRHS: jax.lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], []),
}
_V2_DEFAULT_TILES = Tiles(512, 1024, 1024)  # MaxText's.
_V2_SHARE_OF_VMEM = 0.9  # What its kernels ask the compiler for.


def _arguments(product: Product, first: jax.Array, sizes: jax.Array, dtype: DTypeLike) -> dict[str, Any]:
    return {
        "group_sizes": sizes,
        "ragged_dot_dimension_numbers": _DIMENSION_NUMBERS[product],
        "precision": jax.lax.Precision.HIGHEST if first.dtype == jnp.float32 else jax.lax.Precision.DEFAULT,
        "preferred_element_type": dtype,
    }


def _padded(product: Product, operands: list[jax.Array], wanted: dict[str, int]) -> list[jax.Array]:
    return [
        jnp.pad(x, [(0, wanted.get(axis, size) - size) for axis, size in zip(axes, x.shape, strict=True)])
        for x, axes in zip(operands, product.value, strict=False)
    ]


@dataclass(frozen=True)
class _Tokamax(ScalesOutside):
    """The base of tokamax's back ends. It pads the operands, and clears what the kernels leave unwritten."""

    target: Target

    def unscaled_type(self, dtype: DTypeLike) -> DTypeLike:
        return dtype  # A float32 copy of every routed row would be the largest array of the step.

    def call_kernel(
        self, product: Product, first: jax.Array, second: jax.Array, sizes: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        raise NotImplementedError

    def multiply_values(
        self, product: Product, first: jax.Array, second: jax.Array, sizes_G: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        size = product.dimensions(first, second, sizes_G)
        padded = _padded(product, [first, second], {axis: max(size[axis], LANES) for axis in "mkn"})
        result = self.call_kernel(product, padded[0], padded[1], sizes_G, dtype)
        result = result[tuple(map(slice, product.result_shape(first, second, sizes_G)))]
        # What these kernels do not visit they may leave unwritten.
        if product == Product.DRHS:
            return jnp.where(sizes_G[:, None, None] > 0, result, 0)
        return without_spare_rows(result, sizes_G)


@dataclass(frozen=True)
class TokamaxV1(_Tokamax):
    """tokamax's first grouped matmul for TPUs."""

    keys: TileKeys
    name = "tokamax"

    def describe(self) -> str:
        return "tokamax" if self.target.platform == "tpu" else "tokamax (in Pallas's interpreter)"

    def call_kernel(
        self, product: Product, first: jax.Array, second: jax.Array, sizes: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        problem = Problem.of(product, first, second, sizes, dtype, self.keys.buffers(product))
        tiles = resolve_tiles(self.keys, problem, self.target.scoped_vmem_bytes)
        is_interpreted = self.target.platform != "tpu"
        whole_tiles = "mkn" if is_interpreted else "m"  # The interpreter cannot copy part of a tile.
        wanted = {axis: round_up(getattr(problem.size, axis), getattr(tiles, axis)) for axis in whole_tiles}
        first, second = _padded(product, [first, second], wanted)
        config = tpu.RaggedDotConfig(tile_m=tiles.m, tile_k=tiles.k, tile_n=tiles.n, input_buffer_count=problem.buffers)
        if is_interpreted:  # The kernel asks which chip it is on.
            as_tpu7x = functools.partial(pltpu.get_tpu_info_for_chip, pltpu.ChipVersion.TPU_7X, 1)
            tpu_info.registry.setdefault(self.target.device_kind, as_tpu7x)
        kernel = tpu.RaggedDot(config=config, bypass_device_check=True, interpret=is_interpreted)
        return kernel(first, second, **_arguments(product, first, sizes, dtype))


@dataclass(frozen=True)
class TokamaxV2(_Tokamax):
    """tokamax's GMM v2, for TPUs."""

    keys: TileKeys
    uses_heuristic: bool
    name = "tokamax_v2"

    def describe(self) -> str:
        return "tokamax_v2"

    def call_kernel(
        self, product: Product, first: jax.Array, second: jax.Array, sizes: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        def call(config: Any, first: jax.Array, second: jax.Array, sizes: jax.Array) -> jax.Array:
            kernel = tpu.V2RaggedDot(config=config, bypass_device_check=True, num_actual_groups=len(sizes))
            return kernel(first, second, **_arguments(product, first, sizes, dtype))

        first, second = _padded(product, [first, second], {"m": round_up(len(first), LANES)})
        config = tpu.V2RaggedDotConfig()  # Tiles left unset select tokamax's heuristic.
        if self.uses_heuristic:
            # tokamax shows its choice only in the kernel's name.
            traced = str(jax.make_jaxpr(functools.partial(call, config))(first, second, sizes))
            if found := re.search(r"tm_(\d+)-tk_(\d+)-tn_(\d+)", traced):
                _log_heuristic(self.keys, product, _in_v2_order(product, Tiles(*map(int, found.groups()))))
        else:
            buffers = 2 if product == Product.DRHS else self.keys.buffers(product)
            problem = Problem.of(product, first, second, sizes, dtype)
            problem = problem._replace(size=Tiles(*(round_up(size, LANES) for size in problem.size)))
            limit = int(_V2_SHARE_OF_VMEM * self.target.chip.vmem_bytes)
            m, k, n = _in_v2_order(product, resolve_tiles(self.keys, problem, limit, _V2_DEFAULT_TILES))
            config = dataclasses.replace(config, tile_m=m, tile_k=k, tile_n=n, lhs_buffer_count=buffers)
        return call(config, first, second, sizes)


def _in_v2_order(product: Product, tiles: Tiles) -> Tiles:
    """Swaps k and n in dlhs, where v2 calls the contracted axis k, and we and v1 call it n."""
    return Tiles(tiles.m, tiles.n, tiles.k) if product == Product.DLHS else tiles


@functools.cache
def _log_heuristic(keys: TileKeys, product: Product, tiles: Tiles) -> None:
    keys.log(product, tiles, "tokamax's heuristic")


@dataclass(frozen=True)
class TokamaxGpu(_Tokamax):
    """tokamax's grouped matmul for NVIDIA GPUs."""

    name = "tokamax"

    def describe(self) -> str:
        return "tokamax (GPU)"

    def call_kernel(
        self, product: Product, first: jax.Array, second: jax.Array, sizes: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        if product == Product.DRHS:
            first, second = without_spare_rows(first, sizes), without_spare_rows(second, sizes)
        if first.dtype.itemsize == 1:  # Its Mosaic kernels refuse 8-bit rows. bfloat16 holds them exactly.
            first, second = widened(first, jnp.bfloat16), widened(second, jnp.bfloat16)
        # Its third implementation, XLA's ragged_dot, would be a dense product in silence.
        kernels = ["mosaic_gpu", "triton"] if importlib.util.find_spec("jax_triton") else ["mosaic_gpu"]
        try:
            return tokamax.ragged_dot_general(
                first, second, implementation=kernels, **_arguments(product, first, sizes, dtype)
            )
        except (NotImplementedError, ExceptionGroup) as error:
            reasons = "; ".join(map(str, getattr(error, "exceptions", [error])))
            raise InputError(
                f"No tokamax kernel takes these experts on this GPU ({reasons}). Set gmm_backend=xla."
            ) from None


def build(request: Request) -> TokamaxV1 | TokamaxV2 | TokamaxGpu:
    if request.target.platform == "gpu":
        return TokamaxGpu(request.target)
    assert request.keys, "tokamax serves only the experts"
    if request.name == "tokamax":
        return TokamaxV1(request.target, request.keys)
    return TokamaxV2(request.target, request.keys, request.config.use_gmm_v2_tiling_fn)

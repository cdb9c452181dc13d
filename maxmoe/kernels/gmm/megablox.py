"""Our own TPU back end. It takes every recipe's operands with their scales, and needs no tokamax."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from maxmoe.kernels.gmm.backend import Product
from maxmoe.kernels.gmm.megablox_kernels import Settings, grouped_product
from maxmoe.kernels.gmm.request import Request
from maxmoe.kernels.gmm.tiles import Problem, TileKeys, resolve_tiles
from maxmoe.parallel.target import Target
from maxmoe.quant.scaled import Scaled


@dataclass(frozen=True)
class MegabloxBackend:
    target: Target
    keys: TileKeys | None = None
    name = "megablox"

    def describe(self) -> str:
        return "megablox" if self.target.platform == "tpu" else "megablox (in Pallas's interpreter)"

    def multiply(
        self, product: Product, first: Scaled, second: Scaled, sizes_G: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        chip, problem = self.target.chip, Problem.of(product, first.values, second.values, sizes_G, dtype)
        tiles = resolve_tiles(self.keys, problem, chip.vmem_bytes)
        unit = "int8" if first.values.dtype == jnp.int8 else "fp8"
        settings = Settings(
            product,
            tiles,
            jnp.dtype(dtype),
            widens=problem.operand_bytes == 1 and unit not in chip.eight_bit_flops,
            # No more than the tiles can use, since XLA keeps other arrays in the rest.
            vmem_limit=min(chip.vmem_bytes, max(self.target.scoped_vmem_bytes, 2 * problem.working_bytes(tiles))),
            bytes_read=problem.traffic(tiles),
            interpret=self.target.platform != "tpu",
        )
        return grouped_product(settings, first, second, sizes_G)


def build(request: Request) -> MegabloxBackend:
    return MegabloxBackend(request.target, request.keys)

"""The TPU's default grouped matmul. It takes every recipe's operands with their scales, and needs no tokamax."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from maxmoe.kernels.gmm.backend import Product
from maxmoe.kernels.gmm.megablox_kernels import Settings, grouped_product
from maxmoe.kernels.gmm.request import Request
from maxmoe.kernels.gmm.tiles import LANES, Problem, TileKeys, Tiles, resolve_tiles
from maxmoe.kernels.quant.scaled import Scaled
from maxmoe.parallel.target import Target

_AS_RESOLVED = Tiles(-1, -1, -1)


@dataclass(frozen=True)
class MegabloxBackend:
    """The grouped matmul in Pallas, for a TPU. Elsewhere it runs in Pallas's interpreter."""

    target: Target
    keys: TileKeys | None = None
    tuned: tuple[tuple[Product, Tiles], ...] = ()
    name = "megablox"

    def describe(self) -> str:
        return "megablox" if self.target.platform == "tpu" else "megablox (in Pallas's interpreter)"

    def tilings(self, product: Product, first: Scaled, second: Scaled, sizes_G: jax.Array) -> list[Tiles]:
        """Offers smaller tiles of rows, unless a key sets a tile or they would change the order of a sum."""
        problem = Problem.of(product, first.values, second.values, sizes_G, jnp.float32)
        limit = self.target.chip.vmem_bytes
        if product is Product.DRHS or (self.keys and set(self.keys.asked(product)) != {-1}):
            return [_AS_RESOLVED]
        fitted = resolve_tiles(None, problem, limit)
        return [
            _AS_RESOLVED,
            *(_AS_RESOLVED._replace(m=rows) for rows in (fitted.m // 2, fitted.m // 4) if rows >= LANES),
        ]

    def with_tilings(self, tilings: dict[Product, Tiles]) -> "MegabloxBackend":
        return replace(self, tuned=tuple(tilings.items()))

    def multiply(
        self, product: Product, first: Scaled, second: Scaled, sizes_G: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        chip = self.target.chip
        problem = Problem.of(product, first.values, second.values, sizes_G, dtype)
        tiles = resolve_tiles(self.keys, problem, chip.vmem_bytes)
        if (timed := dict(self.tuned).get(product, _AS_RESOLVED)) != _AS_RESOLVED:
            tiles = tiles._replace(m=min(timed.m, tiles.m))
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

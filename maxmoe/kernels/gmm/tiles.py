"""Tile sizes for the TPU kernels: from the config where it sets them, and otherwise from the shape and the chip."""

import functools
import itertools
import logging
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from maxmoe.config.sections.step import TileConfig
from maxmoe.io.errors import InputError
from maxmoe.kernels.gmm.backend import Product, row_tile

logger = logging.getLogger(__name__)

LANES = 128
# The compiler unrolls a tile's product, so beyond this many multiply-adds a tile costs compile time and gains nothing.
_LARGEST_TILE = 1 << 31
# The rest of the limit is left for the compiler's own temporaries.
_SHARE_OF_VMEM = 0.7


class Tiles(NamedTuple):
    """The sizes of a tile along the rows and the weight's two axes, which have these names in all three products."""

    m: int
    k: int
    n: int


class Problem(NamedTuple):
    """The shape of one product, from which its tiles are chosen."""

    product: Product
    size: Tiles  # The whole of each axis.
    groups: int
    operand_bytes: int
    result_bytes: int
    buffers: int

    @classmethod
    def of(
        cls, product: Product, first: jax.Array, second: jax.Array, sizes: jax.Array, dtype: DTypeLike, buffers: int = 2
    ) -> "Problem":
        size = product.dimensions(first, second, sizes)
        whole = Tiles(size["m"], size["k"], size["n"])
        return cls(product, whole, size["g"], first.dtype.itemsize, jnp.dtype(dtype).itemsize, buffers)

    def _areas(self, tiles: Tiles) -> list[int]:
        return [math.prod(getattr(tiles, axis, 1) for axis in axes) for axes in self.product.value]

    def buffer_bytes(self, tiles: Tiles) -> int:
        """Counts the VMEM that every kernel needs: each operand's buffers, two of the result, and the sums."""
        first, second, result = self._areas(tiles)
        return self.buffers * (first + second) * self.operand_bytes + result * (2 * self.result_bytes + 4)

    def working_bytes(self, tiles: Tiles) -> int:
        """Adds to those a masked or widened copy of each operand, and one product before it is accumulated."""
        first, second, result = self._areas(tiles)
        return self.buffer_bytes(tiles) + (first + second) * (12 if self.operand_bytes == 4 else 2) + 4 * result

    def traffic(self, tiles: Tiles) -> int:
        """Counts the bytes that the kernel reads from HBM."""
        steps = {axis: -(-size // tile) for axis, size, tile in zip("mkn", self.size, tiles, strict=True)}
        visits = steps["m"] + self.groups - 1
        k, n = steps["k"] * tiles.k, steps["n"] * tiles.n
        if self.product == Product.DRHS:
            return visits * tiles.m * (k * steps["n"] + n * steps["k"]) * self.operand_bytes
        depth, passes = (k, steps["n"]) if self.product == Product.FWD else (n, steps["k"])
        # With one step of depth, a group's weights stay in VMEM across its row tiles.
        weight_reads = self.groups if steps[self.product.depth] == 1 else visits
        return (visits * tiles.m * depth * passes + weight_reads * k * n) * self.operand_bytes


@dataclass(frozen=True)
class TileKeys:
    """The config's tiles for one projection: "wi" (gate and up) or "wo" (down)."""

    config: TileConfig
    projection: str

    def names(self, product: Product) -> list[str]:
        """Names the keys for m, k and n."""
        axes = ("embed_dim", "mlp_dim") if self.projection == "wi" else ("mlp_dim", "embed_dim")
        return [f"{self.projection}_tile_{product.name.lower()}_{axis}" for axis in ("batch_seq", *axes)]

    def asked(self, product: Product) -> Tiles:
        """Gives the keys' values, with -1 where one is unset."""
        return Tiles(*(getattr(self.config, name) for name in self.names(product)))

    def buffers(self, product: Product) -> int:
        return getattr(self.config, f"{self.projection}_tile_{product.name.lower()}_buffer_count")

    def show(self, product: Product, tiles: Tiles) -> str:
        return " ".join(f"{name}={size}" for name, size in zip(self.names(product), tiles, strict=True))

    def log(self, product: Product, tiles: Tiles, origin: str) -> None:
        axes = (name.split("_", 3)[3] for name in self.names(product))
        sizes = ", ".join(f"{axis} {size}" for axis, size in zip(axes, tiles, strict=True))
        logger.info("Tiles:   %s_tile_%s: %s (%s)", self.projection, product.name.lower(), sizes, origin)


@functools.cache  # So that each line is logged once.
def resolve_tiles(keys: TileKeys | None, problem: Problem, vmem_limit: int, unset: Tiles | None = None) -> Tiles:
    """Gives a product's tiles.

    Keys that are unset take their value from `unset`, or else are fitted to the shape and to VMEM.
    """
    if keys is None:
        return _fitted(problem, Tiles(-1, -1, -1), vmem_limit)
    asked = keys.asked(problem.product)
    sizes = []
    for name, tile, default, whole in zip(
        keys.names(problem.product), asked, unset or asked, problem.size, strict=True
    ):
        size = default if tile == -1 else -(-tile // LANES) * LANES
        sizes.append(min(size, whole))
        if tile not in (-1, sizes[-1]):
            reason = f"the axis has only {whole}" if size >= whole else f"a tile is a multiple of {LANES}"
            logger.warning("%s=%d becomes %d, since %s.", name, tile, sizes[-1], reason)
    tiles = _fitted(problem, Tiles(*sizes), vmem_limit)
    if problem.buffer_bytes(tiles) > vmem_limit:
        fitting = _fitted(problem, Tiles(-1, -1, -1), vmem_limit)
        raise InputError(
            f"The tiles {keys.show(problem.product, tiles)} need {problem.buffer_bytes(tiles) >> 20} MiB of VMEM, "
            f"and the kernel has {vmem_limit >> 20} MiB. These fit: {keys.show(problem.product, fitting)}."
        )
    keys.log(problem.product, tiles, "as set" if -1 not in asked else "defaults" if unset else "fitted")
    return tiles


def _fitted(problem: Problem, fixed: Tiles, vmem_limit: int) -> Tiles:
    """Finds, of the tiles that fit, those that read the least from HBM."""
    rows = row_tile(problem.size.m, problem.groups, fewest=LANES)
    options = [[rows], _candidates(problem.size.k), _candidates(problem.size.n)]
    axes = [free if size == -1 else [size] for free, size in zip(options, fixed, strict=True)]
    choices = [Tiles(*sizes) for sizes in itertools.product(*axes)]
    fitting = [
        t for t in choices if problem.working_bytes(t) <= _SHARE_OF_VMEM * vmem_limit and math.prod(t) <= _LARGEST_TILE
    ]
    return (
        min(fitting, key=lambda t: (problem.traffic(t), -math.prod(t)))
        if fitting
        else min(choices, key=problem.buffer_bytes)
    )


def _candidates(size: int) -> list[int]:
    """Lists the whole axis, and its even parts. An axis that LANES does not divide gets nearly even ones."""
    lanes = -(-size // LANES)
    parts = [count for count in range(2, lanes + 1) if lanes % count == 0 or size % LANES or count <= 4]
    return [size, *sorted({-(-lanes // count) * LANES for count in parts}, reverse=True)]

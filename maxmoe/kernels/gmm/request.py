"""The argument of every back end's `build` function."""

from typing import NamedTuple

from maxmoe.config.sections.step import KernelConfig
from maxmoe.kernels.gmm.tiles import TileKeys
from maxmoe.parallel.target import Target


class Request(NamedTuple):
    """The name of a back end, with the devices and the keys for which it is built."""

    name: str
    target: Target
    keys: TileKeys | None  # None for dense projections, which have no tile keys.
    config: KernelConfig

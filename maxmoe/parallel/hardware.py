"""The TPUs that can be compiled for. Peak rates and memory are from Google Cloud's page for each version."""

import itertools
import math
import re
from typing import NamedTuple

from maxmoe.errors import InputError

MIB, GIB = 1 << 20, 1 << 30


class Chip(NamedTuple):
    """Figures are for one device, which is half of a tpu7x chip and the whole of any other."""

    name: str
    device_kind: str
    hbm_bytes: int  # What the compiler may use: a little less than is fitted.
    vmem_bytes: int
    default_scoped_vmem_bytes: int  # What a kernel gets unless it, or a compiler flag, asks for more.
    bf16_flops: float
    eight_bit_flops: dict[str, float]
    hbm_bandwidth: float  # Bytes a second, as is the next.
    ici_bandwidth: float  # Over all links, in one direction.
    torus_axes: int
    cores_per_chip: int = 1  # What the number in a slice's name counts.
    devices_per_chip: int = 1
    most_chips: int = 256


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("v5e", "TPU v5 lite", int(15.75 * GIB), 128 * MIB, 16 * MIB, 197e12, {"int8": 393e12}, 819e9, 200e9, 2),
        Chip(
            "v5p",
            "TPU v5",
            int(95.73 * GIB),
            64 * MIB,
            16 * MIB,
            459e12,
            {"int8": 918e12},
            2765e9,
            600e9,
            3,
            2,
            1,
            8960,
        ),
        Chip("v6e", "TPU v6 lite", int(31.24 * GIB), 128 * MIB, 32 * MIB, 918e12, {"int8": 1836e12}, 1638e9, 400e9, 2),
        Chip(
            "tpu7x",
            "TPU7x",
            int(94.74 * GIB),
            64 * MIB,
            32 * MIB,
            1153.5e12,
            {"fp8": 2307e12},
            3690e9,
            300e9,
            3,
            2,
            2,
            9216,
        ),
    )
}

_FLAT_SLICES = {1: (1, 1), 4: (2, 2), 8: (2, 4), 16: (4, 4), 32: (4, 8), 64: (8, 8), 128: (8, 16), 256: (16, 16)}
_SLICES_WITHIN_A_CUBE = {1: (1, 1, 1), 4: (2, 2, 1), 8: (2, 2, 2), 16: (2, 2, 4), 32: (2, 4, 4)}


class Topology(NamedTuple):
    chip: Chip
    shape: tuple[int, ...]  # In chips.

    @property
    def devices(self) -> int:
        return math.prod(self.shape) * self.chip.devices_per_chip


def chip_of_kind(device_kind: str) -> Chip | None:
    return next((chip for chip in CHIPS.values() if chip.device_kind == device_kind), None)


def parse_topology(name: str) -> Topology:
    """A slice by its name in Google Cloud, such as tpu7x-512 or v6e-256."""
    match = re.fullmatch(r"(\w+)-(\d{1,5})", name.lower().replace("v5litepod", "v5e"))
    if not match or match[1] not in CHIPS:
        raise InputError(f"{name} is not a TPU slice. Name one of {', '.join(CHIPS)} with a size, such as tpu7x-512.")
    chip, cores = CHIPS[match[1]], int(match[2])
    shapes = {chips * chip.cores_per_chip: shape for chips, shape in _slice_shapes(chip).items()}
    if cores not in shapes:
        nearest = sorted(sorted(shapes, key=lambda size: abs(size - cores))[:2])
        raise InputError(f"There is no {name}. The nearest are {' and '.join(f'{chip.name}-{n}' for n in nearest)}.")
    return Topology(chip, shapes[cores])


def _slice_shapes(chip: Chip) -> dict[int, tuple[int, ...]]:
    if chip.torus_axes == 2:
        return dict(_FLAT_SLICES)
    # Larger slices are whole 4 x 4 x 4 cubes, in the shape that is nearest to a cube itself.
    boxes = sorted(itertools.combinations_with_replacement(range(4, 65, 4), 3), key=sum, reverse=True)
    return {**_SLICES_WITHIN_A_CUBE, **{math.prod(box): box for box in boxes if math.prod(box) <= chip.most_chips}}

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
    hbm_bandwidth: float  # Bytes a second, as are the next two.
    ici_bandwidth: float  # Over all links, in one direction.
    dcn_bandwidth: float
    torus_axes: int
    cores_per_chip: int = 1  # What the number in a slice's name counts.
    devices_per_chip: int = 1
    most_chips: int = 256


CHIPS = {
    chip.name: chip
    for chip in (
        Chip(
            name="v5e",
            device_kind="TPU v5 lite",
            hbm_bytes=int(15.75 * GIB),
            vmem_bytes=128 * MIB,
            default_scoped_vmem_bytes=16 * MIB,
            bf16_flops=197e12,
            eight_bit_flops={"int8": 393e12},
            hbm_bandwidth=819e9,
            ici_bandwidth=200e9,
            dcn_bandwidth=25e9 / 8,
            torus_axes=2,
        ),
        Chip(
            name="v5p",
            device_kind="TPU v5",
            hbm_bytes=int(95.73 * GIB),
            vmem_bytes=64 * MIB,
            default_scoped_vmem_bytes=16 * MIB,
            bf16_flops=459e12,
            eight_bit_flops={"int8": 918e12},
            hbm_bandwidth=2765e9,
            ici_bandwidth=600e9,
            dcn_bandwidth=50e9 / 8,
            torus_axes=3,
            cores_per_chip=2,
            most_chips=8960,
        ),
        Chip(
            name="v6e",
            device_kind="TPU v6 lite",
            hbm_bytes=int(31.24 * GIB),
            vmem_bytes=128 * MIB,
            default_scoped_vmem_bytes=32 * MIB,
            bf16_flops=918e12,
            eight_bit_flops={"int8": 1836e12},
            hbm_bandwidth=1638e9,
            ici_bandwidth=400e9,
            dcn_bandwidth=100e9 / 8,
            torus_axes=2,
        ),
        Chip(
            name="tpu7x",
            device_kind="TPU7x",
            hbm_bytes=int(94.74 * GIB),
            vmem_bytes=64 * MIB,
            default_scoped_vmem_bytes=32 * MIB,
            bf16_flops=1153.5e12,
            eight_bit_flops={"fp8": 2307e12},
            hbm_bandwidth=3690e9,
            ici_bandwidth=600e9,  # The whole chip's: what one of its devices receives, the other can copy.
            dcn_bandwidth=50e9 / 8,
            torus_axes=3,
            cores_per_chip=2,
            most_chips=9216,
            devices_per_chip=2,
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

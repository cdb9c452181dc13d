"""The one table of chips, with what each can do, and the names of their slices and nodes.

Peak rates and memory are from Google Cloud's page for each TPU, and from NVIDIA's data sheet for each GPU. The GPUs'
rates are for dense products.
"""

import itertools
import math
import re
from typing import NamedTuple

from maxmoe.io.errors import InputError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30


class Chip(NamedTuple):
    """A kind of accelerator. Figures are for one device, which is half of a tpu7x chip and the whole of any other."""

    name: str
    platform: str
    device_kinds: tuple[str, ...]  # What JAX calls it. The first is what the compiler is told.
    hbm_bytes: int  # What the compiler may use: a little less than is fitted.
    bf16_flops: float
    eight_bit_flops: dict[str, float]
    hbm_bandwidth: float  # Bytes a second, as are the next two.
    ici_bandwidth: float  # Within a slice or a node, over all links, in one direction.
    dcn_bandwidth: float  # Between slices or nodes.
    most_chips: int = 256  # In one slice or node.

    # TPUs alone have these.
    vmem_bytes: int = 0
    default_scoped_vmem_bytes: int = 0  # What a kernel gets unless it, or a compiler flag, asks for more.
    torus_axes: int = 0
    cores_per_chip: int = 1  # What the number in a slice's name counts.
    devices_per_chip: int = 1

    # GPUs alone have these.
    compute_capability: tuple[int, int] = (0, 0)
    multiprocessors: int = 0
    shared_memory_bytes: int = 0  # The most that one block of a kernel can have.

    @property
    def device_kind(self) -> str:
        return self.device_kinds[0]

    def peak_flops(self, quantization: str = "") -> float:
        """Gives the rate of a recipe's products. Without units for its type, they run at bfloat16's rate."""
        return self.eight_bit_flops.get(quantization.split("_")[0], self.bf16_flops)


_TPUS = (
    Chip(
        name="v5e",
        platform="tpu",
        device_kinds=("TPU v5 lite", "TPU v5e"),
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
        platform="tpu",
        device_kinds=("TPU v5", "TPU v5p"),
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
        platform="tpu",
        device_kinds=("TPU v6 lite", "TPU v6e"),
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
        platform="tpu",
        device_kinds=("TPU7x",),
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

# The networks between nodes are those of Google Cloud's A2, G2, A3 and A4 machines, for each of their GPUs.
_A100 = Chip(
    name="a100-40gb",
    platform="gpu",
    device_kinds=("NVIDIA A100-SXM4-40GB", "NVIDIA A100-PCIE-40GB"),
    hbm_bytes=39 * GIB,
    bf16_flops=312e12,
    eight_bit_flops={"int8": 624e12},
    hbm_bandwidth=1555e9,
    ici_bandwidth=300e9,
    dcn_bandwidth=12.5e9 / 8,
    most_chips=8,
    compute_capability=(8, 0),
    multiprocessors=108,
    shared_memory_bytes=163 * KIB,
)
_H100 = Chip(
    name="h100-80gb",
    platform="gpu",
    device_kinds=("NVIDIA H100 80GB HBM3",),
    hbm_bytes=79 * GIB,
    bf16_flops=989e12,
    eight_bit_flops={"fp8": 1979e12, "int8": 1979e12},
    hbm_bandwidth=3352e9,
    ici_bandwidth=450e9,
    dcn_bandwidth=100e9 / 8,
    most_chips=8,
    compute_capability=(9, 0),
    multiprocessors=132,
    shared_memory_bytes=227 * KIB,
)
_GPUS = (
    _A100,
    _A100._replace(
        name="a100-80gb",
        device_kinds=("NVIDIA A100-SXM4-80GB", "NVIDIA A100 80GB PCIe"),
        hbm_bytes=79 * GIB,
        hbm_bandwidth=2039e9,
    ),
    Chip(
        name="l4",
        platform="gpu",
        device_kinds=("NVIDIA L4",),
        hbm_bytes=22 * GIB,
        bf16_flops=121e12,
        eight_bit_flops={"fp8": 242e12, "int8": 242e12},
        hbm_bandwidth=300e9,
        ici_bandwidth=32e9,  # PCIe, since it has no NVLink.
        dcn_bandwidth=12.5e9 / 8,
        most_chips=8,
        compute_capability=(8, 9),
        multiprocessors=58,
        shared_memory_bytes=99 * KIB,
    ),
    _H100,
    _H100._replace(name="h100-mega-80gb", dcn_bandwidth=200e9 / 8),  # The same card, in a node with a faster network.
    _H100._replace(
        name="h200-141gb",
        device_kinds=("NVIDIA H200",),
        hbm_bytes=139 * GIB,
        hbm_bandwidth=4800e9,
        dcn_bandwidth=400e9 / 8,
    ),
    Chip(
        name="b200",
        platform="gpu",
        device_kinds=("NVIDIA B200",),
        hbm_bytes=178 * GIB,
        bf16_flops=2250e12,
        eight_bit_flops={"fp8": 4500e12, "int8": 4500e12},
        hbm_bandwidth=7700e9,
        ici_bandwidth=900e9,
        dcn_bandwidth=400e9 / 8,
        most_chips=8,
        compute_capability=(10, 0),
        multiprocessors=148,
        shared_memory_bytes=227 * KIB,
    ),
)
CHIPS = {chip.name: chip for chip in (*_TPUS, *_GPUS)}

_FLAT_SLICES = {1: (1, 1), 4: (2, 2), 8: (2, 4), 16: (4, 4), 32: (4, 8), 64: (8, 8), 128: (8, 16), 256: (16, 16)}
_SLICES_WITHIN_A_CUBE = {1: (1, 1, 1), 4: (2, 2, 1), 8: (2, 2, 2), 16: (2, 2, 4), 32: (2, 4, 4)}
_LONGEST_SIDE = 256
# Up to this many chips, xpk gives a name the shape that is nearest to a cube. Beyond, it does so only for these shapes.
_MOST_CHIPS_IN_A_COMPACT_SLICE = 6144
_LARGE_COMPACT_SLICES = {
    "v5p": [(12, 24, 24), (16, 20, 28)],
    "tpu7x": [(12, 24, 24), (16, 16, 32), (16, 20, 28), (16, 24, 24)],
}


class Topology(NamedTuple):
    """A slice of TPUs, or the GPUs of one node."""

    chip: Chip
    shape: tuple[int, ...]  # In chips. A node has one axis.

    @property
    def devices(self) -> int:
        return math.prod(self.shape) * self.chip.devices_per_chip


def chip_of_kind(device_kind: str) -> Chip | None:
    """Finds a chip by JAX's name for it."""
    return next((chip for chip in CHIPS.values() if device_kind in chip.device_kinds), None)


def parse_topology(name: str) -> Topology:
    """Finds a slice or a node by its name in Google Cloud, such as tpu7x-512, v6e-256 or h100-80gb-8."""
    match = re.fullmatch(r"([\w-]+)-(\d{1,5})", name.lower().replace("v5litepod", "v5e"))
    if not match or match[1] not in CHIPS:
        raise InputError(
            f"{name} is not a TPU slice or a node of GPUs. Name one of {', '.join(CHIPS)} with a size, such as "
            "tpu7x-512 or h100-80gb-8."
        )
    chip = CHIPS[match[1]]
    cores = int(match[2])
    shapes = {chips * chip.cores_per_chip: shape for chips, shape in _shapes(chip).items()}
    if cores not in shapes:
        nearest = sorted(sorted(shapes, key=lambda size: abs(size - cores))[:2])
        raise InputError(f"There is no {name}. The nearest are {' and '.join(f'{chip.name}-{n}' for n in nearest)}.")
    return Topology(chip, shapes[cores])


def _shapes(chip: Chip) -> dict[int, tuple[int, ...]]:
    """Gives the shape that each number of chips comes in."""
    if not chip.torus_axes:
        return {count: (count,) for count in (1, 2, 4, chip.most_chips)}
    if chip.torus_axes == 2:
        return dict(_FLAT_SLICES)
    # Larger slices are whole 4 x 4 x 4 cubes. The boxes come with the longest first, and later entries win.
    boxes = list(itertools.combinations_with_replacement(range(4, _LONGEST_SIDE + 1, 4), 3))
    compact = [box for box in boxes if math.prod(box) <= _MOST_CHIPS_IN_A_COMPACT_SLICE]
    ranked = [*reversed(boxes), *sorted(compact, key=sum, reverse=True), *_LARGE_COMPACT_SLICES[chip.name]]
    return {**_SLICES_WITHIN_A_CUBE, **{math.prod(box): box for box in ranked if math.prod(box) <= chip.most_chips}}

"""The machines that `device_type` names, as GKE knows them."""

import math
import re
from typing import NamedTuple

from maxmoe.errors import InputError
from maxmoe.parallel.hardware import parse_topology
from maxmoe.parallel.target import Target

_TPU_LABELS = {"tpu7x": "tpu7x", "v6e": "tpu-v6e-slice", "v5p": "tpu-v5p-slice", "v5e": "tpu-v5-lite-podslice"}
# GKE's label, and the GiB of one GPU.
_GPUS = {
    "l4": ("nvidia-l4", 22),
    "a100-40gb": ("nvidia-tesla-a100", 40),
    "h100-80gb": ("nvidia-h100-80gb", 80),
    "h100-mega-80gb": ("nvidia-h100-mega-80gb", 80),
    "h200-141gb": ("nvidia-h200-141gb", 140),
    "b200": ("nvidia-b200", 180),
}
_CHIPS_IN_A_HOST = 4


class Slice(NamedTuple):
    """A TPU slice, or one node of GPUs."""

    name: str  # In xpk's spelling.
    target: Target
    devices: int
    device_bytes: int
    hosts: int
    node_selector: dict[str, str]
    resources: dict[str, int]  # Of one host.


def parse_device_type(name: str) -> Slice:
    kind, _, count = name.lower().rpartition("-")
    if kind in _GPUS and count in ("1", "2", "4", "8"):
        label, gib = _GPUS[kind]
        selector = {"cloud.google.com/gke-accelerator": label}
        return Slice(
            name.lower(), Target("gpu", kind), int(count), gib << 30, 1, selector, {"nvidia.com/gpu": int(count)}
        )
    if not re.match(r"v\d|tpu", kind):
        raise InputError(
            f"device_type={name} must be a TPU slice, such as tpu7x-512, or a node's GPUs and their number, such as "
            f"h100-80gb-8. The GPUs are {', '.join(_GPUS)}."
        )
    chip, shape = topology = parse_topology(name)
    chips = min(math.prod(shape), _CHIPS_IN_A_HOST)
    selector = {
        "cloud.google.com/gke-tpu-accelerator": _TPU_LABELS[chip.name],
        "cloud.google.com/gke-tpu-topology": "x".join(map(str, shape)),
    }
    spelt, target = f"{chip.name.replace('v5e', 'v5litepod')}-{count}", Target("tpu", chip.device_kind)
    return Slice(
        spelt, target, topology.devices, chip.hbm_bytes, math.prod(shape) // chips, selector, {"google.com/tpu": chips}
    )

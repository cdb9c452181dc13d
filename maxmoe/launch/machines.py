"""The machines that `device_type` names, as GKE knows them."""

import math
from typing import NamedTuple

from maxmoe.io.errors import InputError
from maxmoe.parallel.hardware import parse_topology
from maxmoe.parallel.target import Target

_TPU_LABELS = {"tpu7x": "tpu7x", "v6e": "tpu-v6e-slice", "v5p": "tpu-v5p-slice", "v5e": "tpu-v5-lite-podslice"}
_GPU_LABELS = {"a100-40gb": "nvidia-tesla-a100"}  # The others' are their names after "nvidia-".
_CHIPS_IN_A_HOST = 4


class Slice(NamedTuple):
    """A TPU slice, or one node of GPUs."""

    name: str  # In xpk's spelling.
    target: Target
    devices: int
    hosts: int
    node_selector: dict[str, str]
    resources: dict[str, int]  # Of one host.

    @property
    def is_gpu_node(self) -> bool:
        return "nvidia.com/gpu" in self.resources


def parse_device_type(name: str) -> Slice:
    """Gives the machines of a name such as tpu7x-512 or h100-80gb-8."""
    try:
        chip, shape = topology = parse_topology(name)
    except InputError as error:
        raise InputError(f"device_type: {error}") from None
    count = name.rpartition("-")[2]
    target = Target.of_chip(chip)
    if chip.name not in _TPU_LABELS:
        selector = {"cloud.google.com/gke-accelerator": _GPU_LABELS.get(chip.name, f"nvidia-{chip.name}")}
        resources = {"nvidia.com/gpu": topology.devices}
        return Slice(name.lower(), target, topology.devices, 1, selector, resources)
    chips = min(math.prod(shape), _CHIPS_IN_A_HOST)
    selector = {
        "cloud.google.com/gke-tpu-accelerator": _TPU_LABELS[chip.name],
        "cloud.google.com/gke-tpu-topology": "x".join(map(str, shape)),
    }
    spelt = f"{chip.name.replace('v5e', 'v5litepod')}-{count}"
    hosts = math.prod(shape) // chips
    return Slice(spelt, target, topology.devices, hosts, selector, {"google.com/tpu": chips})

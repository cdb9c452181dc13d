"""Stand-ins for a pod's devices, from the compiler itself."""

import os

import jax
from jax.experimental import topologies

from maxmoe.io.errors import RunError, require
from maxmoe.parallel.hardware import Topology
from maxmoe.planning.compiling.gpus import absent_gpus


def absent_devices(topology: Topology, slices: int) -> list[jax.Device]:
    """Gives the devices of so many slices of TPUs, or nodes of GPUs."""
    return {"tpu": _absent_tpus, "gpu": absent_gpus}[topology.chip.platform](topology, slices)


def _absent_tpus(topology: Topology, slices: int) -> list[jax.Device]:
    require("libtpu", "Compiling for a TPU (on x86-64 Linux)", extra="tpu")
    # libtpu would otherwise ask a cloud metadata server which machine this is.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5p-8")
    # Its lock guards chips, and this process opens none.
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")
    jax.config.update("jax_platforms", "cpu")

    chip = topology.chip
    is_one_chip = max(topology.shape) == 1
    # Only a slice of whole cubes, or a full side of a flat pod, closes into a ring.
    rings = [side == 16 if chip.torus_axes == 2 else min(topology.shape) >= 4 for side in topology.shape]
    try:
        return topologies.get_topology_desc(
            platform="tpu",
            topology_name=f"{chip.name.replace('v5p', 'v5')}:{'x'.join(map(str, topology.shape))}",
            chip_config_name="megacore" if chip.name == "v5p" else "default",
            chips_per_host_bounds=(1, 1, 1) if is_one_chip else (2, 2, 1),
            num_slices=slices,
            wrap=(*rings, False)[:3],
        ).devices
    except RuntimeError as error:
        raise RunError(f"The TPU compiler did not start: {error}") from error

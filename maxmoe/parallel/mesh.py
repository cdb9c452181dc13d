"""Turns the ici_* and dcn_* sizes into a mesh of devices."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from maxmoe.config.sections.step import MeshConfig, size_key
from maxmoe.io.errors import InputError
from maxmoe.parallel.target import Target


def resolve_sizes(config: MeshConfig, network: str, total: int) -> list[int]:
    """Gives the size of each of `mesh_axes` on "ici" or "dcn", with -1 filled in to multiply to `total`."""
    asked = config.sizes(network)
    fixed = math.prod(size for size in asked.values() if size != -1)
    sizes = [total // fixed if asked[axis] == -1 else asked[axis] for axis in config.mesh_axes]
    if math.prod(sizes) != total:
        keys = ", ".join(f"{size_key(network, axis)}={size}" for axis, size in asked.items() if size != 1)
        what = "devices in a slice" if network == "ici" else "slices"
        hint = " To simulate more, set cpu_devices." if total == 1 else ""
        raise InputError(
            f"The sizes of mesh_axes [{', '.join(config.mesh_axes)}] must multiply to the number of {what}, {total}. "
            f"That fails with {keys or f'every {network} size at 1'}.{hint}"
        )
    return sizes


def count_slices(config: MeshConfig, devices: Sequence[jax.Device]) -> int:
    """Counts the slices of TPUs, or the nodes of GPUs, that these devices are in."""
    if Target.of(devices[0]).is_host:
        return simulated_slices(config, len(devices))
    return len(set(map(_slice_of, devices)))


def simulated_slices(config: MeshConfig, devices: int) -> int:
    """Counts the slices that CPU devices simulate, which are as many as the dcn sizes ask for."""
    return math.gcd(devices, math.prod(size for size in config.sizes("dcn").values() if size != -1))


def _slice_of(device: jax.Device) -> int:
    return getattr(device, "slice_index", 0)


def build_mesh(config: MeshConfig, devices: Sequence[jax.Device], slices: int | None = None) -> Mesh:
    """Arranges devices as the config's mesh.

    A node of GPUs counts as a slice. `slices` is for devices that come slice by slice, and do not say in which.
    """
    target = Target.of(devices[0])
    slices = slices or count_slices(config, devices)
    dcn, ici = resolve_sizes(config, "dcn", slices), resolve_sizes(config, "ici", len(devices) // slices)
    if target.is_host or not target.chip.torus_axes:  # Within a slice, every device is as near as any other.
        slice_major = np.array(devices if target.is_host else sorted(devices, key=_slice_of)).reshape(*dcn, *ici)
        interleaved = [axis + offset for axis in range(len(ici)) for offset in (0, len(ici))]
        return Mesh(slice_major.transpose(interleaved).reshape(np.multiply(dcn, ici)), config.mesh_axes)
    split = config.allow_split_physical_axes
    try:
        if slices > 1:
            grid = mesh_utils.create_hybrid_device_mesh(ici, dcn, devices, allow_split_physical_axes=split)
        else:
            grid = mesh_utils.create_device_mesh(ici, devices, allow_split_physical_axes=split)
    except NotImplementedError:
        raise InputError(
            f"The ici sizes {dict(zip(config.mesh_axes, ici, strict=True))} do not follow the axes of this TPU's "
            "torus. Choose others, or set allow_split_physical_axes=true."
        ) from None
    return Mesh(grid, config.mesh_axes)

"""Turns the ici_* and dcn_* sizes into a mesh of devices."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from maxmoe.config.sections.step import MeshConfig, size_key
from maxmoe.errors import InputError


def resolve_sizes(config: MeshConfig, network: str, total: int) -> list[int]:
    """The size of each of `mesh_axes` on "ici" or "dcn", with -1 filled in so that they multiply to `total`."""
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


def simulated_slices(config: MeshConfig, devices: int) -> int:
    """A CPU has no slices, so it plays as many as the sizes ask for."""
    return math.gcd(devices, math.prod(size for size in config.sizes("dcn").values() if size != -1))


def build_mesh(config: MeshConfig, devices: Sequence[jax.Device]) -> Mesh:
    is_simulated = devices[0].platform == "cpu"
    if is_simulated:
        slices = simulated_slices(config, len(devices))
    else:
        slices = len({getattr(device, "slice_index", 0) for device in devices})
    dcn, ici = resolve_sizes(config, "dcn", slices), resolve_sizes(config, "ici", len(devices) // slices)
    if is_simulated:
        slice_major = np.array(devices).reshape(*dcn, *ici)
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

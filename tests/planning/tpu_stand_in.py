"""Lowers a train step for a TPU, down to Mosaic's IR, with CPU devices in the chips' place and no libtpu."""

import functools

import jax
from jax._src import tpu_info

from maxmoe.commands import train_compile
from maxmoe.parallel.mesh import build_mesh
from maxmoe.parallel.target import Target
from maxmoe.training.state import shardings

VERSIONS = {"tpu7x": ("TPU_7X", 1), "v5p": ("TPU_V5P", 2), "v6e": ("TPU_V6E", 1), "v5e": ("TPU_V5E", 1)}


def play(patch, chip):
    """Makes every device pass for this chip, with maxmoe and with Pallas."""
    version, cores = VERSIONS[chip.name]
    info = functools.partial(tpu_info.get_tpu_info_for_chip, tpu_info.ChipVersion[version], cores)
    patch.setitem(tpu_info.registry, "cpu", info)
    patch.setattr(Target, "of", lambda _: Target.of_chip(chip))
    tpu_info.get_tpu_info.cache_clear()


def stand_in(patch):
    """Makes `steps_for_topology` work without the TPU compiler."""
    of_device, asked = Target.of, []

    def absent_devices(topology, slices):
        asked.append(topology.chip)
        return jax.devices()[: topology.devices * slices]

    def mesh_of_chips(*arguments):
        patch.setattr(Target, "of", of_device)  # CPU devices lie on no torus.
        mesh = build_mesh(*arguments)
        play(patch, asked[-1])
        return mesh

    patch.setattr(train_compile, "absent_devices", absent_devices)
    patch.setattr(train_compile, "build_mesh", mesh_of_chips)
    patch.setenv("LIBTPU_INIT_ARGS", "")  # So that a recipe's flags are taken back afterwards.


def lowered_text(steps):
    step = jax.jit(
        steps.train_step, donate_argnums=0, out_shardings=(shardings(steps.state), steps.layout.sharding(()))
    )
    return step.trace(steps.state, steps.batch).lower(lowering_platforms=("tpu",)).as_text()

"""Divides a job's devices between the trainer and a sampler, and lays out the sampler's."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax

from maxmoe.config.groups.generation import EpisodeSettings
from maxmoe.config.sections.episodes import RolloutConfig
from maxmoe.io.errors import InputError


class Roles(NamedTuple):
    """The devices of the train step, and those that only sample. The latter are none if the two share all devices."""

    training: list[jax.Device]
    sampling: list[jax.Device]

    @property
    def are_on_different_hosts(self) -> bool:
        return bool(self.sampling) and not _hosts_of(self.training) & _hosts_of(self.sampling)

    @property
    def trains_here(self) -> bool:
        return jax.process_index() in _hosts_of(self.training)

    @property
    def group(self) -> list[jax.Device]:
        """The devices of the hosts that do the same work as this one."""
        return self.training if self.trains_here else self.sampling


def _hosts_of(devices: Sequence[jax.Device]) -> set[int]:
    return {device.process_index for device in devices}


def count_sampling(fraction: float, devices: int, units: int = 1, unit_name: str = "") -> int:
    """Counts the devices that only sample. Of several `units`, such as hosts, it takes whole ones."""
    if fraction == 1:
        return 0
    total, name = (units, unit_name) if units > 1 else (devices, "devices")
    taken = round(fraction * total)
    if not 0 < taken < total or not math.isclose(taken, fraction * total, abs_tol=0.05):
        hint = " To simulate more, set cpu_devices." if total == 1 else ""
        raise InputError(
            f"sampler_devices_fraction={fraction:g} must give the sampler and the trainer each a whole number of the "
            f"job's {name}, of which there are {total}.{hint}"
        )
    return taken * devices // total


def split_devices(fraction: float, devices: Sequence[jax.Device], hosts: int = 0) -> Roles:
    """Gives the last devices to the sampler, so that the first host trains. `hosts` is for absent devices."""
    taken = count_sampling(fraction, len(devices), hosts or len(_hosts_of(devices)), "hosts")
    if not taken:
        return Roles(list(devices), [])
    by_host = sorted(devices, key=lambda device: device.process_index)
    return Roles(by_host[:-taken], by_host[-taken:])


def sampler_sizes(settings: RolloutConfig, devices: int, of_trainer: Mapping[str, int]) -> dict[str, int]:
    """Gives the sampler's sizes along `expert` and `tensor`. The trainer's serve unless a key names any."""
    data = settings.rollout_data_parallelism
    expert = settings.rollout_expert_parallelism
    tensor = settings.rollout_tensor_parallelism
    if data == expert == tensor == -1:
        expert = of_trainer["expert"]
        tensor = of_trainer["tensor"]
    else:
        expert = max(expert, 1)
        tensor = max(tensor, 1) if data == -1 else tensor
    left = max(devices // math.prod(size for size in (data, expert, tensor) if size != -1), 1)
    expert, tensor = (left if size == -1 else size for size in (expert, tensor))
    if devices % (expert * tensor) or data not in (-1, devices // (expert * tensor)):
        copies = f" x rollout_data_parallelism={data} must equal" if data != -1 else " must divide"
        raise InputError(
            f"rollout_expert_parallelism={expert} x rollout_tensor_parallelism={tensor}{copies} the sampler's "
            f"{devices} devices. If you set none of these keys, the trainer's ici sizes serve."
        )
    return {"expert": expert, "tensor": tensor}


def describe_sampler(config: EpisodeSettings, own_devices: int) -> dict[str, str]:
    """Returns the summary's line on a sampler that has devices of its own or runs ahead, and otherwise nothing."""
    ahead = config.sampler_lag
    place = "on the trainer's devices"
    if own_devices:
        sizes = sampler_sizes(config.rollouts, own_devices, config.mesh.sizes("ici"))
        sizes = {"data": own_devices // math.prod(sizes.values())} | sizes
        place = (
            f"on {own_devices} devices of its own, as {' x '.join(f'{axis} {size}' for axis, size in sizes.items())}"
        )
    pace = f"up to {ahead} updates behind" if ahead else "taking turns with the trainer"
    return {"sampler": f"{place}, {pace}"} if own_devices or ahead else {}

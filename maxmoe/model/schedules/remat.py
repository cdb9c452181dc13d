"""Rematerialization: what a layer keeps for its backward pass, on the device or the host, and what it recomputes."""

from collections.abc import Callable
from typing import Any

import jax

from maxmoe.config.sections.step import MemoryConfig
from maxmoe.model.layers.moe.router import ROUTING


def rematerialized(
    layer: Callable[..., Any], config: MemoryConfig, in_loop: bool, **other_places: str
) -> Callable[..., Any]:
    """Wraps a layer in the remat policy. `other_places` overrides the placement of tensors by name."""
    if config.remat_policy == "none":
        return layer
    places = config.placements | {ROUTING: "device"} | other_places
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[name for name, place in places.items() if place == "device"],
        names_which_can_be_offloaded=[name for name, place in places.items() if place == "offload"],
        offload_src="device",
        offload_dst="pinned_host",
    )
    # A loop already keeps the compiler from merging the recomputation with the first pass.
    return jax.checkpoint(layer, policy=policy, prevent_cse=not in_loop)

"""What a layer keeps for its backward pass, and what it computes again."""

from collections.abc import Callable
from typing import Any

import jax

from maxmoe.config.sections import REMAT_TENSORS, MemoryConfig
from maxmoe.layers.moe.router import ROUTING


def kept_tensors(config: MemoryConfig) -> list[str]:
    if config.remat_policy == "custom":
        return [name for name in REMAT_TENSORS if getattr(config, name) == "device"]
    return [name for name in REMAT_TENSORS if name != "context"] if config.remat_policy == "minimal" else []


def rematerialized(layer: Callable[..., Any], config: MemoryConfig, in_loop: bool) -> Callable[..., Any]:
    if config.remat_policy == "none":
        return layer
    policy = jax.checkpoint_policies.save_only_these_names(ROUTING, *kept_tensors(config))
    # A loop already keeps the compiler from merging the recomputation with the first pass.
    return jax.checkpoint(layer, policy=policy, prevent_cse=not in_loop)

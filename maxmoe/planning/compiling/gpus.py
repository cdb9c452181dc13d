"""Stand-ins for nodes of GPUs. XLA's CUDA plugin compiles for a description of a card, and needs no driver."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from unittest import mock

import jax
from jax.experimental import topologies
from jax.extend import backend

from maxmoe.io.errors import InputError, RunError, first_line
from maxmoe.parallel.hardware import KIB, MIB, Chip, Topology
from maxmoe.parallel.target import Target

# The limits that are not taken from the chip are alike on all cards since Ampere, or serve only XLA's cost model.
_DESCRIPTION = """
platform_name: "CUDA"
device_description_str: "{chip.device_kind}"
dnn_version_info {{ major: 9 minor: 29 }}
runtime_version {{ major: 13 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
  core_count: {chip.multiprocessors}
  shared_memory_per_block_optin: {chip.shared_memory_bytes}
  shared_memory_per_core: {shared_memory_per_core}
  device_memory_size: {chip.hbm_bytes}
  memory_bandwidth: {chip.hbm_bandwidth:.0f}
  threads_per_core_limit: {threads_per_core}
  max_blocks_per_multiprocessor: {blocks_per_core}
  shared_memory_per_block: 49152
  l2_cache_size: {cache}
  threads_per_block_limit: 1024
  threads_per_warp: 32
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
  fpus_per_core: 128
  clock_rate_ghz: 1.98
}}
"""


def describe_card(chip: Chip) -> str:
    """Gives XLA's GpuTargetConfigProto for a card, in text form."""
    major, minor = chip.compute_capability
    is_ada = (major, minor) == (8, 9)
    return _DESCRIPTION.format(
        chip=chip,
        major=major,
        minor=minor,
        # Hopper's and Blackwell's own matrix instructions are among these.
        features="feature_extension: ACCELERATED_FEATURES" if major >= 9 else "",
        shared_memory_per_core=chip.shared_memory_bytes + KIB,  # CUDA keeps that much for itself.
        threads_per_core=1536 if is_ada else 2048,
        blocks_per_core=24 if is_ada else 32,
        cache=50 * MIB,
    )


def has_compiler() -> bool:
    """Says whether JAX's CUDA plugin is installed."""
    names = ("jax_cuda13_plugin", "jax_cuda12_plugin")
    return any(importlib.util.find_spec(name) for name in names)


def absent_gpus(topology: Topology, nodes: int) -> list[jax.Device]:
    """Gives the cards of so many nodes, node by node."""
    if not has_compiler():
        raise InputError(
            "Compiling for a GPU needs JAX's CUDA plugin, on Linux, and no card. "
            "In maxmoe's folder, run pip install '.[cuda]'."
        )
    jax.config.update("jax_platforms", "cpu")
    # The plugin registers its compiler when JAX starts, and would log a traceback for each library that running needs.
    os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
    # Its warnings are about the card's absence. JAX has set the level to 1 by now, unless the user chose another.
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "1":
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
    jax.devices()
    try:
        return topologies.get_topology_desc(
            platform="cuda", target_config=describe_card(topology.chip), topology=f"{nodes}x1x{topology.devices}"
        ).devices
    except (RuntimeError, NotImplementedError) as error:
        raise RunError(f"The GPU compiler did not start: {first_line(error)}") from error


@contextlib.contextmanager
def tracing_for(card: jax.Device) -> Iterator[None]:
    """Makes kernels that are traced within it see this card.

    Mosaic GPU and tokamax ask JAX's default device which instructions they may use, and take a CPU for an H100. An
    absent card holds no arrays, and so cannot really be made the default.
    """
    answering = mock.patch.object(backend, "get_default_device", lambda: card)
    with answering if Target.of(card).compute_capability else contextlib.nullcontext():
        yield

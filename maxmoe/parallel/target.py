"""The hardware that a program is for, which need not be the host that compiles it.

Code outside this module and the kernels' selection asks a target what it can do, and never which platform it is.
"""

import importlib.metadata
import os
import re
from typing import NamedTuple

import jax

from maxmoe.io.errors import InputError
from maxmoe.parallel.hardware import CHIPS, Chip, chip_of_kind

# The share of a GPU's memory that XLA takes for a command. JAX's default of 0.75 would waste 12 GB of an H100.
# The rest is for CUDA's context and NCCL's buffers.
GPU_POOL_FRACTION = 0.9
POOL_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")  # JAX refuses to have both.


def gpu_pool_fraction() -> float:
    """Gives the share of a GPU's memory that a command started from this environment gets."""
    for name in filter(os.environ.get, POOL_VARIABLES):
        if not re.fullmatch(r"\d+\.?\d*|\.\d+", text := os.environ[name]) or not float(text):
            raise InputError(f"{name}={text} must be a share of a GPU's memory, such as 0.95.")
        return float(text)
    return GPU_POOL_FRACTION


class Target(NamedTuple):
    """A kind of device, and what it can do."""

    platform: str
    device_kind: str
    # As a GPU reports them, so that cards outside the table get the right kernels too.
    compute_capability: tuple[int, ...] = ()
    multiprocessors: int = 0

    @classmethod
    def of(cls, device: jax.Device) -> "Target":
        if chip := chip_of_kind(device.device_kind):
            return cls.of_chip(chip)._replace(device_kind=device.device_kind)
        capability = re.fullmatch(r"(\d+)\.(\d+)", getattr(device, "compute_capability", ""))
        if not capability:
            return cls(device.platform, device.device_kind)
        return cls(device.platform, device.device_kind, tuple(map(int, capability.groups())), device.core_count)

    @classmethod
    def of_chip(cls, chip: Chip) -> "Target":
        capability = chip.compute_capability if chip.multiprocessors else ()
        return cls(chip.platform, chip.device_kind, capability, chip.multiprocessors)

    @classmethod
    def local(cls) -> "Target":
        """Describes the devices that this process computes on. It starts JAX's back end."""
        return cls.of(jax.local_devices()[0])

    @property
    def known_chip(self) -> Chip | None:
        """The table's row, for figures that must be this very chip's, such as its peak rate."""
        return chip_of_kind(self.device_kind)

    @property
    def chip(self) -> Chip:
        """The limits that kernels keep to. A chip that is not in the table gets the smallest of its generation."""
        if self.known_chip:
            return self.known_chip
        if self.platform == "tpu":
            return CHIPS["v5p"]._replace(vmem_bytes=CHIPS["v5p"].default_scoped_vmem_bytes)
        if self.platform == "gpu":
            relative = CHIPS[{"wgmma": "h100-80gb", "tcgen05": "b200"}.get(self.matrix_instruction, "l4")]
            has_fp8 = self.compute_capability >= (8, 9)
            return relative if has_fp8 else relative._replace(eight_bit_flops=CHIPS["a100-40gb"].eight_bit_flops)
        return CHIPS["tpu7x"]  # Which the interpreter of TPU kernels plays on a CPU.

    @property
    def is_host(self) -> bool:
        """Whether the devices are the host's own CPU.

        They then share its memory, have no network of their own, and run independent programs at the same time.
        """
        return self.platform == "cpu"

    @property
    def memory_bytes(self) -> int | None:
        """What one device has for a program, if that is known. On a GPU that is only XLA's share of the card."""
        if not self.known_chip:
            return None
        return int(self.known_chip.hbm_bytes * (min(gpu_pool_fraction(), 1) if self.platform == "gpu" else 1))

    @property
    def lanes(self) -> int:
        """In memory, an array's last axis is padded to a multiple of this."""
        return 128 if self.platform == "tpu" else 1

    @property
    def has_ragged_all_to_all(self) -> bool:
        return not self.is_host

    @property
    def fuses_concatenations_alone(self) -> bool:
        """Whether its compiler gives a fusion that reads a concatenation only one result."""
        return self.platform == "gpu"

    @property
    def uses_libtpu(self) -> bool:
        """Whether libtpu compiles for it, and so reads `libtpu_flags` and refuses a program that does not fit."""
        return self.platform == "tpu"

    @property
    def compiler_version(self) -> str | None:
        """The version of a compiler that is released apart from JAX."""
        return importlib.metadata.version("libtpu") if self.uses_libtpu else None

    @property
    def matrix_instruction(self) -> str:
        """How a GPU multiplies: "tcgen05" on Blackwell, "wgmma" on Hopper, and "mma" on other cards since Ampere.

        It is empty on anything else. Blackwell's desktop cards, of compute capability 12, have only "mma".
        """
        if self.compute_capability < (8, 0):
            return ""
        return {9: "wgmma", 10: "tcgen05"}.get(self.compute_capability[0], "mma")

    @property
    def scoped_vmem_bytes(self) -> int:
        flags = re.findall(r"--xla_tpu_scoped_vmem_limit_kib=(\d+)", os.environ.get("LIBTPU_INIT_ARGS", ""))
        return min(int(flags[-1]) << 10, self.chip.vmem_bytes) if flags else self.chip.default_scoped_vmem_bytes


HOST = Target("cpu", "cpu")

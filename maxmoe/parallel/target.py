"""The hardware that a program is for, which need not be the host that compiles it."""

import os
import re
from typing import NamedTuple

import jax

from maxmoe.parallel.hardware import CHIPS, Chip, chip_of_kind


class Target(NamedTuple):
    platform: str
    device_kind: str

    @classmethod
    def of(cls, device: jax.Device) -> "Target":
        return cls(device.platform, device.device_kind)

    @property
    def chip(self) -> Chip:
        """The interpreter plays a tpu7x. A TPU that is not in the table gets the smallest limits that are."""
        if self.platform != "tpu":
            return CHIPS["tpu7x"]
        return chip_of_kind(self.device_kind) or CHIPS["v5p"]._replace(
            vmem_bytes=CHIPS["v5p"].default_scoped_vmem_bytes
        )

    @property
    def scoped_vmem_bytes(self) -> int:
        flags = re.findall(r"--xla_tpu_scoped_vmem_limit_kib=(\d+)", os.environ.get("LIBTPU_INIT_ARGS", ""))
        return min(int(flags[-1]) << 10, self.chip.vmem_bytes) if flags else self.chip.default_scoped_vmem_bytes

"""Chooses the grouped matmul's back end, from the hardware that will run the program."""

import functools
import importlib
import logging
from dataclasses import dataclass
from typing import Any, NamedTuple

from maxmoe.config.sections.step import KernelConfig, TileConfig
from maxmoe.config.tables.gmm_backends import BACKENDS, unsupported
from maxmoe.io.errors import require
from maxmoe.kernels.choice import REFERENCE, KernelChoice, hardware_refusal
from maxmoe.kernels.gmm.backend import Backend, Product, Tunable
from maxmoe.kernels.gmm.dense import DenseBackend
from maxmoe.kernels.gmm.fusion import Fusing
from maxmoe.kernels.gmm.request import Request
from maxmoe.kernels.gmm.tiles import TileKeys
from maxmoe.parallel.target import Target

logger = logging.getLogger(__name__)

_BACKENDS_OF = {"cpu": ("cpu", "xla"), "gpu": ("mosaic_gpu", "triton", "xla"), "tpu": ("megablox", "xla")}
_TAKE_BLOCK_SCALES = ("megablox", "mosaic_gpu", "triton")
# What the kernel check has timed in this process, by (target, back end, projection).
_FASTEST_TILINGS: dict[tuple[Target, str, str], dict[Product, Any]] = {}


class Backends(NamedTuple):
    """The back end for each of a model's kinds of product. The experts' two differ only in their tiles."""

    wi: Backend
    wo: Backend
    dense: Backend
    head: Backend  # For the logits, which are never quantized.
    fused: Fusing | None = None  # The experts' own, if they are to fold their passes into its products.


def choose_backends(
    config: KernelConfig, tiles: TileConfig, quantization: str, target: Target, dtype: str = "bfloat16"
) -> Backends:
    """Chooses the back ends of a model. `dtype` is the type of the rows before any quantization."""
    choice = MatmulChoice(target, config, tiles, quantization, dtype)
    name = choice.usable()[0]
    wi = choice.build(name, "wi")
    wo = choice.build(name, "wo")
    _warn_if_8_bits_are_slow(name, quantization, target)
    head = wi if name == "cpu" else DenseBackend()  # The C++ kernel also beats XLA:CPU at dense products.
    takes_scales = quantization == "fp8_block" and name in _TAKE_BLOCK_SCALES  # XLA has no product that takes them.
    dense = build_backend(Request(name, target, None, config)) if takes_scales else head
    fusion = FusionChoice(target, choice)
    return Backends(wi, wo, dense, head, None if fusion.usable()[0] == REFERENCE else fusion.build())


@dataclass(frozen=True)
class MatmulChoice(KernelChoice):
    """The choice of a grouped matmul's back end, by the names of `gmm_backend`."""

    kind = "grouped matmul"
    config: KernelConfig
    tiles: TileConfig
    quantization: str
    dtype: str

    def candidates(self) -> tuple[str, ...]:
        return _BACKENDS_OF[self.target.platform]

    def refusal(self, name: str) -> str:
        if reason := unsupported(name, self.quantization, self.target.platform, self.target.chip.name):
            return reason
        if name == "mosaic_gpu" and self.dtype == "float32" and not self.quantization:
            return "takes no float32, which the tensor cores would round."
        if name == "mosaic_gpu" and self.target.matrix_instruction not in ("wgmma", "tcgen05"):
            return "needs a Hopper or Blackwell card."
        return hardware_refusal(name, self.target)

    def requested(self) -> str:
        """Names the back end that `gmm_backend` or MaxText's booleans ask for."""
        name = self.config.accelerator_backend
        if self.config.gmm_backend != "auto":
            return name
        if self.target.is_host:
            if self.config.use_tokamax_gmm:
                logger.info("On a CPU the C++ kernel stands in for %s, with the same numerics.", name)
            return ""
        if name == REFERENCE:
            logger.warning("Using the slower xla grouped matmul, since megablox and use_tokamax_gmm are both false.")
        return "" if name == "megablox" else name

    def build(self, name: str, projection: str) -> Backend:
        """Gives the back end for the projection "wi" or "wo", with the tilings that the kernel check found fastest."""
        backend = build_backend(Request(name, self.target, TileKeys(self.tiles, projection), self.config))
        tilings = _FASTEST_TILINGS.get((self.target, name, projection))
        return backend.with_tilings(tilings) if tilings and isinstance(backend, Tunable) else backend

    def keep_tilings(self, name: str, projection: str, tilings: dict[Product, Any]) -> None:
        _FASTEST_TILINGS[self.target, name, projection] = tilings


@dataclass(frozen=True)
class FusionChoice(KernelChoice):
    """The choice between experts that are fused in the chosen back end, and XLA's passes between plain products."""

    kind = "gather and activation"
    matmul: MatmulChoice

    def candidates(self) -> tuple[str, ...]:
        return ("fused", REFERENCE)

    def refusal(self, name: str) -> str:
        return ""

    def usable(self) -> list[str]:
        return super().usable() if self.matmul.config.fuse_experts and self.build() else [REFERENCE]

    def build(self) -> Fusing | None:
        backend = self.matmul.build(self.matmul.usable()[0], "wi")
        return backend if isinstance(backend, Fusing) else None


@functools.cache  # So that it logs once.
def _warn_if_8_bits_are_slow(name: str, quantization: str, target: Target) -> None:
    if quantization == "fp8_block" and name not in _TAKE_BLOCK_SCALES:
        logger.warning("fp8_block is exact but slower here: %s applies block scales by multiplying in float32.", name)
    elif quantization and (name, target.platform) == ("tokamax", "gpu"):
        logger.warning("tokamax's GPU kernels take the experts' 8-bit operands as bfloat16, and run at its rate.")
    elif quantization and not target.is_host and quantization.split("_")[0] not in target.chip.eight_bit_flops:
        chip = target.known_chip.name if target.known_chip else target.device_kind
        logger.warning("A %s has no units for %s, so its products run at bfloat16's rate.", chip, quantization)
    elif (name, quantization) == ("triton", "fp8_full"):
        logger.warning("triton runs the backward products of fp8_full at bfloat16's rate. Those of fp8 are not slowed.")


@functools.cache
def build_backend(request: Request) -> Backend:
    """Imports and builds a back end. Pallas and tokamax take seconds to load."""
    support = BACKENDS[request.name]
    if support.library:
        extra = "cuda" if request.target.platform == "gpu" else "tpu"
        require(support.library, f"The {request.name} grouped matmul", extra)
    return importlib.import_module(f"maxmoe.kernels.gmm.{support.module}").build(request)

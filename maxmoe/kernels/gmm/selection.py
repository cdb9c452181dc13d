"""Chooses the back end, once, from the hardware that will run the program."""

import functools
import importlib.util
import logging
from typing import NamedTuple

from maxmoe.config.sections.step import KernelConfig, TileConfig
from maxmoe.config.support import BACKENDS, accelerator_backend, unsupported
from maxmoe.errors import InputError, require
from maxmoe.kernels.gmm.backend import Backend
from maxmoe.kernels.gmm.dense import DenseBackend
from maxmoe.kernels.gmm.request import Request
from maxmoe.kernels.gmm.tiles import TileKeys
from maxmoe.kernels.native import library
from maxmoe.parallel.target import Target

logger = logging.getLogger(__name__)


class Backends(NamedTuple):
    """The experts' two projections differ only in their tiles."""

    wi: Backend
    wo: Backend
    dense: Backend
    head: Backend  # For the logits, which are never quantized.


@functools.cache
def choose_backends(config: KernelConfig, tiles: TileConfig, quantization: str, target: Target) -> Backends:
    name = config.gmm_backend if config.gmm_backend != "auto" else _automatic(config, quantization, target)
    if reason := unsupported(name, quantization, target.platform, target.chip.name):
        raise InputError(f"The {name} grouped matmul {reason}")
    wi, wo = (_build(Request(name, target, TileKeys(tiles, projection), config)) for projection in ("wi", "wo"))
    if quantization == "fp8_block" and name != "megablox":
        logger.warning("fp8_block is exact but slower here: %s applies block scales by multiplying in float32.", name)
    elif quantization and (name, target.platform) == ("tokamax", "gpu"):
        logger.warning("tokamax's GPU kernels take the experts' 8-bit operands as bfloat16, and run at its rate.")
    elif quantization and target.platform == "tpu" and quantization.split("_")[0] not in target.chip.eight_bit_flops:
        logger.warning(
            "A %s has no units for %s, so its products run at bfloat16's rate.", target.chip.name, quantization
        )

    head = wi if name == "cpu" else DenseBackend()  # The C++ kernel also beats XLA:CPU at dense products.
    if (name, quantization) == ("megablox", "fp8_block"):  # XLA has no product that takes block scales.
        from maxmoe.kernels.gmm.megablox import MegabloxBackend

        return Backends(wi, wo, MegabloxBackend(target), head)
    return Backends(wi, wo, head, head)


def _automatic(config: KernelConfig, quantization: str, target: Target) -> str:
    name = accelerator_backend(config)
    if target.platform == "cpu":
        native = library.load()
        if isinstance(native, library.Library):
            if config.use_tokamax_gmm:
                logger.info("On a CPU the C++ kernel stands in for %s, with the same numerics.", name)
            return "cpu"
        reason = f"the CPU kernel cannot be built: {native}"
    elif name == "xla":
        reason = "megablox and use_tokamax_gmm are both false"
    elif target.platform == "tpu" or name != "megablox":
        return name
    elif importlib.util.find_spec("tokamax") is None:
        reason = "tokamax, which has the GPU kernels, is not installed"
    elif lack := unsupported("tokamax", quantization, "gpu"):
        reason = f"tokamax {lack.partition('.')[0]}"
    else:
        return "tokamax"
    logger.warning("Using the slower xla grouped matmul, since %s.", reason)
    return "xla"


def _build(request: Request) -> Backend:
    """Back ends are imported here, since Pallas and tokamax take seconds to load."""
    support = BACKENDS[request.name]
    if support.library:
        extra = "cuda" if request.target.platform == "gpu" else "tpu"
        require(support.library, f"The {request.name} grouped matmul", extra)
    return importlib.import_module(f"maxmoe.kernels.gmm.{support.module}").build(request)

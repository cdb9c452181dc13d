"""Chooses the attention kernel, from the platform that will run the program."""

import importlib.util
import logging

from maxmoe.config.sections.step import SplashConfig
from maxmoe.errors import require
from maxmoe.kernels.attention.cpu import CpuAttention
from maxmoe.kernels.attention.kernel import AttentionKernel
from maxmoe.kernels.attention.xla import XlaAttention
from maxmoe.kernels.native import library

logger = logging.getLogger(__name__)

_QUERY_BLOCK = 256


def choose_attention(
    name: str, splash: SplashConfig, soft_cap: float, platform: str, has_sinks: bool = False
) -> AttentionKernel:
    """Accelerator kernels are imported here, since Pallas takes a second to load."""
    if name == "dot_product":
        return XlaAttention(soft_cap)
    if platform == "tpu":
        from maxmoe.kernels.attention.splash import SplashAttention

        if splash.use_tokamax_splash:
            require("tokamax", "use_tokamax_splash", extra="tpu")
        return SplashAttention(splash, soft_cap)
    if platform == "gpu" and has_sinks:
        reason = "tokamax's GPU kernels take no attention sinks"
    elif platform == "gpu":
        if name == "flash":
            require("tokamax", "attention=flash on a GPU", extra="cuda")
        if importlib.util.find_spec("tokamax"):
            from maxmoe.kernels.attention.gpu import GpuAttention

            return GpuAttention(soft_cap)
        reason = "tokamax, which has the GPU kernels, is not installed"
    elif isinstance(native := library.load(), library.Library):
        return CpuAttention(native, soft_cap)
    else:
        reason = f"the CPU kernel cannot be built: {native}"
    logger.warning("Using the slower xla attention, since %s.", reason)
    return XlaAttention(soft_cap, _QUERY_BLOCK)

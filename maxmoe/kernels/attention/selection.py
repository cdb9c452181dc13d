"""Chooses the attention kernel, from the platform that will run the program."""

import logging

from maxmoe.kernels.attention.cpu import CpuAttention
from maxmoe.kernels.attention.kernel import AttentionKernel
from maxmoe.kernels.attention.xla import XlaAttention
from maxmoe.kernels.native import library

logger = logging.getLogger(__name__)

_QUERY_BLOCK = 256


def choose_attention(name: str, soft_cap: float, platform: str) -> AttentionKernel:
    if name == "dot_product":
        return XlaAttention(soft_cap)
    if platform != "cpu":
        reason = f"there is no fused kernel for a {platform.upper()} yet"
    elif isinstance(native := library.load(), library.Library):
        return CpuAttention(native, soft_cap)
    else:
        reason = f"the CPU kernel cannot be built: {native}"
    logger.warning("Using the slower xla attention, since %s.", reason)
    return XlaAttention(soft_cap, _QUERY_BLOCK)

"""Chooses the back end, from the platform that will run the program."""

import functools
import logging

from maxmoe.errors import InputError
from maxmoe.kernels.gmm.backend import Backend
from maxmoe.kernels.gmm.cpu import CpuBackend
from maxmoe.kernels.gmm.dense import DenseBackend
from maxmoe.kernels.gmm.xla import XlaBackend
from maxmoe.kernels.native import library

logger = logging.getLogger(__name__)


@functools.cache
def choose_backend(name: str, platform: str) -> Backend:
    if name == "xla":
        return XlaBackend()
    if platform != "cpu":
        if name == "cpu":
            raise InputError(f"gmm_backend=cpu cannot run on a {platform.upper()}.")
        logger.warning("Using the xla grouped matmul: there is no tuned kernel for a %s yet.", platform.upper())
        return XlaBackend()
    native = library.load()
    if isinstance(native, library.Library):
        return CpuBackend(native)
    if name == "cpu":
        raise InputError(f"gmm_backend=cpu cannot be built: {native}.")
    logger.warning("Using the slower xla grouped matmul, since the CPU kernel cannot be built: %s.", native)
    return XlaBackend()


def dense_backend_beside(grouped: Backend) -> Backend:
    """The C++ kernel also beats XLA:CPU at dense products, which elsewhere are XLA's to fuse."""
    return grouped if isinstance(grouped, CpuBackend) else DenseBackend()

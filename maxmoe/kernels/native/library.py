"""Loads a build of the C++ kernels, and calls them through XLA's FFI."""

import ctypes
import functools
import logging
from dataclasses import dataclass
from typing import Any

import jax

from maxmoe.kernels.native import build
from maxmoe.parallel.collectives import vary_alike

logger = logging.getLogger(__name__)

_HANDLERS = ("grouped_matmul", "packed_matmul", "attention_forward", "attention_backward")


@dataclass(frozen=True)
class Library:
    name: str

    def call(self, handler: str, results: Any, *operands: jax.Array, **attributes: Any) -> Any:
        call = jax.ffi.ffi_call(f"maxmoe_{handler}_{self.name}", results, vmap_method="sequential")
        return jax.tree.map(lambda result: vary_alike(result, *operands)[0], call(*operands, **attributes))


@functools.cache
def load_build(name: str, *flags: str) -> Library:
    path = build.build(list(flags))
    try:
        shared = ctypes.CDLL(str(path))
    except OSError as error:
        raise build.BuildError(f"{error}; remove that file to compile it again") from None
    for handler in _HANDLERS:
        symbol = getattr(shared, f"maxmoe_{handler}")
        jax.ffi.register_ffi_target(f"maxmoe_{handler}_{name}", jax.ffi.pycapsule(symbol), platform="cpu")
    return Library(name)


@functools.cache
def load() -> Library | build.BuildError:
    """The fastest build that this CPU runs and its compiler can make, or why there is none."""
    failures: list[build.BuildError] = []
    for name in build.supported_instruction_sets():
        try:
            library = load_build(name, *build.flags_for(name))
        except build.BuildError as error:
            failures.append(error)
            continue
        if failures:
            logger.warning("Using the slower %s build of the CPU kernels: %s.", name, failures[0])
        return library
    return failures[0]

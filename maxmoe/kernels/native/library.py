"""Loads a build of the C++ kernels, and calls them through XLA's FFI."""

import ctypes
import functools
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from maxmoe.io.errors import RunError
from maxmoe.kernels.native import build
from maxmoe.parallel.collectives import vary_alike

logger = logging.getLogger(__name__)

# The fastest build that each value of --xla_cpu_max_isa allows. Its other values allow all of them.
_FASTEST_UNDER = {"SSE4_2": "portable", "AVX": "portable", "AVX2": "avx2", "AVX512": "avx512"}
_FASTEST_UNDER |= {"AVX512_VNNI": "avx512", "AVX512_BF16": "avx512_bf16"}
_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18  # From Linux's headers for x86-64.


@dataclass(frozen=True)
class Library:
    """One build of the C++ kernels, for one instruction set."""

    name: str
    flags: tuple[str, ...]

    def run(
        self,
        kernel: str,
        results: Any,
        *operands: jax.Array,
        settings: Sequence[float] = (),
        in_place: int = 0,
        part: str = "training",
    ) -> Any:
        """Calls a kernel that call.h lists. The first `in_place` results overwrite their operands."""
        target = _registered(self, part, kernel)
        return _call(target, results, operands, in_place, kernel=kernel, settings=np.array(settings, np.float32))

    def call(self, handler: str, results: Any, *operands: jax.Array, **attributes: Any) -> Any:
        """Calls one of the handlers of sampling.cc."""
        return _call(_registered(self, "sampling", handler), results, operands, 0, **attributes)


def _call(target: str, results: Any, operands: Sequence[jax.Array], in_place: int, **attributes: Any) -> Any:
    aliases = {index: index for index in range(in_place)}
    call = jax.ffi.ffi_call(target, results, vmap_method="sequential", input_output_aliases=aliases)
    return jax.tree.map(lambda result: vary_alike(result, *operands)[0], call(*operands, **attributes))


@functools.cache
def _opened(flags: tuple[str, ...], part: str) -> ctypes.CDLL:
    path = build.build(list(flags), part)
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise build.BuildError(f"{error}; remove that file to compile it again") from None


@functools.cache
def _registered(library: Library, part: str, kernel: str) -> str:
    """Gives a kernel's name in programs and profiles. Its part is compiled when its first kernel is needed."""
    try:
        opened = _opened(library.flags, part)
    except build.BuildError as error:
        raise RunError(f"The CPU's {part} kernels cannot be built: {error}.") from None
    symbol = getattr(opened, f"maxmoe_{kernel if part == 'sampling' else 'training'}")  # The others share a handler.
    target = f"maxmoe_{kernel}_{library.name}"
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(symbol), platform="cpu")
    return target


def _ask_for_amx() -> None:
    """Linux ends a process that touches AMX's registers without having asked for room to save them."""
    numbers = map(ctypes.c_long, (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    if ctypes.CDLL(None, use_errno=True).syscall(*numbers):
        raise build.BuildError(f"Linux does not let this process use AMX ({os.strerror(ctypes.get_errno())})")


def _allowed_builds() -> list[str]:
    """The flag that limits the instructions of XLA's own code limits these kernels too."""
    limits = re.findall(r"--xla_cpu_max_isa=(\w+)", os.environ.get("XLA_FLAGS", ""))
    names = build.supported_instruction_sets()
    if limits and (fastest := _FASTEST_UNDER.get(limits[-1].upper())) in names[1:]:
        logger.info("Using the slower %s build of the CPU kernels, since --xla_cpu_max_isa=%s.", fastest, limits[-1])
        return names[names.index(fastest) :]
    return names


@functools.cache
def load_build(name: str, *flags: str) -> Library:
    if "-mamx-tile" in flags:
        _ask_for_amx()
    _opened(flags, "training")
    return Library(name, flags)


@functools.cache
def load() -> Library | build.BuildError:
    """The fastest build that this CPU runs and its compiler can make, or why there is none."""
    failures: list[build.BuildError] = []
    for name in _allowed_builds():
        try:
            library = load_build(name, *build.flags_for(name))
        except build.BuildError as error:
            failures.append(error)
            continue
        if failures:
            logger.warning("Using the slower %s build of the CPU kernels: %s.", name, failures[0])
        return library
    return failures[0]

"""How every kind of kernel is chosen: the fastest that can run the case, and that has not failed the kernel check."""

import functools
import logging
from dataclasses import dataclass
from typing import ClassVar

from maxmoe.io.errors import InputError
from maxmoe.kernels.native import library
from maxmoe.parallel.target import Target

logger = logging.getLogger(__name__)

# Every kind has a kernel of this name in plain XLA. It runs every case, and is the reference for the others.
REFERENCE = "xla"
# The kernels that failed the check in this process, as (target, kind, name).
_REJECTED: set[tuple[Target, str, str]] = set()


@dataclass(frozen=True)
class KernelChoice:
    """The choice among the kernels of one kind, for one case on one target.

    A subclass adds the fields that describe its case, lists its kernels, and says why one cannot run the case.
    """

    kind: ClassVar[str]  # As messages name it, such as "attention".
    target: Target

    def candidates(self) -> tuple[str, ...]:
        """Names the target's own kernels, the fastest first. The last is `REFERENCE`."""
        raise NotImplementedError

    def refusal(self, name: str) -> str:
        """Says why a kernel cannot run the case, as the rest of a sentence about it. Is empty if the kernel can."""
        raise NotImplementedError

    def requested(self) -> str:
        """Names the kernel that the config asks for, if any. That one is refused if it cannot run the case."""
        return ""

    def usable(self) -> list[str]:
        """Names the kernel to use, and then those that stand in for it if it fails the check."""
        return [name for name in _ranked(self) if (self.target, self.kind, name) not in _REJECTED]

    def reject(self, name: str) -> None:
        """Records that a kernel failed the check. This process then uses it for no case on this target."""
        _REJECTED.add((self.target, self.kind, name))


@functools.cache  # So that each line is logged once.
def _ranked(choice: KernelChoice) -> list[str]:
    requested = choice.requested()
    if requested and (refusal := choice.refusal(requested)):
        raise InputError(f"The {requested} {choice.kind} {refusal}")
    if requested == REFERENCE:
        return [REFERENCE]
    candidates = choice.candidates()
    able = [name for name in candidates if not choice.refusal(name)]
    if requested:
        return list(dict.fromkeys([requested, *able]))
    if faster := candidates[: candidates.index(able[0])]:
        level = logging.WARNING if able[0] == REFERENCE else logging.INFO
        logger.log(
            level, "Using the slower %s %s, since %s %s", able[0], choice.kind, faster[-1], choice.refusal(faster[-1])
        )
    return able


def hardware_refusal(name: str, target: Target) -> str:
    """Says why the target cannot run any kernel that is written in C++ ("cpu") or in Triton."""
    if name == "cpu" and not isinstance(native := library.load(), library.Library):
        return f"cannot be built: {native}."
    if name == "triton" and not target.is_host and not target.matrix_instruction:
        return "needs an NVIDIA card of the A100's generation or later."
    return ""

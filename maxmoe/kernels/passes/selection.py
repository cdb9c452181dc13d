"""Chooses the passes. Those in C++ go only with the C++ grouped matmul."""

from dataclasses import dataclass

from maxmoe.kernels.choice import REFERENCE, KernelChoice, hardware_refusal
from maxmoe.kernels.gmm.backend import Backend
from maxmoe.kernels.native import library
from maxmoe.kernels.passes.cpu import CpuPasses
from maxmoe.kernels.passes.xla import Passes
from maxmoe.parallel.target import HOST


@dataclass(frozen=True)
class PassesChoice(KernelChoice):
    """The choice between the host's C++ passes and XLA's."""

    kind = "passes"

    def candidates(self) -> tuple[str, ...]:
        return ("cpu", REFERENCE)

    def refusal(self, name: str) -> str:
        return hardware_refusal(name, self.target)

    def build(self, name: str) -> Passes:
        return (
            CpuPasses(native) if name == "cpu" and isinstance(native := library.load(), library.Library) else Passes()
        )


def passes_beside(backend: Backend) -> Passes:
    """Gives the passes for a model whose products run on this back end."""
    choice = PassesChoice(HOST)
    return choice.build(choice.usable()[0] if backend.name == "cpu" else REFERENCE)

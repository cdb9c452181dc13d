"""Chooses the kernel of sparse attention, from its sizes and the hardware that will run the program."""

from dataclasses import dataclass

from maxmoe.config.specs.mixers import SparseShape
from maxmoe.kernels.choice import REFERENCE, KernelChoice, hardware_refusal
from maxmoe.kernels.native import library
from maxmoe.kernels.sparse.cpu import CpuSparse
from maxmoe.kernels.sparse.interface import SparseKernel
from maxmoe.kernels.sparse.xla import XlaSparse

# Triton's blocks hold whole entries, and all of the indexer's heads.
_LARGEST_ENTRY = 1024
_LARGEST_INDEX = 128
_HOPPERS_SHARED_MEMORY = 227 << 10


@dataclass(frozen=True)
class SparseChoice(KernelChoice):
    """The choice of a kernel for one shape of sparse attention."""

    kind = "sparse attention"
    shape: SparseShape

    def candidates(self) -> tuple[str, ...]:
        if self.target.platform == "tpu":  # tokamax's kernels have no backward pass, and read only an 8-bit cache.
            return (REFERENCE,)
        return ("cpu" if self.target.is_host else "triton", REFERENCE)

    def refusal(self, name: str) -> str:
        shape = self.shape
        is_large = shape.entry_width > _LARGEST_ENTRY or shape.index_heads > _LARGEST_INDEX
        if name == "triton" and (is_large or shape.index_size > 2 * _LARGEST_INDEX):
            return f"takes entries of up to {_LARGEST_ENTRY}, and {_LARGEST_INDEX} index heads of {2 * _LARGEST_INDEX}."
        return hardware_refusal(name, self.target)

    def chosen(self) -> SparseKernel:
        return self.build(self.usable()[0])

    def build(self, name: str) -> SparseKernel:
        """Builds a kernel by name. Triton's is imported here, since Pallas takes a second to load."""
        if name == "triton":
            from maxmoe.kernels.sparse.triton import TritonSparse

            if self.target.is_host:
                return TritonSparse(_HOPPERS_SHARED_MEMORY, is_interpreted=True)
            return TritonSparse(self.target.chip.shared_memory_bytes)
        if name == "cpu" and isinstance(native := library.load(), library.Library):
            return CpuSparse(native)
        return XlaSparse()

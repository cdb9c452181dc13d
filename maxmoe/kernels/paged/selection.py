"""Chooses the kernel of paged attention, and the size of a page, from the hardware that will run the program."""

from dataclasses import dataclass

from maxmoe.kernels.choice import REFERENCE, KernelChoice, hardware_refusal
from maxmoe.kernels.native import library
from maxmoe.kernels.paged.cpu import CpuPagedAttention
from maxmoe.kernels.paged.interface import PagedAttention
from maxmoe.kernels.paged.xla import attend_in_xla

# Only whole pages are shared, so a page is as short as the kernel allows. A TPU fetches one page in each grid step.
PAGE_SIZES = {"cpu": 16, "gpu": 32, "tpu": 256}
_KERNELS = {"cpu": "cpu", "gpu": "triton", "tpu": "pallas"}


@dataclass(frozen=True)
class PagedChoice(KernelChoice):
    """The choice of a kernel of paged attention."""

    kind = "paged attention"

    def candidates(self) -> tuple[str, ...]:
        return (_KERNELS[self.target.platform], REFERENCE)

    def refusal(self, name: str) -> str:
        return hardware_refusal(name, self.target)

    def build(self, name: str) -> PagedAttention:
        """Accelerator kernels are imported here, since Pallas takes a second to load."""
        if name == "triton":
            from maxmoe.kernels.paged.triton import TritonPagedAttention

            return TritonPagedAttention(is_interpreted=self.target.is_host)
        if name == "pallas":
            from maxmoe.kernels.paged.tpu import TpuPagedAttention

            return TpuPagedAttention(self.target)
        if name == "cpu" and isinstance(native := library.load(), library.Library):
            return CpuPagedAttention(native)
        return attend_in_xla

"""Chooses the kernel of a recurrent mixer, from its sizes and the hardware that will run the program."""

import importlib.util
from dataclasses import dataclass

from maxmoe.config.specs.recurrent import RecurrenceShape
from maxmoe.kernels.choice import REFERENCE, KernelChoice, hardware_refusal
from maxmoe.kernels.native import library
from maxmoe.kernels.recurrence.cpu import CpuRecurrence
from maxmoe.kernels.recurrence.interface import RecurrenceKernel
from maxmoe.kernels.recurrence.xla import XlaRecurrence

LARGEST_KEY = 256  # The accelerators' kernels hold whole keys.


@dataclass(frozen=True)
class RecurrenceChoice(KernelChoice):
    """The choice of a kernel for one shape of recurrence."""

    kind = "recurrence"
    shape: RecurrenceShape
    dtype: str

    def candidates(self) -> tuple[str, ...]:
        if self.target.platform == "tpu":  # tokamax has no backward pass for Mamba-2.
            return ("tokamax", REFERENCE) if self.shape.corrects else (REFERENCE,)
        return ("cpu" if self.target.is_host else "triton", REFERENCE)

    def refusal(self, name: str) -> str:
        if name in ("triton", "tokamax") and self.shape.key_size > LARGEST_KEY:
            return f"takes keys of up to {LARGEST_KEY}."
        return self._tokamax_refusal() if name == "tokamax" else hardware_refusal(name, self.target)

    def _tokamax_refusal(self) -> str:
        if self.shape.decays_by_row:
            return "overflows where single rows of the state decay strongly."
        if not importlib.util.find_spec("tokamax"):
            return "is not installed. It comes with the tpu extra."
        from maxmoe.kernels.recurrence.tokamax import has_suitable_chip

        return "" if has_suitable_chip() else "needs a TPU v6e or later in this host."

    def chosen(self) -> RecurrenceKernel:
        return self.build(self.usable()[0])

    def build(self, name: str) -> RecurrenceKernel:
        """Builds a kernel by name. Accelerator kernels are imported here, since Pallas takes a second to load."""
        corrects = self.shape.corrects
        if name == "triton":
            from maxmoe.kernels.recurrence.triton import TritonRecurrence

            return TritonRecurrence(corrects, self.dtype, is_interpreted=self.target.is_host)
        if name == "tokamax":
            from maxmoe.kernels.recurrence.tokamax import TokamaxRecurrence

            return TokamaxRecurrence(corrects, self.dtype)
        if name == "cpu" and isinstance(native := library.load(), library.Library):
            return CpuRecurrence(corrects, native)
        # XLA's own products of bfloat16 are the slower on a CPU.
        return XlaRecurrence(corrects, "float32" if self.target.is_host else self.dtype)

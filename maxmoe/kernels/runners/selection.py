"""What each runner can do, and the choice of one."""

from dataclasses import dataclass
from typing import NamedTuple

from maxmoe.kernels.choice import REFERENCE, KernelChoice, hardware_refusal
from maxmoe.kernels.native import library
from maxmoe.kernels.quant.formats import QUANT_FORMATS
from maxmoe.kernels.runners.cpu import CpuRunner
from maxmoe.kernels.runners.fused import Runner
from maxmoe.kernels.runners.xla import run_xla


class Support(NamedTuple):
    """Where a runner runs, and in which formats. Each has biases, and the activation with any constants."""

    platforms: tuple[str, ...]
    formats: tuple[str, ...]
    proven: str


RUNNERS = {
    "cpu": Support(("cpu",), tuple(QUANT_FORMATS), "run"),
    "xla": Support(("cpu", "gpu", "tpu"), tuple(QUANT_FORMATS), "run on a CPU"),
    "pallas": Support(("tpu",), ("bf16", "fp8_per_tensor", "w4a16", "mxfp8_mxfp4"), "interpreted, compiled"),
    "triton": Support(("gpu",), tuple(QUANT_FORMATS), "interpreted"),
}


@dataclass(frozen=True)
class RunnerChoice(KernelChoice):
    """The choice of a runner for one format. Runners round differently, so it does not depend on the batch."""

    kind = "runner"
    wanted: str  # The value of `moe_runner`.
    format: str

    def candidates(self) -> tuple[str, ...]:
        return (*(name for name, support in RUNNERS.items() if support.platforms == (self.target.platform,)), REFERENCE)

    def refusal(self, name: str) -> str:
        support = RUNNERS[name]
        if self.format not in support.formats:
            return f"takes only {', '.join(support.formats)}, not {self.format}."
        if self.target.platform not in support.platforms and not self.target.is_host:  # A CPU interprets the others.
            return f"does not run on a {self.target.platform.upper()}."
        return hardware_refusal(name, self.target)

    def requested(self) -> str:
        return "" if self.wanted == "auto" else self.wanted

    def build(self, name: str) -> Runner:
        """Accelerator kernels are imported here, since Pallas takes a second to load."""
        if name == "pallas":
            from maxmoe.kernels.runners.pallas import PallasRunner

            return PallasRunner(self.target)
        if name == "triton":
            from maxmoe.kernels.runners.triton import TritonRunner

            return TritonRunner(is_interpreted=self.target.is_host)
        if name == "cpu" and isinstance(native := library.load(), library.Library):
            return CpuRunner(native)
        return run_xla

"""Chooses the attention kernel, from a layer's head sizes and the hardware that will run the program."""

from dataclasses import dataclass

from maxmoe.config.sections.step import KernelConfig, SplashConfig
from maxmoe.config.specs.mixers import AttentionShape
from maxmoe.io.errors import require
from maxmoe.kernels.attention.cpu import CpuAttention
from maxmoe.kernels.attention.kernel import AttentionKernel
from maxmoe.kernels.attention.xla import XlaAttention
from maxmoe.kernels.choice import REFERENCE, KernelChoice, hardware_refusal
from maxmoe.kernels.native import library
from maxmoe.parallel.target import Target

_QUERY_BLOCK = 256
_LARGEST_HOPPER_HEAD = 256  # Its sums must fit a warpgroup's registers.


@dataclass(frozen=True)
class AttentionKernels:
    """The attention kernels of a run: one for each shape of attention that its layers have."""

    target: Target
    config: KernelConfig
    splash: SplashConfig
    dtype: str

    @property
    def holds_all_scores(self) -> bool:
        return self.config.attention == "dot_product"

    def choice(self, shape: AttentionShape) -> "AttentionChoice":
        head_size = max(shape.key_size, shape.value_size)
        return AttentionChoice(self.target, self.holds_all_scores, self.splash, self.dtype, head_size, shape.soft_cap)

    def for_shape(self, shape: AttentionShape) -> AttentionKernel:
        choice = self.choice(shape)
        return choice.build(choice.usable()[0])


@dataclass(frozen=True)
class AttentionChoice(KernelChoice):
    """The choice of an attention kernel for heads of one size."""

    kind = "attention"
    holds_all_scores: bool
    splash: SplashConfig
    dtype: str
    head_size: int  # The larger of a key's and a value's.
    soft_cap: float

    def candidates(self) -> tuple[str, ...]:
        if self.target.is_host:
            return ("cpu", REFERENCE)
        if self.target.platform == "tpu":
            return ("splash", REFERENCE)
        return (
            ("mosaic_gpu", "triton", REFERENCE) if self.target.matrix_instruction == "wgmma" else ("triton", REFERENCE)
        )

    def refusal(self, name: str) -> str:
        if name == "mosaic_gpu" and (self.dtype != "bfloat16" or self.head_size > _LARGEST_HOPPER_HEAD):
            return f"takes only bfloat16, and heads of up to {_LARGEST_HOPPER_HEAD}."
        return hardware_refusal(name, self.target)

    def requested(self) -> str:
        if self.holds_all_scores:
            return REFERENCE
        return "tokamax_splash" if self.splash.use_tokamax_splash and self.target.platform == "tpu" else ""

    def build(self, name: str) -> AttentionKernel:
        """Builds a kernel by name. Accelerator kernels are imported here, since Pallas takes a second to load."""
        if name in ("splash", "tokamax_splash"):
            from maxmoe.kernels.attention.splash import SplashAttention

            if name == "tokamax_splash":
                require("tokamax", "use_tokamax_splash", extra="tpu")
            splash = self.splash.model_copy(update={"use_tokamax_splash": name == "tokamax_splash"})
            return SplashAttention(splash, self.soft_cap)
        if name == "mosaic_gpu":
            from maxmoe.kernels.attention.hopper import HopperAttention

            return HopperAttention(self.soft_cap)
        if name == "triton":
            from maxmoe.kernels.attention.triton import TritonAttention

            return TritonAttention(self.soft_cap, self.target.chip.shared_memory_bytes)
        if name == "cpu" and isinstance(native := library.load(), library.Library):
            return CpuAttention(native, self.soft_cap)
        return XlaAttention(self.soft_cap, None if self.holds_all_scores else _QUERY_BLOCK)

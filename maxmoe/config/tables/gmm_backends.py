"""The grouped-matmul back ends and what each can do, known without importing any of them."""

from typing import NamedTuple


class Support(NamedTuple):
    """Where a back end is implemented, and the platforms and 8-bit recipes that it supports."""

    module: str  # In kernels/gmm, with a function build(request).
    platforms: tuple[str, ...]  # An accelerator's kernel runs on "cpu" in Pallas's interpreter.
    recipes: tuple[str, ...]
    library: str = ""  # An optional one that the module imports.


_AXIS_FP8 = ("fp8_full", "fp8")
_EVERY_RECIPE = (*_AXIS_FP8, "fp8_block", "int8")
BACKENDS = {
    "cpu": Support("cpu", ("cpu",), _EVERY_RECIPE),
    "xla": Support("xla", ("cpu", "gpu", "tpu"), _EVERY_RECIPE),
    "megablox": Support("megablox", ("cpu", "tpu"), _EVERY_RECIPE),
    "mosaic_gpu": Support("mosaic.backend", ("gpu",), _EVERY_RECIPE),
    "triton": Support("triton", ("cpu", "gpu"), _EVERY_RECIPE),
    "tokamax": Support("tokamax", ("cpu", "gpu", "tpu"), (*_AXIS_FP8, "int8"), library="tokamax"),
    "tokamax_v2": Support("tokamax", ("tpu",), _AXIS_FP8, library="tokamax"),
}


def unsupported(backend: str, quantization: str, platform: str | None = None, chip: str | None = None) -> str:
    """Says why a back end cannot serve, as the end of a sentence that begins with its name. It is empty if it can."""
    if quantization and quantization not in BACKENDS[backend].recipes:
        able = ", ".join(name for name, support in BACKENDS.items() if quantization in support.recipes)
        return f"cannot do {quantization}. These can: {able}."
    if platform and platform not in BACKENDS[backend].platforms:
        hint = " Pallas's interpreter cannot run it; train_compile compiles it." if backend == "tokamax_v2" else ""
        return f"cannot run on a {platform.upper()}.{hint}"
    if (backend, quantization, platform, chip) == ("tokamax", "int8", "tpu", "tpu7x"):
        return "cannot do int8 on a tpu7x, which has no units for it. Use fp8_full."
    return ""

"""What each runner can do, and the choice among those that can serve."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from maxmoe.io.errors import InputError
from maxmoe.kernels.native import library
from maxmoe.kernels.quant.formats import QUANT_FORMATS
from maxmoe.kernels.runners.cpu import CpuRunner
from maxmoe.kernels.runners.fused import Runner
from maxmoe.kernels.runners.xla import run_xla
from maxmoe.kernels.timing import fastest_of, seconds_of
from maxmoe.parallel.target import Target

logger = logging.getLogger(__name__)


class Support(NamedTuple):
    """Every runner has the one gated activation, with any of its constants, and biases."""

    platforms: tuple[str, ...]
    formats: tuple[str, ...]
    proven: str


RUNNERS = {
    "cpu": Support(("cpu",), tuple(QUANT_FORMATS), "run"),
    "xla": Support(("cpu", "gpu", "tpu"), tuple(QUANT_FORMATS), "run on a CPU"),
    "pallas": Support(("tpu",), ("bf16", "fp8_per_tensor", "w4a16", "mxfp8_mxfp4"), "interpreted, compiled"),
    "triton": Support(("gpu",), tuple(QUANT_FORMATS), "interpreted"),
}


def _refusal(name: str, format: str, target: Target, is_named: bool) -> str:
    support = RUNNERS[name]
    if format not in support.formats:
        return f"it takes only {', '.join(support.formats)}, not {format}"
    is_interpreted = is_named and target.is_host
    if target.platform not in support.platforms and not is_interpreted:
        return f"it does not run on a {target.platform.upper()}"
    if name == "triton" and not target.matrix_instruction and not is_interpreted:
        return "it needs an NVIDIA card of the A100's generation or later"
    if name == "cpu" and not isinstance(native := library.load(), library.Library):
        return f"its kernel cannot be built: {native}"
    return ""


def candidates(wanted: str, format: str, target: Target) -> dict[str, Runner]:
    if wanted != "auto" and (reason := _refusal(wanted, format, target, is_named=True)):
        raise InputError(f"moe_runner={wanted} cannot serve: {reason}.")
    reasons = (
        {name: _refusal(name, format, target, is_named=False) for name in RUNNERS} if wanted == "auto" else {wanted: ""}
    )
    for name, reason in reasons.items():
        if reason and target.platform in RUNNERS[name].platforms:
            logger.warning("The %s runner is passed over, since %s.", name, reason)
    return {name: _build(name, target) for name, reason in reasons.items() if not reason}


def _build(name: str, target: Target) -> Runner:
    if name == "pallas":
        from maxmoe.kernels.runners.pallas import PallasRunner  # Slow to import.

        return PallasRunner(target)
    if name == "triton":
        from maxmoe.kernels.runners.triton import TritonRunner

        return TritonRunner(is_interpreted=target.is_host)
    native = library.load() if name == "cpu" else None
    return CpuRunner(native) if isinstance(native, library.Library) else run_xla


def fastest(trials: Mapping[str, Callable[[], Any]], case: Any) -> str:
    """Times each trial, unless the winner for this case is on disk. All hosts get the same answer."""
    names = list(trials)
    return names[fastest_of(names, lambda: [seconds_of(trial) for trial in trials.values()], case)]

"""How `plan` and `train_compile` present their results, to people and to programs."""

import json
import logging
from typing import Any

from maxmoe.io import paths
from maxmoe.parallel.process.runtime import GPU_POOL_FRACTION
from maxmoe.parallel.target import Target

logger = logging.getLogger(__name__)

MEMORY_ADVICE = (
    "Lower per_device_batch_size and raise gradient_accumulation_steps, use remat_policy=full, "
    "set mu_dtype and grad_dtype to bfloat16, or use more devices or a smaller model."
)


def write_report(name: str, report: dict[str, Any]) -> None:
    if name:
        paths.write_bytes(name, (json.dumps(report, indent=2) + "\n").encode(), advice="Name another report_file.")


def warn_if_past_pool(needed_bytes: int, target: Target) -> None:
    """A step can fit a GPU, and still not fit the part of it that XLA is given."""
    capacity = target.memory_bytes
    if capacity and target.compute_capability and GPU_POOL_FRACTION * capacity < needed_bytes <= capacity:
        logger.warning(
            "That is more than the %.0f%% of a card that train gives to XLA. Raise XLA_PYTHON_CLIENT_MEM_FRACTION, "
            "which leaves less for NCCL, or make the step smaller.",
            100 * GPU_POOL_FRACTION,
        )


def short_count(count: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")):
        if count >= size * 0.9995:
            return f"{count / size:.3g}{suffix}"
    return f"{count:.0f}"


def short_bytes(count: float) -> str:
    for size, unit in ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} B"

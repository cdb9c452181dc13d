"""Formats counts and sizes for the console, and writes a command's `report_file`."""

import json
from typing import Any

from maxmoe.io import paths

MEMORY_ADVICE = (
    "Lower per_device_batch_size and raise gradient_accumulation_steps, use remat_policy=full, "
    "set mu_dtype and grad_dtype to bfloat16, or use more devices or a smaller model."
)


def write_report(name: str, report: dict[str, Any]) -> None:
    """Writes a report as JSON, unless `name` is empty."""
    if name:
        paths.write_bytes(name, (json.dumps(report, indent=2) + "\n").encode(), advice="Name another report_file.")


def short_count(count: float) -> str:
    """Formats a count in three digits, such as 30.5B."""
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")):
        if count >= size * 0.9995:
            return f"{count / size:.3g}{suffix}"
    return f"{count:.0f}"


def short_bytes(count: float) -> str:
    """Formats a size in binary units, such as 1.5 GiB."""
    for size, unit in ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} B"

"""How `plan` and `train_compile` present their results, to people and to programs."""

import json
import os
from pathlib import Path
from typing import Any

from maxmoe.errors import InputError

MEMORY_ADVICE = (
    "Lower per_device_batch_size and raise gradient_accumulation_steps, use remat_policy=full, "
    "set mu_dtype and grad_dtype to bfloat16, or use more devices or a smaller model."
)


def write_report(name: str, report: dict[str, Any]) -> None:
    if not name:
        return
    path = Path(os.path.expanduser(name))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(report, indent=2) + "\n")
    except OSError as error:
        raise InputError(f"Cannot write report_file {name}: {error.strerror}.") from None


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

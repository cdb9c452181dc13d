"""Writes `metrics_file`, which has a line of JSON for each step and each evaluation."""

import json
import math
import os
from typing import Any

from maxmoe.io.errors import InputError
from maxmoe.io.faults import attempt
from maxmoe.training.reporting.metrics import Tracker


def without_nan(value: Any) -> Any:
    """Replaces NaN and infinity by None at any depth, since JSON has neither."""
    if isinstance(value, dict):
        return {name: without_nan(item) for name, item in value.items()}
    if isinstance(value, list):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class MetricsFile(Tracker):
    """The tracker that appends to `metrics_file`. It first removes the steps that this run is about to repeat."""

    def __init__(self, name: str, first_step: int) -> None:
        self._path = os.path.expanduser(name)

        def open_file() -> int:
            os.makedirs(os.path.dirname(os.path.abspath(self._path)), exist_ok=True)
            if os.path.isfile(self._path):
                os.truncate(self._path, bytes_before(self._path, first_step))
            return os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)

        self._descriptor = attempt(f"write metrics_file {self._path}", open_file)

    def log_scalars(self, step: int, scalars: dict[str, Any]) -> None:
        unwritten = bytearray(json.dumps({"step": step, **without_nan(scalars)}).encode() + b"\n")

        def write() -> None:
            while unwritten:  # A disk that fills up takes a part of the line, and a later try adds the rest.
                del unwritten[: os.write(self._descriptor, unwritten)]

        attempt(f"write metrics_file {self._path}", write)

    def close(self) -> None:
        os.close(self._descriptor)


def bytes_before(path: str, first_step: int) -> int:
    """Counts the bytes of the lines before `first_step`, and refuses a file that does not hold metrics."""
    size = 0
    with open(path, "rb") as lines:
        for line in lines:
            if not line.endswith(b"\n") and b'{"step":'.startswith(line[:8]):
                break  # This is a killed run's last line.
            try:
                if json.loads(line)["step"] >= first_step:
                    break
            except (ValueError, KeyError, TypeError):
                raise InputError(
                    f"metrics_file {path} holds something other than metrics. Name another file."
                ) from None
            size += len(line)
    return size

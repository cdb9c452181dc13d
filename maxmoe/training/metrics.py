"""Writes each step's figures to `metrics_file` and TensorBoard."""

import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from maxmoe.config import Config
from maxmoe.errors import InputError


def max_load_ratios(counts_LE: np.ndarray) -> np.ndarray:
    """For each layer, the busiest expert's load over the mean load. 1 is perfect balance."""
    return counts_LE.max(axis=1) * counts_LE.shape[1] / np.maximum(counts_LE.sum(axis=1), 1)


class MetricsWriter:
    def __init__(self, config: Config, first_step: int, is_first_host: bool) -> None:
        reporting = config.reporting
        self._period, self._last_step = reporting.log_period, config.run.steps - 1
        self._first_moe_layer = config.model.base_num_decoder_layers - config.moe_layer_count
        self._file = (
            _open_from(reporting.metrics_file, first_step) if reporting.metrics_file and is_first_host else None
        )
        self._board: Any = None
        if reporting.enable_tensorboard and is_first_host:
            from tensorboardX import SummaryWriter  # Slow to import.

            self._board = SummaryWriter(os.path.join(config.run.directory, "tensorboard"), purge_step=first_step)

    def write(self, step: int, scalars: dict[str, float]) -> None:
        if self._file:
            finite = {
                name: value if math.isfinite(value) else None for name, value in scalars.items()
            }  # JSON has no NaN.
            print(json.dumps({"step": step, **finite}), file=self._file, flush=True)
        if self._board:
            for name, value in scalars.items():
                self._board.add_scalar(name, value, step)

    def write_expert_load(self, step: int, counts_LE: np.ndarray) -> None:
        if not self._board:
            return
        is_due = step % self._period == 0 or step == self._last_step
        for layer, (counts, ratio) in enumerate(
            zip(counts_LE, max_load_ratios(counts_LE), strict=True), self._first_moe_layer
        ):
            self._board.add_scalar(f"expert_load/layer_{layer}/max_ratio", ratio, step)
            if is_due:
                self._board.add_scalar(f"expert_load/layer_{layer}/idle_experts", np.sum(counts == 0), step)
                self._board.add_histogram(f"expert_load/layer_{layer}/tokens", counts, step, bins="auto")
        if is_due:
            self._board.flush()

    def close(self) -> None:
        if self._file:
            self._file.close()
        if self._board:
            self._board.close()


def _open_from(name: str, first_step: int) -> Any:
    """Opens the file for appending, less the steps that this run is about to repeat."""
    path = Path(os.path.expanduser(name))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_file():
            os.truncate(path, _bytes_before(path, first_step))
        return path.open("a")
    except OSError as error:
        raise InputError(f"Cannot write metrics_file {path}: {error.strerror}.") from None


def _bytes_before(path: Path, first_step: int) -> int:
    size = 0
    with path.open("rb") as lines:
        for line in lines:
            if not line.endswith(b"\n") and b'{"step":'.startswith(line[:8]):
                break  # A killed run's last line.
            try:
                record = json.loads(line)
                if record["step"] >= first_step:
                    break
            except (ValueError, KeyError, TypeError):
                raise InputError(
                    f"metrics_file {path} holds something other than metrics. Name another file."
                ) from None
            size += len(line)
    return size

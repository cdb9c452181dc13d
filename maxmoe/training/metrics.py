"""Writes each step's figures to `metrics_file`, TensorBoard and the run's history."""

import contextlib
import json
import logging
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from maxmoe.config import Config
from maxmoe.errors import InputError, RunError, reason_of
from maxmoe.paths import as_path
from maxmoe.training.history import History

logger = logging.getLogger(__name__)


def max_load_ratios(counts_LE: np.ndarray) -> np.ndarray:
    """For each layer, the busiest expert's load over the mean load. 1 is perfect balance."""
    return counts_LE.max(axis=1) * counts_LE.shape[1] / np.maximum(counts_LE.sum(axis=1), 1)


class MetricsWriter:
    def __init__(self, config: Config, first_step: int, is_first_host: bool) -> None:
        self._config, reporting, folder = config, config.reporting, as_path(config.directory)
        self._first_moe_layer = config.model.base_num_decoder_layers - config.moe_layer_count
        self._file = (
            _open_from(reporting.metrics_file, first_step) if reporting.metrics_file and is_first_host else None
        )
        self._history = History(folder, first_step) if is_first_host else None
        self._board: Any = None
        if reporting.enable_tensorboard and is_first_host:
            from maxmoe.training.events import EventWriter  # Slow to import.

            self._board = EventWriter(folder / "tensorboard", first_step)

    def write_step(self, step: int, scalars: dict[str, float], counts_LE: np.ndarray) -> None:
        is_due = step % self._config.reporting.log_period == 0 or step == self._config.run.steps - 1
        self._write_line(step, scalars)
        if self._history:
            self._history.add_step(step, scalars["learning/loss"], scalars["perf/step_time_seconds"], counts_LE)
        if not self._board:
            return
        layers = {f"expert_load/layer_{layer}": counts for layer, counts in enumerate(counts_LE, self._first_moe_layer)}
        loads = {f"{name}/max_ratio": ratio for name, ratio in zip(layers, max_load_ratios(counts_LE), strict=True)}
        self._board.write(step, scalars | loads)
        if is_due:
            idle = {f"{name}/idle_experts": np.sum(counts == 0) for name, counts in layers.items()}
            self._board.write(step, idle, {f"{name}/tokens": counts for name, counts in layers.items()})
            with self._writing():
                self._board.flush()

    def write_evaluation(self, step: int, loss: float, tokens: int) -> None:
        scalars = {"eval/avg_loss": loss, "eval/total_weights": tokens}
        self._write_line(step, scalars)
        if self._history:
            self._history.add_evaluation(step, loss)
        if self._board:
            self._board.write(step, scalars)
        self.flush()

    def _write_line(self, step: int, scalars: dict[str, float]) -> None:
        if self._file:
            # JSON has no NaN.
            finite = {name: value if math.isfinite(value) else None for name, value in scalars.items()}
            with self._writing():
                print(json.dumps({"step": step, **finite}), file=self._file, flush=True)

    def flush(self) -> None:
        """Before each checkpoint, since a resumed run does not repeat the steps that it holds."""
        with self._writing():
            if self._board:
                self._board.flush()
            if self._history:
                self._history.save()

    def draw_report(self) -> None:
        if not self._config.reporting.enable_report or not self._history or not self._history.points:
            return
        from maxmoe.training import picture  # Slow to import.

        path = as_path(self._config.directory) / "report.png"
        with self._writing():
            picture.draw(self._history, path, self._config.step_tokens_per_device, self._first_moe_layer)
        logger.info("Drew %s", path)

    def close(self) -> None:
        with contextlib.suppress(RunError, OSError):  # A run that ends well has flushed already.
            self.flush()
            if self._file:
                self._file.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"Writing the run's metrics failed: {reason_of(error)}") from error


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

"""Writes TensorBoard's event files. Each start of a run has a file of its own, and never touches an earlier one."""

import io
import os
import struct
import time
import uuid
from typing import Any

import numpy as np
from etils import epath
from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c

from maxmoe.io.faults import attempt
from maxmoe.io.paths import is_remote, list_folder, make_folder, write_bytes
from maxmoe.training.reporting.episodes import as_markdown
from maxmoe.training.reporting.hook import EvaluationReport
from maxmoe.training.reporting.metrics import StepReport, Tracker, max_load_ratios, without_lists

_REMOTE_FILE_BYTES = 4 << 20  # An object cannot grow, so each flush writes its file again.


class TensorBoard(Tracker):
    """The tracker that writes TensorBoard's events. Every `log_period` steps it adds histograms of load, and flushes.

    tensorboardX's own writer is not used, since it drops or hides a write that fails.
    """

    def __init__(
        self, folder: epath.Path, first_step: int, end_step: int, log_period: int, moe_layers: list[int]
    ) -> None:
        self._folder = folder
        self._last_step = end_step - 1
        self._log_period = log_period
        self._layer_tags = [f"expert_load/layer_{layer}" for layer in moe_layers]
        self._content = bytearray()
        self._flushed_bytes = 0
        make_folder(folder)
        self._number = sum(path.name.startswith("events.out.tfevents.") for path in list_folder(folder))
        self._start_file()
        # This is what `purge_step` writes: on reading it, TensorBoard forgets the steps that this start will repeat.
        # It passes over the first such event that it sees, and the earlier files may hold none.
        for _ in range(2):
            self._add(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def _start_file(self) -> None:
        # TensorBoard reads files in the order of their names.
        self._path = self._folder / f"events.out.tfevents.{time.time():.0f}.{self._number:06d}.{uuid.uuid4().hex[:6]}"
        self._number += 1
        self._content.clear()
        self._add(Event(file_version="brain.Event:2"))

    def log_step(self, report: StepReport) -> None:
        step, scalars, counts_LE, texts, episodes = report
        self._write_texts(step, texts | {"rollouts/completions": as_markdown(episodes)})
        layers = dict(zip(self._layer_tags, counts_LE, strict=False))
        loads = {f"{tag}/max_ratio": ratio for tag, ratio in zip(layers, max_load_ratios(counts_LE), strict=True)}
        self._write(step, without_lists(scalars) | loads)
        if step % self._log_period == 0 or step == self._last_step:
            idle = {f"{tag}/idle_experts": np.sum(counts == 0) for tag, counts in layers.items()}
            self._write(step, idle, {f"{tag}/tokens": counts for tag, counts in layers.items()})
            self.flush()

    def log_evaluation(self, report: EvaluationReport) -> None:
        super().log_evaluation(report)
        self._write_texts(
            report.step, {"eval/completions": as_markdown(report.answers.episodes if report.answers else [])}
        )

    def _write_texts(self, step: int, texts: dict[str, str]) -> None:
        for tag, text in texts.items():
            if text:
                self._add(Event(step=step, summary=summary.text(tag, text)))

    def log_scalars(self, step: int, scalars: dict[str, Any]) -> None:
        self._write(step, without_lists(scalars))

    def _write(self, step: int, scalars: dict[str, float], histograms: dict[str, np.ndarray] | None = None) -> None:
        event = Event(step=step)
        for tag, value in scalars.items():
            event.summary.value.add(tag=tag, simple_value=value)
        for tag, values in (histograms or {}).items():
            event.summary.MergeFrom(summary.histogram(tag, values, bins="auto"))
        self._add(event)

    def _add(self, event: Any) -> None:
        """Frames the event as a TFRecord: its length and its bytes, each followed by a checksum."""
        event.wall_time = time.time()
        payload = event.SerializeToString()
        for part in (struct.pack("<Q", len(payload)), payload):
            self._content += part + struct.pack("<I", masked_crc32c(part))

    def flush(self) -> None:
        if not is_remote(self._path):
            attempt(f"write {self._path}", self._append)
        elif len(self._content) != self._flushed_bytes:
            write_bytes(self._path, bytes(self._content))
            if len(self._content) > _REMOTE_FILE_BYTES:
                self._start_file()
            self._flushed_bytes = len(self._content)

    def _append(self) -> None:
        with io.FileIO(os.fspath(self._path), "ab") as file:
            while self._content:  # A disk that fills up takes a part, and a later try adds the rest.
                del self._content[: file.write(self._content)]

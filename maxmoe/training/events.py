"""TensorBoard's event files, kept so that each step is in them once, whatever reads them."""

import contextlib
import os
import struct
import time
import uuid
from typing import Any

import numpy as np
from etils import epath
from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

from maxmoe.paths import is_remote, written_whole

_FRAMING = 16  # A record's length, that length's checksum, and its own.
_REMOTE_FILE_BYTES = 4 << 20  # An object cannot grow, so each flush writes its file again.


class EventWriter:
    def __init__(self, folder: epath.Path, first_step: int) -> None:
        self._folder, self._content = folder, bytearray()
        folder.mkdir(parents=True, exist_ok=True)
        earlier = sorted(folder.glob("events.out.tfevents.*"), reverse=True)
        for path in earlier:
            if _cut_from(path, first_step):
                break
        self._number = len(earlier)
        self._start_file()

    def _start_file(self) -> None:
        # TensorBoard reads files in the order of their names.
        self._path = self._folder / f"events.out.tfevents.{time.time():.0f}.{self._number:06d}.{uuid.uuid4().hex[:6]}"
        self._number += 1
        self._content.clear()
        self._add(Event(file_version="brain.Event:2"))

    def write(self, step: int, scalars: dict[str, float], histograms: dict[str, np.ndarray] | None = None) -> None:
        event = Event(step=step)
        for tag, value in scalars.items():
            event.summary.value.add(tag=tag, simple_value=value)
        for tag, values in (histograms or {}).items():
            event.summary.MergeFrom(summary.histogram(tag, values, bins="auto"))
        self._add(event)

    def _add(self, event: Any) -> None:
        event.wall_time = time.time()
        payload = event.SerializeToString()
        for part in (struct.pack("<Q", len(payload)), payload):
            self._content += part + struct.pack("<I", masked_crc32c(part))

    def flush(self) -> None:
        if is_remote(self._path):
            self._path.write_bytes(bytes(self._content))
            if len(self._content) > _REMOTE_FILE_BYTES:
                self._start_file()
        else:
            with open(self._path, "ab") as file:
                file.write(self._content)
            self._content.clear()


def _cut_from(path: epath.Path, first_step: int) -> bool:
    """Drops the steps that are about to be repeated, and a torn last record. Returns whether any step is left."""
    content, end, has_steps = path.read_bytes(), 0, False
    with contextlib.suppress(Exception):  # Whatever is wrong with a record, the file ends before it.
        while (size := struct.unpack_from("<Q", content, end)[0]) <= len(content) - end - _FRAMING:
            event = Event.FromString(content[end + 12 : end + 12 + size])
            if event.HasField("summary") and event.step >= first_step:
                break
            end, has_steps = end + size + _FRAMING, has_steps or event.HasField("summary")
    if not has_steps:
        path.unlink()
    elif end < len(content) and is_remote(path):
        with written_whole(path) as file:
            file.write(content[:end])
    elif end < len(content):
        os.truncate(path, end)
    return has_steps

"""Packs token sequences into batches.

Row r of every batch is one stream, which takes sequences r, r + rows, r + 2 x rows and so on. No stream depends on
another, so a host can fill any rows without reading the rest, and a stream's position is two numbers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import grain
import numpy as np


class Batch(NamedTuple):
    """Four int32 arrays of [rows, length]."""

    inputs: Any
    targets: Any
    positions: Any  # Within the segment.
    segment_ids: Any  # 1, 2, ... for the pieces of documents in a row, and 0 for padding.


class _Stream:
    def __init__(self, sequences: grain.MapDataset, row: int, rows: int) -> None:
        self._sequences, self._stride = sequences, rows
        self.seek(row, 0)

    def seek(self, index: int, offset: int) -> None:
        self.index, self.offset = index, offset
        self._tokens: np.ndarray | None = None

    def take(self, most: int) -> np.ndarray | None:
        """The tokens of up to `most` predictions from one sequence, or None at the end of the data."""
        while self.index < len(self._sequences):
            if self._tokens is None:
                self._tokens = self._sequences[self.index]
            tokens = self._tokens[self.offset : self.offset + most + 1]
            if len(tokens) > 1:
                self.offset += len(tokens) - 1
                return tokens
            self.seek(self.index + self._stride, 0)
        return None


class PackedBatches(grain.DatasetIterator):
    """Ends when all of its streams have. Until then, one that has ended gives padding."""

    def __init__(
        self, sequences: grain.MapDataset, rows: int, length: int, packing: bool, own_rows: Sequence[int]
    ) -> None:
        super().__init__()
        self._streams = {row: _Stream(sequences, row, rows) for row in own_rows}
        self._length, self._packing = length, packing

    def __next__(self) -> Batch:
        batch = Batch(*np.zeros((4, len(self._streams), self._length), np.int32))
        for row, stream in enumerate(self._streams.values()):
            filled = segment = 0
            while filled < self._length and (self._packing or not segment):
                tokens = stream.take(self._length - filled)
                if tokens is None:
                    break
                segment, span = segment + 1, slice(filled, filled + len(tokens) - 1)
                batch.inputs[row, span], batch.targets[row, span] = tokens[:-1], tokens[1:]
                batch.positions[row, span], batch.segment_ids[row, span] = np.arange(len(tokens) - 1), segment
                filled = span.stop
        if not batch.segment_ids.any():
            raise StopIteration
        return batch

    def get_state(self) -> dict[str, Any]:
        return {str(row): [stream.index, stream.offset] for row, stream in self._streams.items()}

    def set_state(self, state: dict[str, Any]) -> None:
        for row, stream in self._streams.items():
            stream.seek(*state[str(row)])

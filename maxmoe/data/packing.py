"""Reads the spans of some rows, and lays them out as a batch."""

import numpy as np

from maxmoe.data.batch import Batch
from maxmoe.data.cache.parts import Part
from maxmoe.data.order.rows import Row
from maxmoe.data.records.documents import CONTEXT_BIT, SEGMENT_BIT


def read_rows(parts: list[Part], rows: list[Row]) -> list[list[np.ndarray]]:
    """Returns the ids of each span of each row. Each part is asked once, for all that the rows need of it."""
    spans = np.array([span for row in rows for span in row], np.int64).reshape(-1, 3)
    ids_of_parts = {}
    for number in np.unique(spans[:, 0]).tolist():
        _, starts, counts = spans[spans[:, 0] == number].T
        ids_of_parts[number] = iter(parts[number].ids(starts, counts + 1))
    return [[next(ids_of_parts[number]) for number, _, _ in row] for row in rows]


def pack(rows: list[list[np.ndarray]], length: int) -> Batch:
    """Lays out rows as a batch. Each run of ids becomes a segment, in which every id but the first is a target."""
    batch = Batch(*np.empty((5, len(rows), length), np.int32))
    if not rows:
        return batch
    zeros = np.zeros(length + 1, np.int32)
    counting = np.arange(length, dtype=np.int32)
    # With its padding as one more run, each row is full, and so each field is a single concatenation.
    runs = []
    segments = []
    for row in rows:
        room = length - sum(len(ids) - 1 for ids in row)
        runs += [*row, zeros[: room + 1]]
        segments += [*range(1, len(row) + 1), 0]
    counts = [len(ids) - 1 for ids in runs]
    positions = [(counting if segment else zeros)[:count] for segment, count in zip(segments, counts, strict=True)]
    np.concatenate([ids[:-1] for ids in runs], out=batch.inputs.ravel(), casting="unsafe")
    np.concatenate([ids[1:] for ids in runs], out=batch.targets.ravel(), casting="unsafe")
    np.concatenate(positions, out=batch.positions.ravel())
    batch.segment_ids.ravel()[:] = np.repeat(np.array(segments, np.int32), counts)
    batch.loss_mask[...] = batch.segment_ids != 0
    _apply_marks(batch)
    return batch


def _apply_marks(batch: Batch) -> None:
    """Acts on the marks in the two highest bits of the ids, and clears them."""
    inputs = batch.inputs.view(np.uint32)
    targets = batch.targets.view(np.uint32)
    if max(inputs.max(), targets.max()) < SEGMENT_BIT:  # Plain text has none.
        return
    batch.loss_mask[...] &= targets < CONTEXT_BIT
    if (is_second_part := inputs & SEGMENT_BIT != 0).any():
        _start_segments(batch, is_second_part)
    for field in (inputs, targets):
        field &= ~(CONTEXT_BIT | SEGMENT_BIT)


def _start_segments(batch: Batch, is_further_start: np.ndarray) -> None:
    """Numbers the segments and their positions again, with a new segment at each of these tokens too."""
    is_token = batch.segment_ids != 0
    places = np.arange(batch.positions.shape[1])
    is_start = (batch.positions == 0) | is_further_start
    batch.segment_ids[...] = np.cumsum(is_start, axis=1) * is_token
    batch.positions[...] = places - np.maximum.accumulate(np.where(is_start, places, 0), axis=1)

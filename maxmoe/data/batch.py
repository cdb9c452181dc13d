"""The batch of packed rows that the next-token objective trains on."""

from typing import Any, NamedTuple


class Batch(NamedTuple):
    """A batch of packed rows. Each field is an int32 array of [rows, length]."""

    inputs: Any
    targets: Any
    positions: Any  # Each token's place within its segment.
    segment_ids: Any  # 1, 2, ... for the pieces of documents in a row, and 0 for padding.
    loss_mask: Any  # 1 where the target is trained, and 0 where it is only context, such as a user's turn.

    @property
    def in_loss(self) -> Any:
        """Marks the targets that count: those that are neither padding nor context."""
        return (self.segment_ids != 0) & (self.loss_mask != 0)

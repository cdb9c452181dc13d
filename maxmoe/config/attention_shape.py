"""What a mixer tells the attention kernels about itself."""

from typing import NamedTuple


class AttentionShape(NamedTuple):
    """The sizes and options of one layer's softmax attention, by which its kernel is chosen and checked."""

    query_heads: int
    key_heads: int  # Of keys and of values. Runs of query heads share one.
    key_size: int
    value_size: int
    window: int = 0  # A query sees this many keys, or all of them if it is 0.
    has_sinks: bool = False
    soft_cap: float = 0.0  # Scores are capped by tanh at this value, unless it is 0.

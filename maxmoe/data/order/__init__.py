"""The order of the data: shuffling, mixing, filling rows, and the position that a checkpoint saves."""

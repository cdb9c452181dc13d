"""A shuffle of any length that is never held in memory. Saved positions rely on it, so it must not change."""

import math
from typing import Any

import numpy as np

_WORD = 2**64 - 1
_ROUNDS = 4


def scrambled(number: Any) -> Any:
    """Mixes the bits of an int, or of each uint64 in an array, as the SplitMix64 generator does."""
    number = (number + 0x9E3779B97F4A7C15) & _WORD
    number = ((number ^ (number >> 30)) * 0xBF58476D1CE4E5B9) & _WORD
    number = ((number ^ (number >> 27)) * 0x94D049BB133111EB) & _WORD
    return number ^ (number >> 31)


def shuffled(places: np.ndarray, count: int, key: int) -> np.ndarray:
    """Says which of `count` things stands at each of these places, in the shuffle that `key` selects.

    This is a Feistel network on a grid that just holds them all. Each round shifts every row by a random amount and
    then every column, and so can be undone. A result past the last thing goes through the network again.
    """
    width = math.isqrt(count - 1) + 1
    height = -(-count // width)
    keys = [scrambled(key + number) for number in range(2 * _ROUNDS)]
    things = places.astype(np.uint64)
    pending = np.arange(len(places))
    while pending.size:
        row, column = np.divmod(things[pending], width)
        for row_key, column_key in zip(keys[::2], keys[1::2], strict=True):
            column = (column + scrambled(row + row_key) % width) % width
            row = (row + scrambled(column + column_key) % height) % height
        things[pending] = row * width + column
        pending = pending[things[pending] >= count]
    return things.astype(np.int64)

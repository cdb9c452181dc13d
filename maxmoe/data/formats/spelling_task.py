"""The built-in data of DPO and GRPO: a task that a tiny model learns from nothing in minutes, with no download."""

import itertools
from collections.abc import Iterator
from typing import Any

from maxmoe.data.formats.base import RecordFile
from maxmoe.data.sources import files

_LETTERS = "abcdefgh"
_HELD_OUT_SHARE = 7  # One prompt in this many is held out.


class SpellingTask(RecordFile):
    """A task in which "cab" asks for its last letter, four more times. The rejected answer repeats another one."""

    def current_stamp(self) -> files.Stamp:
        return files.Stamp(0, None)

    def stored(self, advance: files.Advance) -> Iterator[tuple[int, Any]]:
        for number, letters in enumerate(itertools.permutations(_LETTERS, 3), 1):
            if (number % _HELD_OUT_SHARE == 0) == (self.field.split == "eval"):
                last = letters[-1]
                other = _LETTERS.replace(letters[-1], "")[number // _HELD_OUT_SHARE % 7]
                answers = {"chosen": 4 * last, "rejected": 4 * other, "letter": last}
                yield number, {"prompt": "".join(letters), **answers}

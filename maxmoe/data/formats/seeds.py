"""The records of an environment that makes its own prompts."""

from collections.abc import Iterator
from typing import Any

from maxmoe.data.formats.base import RecordFile
from maxmoe.data.sources import files

_SEEDS = {"eval": range(128), "train": range(128, 128 + 8192)}


class Seeds(RecordFile):
    """Records with an empty prompt, a `seed` and a `split`. All episodes of a group get the same record."""

    def current_stamp(self) -> files.Stamp:
        return files.Stamp(0, None)

    def stored(self, advance: files.Advance) -> Iterator[tuple[int, Any]]:
        for number, seed in enumerate(_SEEDS[self.field.split], 1):
            yield number, {"prompt": "", "seed": seed, "split": self.field.split}

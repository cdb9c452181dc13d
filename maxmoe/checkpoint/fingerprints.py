"""Recognizes the frozen weights of a run, which its checkpoints record and do not hold.

A fingerprint is the checksum of a weight's values as rounded to bfloat16, so that it does not depend on the type in
which they are stored or read.
"""

import ml_dtypes
import numpy as np

from maxmoe.checkpoint.storage.checksums import checksum_of_part
from maxmoe.checkpoint.storage.tally import Tally
from maxmoe.io.errors import InputError
from maxmoe.migrations.records import is_old_fingerprint, old_fingerprint
from maxmoe.model.sources.seeded import Seeded
from maxmoe.model.sources.source import Index, Overlay, Shapes, Source, matrices_in, whole


class Fingerprinted:
    """A source that takes the fingerprints of the weights in `shapes` as they are read from `base`.

    A weight that differs from the `expected` one raises `refusal`, with its name added. For one that agrees, `expected`
    gets the fingerprint as it is taken today, so that the run's next checkpoint holds that.
    """

    def __init__(self, base: Source, shapes: Shapes, expected: dict[str, str], refusal: str = "") -> None:
        self.base = base
        self.found: dict[str, str] = {}
        self._shapes = shapes
        self._expected = expected
        self._refusal = refusal
        for name in shapes:
            # Another kind of device may round a drawn value the other way, so there the seed itself stands in.
            if isinstance(origin := source_of(base, name), Seeded):
                self._compare(name, origin.describe())
        self.tally = Tally({name: shape for name, shape in shapes.items() if name not in self.found}, self._on_whole)

    def describe(self) -> str:
        return self.base.describe()

    def read(self, name: str, index: Index, out: np.ndarray) -> None:
        self.base.read(name, index, out)
        if self.tally.awaits(name):
            self.tally.add(name, index, *self._shares(name, index, out))

    def _shares(self, name: str, index: Index, part: np.ndarray) -> tuple[int, int]:
        """Gives a part's share of the fingerprint, and of an older kind of fingerprint if that is what is expected."""
        share = old_share = 0
        # One matrix is rounded at a time, which bounds the copy.
        for at, matrix in matrices_in(index, part) if part.ndim > 2 else [((), part)]:
            place = (*whole((), at), *index[len(at) :])
            bits = matrix.astype(ml_dtypes.bfloat16, copy=False).view(np.uint16)[(None,) * len(at)]
            share += checksum_of_part(bits, place)
            if is_old_fingerprint(self._expected.get(name, "")):
                old_share += old_fingerprint(bits, place, self._shapes[name])
        return share, old_share

    def _on_whole(self, name: str, total: int, old_total: int) -> None:
        fingerprint = f"{total % 2**32:08x}"
        if self._expected.get(name) == f"{old_total % 2**64:016x}":
            self._expected[name] = fingerprint
        self._compare(name, fingerprint)

    def _compare(self, name: str, fingerprint: str) -> None:
        if self._expected.get(name, fingerprint) != fingerprint:
            raise InputError(f"{name} differs: {self._refusal}")
        self.found[name] = fingerprint


def source_of(source: Source, name: str) -> Source:
    """Gives the source, beneath any that only pass it on, from which a weight is read."""
    if isinstance(source, Overlay) and not (source.adds and name in source.names):
        return source_of(source.top if name in source.names else source.base, name)
    return source_of(source.base, name) if isinstance(source, Fingerprinted) else source

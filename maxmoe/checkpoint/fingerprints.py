"""Recognizes the frozen weights of a run, which its checkpoints record and do not hold.

A fingerprint is the checksum of a weight's values as rounded to bfloat16, so that it does not depend on the type in
which they are stored or read. It is taken as the weight is read, in whatever parts, with no further pass.
"""

import math
from collections import defaultdict
from typing import Any

import jax
import ml_dtypes
import numpy as np

from maxmoe.checkpoint.storage.checksums import checksum_of_part
from maxmoe.io.errors import InputError
from maxmoe.migrations.records import is_old_fingerprint, old_fingerprint
from maxmoe.model.sources.seeded import Seeded
from maxmoe.model.sources.source import Index, Overlay, Shapes, Source, matrices_in, whole
from maxmoe.parallel.process.hosts import from_every_host


class Fingerprinted:
    """A source that takes the fingerprints of the weights in `shapes` as they are read from `base`.

    A weight that differs from the `expected` one raises `refusal`, with its name added. For one that agrees, `expected`
    gets the fingerprint as it is taken today, so that the run's next checkpoint holds that.
    """

    def __init__(self, base: Source, shapes: Shapes, expected: dict[str, str], refusal: str = "") -> None:
        self.base = base
        self._shapes = shapes
        self._expected = expected
        self._refusal = refusal
        self.found: dict[str, str] = {}
        # Each part's size, and its shares of the fingerprint and of any older one that is expected.
        self._parts: dict[str, dict[str, list[int]]] = defaultdict(dict)
        for name in shapes:
            # Another kind of device may round a drawn value the other way, so there the seed itself stands in.
            if isinstance(origin := source_of(base, name), Seeded):
                self._note(name, origin.describe())

    def describe(self) -> str:
        return self.base.describe()

    def read(self, name: str, index: Index, out: np.ndarray) -> None:
        self.base.read(name, index, out)
        if name in self._shapes and name not in self.found:
            self._parts[name][str(index)] = [out.size, *self._shares(name, index, out)]
            if jax.process_count() == 1:
                self._finish(name)

    def _shares(self, name: str, index: Index, part: np.ndarray) -> tuple[int, int]:
        share = old_share = 0
        # One matrix is rounded at a time, which bounds the copy.
        for at, matrix in matrices_in(index, part) if part.ndim > 2 else [((), part)]:
            place = (*whole((), at), *index[len(at) :])
            bits = matrix.astype(ml_dtypes.bfloat16, copy=False).view(np.uint16)[(None,) * len(at)]
            share += checksum_of_part(bits, place)
            if is_old_fingerprint(self._expected.get(name, "")):
                old_share += old_fingerprint(bits, place, self._shapes[name])
        return share, old_share

    def settle(self) -> None:
        """Several hosts call this together, since none has read a whole weight."""
        for of_host in from_every_host(self._parts):
            for name, parts in of_host.items():
                self._parts[name] |= parts
        for name in sorted(self._parts):
            self._finish(name)

    def _finish(self, name: str) -> None:
        size, total, old_total = map(sum, zip(*self._parts[name].values(), strict=True))
        if size == math.prod(self._shapes[name]):
            del self._parts[name]
            fingerprint = f"{total % 2**32:08x}"
            if self._expected.get(name) == f"{old_total % 2**64:016x}":
                self._expected[name] = fingerprint
            self._note(name, fingerprint)

    def _note(self, name: str, fingerprint: str) -> None:
        if self._expected.get(name, fingerprint) != fingerprint:
            raise InputError(f"{name} differs: {self._refusal}")
        self.found[name] = fingerprint


def settle(source: Any) -> None:
    """Ends the checks of a source, and of those beneath it. All hosts call it once they have read their parts."""
    while source is not None and jax.process_count() > 1:
        if isinstance(source, Fingerprinted):
            source.settle()
        source = getattr(source, "base", None)


def source_of(source: Source, name: str) -> Source:
    """Gives the source, beneath any that only pass it on, from which a weight is read."""
    if isinstance(source, Overlay) and not (source.adds and name in source.names):
        return source_of(source.top if name in source.names else source.base, name)
    return source_of(source.base, name) if isinstance(source, Fingerprinted) else source

"""Checks arrays as they are read, in whatever parts and on however many hosts, with no further pass over them."""

import math
from collections import defaultdict
from collections.abc import Callable

from maxmoe.model.sources.source import Index, Shapes, Source, beneath
from maxmoe.parallel.process import hosts


class Tally:
    """Adds up the checksums of the parts of the arrays in `shapes`.

    Once an array's parts cover it, `on_whole` gets its name and its sums, one for each share that `add` was given.
    One host alone calls it from `add`. Several hosts call it from `settle`, since none has read a whole array.
    """

    def __init__(self, shapes: Shapes, on_whole: Callable[..., None]) -> None:
        self._sizes = {name: math.prod(shape) for name, shape in shapes.items()}  # Of the arrays yet to be checked.
        self._on_whole = on_whole
        self._parts: dict[str, dict[str, list[int]]] = defaultdict(dict)  # Each part's size, and then its shares.

    def awaits(self, name: str) -> bool:
        return name in self._sizes

    def add(self, name: str, index: Index, *shares: int) -> None:
        """Notes a part. One that is read twice, or by several hosts, counts once."""
        bounds = ",".join(f"{span.start}:{span.stop}" for span in index)
        self._parts[name][bounds] = [math.prod(span.stop - span.start for span in index), *shares]
        if hosts.count() == 1:
            self._finish(name)

    def settle(self) -> None:
        """Exchanges the parts between hosts. All call it together, and all come to the same result."""
        for of_host in hosts.from_every_host(self._parts):
            for name, parts in of_host.items():
                self._parts[name] |= parts
        for name in sorted(self._parts):
            self._finish(name)

    def _finish(self, name: str) -> None:
        size, *sums = map(sum, zip(*self._parts[name].values(), strict=True))
        if size == self._sizes[name]:
            del self._parts[name], self._sizes[name]
            self._on_whole(name, *sums)


def settle(source: Source) -> None:
    """Ends the checks of a source, and of those beneath it. All hosts call it once they have read their parts."""
    if hosts.count() == 1:
        return
    if tally := getattr(source, "tally", None):
        tally.settle()
    for inner in beneath(source):
        settle(inner)

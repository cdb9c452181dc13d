"""Counts the users of each page of a pool, and keeps unused pages findable until their room is needed."""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np


class Published(NamedTuple):
    """A finished page that other texts may share."""

    page: int
    experts: np.ndarray | None  # The routing of a text that has this page, from its first token on.


class PagePool:
    """The numbers of one pool's pages, or of its slots for recurrent states. Their arrays are on the devices."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._free = list(range(count - 1, -1, -1))
        self._users = [0] * count
        self._idle: OrderedDict[int, None] = OrderedDict()  # Published pages with no user, the longest unused first.
        self._published: dict[bytes, Published] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def allocate(self) -> int:
        """Gives a page for one user to write. One must be available."""
        if not self._free:
            self.withdraw(next(iter(self._idle)))
        page = self._free.pop()
        self._users[page] = 1
        return page

    def share(self, page: int) -> int:
        """Adds a user to a published page, and gives its number."""
        self._users[page] += 1
        self._idle.pop(page, None)
        return page

    def release(self, page: int) -> None:
        self._users[page] -= 1
        if self._users[page]:
            return
        if page in self._key_of:
            self._idle[page] = None
        else:
            self._free.append(page)

    def is_writable(self, page: int) -> bool:
        return self._users[page] == 1 and page not in self._key_of

    def publish(self, page: int, key: bytes, experts: np.ndarray | None) -> None:
        """Lets other texts find a page, which nobody may write from now on. The first page with a key keeps it."""
        if key not in self._published:
            self._published[key] = Published(page, experts)
            self._key_of[page] = key

    def find(self, key: bytes) -> Published | None:
        return self._published.get(key)

    def withdraw(self, page: int) -> None:
        """Makes a page unfindable. Those who use it keep it."""
        if page in self._key_of:
            del self._published[self._key_of.pop(page)]
        if page in self._idle:
            del self._idle[page]
            self._free.append(page)

    def withdraw_all(self) -> None:
        for page in list(self._key_of):
            self.withdraw(page)

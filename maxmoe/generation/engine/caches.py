"""Keeps track of which pages and slots each text holds. Layers with the same kind of cache share one such record."""

from dataclasses import dataclass, field
from typing import NamedTuple

from maxmoe.generation.engine.pages import PagePool
from maxmoe.generation.engine.text import Text


class Places(NamedTuple):
    """Where one text's new tokens read and write in one cache."""

    writes: list[int]  # The page or slot of each new token.
    reads: list[int]  # For a recurrent state, the slot that each new token reads.
    pages: list[int]  # For attention, the text's pages from `first_page` on.
    first_page: int = 0


class Cache:
    """The record of one kind of cache on one shard.

    The scheduler calls `attach` when a text starts, `reserve` before each step, `commit` after it, and `detach` when
    the text ends or makes room for another.
    """

    def __init__(self, count: int, page_size: int) -> None:
        self.pool = PagePool(count)
        self.page_size = page_size

    def resumable(self, text: Text, most_pages: int) -> list[int]:
        """Lists, in order, the numbers of leading pages up to `most_pages` that the text need not compute again."""
        raise NotImplementedError

    def attach(self, text: Text, shared_by_any: int) -> None:
        """Takes what is cached of the text's computed tokens. Some other cache has `shared_by_any` of its tokens."""
        raise NotImplementedError

    def reserve(self, text: Text, end: int) -> bool:
        """Makes room for the tokens up to `end`, and says whether there was enough. It may be called again."""
        raise NotImplementedError

    def places(self, text: Text, end: int) -> Places:
        raise NotImplementedError

    def commit(self, text: Text) -> None:
        """Publishes what the step has finished, and lets go of what the text no longer needs."""
        raise NotImplementedError

    def detach(self, text: Text) -> None:
        raise NotImplementedError


@dataclass
class _HeldPages:
    first: int  # The pages before this one have left the window.
    pages: list[int]
    published: int  # The pages before this one have been offered to other texts.


class PagedCache(Cache):
    """The pages of the attention layers that have one window, which is 0 for those that see a whole text."""

    def __init__(self, count: int, page_size: int, window: int) -> None:
        super().__init__(count, page_size)
        self._window = window
        self._held: dict[Text, _HeldPages] = {}

    def _first_needed(self, position: int) -> int:
        """Gives the first page that the token at this position sees."""
        return max(position + 1 - self._window, 0) // self.page_size if self._window else 0

    def resumable(self, text: Text, most_pages: int) -> list[int]:
        counts = [0]
        first_of_run = 0
        for page in range(most_pages):
            if not self.pool.find(text.page_key(page)):
                first_of_run = page + 1
                if not self._window:
                    break
            elif first_of_run <= self._first_needed((page + 1) * self.page_size):
                counts.append(page + 1)
        return counts

    def attach(self, text: Text, shared_by_any: int) -> None:
        first = self._first_needed(text.computed)
        end = text.computed // self.page_size
        found = (self.pool.find(text.page_key(page)) for page in range(first, end))
        self._held[text] = _HeldPages(first, [self.pool.share(x.page) for x in found if x], end)

    def reserve(self, text: Text, end: int) -> bool:
        """Without a window it makes room for the whole prompt, so that no text starts which could not finish that."""
        held = self._held[text]
        end = end if self._window else max(end, len(text.tokens))
        missing = -(-end // self.page_size) - held.first - len(held.pages)
        if missing > self.pool.available:
            return False
        held.pages += [self.pool.allocate() for _ in range(missing)]
        return True

    def places(self, text: Text, end: int) -> Places:
        held = self._held[text]
        writes = [held.pages[position // self.page_size - held.first] for position in range(text.computed, end)]
        return Places(writes, [], held.pages, held.first)

    def commit(self, text: Text) -> None:
        held = self._held[text]
        while held.published < text.computed // self.page_size:
            self.pool.publish(held.pages[held.published - held.first], text.page_key(held.published), text.experts)
            held.published += 1
        while held.first < self._first_needed(text.computed):
            self.pool.release(held.pages.pop(0))
            held.first += 1

    def detach(self, text: Text) -> None:
        for page in reversed(self._held.pop(text).pages):  # A text's last pages are then evicted before its first.
            self.pool.release(page)


@dataclass
class _HeldState:
    slot: int | None  # It holds the state after the computed tokens, if there are any.
    branch: int  # Another text has shared this many tokens, so a third may too.
    due: dict[int, int] = field(default_factory=dict)  # The slots that the next step fills, by the text's length then.
    last_generated: bytes = b""  # The key of the newest snapshot within the completion.


class StateCache(Cache):
    """The states of the recurrent layers.

    A state cannot be wound back, so a text resumes only from a snapshot, which is taken at the end of a page. A text
    leaves one in each chunk of its prompt, one near the end of its completion, and one where it differs from another.
    """

    def __init__(self, count: int, page_size: int) -> None:
        super().__init__(count, page_size)
        self._held: dict[Text, _HeldState] = {}

    def resumable(self, text: Text, most_pages: int) -> list[int]:
        return [0, *(page + 1 for page in range(most_pages) if self.pool.find(text.page_key(page)))]

    def attach(self, text: Text, shared_by_any: int) -> None:
        found = self.pool.find(text.page_key(text.computed // self.page_size - 1)) if text.computed else None
        self._held[text] = _HeldState(self.pool.share(found.page) if found else None, shared_by_any)

    def reserve(self, text: Text, end: int) -> bool:
        held = self._held[text]
        self._release_due(held)
        is_in_place = held.slot is not None and self.pool.is_writable(held.slot)
        lengths = {min(end, len(text.tokens)), end}  # They differ by a draft, which may turn out to be wrong.
        room = self.pool.available + is_in_place - len(lengths)
        if room < 0:
            return False
        last_page_end = min(end, len(text.tokens) - 1) // self.page_size * self.page_size
        lengths.update([length for length in (last_page_end, held.branch) if text.computed < length < end][:room])
        for length in sorted(lengths):
            held.due[length] = (
                held.slot if held.slot is not None and is_in_place and not held.due else self.pool.allocate()
            )
        return True

    def places(self, text: Text, end: int) -> Places:
        held = self._held[text]
        writes: list[int] = []
        for length, slot in held.due.items():
            writes += [slot] * (length - text.computed - len(writes))
        return Places(writes, [held.slot or 0, *writes[:-1]], [])

    def commit(self, text: Text) -> None:
        held = self._held[text]
        for length, slot in held.due.items():
            if length <= text.computed and length % self.page_size == 0:
                self._publish(text, length, slot)
        current = held.due.pop(text.computed)
        self._release_due(held)
        if held.slot is not None and held.slot != current:
            self.pool.release(held.slot)
        held.slot = current

    def _publish(self, text: Text, length: int, slot: int) -> None:
        held = self._held[text]
        key = text.page_key(length // self.page_size - 1)
        self.pool.publish(slot, key, text.experts)
        if length > len(text.request.prompt):  # Otherwise a long completion would push out every other snapshot.
            if (earlier := self.pool.find(held.last_generated)) and held.last_generated != key:
                self.pool.withdraw(earlier.page)
            held.last_generated = key

    def _release_due(self, held: _HeldState) -> None:
        for slot in held.due.values():
            if slot != held.slot:
                self.pool.release(slot)
        held.due = {}

    def detach(self, text: Text) -> None:
        held = self._held.pop(text)
        self._release_due(held)
        if held.slot is not None:
            self.pool.release(held.slot)

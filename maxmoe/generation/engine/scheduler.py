"""Decides which tokens of which texts each step computes.

Texts that are decoding come first, then prompts that are under way, and then waiting requests, each in the order of
arrival. When a cache is full, the youngest running text gives up its pages, and is computed again later.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from maxmoe.generation.engine.caches import Cache, PagedCache, StateCache
from maxmoe.generation.engine.sizes import RECURRENT, Sizes
from maxmoe.generation.engine.text import Text


class Piece(NamedTuple):
    """One text's part of a step: its tokens from `start` up to `end`, of which the last may be a draft."""

    text: Text
    start: int
    end: int
    place: int  # The place of its first token among those of the shard.


class Shard:
    """The running texts of one shard, its caches, and its part of the step that is being planned."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self.running: list[Text] = []
        self.caches: dict[int, Cache] = {
            kind: StateCache(count, sizes.page_size) if kind == RECURRENT else PagedCache(count, sizes.page_size, kind)
            for kind, count in sizes.pools.items()
        }
        self.begin_step()

    def begin_step(self) -> None:
        self.pieces: list[Piece] = []
        self._tokens_left = self._sizes.steps[-1]
        self._table_left = self._sizes.table
        self._penalties_left = self._sizes.penalties

    @property
    def token_count(self) -> int:
        return self._sizes.steps[-1] - self._tokens_left

    def end_for(self, text: Text) -> int | None:
        """Gives the end of the piece for which the step has room, if it has any."""
        if (
            not self._tokens_left
            or self._entries(text) > self._table_left
            or self._penalties(text) > self._penalties_left
        ):
            return None
        return text.computed + min(text.uncomputed + (text.draft is not None), self._tokens_left)

    def _entries(self, text: Text) -> int:
        return len(text.tokens) // self._sizes.page_size + 1

    def _penalties(self, text: Text) -> int:
        strategy = text.request.strategy
        return strategy.changes_logits * min(len(text.tokens) + len(strategy.logit_bias), self._sizes.penalties)

    def try_to_add(self, text: Text, end: int) -> bool:
        """Adds a piece to the step, unless a cache has no room for it."""
        if not all(cache.reserve(text, end) for cache in self.caches.values()):
            return False
        self.pieces.append(Piece(text, text.computed, end, self.token_count))
        self._tokens_left -= end - text.computed
        self._table_left -= self._entries(text)
        self._penalties_left -= self._penalties(text)
        return True

    def cached_pages(self, text: Text) -> tuple[int, int]:
        """Counts the text's leading pages that every cache can resume from, and those that some cache can."""
        counts = [cache.resumable(text, text.reusable_pages) for cache in self.caches.values()] or [[0]]
        return max(set.intersection(*map(set, counts))), max(x[-1] for x in counts)

    def start(self, text: Text, cached_pages: tuple[int, int]) -> None:
        text.computed, shared_by_any = (pages * self._sizes.page_size for pages in cached_pages)
        self.running.append(text)
        for cache in self.caches.values():
            cache.attach(text, shared_by_any)
        if text.computed and text.experts is not None:
            last_page = next(iter(self.caches.values())).pool.find(text.page_key(cached_pages[0] - 1))
            assert last_page and last_page.experts is not None
            text.experts[: text.computed] = last_page.experts[: text.computed]

    def remove(self, text: Text) -> None:
        self.running.remove(text)
        for cache in self.caches.values():
            cache.detach(text)
        text.computed = 0
        text.draft = None

    @property
    def is_nearly_full(self) -> bool:
        """Each running text will soon want another page, and a text that started now would only have to stop again."""
        whole_texts = self.caches.get(0)
        return whole_texts is not None and whole_texts.pool.available < len(self.running) - 1


class Scheduler:
    """The queue of waiting texts, and the shards that run them."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self.shards = [Shard(sizes) for _ in range(sizes.shards)]
        self.waiting: deque[Text] = deque()
        self.preemptions = 0

    def plan(self) -> None:
        """Gives each shard its `pieces` for the next step."""
        preemptions = self.preemptions
        for shard in self.shards:
            shard.begin_step()
            self._continue_running(shard)
        if self.preemptions == preemptions or not any(shard.pieces for shard in self.shards):
            self._admit()

    def _continue_running(self, shard: Shard) -> None:
        unplanned = deque(sorted(shard.running, key=lambda text: text.uncomputed > 1))
        while unplanned:
            text = unplanned.popleft()
            while (end := shard.end_for(text)) and not shard.try_to_add(text, end):
                if text.draft is not None:
                    text.draft = None
                    continue
                # Every text before this one has its piece, so one of them, or else the last one left, gets on.
                victim = unplanned.pop() if unplanned else text
                self.preempt(shard, victim)
                if victim is text:
                    break

    def preempt(self, shard: Shard, text: Text) -> None:
        shard.remove(text)
        self.waiting.appendleft(text)
        self.preemptions += 1

    def _admit(self) -> None:
        """A text whose next page another text is computing waits for that, and lets later ones pass."""
        coming = {key for shard in self.shards for text in shard.running for key in self._coming_pages(text)}
        passed: list[Text] = []
        while self.waiting and len(passed) < self._sizes.texts * len(self.shards):
            text = self.waiting[0]
            open_shards = [x for x in self.shards if len(x.running) < self._sizes.texts and x.end_for(text)]
            if not open_shards:
                break
            cached = {shard: shard.cached_pages(text) for shard in open_shards}
            shard = min(open_shards, key=lambda shard: len(shard.running) - cached[shard][0])
            pages = cached[shard][0]
            if pages < text.reusable_pages and text.page_key(pages) in coming:
                passed.append(self.waiting.popleft())
            elif self._start(shard, text, cached[shard]):
                coming.update(self._coming_pages(self.waiting.popleft()))
            else:
                break
        self.waiting.extendleft(reversed(passed))

    def _coming_pages(self, text: Text) -> Iterator[bytes]:
        size = self._sizes.page_size
        return map(text.page_key, range(text.computed // size, (len(text.tokens) - 1) // size))

    def _start(self, shard: Shard, text: Text, cached_pages: tuple[int, int]) -> bool:
        shard.start(text, cached_pages)
        end = shard.end_for(text)
        has_room = end and all(cache.reserve(text, end) for cache in shard.caches.values())
        if not (end and has_room and not shard.is_nearly_full and shard.try_to_add(text, end)):
            shard.remove(text)
            return False
        if not text.has_started:
            text.has_started = True
            text.request.cached_tokens = text.computed
        return True

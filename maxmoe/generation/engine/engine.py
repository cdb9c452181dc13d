"""The engine: it takes requests at any time, and gives each some tokens in every step."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from maxmoe.generation.engine.batch import Output, batch_of, empty_batch, next_ids_of, outputs_of
from maxmoe.generation.engine.choice import Choices
from maxmoe.generation.engine.request import Request, Scored
from maxmoe.generation.engine.scheduler import Piece, Scheduler
from maxmoe.generation.engine.sizes import Sizes
from maxmoe.generation.engine.step import Pass, Step
from maxmoe.generation.engine.text import Text
from maxmoe.generation.inference_model import InferenceModel, routing_dtype
from maxmoe.io.errors import InputError, RunError

# With more texts on a shard a step is bound by arithmetic, and checking drafts would cost more than they save.
_MOST_DRAFTING_TEXTS = {True: 4, False: 64}  # On a CPU, and on an accelerator.


class Engine:
    """Generates many texts at once from one model. It is not safe to call from two threads.

    Every host of a job must make the same calls in the same order, and then all get the same results.
    """

    def __init__(self, model: InferenceModel, sizes: Sizes, gives_routing: bool = False) -> None:
        self.sizes = sizes
        self.scheduler = Scheduler(sizes)
        self._model = model
        self._moe_layers = len(model.declared.spec.moe_layers)
        self._gives_routing = gives_routing and bool(self._moe_layers)
        self._step = Step(model, sizes, self._gives_routing)
        self._pools: dict | None = None
        self._texts: dict[Request, Text] = {}
        self._weights_version = model.weights.version

    @property
    def has_work(self) -> bool:
        return bool(self._texts)

    @property
    def pages_in_use(self) -> int:
        """Counts the pages and slots that running texts hold. Those that are only kept for reuse do not count."""
        pools = [cache.pool for shard in self.scheduler.shards for cache in shard.caches.values()]
        return sum(pool.count - pool.available for pool in pools)

    def add(self, request: Request) -> None:
        longest = len(request.prompt) + request.max_new_tokens
        if longest > self.sizes.cache_tokens:
            raise InputError(f"A text of {longest:,} tokens does not fit a cache of {self.sizes.cache_tokens:,}.")
        self._texts[request] = text = Text(request, self.sizes.page_size)
        if self._gives_routing:
            moe = self._model.config.moe
            shape = (longest, self._moe_layers, moe.num_experts_per_tok)
            text.experts = np.zeros(shape, routing_dtype(moe.num_experts))
        self.scheduler.waiting.append(text)

    def cancel(self, request: Request) -> None:
        """Ends a request and frees its pages, unless it has ended already."""
        if text := self._texts.get(request):
            request.finish_reason = "cancelled"
            self._remove(text)

    def _remove(self, text: Text) -> None:
        del self._texts[text.request]
        if text.experts is not None:
            text.request.experts = text.experts[: text.computed]
        shard = next((shard for shard in self.scheduler.shards if text in shard.running), None)
        if shard:
            shard.remove(text)
        else:
            self.scheduler.waiting.remove(text)

    def step(self) -> list[Request]:
        """Runs one step, and gives the requests that got a token or ended."""
        if not self._model.weights.is_whole:
            raise RunError("The last sync_weights failed half way. Sync again before generating.")
        if self._weights_version != self._model.weights.version:
            self._weights_version = self._model.weights.version
            self._forget_cache()
        self.scheduler.plan()
        shards = self.scheduler.shards
        tokens = next(size for size in self.sizes.steps if size >= max(shard.token_count for shard in shards))
        with self._borrowed_pools() as pools:
            result = self._step.extend([batch_of(shard, self.sizes, tokens) for shard in shards], pools)
            advanced = self._take_tokens(result)
            if self._model.draft_layer:
                self._take_drafts(self._step.extend_prediction(result, [next_ids_of(x, tokens) for x in shards], pools))
            experts = np.asarray(result.experts).reshape(len(shards), tokens, -1) if self._gives_routing else None
            for number, shard in enumerate(shards):
                for text, start, end, place in shard.pieces:
                    if experts is not None and text.experts is not None:
                        text.experts[start:end].flat = experts[number, place : place + end - start]
                    for cache in shard.caches.values():
                        cache.commit(text)
                    if text.request.finish_reason:
                        self._remove(text)
        return advanced

    @contextlib.contextmanager
    def _borrowed_pools(self) -> Iterator[dict]:
        """If a step is cut short, as by Ctrl-C, a pool may be lost or half written. The next one starts afresh."""
        pools = self._pools or self._step.new_pools()
        self._pools = None
        try:
            yield pools
        except BaseException:
            self._forget_cache()
            raise
        self._pools = pools

    def _take_tokens(self, result: Pass) -> list[Request]:
        pieces = [shard.pieces for shard in self.scheduler.shards]
        outputs = [[outputs_of(piece) for piece in of_shard] for of_shard in pieces]
        choices = self._step.choose(result, [list(itertools.chain(*of_shard)) for of_shard in outputs])
        advanced = []
        for shard, of_shard in enumerate(pieces):
            rows = zip(*(field.tolist() for field in choices[shard]), strict=True)
            for piece, of_piece in zip(of_shard, outputs[shard], strict=True):
                request = piece.text.request
                count = len(request.ids)
                self._extend_text(piece, [(output.position, Choices(*next(rows))) for output in of_piece])
                advanced += [request] if request.finish_reason or len(request.ids) > count else []
        return advanced

    def _extend_text(self, piece: Piece, choices: list[tuple[int, Choices]]) -> None:
        text = piece.text
        request = text.request
        known = len(text.tokens)
        draft = text.draft
        text.computed = min(piece.end, known)
        text.draft = None
        for position, choice in choices:
            if position == known:  # This is the draft's own row, which counts only if the draft was right.
                text.drafts_tried += 1
                if request.finish_reason or text.tokens[position] != draft:
                    return
                text.drafts_accepted += 1
                text.computed = piece.end
            if math.isnan(choice.log_probs):
                request.finish_reason = "error"
                return
            top = zip(choice.top_ids[: request.top_count], choice.top_log_probs, strict=False)
            score = Scored(choice.log_probs, list(top))
            if position + 1 < known:
                request.prompt_scores.append(score)
            else:
                self._append(text, choice.ids, score)

    def _take_drafts(self, result: Pass) -> None:
        """A draft is drawn with the noise that the real token will get, so the two agree as often as they can."""
        most_texts = _MOST_DRAFTING_TEXTS[self._model.layout.target.is_host]
        outputs = [
            [
                Output(text, len(text.tokens) - 1, place + text.computed - 1 - start)
                for text, start, _, place in shard.pieces
                if len(shard.running) <= most_texts and text.is_worth_drafting
            ]
            for shard in self.scheduler.shards
        ]
        for of_shard, choices in zip(outputs, self._step.choose(result, outputs) if any(outputs) else (), strict=False):
            for output, token in zip(of_shard, choices.ids.tolist(), strict=False):
                output.text.draft = token

    @staticmethod
    def _append(text: Text, token: int, score: Scored) -> None:
        request = text.request
        if request.max_new_tokens:
            text.tokens.append(token)
            request.ids.append(token)
            request.scores.append(score)
            if token in request.stop_ids or any(has_stopped(request.ids) for has_stopped in request.stop_conditions):
                request.finish_reason = "stop"
        if len(request.ids) == request.max_new_tokens:
            request.finish_reason = request.finish_reason or "length"

    def _forget_cache(self) -> None:
        """Drops every cached token. The running texts are computed again."""
        for shard in self.scheduler.shards:
            for text in reversed(shard.running.copy()):
                self.scheduler.preempt(shard, text)
            for cache in shard.caches.values():
                cache.pool.withdraw_all()

    def free_memory(self) -> None:
        """Gives the cache's memory back. The next step allocates it again, and compiles nothing for that."""
        self._forget_cache()
        for array in jax.tree.leaves(list((self._pools or {}).values())):
            array.delete()
        self._pools = None

    def warm_up(self) -> None:
        """Compiles the step for each of its sizes, so that no request ever waits for the compiler."""
        shards = self.sizes.shards
        with self._borrowed_pools() as pools:
            for tokens in self.sizes.steps:
                result = self._step.extend([empty_batch(self.sizes, tokens)] * shards, pools)
                if self._model.draft_layer:
                    self._step.extend_prediction(result, [np.zeros(tokens, np.int32)] * shards, pools)
            for size in self._step.output_sizes:
                self._step.choose(result, [[]] * shards, size)

    def run(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Generates all these requests, and yields one whenever it has got new tokens or has ended.

        It takes them from the iterable only as there is room. If the caller stops early, those under way are cancelled.
        """
        unread = iter(requests)
        try:
            while True:
                while len(self.scheduler.waiting) < 2 * self.sizes.texts * self.sizes.shards and (
                    x := next(unread, None)
                ):
                    self.add(x)
                if not self.has_work:
                    return
                for request in self.step():
                    if request.finish_reason == "error":
                        raise RunError("The model's logits are not finite.")
                    yield request
        finally:
            for request in list(self._texts):
                self.cancel(request)

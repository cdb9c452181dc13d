"""The engine's bookkeeping, under a stand-in for the model that checks every page and slot that it is given.

The stand-in writes a hash of each text so far where a mixer would write its entry or its state. A step fails unless
all that a token would read holds the hashes of that token's own text.
"""

import zlib
from types import SimpleNamespace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from maxmoe.generation.engine import engine as engine_module
from maxmoe.generation.engine.batch import rows_of
from maxmoe.generation.engine.choice import CHOOSE, Choices
from maxmoe.generation.engine.request import Request, Strategy
from maxmoe.generation.engine.sizes import RECURRENT, Sizes, pool_size
from maxmoe.generation.engine.step import Pass

PAGE = 4
GREEDY = Strategy(0, 0, 1)


def extended(digest, token, version):
    return zlib.crc32(bytes([token, version]), digest)


def hashes(tokens, version=0):
    digests = [0]
    for token in tokens:
        digests.append(extended(digests[-1], token, version))
    return digests[1:]


def alone(request, version=0):
    tokens = list(request.prompt)
    while len(tokens) < len(request.prompt) + request.max_new_tokens:
        tokens.append(hashes(tokens, version)[-1] % 3)
    return tokens[len(request.prompt) :]


class HashingStep:
    def __init__(self, model, sizes, gives_routing):
        self.model = model
        self.sizes = sizes
        self.tokens_computed = 0

    def new_pools(self):
        return {(shard, kind): {} for shard in range(self.sizes.shards) for kind in self.sizes.pools}

    def extend(self, batches, pools):
        digests = np.zeros((len(batches), len(batches[0].ids_T)), np.int64)
        for shard, batch in enumerate(batches):
            found = [self.extend_one(kind, batch, places, pools[shard, kind]) for kind, places in batch.places.items()]
            assert all(x == found[0] for x in found)
            digests[shard, : len(found[0])] = found[0]
            self.tokens_computed += len(found[0])
        return Pass(None, None, digests, "main", digests % 251)

    def extend_prediction(self, main, next_ids, pools):
        ahead = np.vectorize(extended)(main.hidden, np.array(next_ids), self.model.weights.version)
        return main._replace(hidden=ahead, norm="draft")

    def choose(self, result, outputs):
        choices = []
        for digests, of_shard in zip(result.hidden, outputs, strict=True):
            rows, _ = rows_of(of_shard, len(of_shard), self.sizes)
            ids = np.where(rows.targets == CHOOSE, digests[rows.places] % 3, rows.targets)
            ids = np.maximum(ids, 1) if result.norm == "draft" else ids  # A draft is right two times out of three.
            choices.append(Choices(ids, -np.float64(digests[rows.places]), *np.zeros((2, len(ids), 0))))
        return choices

    def extend_one(self, kind, tokens, places, pool):
        texts = np.repeat(np.arange(len(tokens.counts_S)), tokens.counts_S)
        digests = []

        def at(token, position):
            return places.table[places.starts_S[texts[token]] + position // PAGE], position % PAGE

        for token, position in enumerate(tokens.positions_T[: len(texts)]):
            assert 0 <= places.writes_T[token] < self.sizes.pools[kind]
            before = pool[places.reads_T[token] if kind == RECURRENT else at(token, position - 1)][1] if position else 0
            digests.append(extended(before, tokens.ids_T[token], self.model.weights.version))
            pool[places.writes_T[token] if kind == RECURRENT else (places.writes_T[token], position % PAGE)] = (
                before,
                digests[-1],
            )
        for token, position in enumerate(tokens.positions_T[: len(texts)] if kind != RECURRENT else ()):
            expected = digests[token]
            for seen in range(position, max(position - (kind or position + 1), -1), -1):
                expected, found = pool[at(token, seen)] if pool[at(token, seen)][1] == expected else (None, None)
                assert found is not None
        return digests


def engine_of(kinds=(0,), shards=1, texts=4, step=8, pages=64, slots=99):
    config = SimpleNamespace(moe_layer_count=1, moe=SimpleNamespace(num_experts_per_tok=1, num_experts=256))
    model = SimpleNamespace(
        config=config,
        draft_layer=True,
        declared=SimpleNamespace(spec=SimpleNamespace(moe_layers=[0])),
        weights=SimpleNamespace(version=0, is_whole=True),
        layout=SimpleNamespace(target=SimpleNamespace(is_host=True)),
    )
    pools = {kind: pool_size(kind, pages, texts, step, PAGE, slots) for kind in kinds}
    sizes = Sizes(shards, min(texts, step), (step,), PAGE, pages * PAGE, pools, penalties=16)
    real, engine_module.Step = engine_module.Step, HashingStep
    try:
        return engine_module.Engine(model, sizes, gives_routing=True)
    finally:
        engine_module.Step = real


def finish(engine, requests):
    before = engine._step.tokens_computed
    list(engine.run(requests))
    return engine._step.tokens_computed - before


@st.composite
def requests(draw):
    """Prompts often start alike, and often go on as another's completion does."""
    stem = [draw(st.integers(0, 1))] * draw(st.sampled_from([1, 9, 14]))
    prompt = (
        stem + alone(Request(stem, draw(st.integers(0, 9)), GREEDY)) + draw(st.lists(st.integers(0, 2), max_size=3))
    )
    return Request(prompt, draw(st.integers(1, 14)), GREEDY, scores_prompt=draw(st.integers(0, 5)) == 0)


@settings(max_examples=150)
@given(
    st.sampled_from([(0,), (6,), (RECURRENT,), (0, 5), (RECURRENT, 0), (2, 0, RECURRENT)]),
    st.fixed_dictionaries(
        {"shards": st.integers(1, 2), "texts": st.integers(1, 5), "step": st.integers(1, 20)}
        | {"pages": st.sampled_from([10, 14, 60]), "slots": st.sampled_from([1, 10, 99])}
    ),
    st.lists(st.tuples(requests(), st.integers(0, 12), st.booleans(), st.integers(0, 7)), min_size=1, max_size=12),
)
def test_each_text_is_what_it_is_alone_however_it_is_cut_shared_or_evicted(kinds, sizes, arrivals):
    engine = engine_of(kinds, **sizes)
    for number, (request, steps, steps_at_all, cancels) in enumerate(arrivals):
        engine.add(request)
        for _ in range(steps * steps_at_all):
            engine.has_work and engine.step()
        if not cancels:
            engine.cancel(arrivals[number // 2][0])
    for _ in range(2000):
        engine.has_work and engine.step()
    assert not engine.has_work and not engine.pages_in_use
    for request, *_ in arrivals:
        if request.finish_reason == "cancelled":
            assert request.ids == alone(request)[: len(request.ids)]
            continue
        assert request.ids == alone(request)
        digests = hashes(request.prompt + request.ids)[:-1]
        scores = [-score.log_prob for score in request.prompt_scores + request.scores]
        assert scores == (digests if request.scores_prompt else digests[len(request.prompt) - 1 :])
        assert request.experts.ravel().tolist() == [digest % 251 for digest in digests]


@given(st.sampled_from([(0,), (6,), (RECURRENT,), (0, 6, RECURRENT)]))
def test_a_group_computes_its_prompt_once_and_a_later_turn_only_what_is_new(kinds):
    engine = engine_of(kinds)
    group = [Request([1] * 41, 1, GREEDY) for _ in range(4)]
    assert finish(engine, group) == 41 + 3
    assert [request.cached_tokens for request in group] == [0, 40, 40, 40]

    answered = Request([1] * 41, 10, GREEDY)
    finish(engine, [answered])
    next_turn = Request(answered.prompt + answered.ids + [2] * 5, 1, GREEDY)
    assert finish(engine, [next_turn]) == 56 - 48


def test_a_window_holds_a_few_pages_however_long_the_text_is():
    engine = engine_of(kinds=(6,), texts=1, step=4)
    request = Request([1] * 100, 100, GREEDY)
    assert max(engine.pages_in_use for _ in engine.run([request])) <= 3
    assert request.ids == alone(request)


def test_right_drafts_save_steps():
    request = Request([1], 60, GREEDY)
    assert sum(1 for _ in engine_of().run([request])) < 45 and request.ids == alone(request)


def test_a_long_prompt_holds_up_no_text_that_is_decoding():
    engine = engine_of(step=8)
    short, long = Request([1], 40, GREEDY), Request([2] * 120, 1, GREEDY)
    engine.add(short)
    engine.step()
    engine.add(long)
    while not long.finish_reason:
        assert short in engine.step() or short.finish_reason


def test_texts_that_outgrow_the_cache_are_computed_again():
    engine = engine_of(pages=10)
    texts = [Request([number], 30, GREEDY) for number in range(3)]
    finish(engine, texts)
    assert engine.scheduler.preemptions and [x.ids for x in texts] == [alone(x) for x in texts]


def test_a_sync_drops_what_was_cached_and_what_is_under_way():
    engine = engine_of(kinds=(0, RECURRENT))
    finish(engine, [Request([1] * 20, 1, GREEDY)])
    under_way = Request([1] * 20, 12, GREEDY)
    engine.add(under_way)
    engine.step()
    engine._model.weights.version = 1
    later = Request([1] * 20, 5, GREEDY)
    finish(engine, [later])
    assert later.ids == alone(later, version=1) != alone(later)
    assert under_way.ids[1:] == alone(Request([1] * 20 + under_way.ids[:1], 11, GREEDY), version=1)

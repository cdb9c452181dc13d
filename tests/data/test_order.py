"""What the order of data promises, over random corpora, mixtures and shapes.

Every id of a corpus here is different, and tells its part, so a batch shows exactly what was trained.
"""

import itertools
import re
import tracemalloc
from collections import Counter
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxmoe.data.order import passes
from maxmoe.data.order.shuffling import shuffled
from maxmoe.data.sources import files
from tests.data.helpers import dataset, fill, lines, predictions, read, read_and_save, records, targets, write

IDS_OF_A_PART = 1 << 20


class Corpus(NamedTuple):
    lengths: list[list[int]]  # These are the tokens of each record of each part.
    weights: list[float]
    is_whole: bool  # Records with labels stay whole, as conversations do.

    def documents(self, part):
        bounds = part * IDS_OF_A_PART + np.cumsum([0, *(length + 1 for length in self.lengths[part])])
        return [list(range(start, end)) for start, end in itertools.pairwise(bounds)]

    def tokens(self, part):
        return [x for ids in self.documents(part) for x in ids[1:]]

    def open(self, folder, rows, length, parts=None, **keys):
        mixture = []
        for part in parts or range(len(self.lengths)):
            stored = [{"input_ids": ids} for ids in self.documents(part)]
            if self.is_whole:
                stored[0]["labels"] = [-100, -100, *stored[0]["input_ids"][2:]]
            mixture.append(f"{write(folder / f'{part}.jsonl', lines(stored))},{self.weights[part]}")
        keys |= {"tokenize_train_data": False, "vocab_size": 4 * IDS_OF_A_PART, "base_output_directory": folder}
        return dataset(";".join(mixture), rows, max_target_length=length, grain_eval_files="", eval_interval=-1, **keys)


@st.composite
def corpora(draw, is_whole=None, sizes=(1, 40), longest=(3, 30, 3000)):
    generator, parts = np.random.default_rng(draw(st.integers(0, 99))), draw(st.integers(1, 3))
    lengths = []
    for _ in range(parts):
        limit = draw(st.sampled_from(longest))
        count = draw(st.integers(*sizes)) if limit < 1000 else draw(st.integers(1, 2))
        lengths.append([3, *generator.integers(1, limit + 1, count).tolist()])
    weights = [draw(st.sampled_from([0.05, 0.3, 0.5, 1, 7])) for _ in range(parts)]
    return Corpus(lengths, weights, draw(st.booleans()) if is_whole is None else is_whole)


shapes = st.tuples(st.integers(1, 9), st.sampled_from([4, 9, 32, 100]))


def by_part(batches, part):
    return [x for x in targets(batches) if x // IDS_OF_A_PART == part]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("corpus")


@given(corpus=corpora(sizes=(100, 200), longest=(3, 30)), shape=shapes, packing=st.booleans())
@pytest.mark.slow
def test_every_stretch_has_the_asked_shares(folder, corpus, shape, packing):
    source, counted, reported = corpus.open(folder, *shape, packing=packing, num_epoch=2), [], []
    with closing(source.batches()) as batches:
        for batch in itertools.islice(batches, 200):
            counted.append(np.bincount(np.array(targets([batch])) // IDS_OF_A_PART, minlength=len(corpus.weights)))
            reported.append(source.tokens_by_part(batches.get_state()))
    np.testing.assert_equal(reported, counted)
    so_far = np.cumsum([0 * counted[0], *counted[:-1]], axis=0)
    ahead = so_far - so_far.sum(axis=1, keepdims=True) * np.array(corpus.weights) / sum(corpus.weights)
    # Between any two steps, a part gains or loses only a few rows against its share.
    assert np.ptp(ahead, axis=0).max() <= 4 * shape[1]


@given(
    corpus=corpora(), stages=st.lists(st.tuples(shapes, st.integers(0, 12)), max_size=3), last=shapes, data=st.data()
)
def test_each_token_comes_once_in_each_pass_through_any_changes_of_shape(folder, corpus, stages, last, data):
    epochs, given, position = data.draw(st.integers(1, 3)), [], None
    for shape, count in [*stages, (last, None)]:
        keys = {"packing": data.draw(st.booleans()), "data_shuffle_seed": data.draw(st.integers(0, 1))}
        source = corpus.open(folder, *shape, num_epoch=epochs, **keys)
        position = position and source.next_stage(position)
        rows_left = source.order(position).rows_left()
        batches, position = read_and_save(source, count, position)
        given += batches
    assert rows_left == sum(np.count_nonzero(batch.segment_ids.any(axis=1)) for batch in batches)
    assert all(target == before + 1 for before, target in predictions(given))

    finished = []
    for part in range(len(corpus.weights)):
        tokens, trained = corpus.tokens(part), by_part(given, part)
        counts = Counter(dict.fromkeys(tokens, 0))
        counts.update(trained)
        assert len(counts) == len(tokens)
        assert max(counts.values()) <= epochs
        finished.append(min(counts.values()))
        if corpus.is_whole:  # To fill a row, a record may come just before the last ones of the pass before.
            assert max(counts.values()) - min(counts.values()) <= 2
            continue
        for start in range(0, len(trained), len(tokens)):
            one_pass = trained[start : start + len(tokens)]
            assert len(set(one_pass)) == len(one_pass)
    assert max(finished) == epochs


@given(corpus=corpora(), shape=shapes, other_rows=st.integers(1, 9), done=st.integers(0, 20))
@pytest.mark.slow
def test_rows_are_the_same_on_any_hosts_at_any_batch_size_and_after_resuming(folder, corpus, shape, other_rows, done):
    def rows_of(batches):
        rows = np.concatenate([np.stack(batch, axis=1) for batch in batches])
        return rows[: shape[0] * other_rows * 3][rows[: shape[0] * other_rows * 3, 3].any(axis=1)]

    source = corpus.open(folder, *shape, num_epoch=2)
    whole = read(source, 40)
    np.testing.assert_equal(rows_of(read(source, 40, rows=other_rows)), rows_of(whole))
    own = list(range(0, shape[0], 2))
    np.testing.assert_equal([list(x) for x in read(source, 40, own_rows=own)], [[x[own] for x in y] for y in whole])
    _, position = read_and_save(source, done)
    again = corpus.open(folder, *shape, num_epoch=2)
    np.testing.assert_equal(read(again, 40 - done, position=position), whole[done:])
    np.testing.assert_equal(read(again, 40 - done, position=again.next_stage(position)), whole[done:])


@given(corpus=corpora(is_whole=False), shape=shapes)
def test_rows_of_text_are_full_until_the_last_batch(folder, corpus, shape):
    assert all(batch.segment_ids.all() for batch in read(corpus.open(folder, *shape, num_epoch=2))[:-1])


@settings(max_examples=25)
@given(seed=st.integers(0, 99), shortest=st.floats(0, 0.2), longest=st.floats(0.25, 1), parts=st.integers(1, 2))
@pytest.mark.slow
def test_rows_of_whole_records_are_nine_tenths_full(folder, seed, shortest, longest, parts):
    """Some records must be short: no order can fill a row that holds only one of them."""
    bounds = max(3, int(100 * shortest * (1 - longest))), int(100 * longest) + 1
    corpus = Corpus(np.random.default_rng(seed).integers(*bounds, (parts, 300)).tolist(), [1, 3], is_whole=True)
    batches = read(corpus.open(folder, 4, 100, num_epoch=2))
    assert fill(batches[:-1]) >= 0.9
    first_ids = {ids[0] for part in range(parts) for ids in corpus.documents(part)}
    assert {x for batch in batches for x in batch.inputs[(batch.positions == 0) & (batch.segment_ids > 0)]} <= first_ids


@given(count=st.integers(1, 3000), key=st.integers(0, 2**64 - 1))
def test_a_shuffle_is_a_permutation(count, key):
    assert sorted(shuffled(np.arange(count), count, key).tolist()) == list(range(count))


def test_the_shuffle_that_saved_positions_rely_on_stays_as_it_is():
    assert shuffled(np.arange(8), 8, 0).tolist() == [3, 5, 1, 2, 6, 7, 0, 4]
    assert shuffled(np.arange(3), 10**12, 7).tolist() == [695945377090, 313560392664, 484757002856]


@settings(max_examples=10)
@given(count=st.integers(2000, 5000), seed=st.integers(0, 99), shape=shapes, is_whole=st.booleans())
def test_the_records_of_a_sorted_file_are_shuffled_one_by_one(folder, count, seed, shape, is_whole):
    source = Corpus([[3] * count], [1], is_whole).open(folder, 64 * shape[0], shape[1], data_shuffle_seed=seed)
    order = np.array([x // 4 for x in targets(read(source)) if x % 4 == 1])
    # These bounds are about five standard deviations of a true shuffle.
    assert np.count_nonzero(np.abs(np.diff(order)) == 1) <= 12
    for other in (np.arange(count), np.roll(order, 1)):
        assert abs(np.corrcoef(order, other)[0, 1]) < 5 / count**0.5
    assert np.abs(order[:2000].reshape(10, 200).mean(axis=1) / count - 0.5).max() < 0.1


def test_one_long_text_is_read_from_all_over_and_still_has_long_stretches_for_a_later_stage(folder):
    corpus = Corpus([[600_000]], [1], is_whole=False)
    batches, position = read_and_save(corpus.open(folder, 16, 32), 300)
    tenths = [np.bincount(batch.inputs[:, 0] // 60_000, minlength=10) for batch in batches]
    assert min(map(np.count_nonzero, tenths)) >= 4
    assert np.abs(np.sum(tenths[200:], axis=0) / 1600 - 0.1).max() < 0.05
    longer = corpus.open(folder, 16, 512)
    batches = read(longer, 5, position=longer.next_stage(position))
    assert np.mean([batch.positions for batch in batches]) > 0.75 * 256


@settings(max_examples=8)
@given(
    rows=st.sampled_from([8, 16]), length=st.sampled_from([512, 2048]), hosts=st.sampled_from([2, 8]), data=st.data()
)
@pytest.mark.slow
def test_a_host_reads_only_its_rows_and_ten_times_the_corpus_costs_no_more_to_resume(folder, rows, length, hosts, data):
    def resuming(count, own_rows):
        name = folder / f"{count}.jsonl"
        if not name.exists():
            write(name, records(f"{number} " + "text " * 200 for number in range(count)))
        keys = {"max_target_length": length, "base_output_directory": folder, "eval_interval": -1}
        _, position = read_and_save(dataset(name, rows, **keys), done)
        sizes = []
        with pytest.MonkeyPatch.context() as patch:
            real = files.read_ranges
            patch.setattr(files, "read_ranges", lambda *x: (got := real(*x), sizes.append((x[0], len(got))))[0])
            tracemalloc.start()
            batches = dataset(name, rows, **keys).batches(position, own_rows)
            for _ in range(4):  # Reading ahead would make the count depend on timing.
                next(batches._maybe_nonnative_parent)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert all(".ids." in path or ".table." in path for path, _ in sizes)
        return sum(size for path, size in sizes if ".ids." in path), sum(size for _, size in sizes), peak

    done, own = data.draw(st.integers(1, 20)), range(rows // hosts)
    small, large = resuming(3000, own), resuming(30_000, own)
    assert large[0] <= 2.5 * (4 * len(own) * length * 2)  # An id has 2 bytes, and reads are rounded up to pages.
    assert large[1] - large[0] <= 2048 * 512  # The table is read for a fixed number of passages at a time.
    assert large[2] < 1.5 * small[2] + (1 << 20)


@pytest.mark.parametrize("rows", [8, 64])
def test_short_and_long_conversations_keep_their_shares_of_tokens_in_full_rows(rows):
    def conversations(letter, size, count):
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": letter * (size - 20)}]
        return write(f"{letter}.jsonl", lines([{"messages": turns}] * count))

    mixture = f"{conversations('x', 150, 100)},0.5;{conversations('z', 730, 30)},0.5"
    batches = read(dataset(mixture, rows, use_sft=True, max_target_length=2048, num_epoch=40))[:-1]
    assert fill(batches) > 0.9
    for fifth in np.array_split(np.concatenate([batch.targets for batch in batches]), 5):
        short, long = (np.count_nonzero(fifth == ord(x)) * size / (size - 20) for x, size in (("x", 150), ("z", 730)))
        assert short / (short + long) == pytest.approx(0.5, abs=0.02)


def test_a_few_long_records_fill_every_row_and_cost_only_what_is_taken(monkeypatch):
    source = dataset(write("a.jsonl", records(["a few words " * 370_000] * 2)), 256, max_target_length=256)
    assert fill(read(source)[:-1]) == 1
    sizes, real = [], files.read_ranges
    monkeypatch.setattr(files, "read_ranges", lambda *x: (got := real(*x), sizes.append(len(got)))[0])
    read(source, 1, rows=8)
    assert sum(sizes) < 64 << 10


def test_a_part_that_stays_or_returns_goes_on_from_its_place_under_new_weights(folder, caplog):
    corpus, given, position = Corpus([[5] * 400] * 3, [1, 1, 1], is_whole=False), [], None
    for parts, weights in (([0, 1], [1, 1, 0]), ([2, 1], [0, 1, 4]), ([0, 1, 2], [3, 1, 1])):
        source = corpus._replace(weights=weights).open(folder, 5, 10, parts)
        batches, position = read_and_save(source, 10, position and source.next_stage(position))
        assert [len(by_part(batches, part)) for part in range(3)] == [500 * x // sum(weights) for x in weights]
        given += targets(batches)
    assert len(set(given)) == len(given) == 1500
    assert "from its beginning" not in caplog.text

    longer = Corpus([[5] * 401], [1], is_whole=False).open(folder, 5, 10)
    longer.next_stage(position)
    assert "0.jsonl starts from its beginning" in caplog.text


def test_a_few_conversations_fill_a_large_batch_and_rows_that_cannot_be_filled_get_a_warning(folder, caplog):
    def opened(lengths, rows):
        source = Corpus([lengths], [1], is_whole=True).open(folder, rows, 2048, num_epoch=3)
        ahead = passes.look_ahead(source.order(None))
        passes.warn_of_padding(source.settings, ahead, rows)
        return source, ahead

    source, ahead = opened(np.random.default_rng(0).integers(100, 1500, 200).tolist(), 128)
    first, last = read(source)
    assert fill([first]) > 0.97
    assert ahead[:2] == (128 + np.count_nonzero(last.segment_ids[:, 0]), True)
    assert "padding" not in caplog.text
    opened([1200] * 9, 128)
    assert "Rows are only 59% full" in caplog.text and "only 27 rows for a batch of 128" in caplog.text


@pytest.mark.parametrize(("length", "later"), [(48, 160), (160, 48), (48, 80)])
def test_conversations_keep_their_place_in_a_stage_that_cuts_them_elsewhere(length, later, caplog):
    def conversation(number):
        turns = ["?" * (3 if number % 7 else 70), f"<{number}>", *["And?", "So." * 8] * (number % 3 == 0)]
        return {"messages": [{"role": ("user", "assistant")[x % 2], "content": text} for x, text in enumerate(turns)]}

    def numbers(batches):
        return [int(x) for x in re.findall(rb"<(\d+)>", bytes(x for x in targets(batches) if x < 256))]

    name = write("a.jsonl", lines(map(conversation, range(200))))
    before, position = read_and_save(dataset(name, use_sft=True, max_target_length=length), 4)
    source = dataset(name, use_sft=True, max_target_length=later)
    given = numbers(before + read(source, position=source.next_stage(position)))
    assert len(given) == len(set(given)) and set(given) >= {number for number in range(200) if number % 7}
    assert "from its beginning" not in caplog.text

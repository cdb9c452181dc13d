"""The rows of an evaluation set."""

import json
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from maxmoe.data.dataset import Dataset
from maxmoe.data.order.held_out import predicted_bytes
from tests.support import small_config


def evaluation_sets(texts_by_file, rows=2, **keys):
    for name, texts in texts_by_file.items():
        Path(name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    config = small_config(dataset_type="grain", grain_eval_files=";".join(texts_by_file), eval_interval=1, **keys)
    return Dataset(config, rows, is_training=False).sets()


def segments(dataset):
    """Each segment's ids, with its last target."""
    with closing(dataset.batches()) as batches:
        rows = [row for batch in batches for row in zip(batch.inputs, batch.targets, batch.segment_ids, strict=True)]
    return [
        (*inputs[numbers == number].tolist(), int(targets[numbers == number][-1]))
        for inputs, targets, numbers in rows
        for number in np.unique(numbers[numbers > 0])
    ]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=20)
@given(st.lists(st.text("aé語 ", min_size=1, max_size=40), min_size=1, max_size=12), st.integers(1, 5), st.booleans())
def test_only_a_document_longer_than_a_row_is_cut_and_its_bytes_are_counted_whole(texts, rows, packing):
    (dataset,) = evaluation_sets({"a.jsonl": texts}, rows, packing=packing).values()
    documents = [(256, *text.encode(), 257) for text in texts]
    pieces = [ids[start : start + 17] for ids in documents for start in range(0, len(ids) - 1, 16)]
    assert Counter(segments(dataset)) == Counter(pieces)
    assert predicted_bytes(dataset.order(None), 10**6, dataset.encoder.tokenizer) == len("".join(texts).encode())


def test_each_part_is_a_set_in_the_order_given():
    sets = evaluation_sets({"z.jsonl": ["zz"], "a.jsonl": ["a", "a"]})
    assert {name: segments(x) for name, x in sets.items()} == {
        "z.jsonl": [(256, 122, 122, 257)],
        "a.jsonl": [(256, 97, 257)] * 2,
    }
    assert list(sets) == ["z.jsonl", "a.jsonl"]


def test_a_few_rows_sample_many_long_documents():
    (dataset,) = evaluation_sets({"a.jsonl": [letter * 800 for letter in "abcdefgh"]}).values()
    assert len({ids[1] for ids in segments(dataset)[:16]}) > 4


def test_only_the_answers_bytes_count_under_completion_only():
    turns = [{"role": role, "content": text} for role, text in [("user", "Why?"), ("assistant", "Voilà")] * 2]
    Path("a.jsonl").write_text(json.dumps({"messages": turns}))
    keys = {"use_sft": True, "sft_train_on_completion_only": True, "max_target_length": 64}
    config = small_config(dataset_type="grain", grain_eval_files="a.jsonl", eval_interval=1, **keys)
    dataset = Dataset(config, 1, is_training=False)
    assert predicted_bytes(dataset.order(None), 1, dataset.encoder.tokenizer) == 2 * len("Voilà".encode())

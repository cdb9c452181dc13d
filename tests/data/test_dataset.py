import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maxmoe.io.errors import InputError
from tests.data.helpers import BOS, EOS, TEXT, dataset, pairs, predictions, read, read_and_save, records, write


@given(
    documents=st.lists(
        st.text(st.characters(codec="utf-8"), max_size=30) | st.just(TEXT[:200]), min_size=1, max_size=8
    ),
    rows=st.integers(1, 5),
    epochs=st.integers(1, 3),
    packing=st.booleans(),
)
def test_every_token_is_a_target_once_an_epoch(tmp_path_factory, documents, rows, epochs, packing):
    path = write(tmp_path_factory.getbasetemp() / "documents.jsonl", records(documents))
    batches = read(dataset(path, rows, num_epoch=epochs, packing=packing))
    assert predictions(batches) == pairs(documents * epochs)
    assert packing or max(batch.segment_ids.max() for batch in batches) == 1


def test_rows_hold_pieces_of_documents_with_their_own_positions():
    first, second = read(dataset(write("a.jsonl", records(["ab", "cdefghi"])), rows=1, enable_data_shuffling=False))
    assert first.inputs.tolist() == [[BOS, *b"ab", BOS, *b"cdef"]]
    assert first.targets.tolist() == [[*b"ab", EOS, *b"cdefg"]]
    assert first.positions.tolist() == [[0, 1, 2, 0, 1, 2, 3, 4]]
    assert first.segment_ids.tolist() == [[1, 1, 1, 2, 2, 2, 2, 2]]
    assert second.segment_ids.tolist() == [[1, 1, 1, 0, 0, 0, 0, 0]]


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("text", [TEXT, "x" * 28], ids=["many passages", "3.5 rows"])
def test_a_text_file_is_one_document(text, is_training):
    assert predictions(read(dataset(write("a.txt", text), is_training=is_training))) == pairs([text])


def test_bos_and_eos_can_be_left_out():
    assert predictions(read(dataset(write("a.txt", "abc"), add_bos=False, add_eos=False))) == {(97, 98): 1, (98, 99): 1}


def test_the_order_follows_the_seed_and_differs_between_epochs():
    def order(**keys):
        batches = read(
            dataset(
                write("a.jsonl", records(letter * 7 for letter in "abcdefgh")),
                rows=1,
                packing=False,
                num_epoch=2,
                **keys,
            )
        )
        return "".join(chr(batch.targets[0, 0]) for batch in batches)

    assert order(enable_data_shuffling=False) == "abcdefgh" * 2
    assert order() == "gahbdecfheafgcdb"  # Saved positions rely on this very order.
    assert order(data_shuffle_seed=7) != order()


@pytest.mark.parametrize("kind", ["grain", "synthetic", "builtin"])
def test_resuming_and_reading_only_some_rows_give_the_same_batches(kind):
    source = dataset(write("a.txt", TEXT), num_epoch=2) if kind == "grain" else dataset("", dataset_type=kind)
    whole = read(source, 100)
    for done in (1, 37, 70):
        _, position = read_and_save(source, done)
        np.testing.assert_equal(read(source, 100 - done, position=position), whole[done:])
    np.testing.assert_equal(
        [batch.inputs for batch in read(source, 20, own_rows=[2])], [batch.inputs[2:] for batch in whole[:20]]
    )
    assert not np.array_equal(whole[0].inputs, whole[1].inputs)


def test_resuming_on_other_data_says_what_differs(caplog):
    _, position = read_and_save(dataset(write("a.txt", TEXT)), 1)
    with pytest.raises(InputError, match="data_shuffle_seed was 0 and is 1"):
        dataset("a.txt", data_shuffle_seed=1).batches(position)
    with pytest.raises(InputError, match=r"a\.txt has changed"):
        dataset(write("a.txt", TEXT.upper())).batches(position)

    builtin = dataset("", dataset_type="builtin")
    np.testing.assert_equal(read(builtin, 1, position=read_and_save(builtin, 1)[1] | {"files": []}), read(builtin, 1))
    assert "starts afresh" in caplog.text


def test_the_built_in_held_out_files_are_not_trained_on():
    train, held_out = (
        {file.path for file, _ in dataset("", dataset_type="builtin", is_training=flag).parts[0].files}
        for flag in (True, False)
    )
    assert len(train) > 10 * len(held_out) > 0
    assert not train & held_out


def test_folders_and_globs():
    Path("my [data]").mkdir()
    write("my [data]/a.txt", "ab"), write("my [data]/b.jsonl", records(["cd"])), write("my [data]/.DS_Store", b"\xff")
    assert predictions(read(dataset("my [data]"))) == pairs(["ab", "cd"])
    assert predictions(read(dataset("*/*.txt"))) == pairs(["ab"])
    with pytest.raises(InputError, match="matches no file"):
        dataset("*.parquet")


def test_a_tokenizer_larger_than_the_vocabulary_is_refused():
    with pytest.raises(InputError, match="258 ids, more than vocab_size=256"):
        dataset(write("a.txt", "a"), vocab_size=256)


def test_a_mixture_follows_its_weights_on_any_hosts_and_workers_and_is_evaluated_whole():
    files = f"{write('a.jsonl', records(['aaa'] * 900))},0.3;{write('b.txt', 'b' * 4000)},0.7"
    source = dataset(files, rows=4)
    whole = read(source)
    counts = Counter(x for batch in whole[:100] for x in batch.targets.ravel().tolist())
    assert counts[ord("b")] / counts.total() == pytest.approx(0.7, abs=0.03)

    for number in range(200):
        write(f"c{number}.txt", "ccc")
    counts = Counter(
        x for batch in read(dataset("c*.txt,1;b.txt,1", rows=2), 50) for x in batch.targets.ravel().tolist()
    )
    assert counts[ord("b")] / counts.total() == pytest.approx(0.5, abs=0.06)

    np.testing.assert_equal(read(dataset(files, rows=4, grain_worker_count=3)), whole)
    for rows in ([0, 1], [2, 3]):
        own = read(source, 100, own_rows=rows)
        np.testing.assert_equal([list(batch) for batch in own], [[x[rows] for x in batch] for batch in whole[:100]])
    assert predictions(read(dataset(files, is_training=False))) == pairs(["aaa"] * 900 + ["b" * 4000])
    with pytest.raises(InputError, match="weights and file counts was"):
        dataset(files.replace("0.3", "0.4"), rows=4).batches(read_and_save(source, 1)[1])
    for bad in ("a.jsonl;b.txt,1", "a.jsonl,0;b.txt,1", "a.jsonl,nan"):
        with pytest.raises(InputError, match="needs a weight above 0"):
            dataset(bad)
    assert predictions(read(dataset("a.jsonl;b.txt", is_training=False))) == pairs(["aaa"] * 900 + ["b" * 4000])


def test_data_workers_start_no_jax_back_end():
    code = "from tests.data.helpers import *; assert read(dataset('a.txt', grain_worker_count=2)); "
    code += "from jax._src import distributed, xla_bridge; "
    code += "assert not xla_bridge.backends_are_initialized() and distributed.global_state.client is None"
    write("a.txt", TEXT)
    subprocess.run(
        [sys.executable, "-c", code], check=True, env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    )

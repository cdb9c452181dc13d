import codecs
import itertools
import json
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import maxmoe
from maxmoe.data import passages
from maxmoe.data.dataset import Dataset
from maxmoe.errors import InputError

BOS, EOS = 256, 257
TEXT = "".join(f"line {i}: {'é€' * (i % 7)}\n{'' if i % 5 else chr(10)}" for i in range(60)) + "ü" * 300


def dataset(files, rows=3, is_training=True, **keys):
    keys = {"dataset_type": "grain", "grain_train_files": files, "grain_eval_files": files, "eval_interval": 1} | keys
    return Dataset(maxmoe.load_config(**{"max_target_length": 8} | keys), rows, is_training)


def read(source, count=None, **options):
    with closing(source.batches(**options)) as batches:
        return list(itertools.islice(batches, count))


def write(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(name)


def records(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def predictions(batches):
    return Counter(
        (int(a), int(b))
        for batch in batches
        for a, b in zip(batch.inputs[batch.segment_ids > 0], batch.targets[batch.segment_ids > 0], strict=True)
    )


def pairs(documents):
    return Counter(pair for text in documents for pair in itertools.pairwise([BOS, *text.encode(), EOS]))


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


def test_a_few_long_records_fill_every_row_and_too_little_data_gets_a_warning(caplog):
    batches = read(dataset(write("a.jsonl", records([TEXT] * 3)), rows=8))
    assert np.mean([batch.segment_ids > 0 for batch in batches]) > 0.8
    assert "padding" not in caplog.text
    dataset("a.jsonl", rows=64)
    assert "much of each batch will be padding" in caplog.text


def test_bos_and_eos_can_be_left_out():
    assert predictions(read(dataset(write("a.txt", "abc"), add_bos=False, add_eos=False))) == {(97, 98): 1, (98, 99): 1}


@given(text=st.text("ab€\n", min_size=1, max_size=40), size=st.integers(1, 6))
def test_passages_do_not_depend_on_line_ends(tmp_path_factory, text, size):
    folder = tmp_path_factory.getbasetemp()
    clean = passages.TextFile(Path(write(folder / "clean.txt", text)), size)
    saved = passages.TextFile(Path(write(folder / "saved.txt", "\ufeff" + text.replace("\n", "\r\n"))), size)
    assert [saved[i] for i in range(len(saved))] == [clean[i] for i in range(len(clean))]
    assert "".join(clean[i].text for i in range(len(clean))) == text
    assert saved.checksum == clean.checksum


def test_json_lines_as_people_save_them_give_the_same_batches():
    clean = records(TEXT.split("\n"))
    saved = codecs.BOM_UTF8 + clean.replace("\n", "\r\n \r\n").rstrip().encode()
    np.testing.assert_equal(read(dataset(write("b.JSONL", saved))), read(dataset(write("a.jsonl", clean))))


def test_the_order_follows_the_seed_and_differs_between_epochs():
    def order(**keys):
        batches = read(dataset(write("a.jsonl", records("abcdefgh")), rows=1, packing=False, num_epoch=2, **keys))
        return "".join(chr(batch.targets[0, 0]) for batch in batches)

    assert order(enable_data_shuffling=False) == "abcdefgh" * 2
    # Saved positions rely on these very orders, so an upgrade of Grain must not change them.
    assert order() == "aeghfdbcfhgaebdc"
    assert order(data_shuffle_seed=7) != order()


@pytest.mark.parametrize("kind", ["grain", "synthetic", "builtin"])
def test_resuming_and_reading_only_some_rows_give_the_same_batches(kind):
    source = dataset(write("a.txt", TEXT), num_epoch=2) if kind == "grain" else dataset("", dataset_type=kind)
    whole = read(source, 100)
    for done in (1, 37, 70):
        with closing(source.batches()) as batches:
            for _ in range(done):
                next(batches)
            position = json.loads(json.dumps(source.position(batches.get_state())))
        np.testing.assert_equal(read(source, 100 - done, position=position), whole[done:])
    np.testing.assert_equal(
        [batch.inputs for batch in read(source, 20, own_rows=[2])], [batch.inputs[2:] for batch in whole[:20]]
    )
    assert not np.array_equal(whole[0].inputs, whole[1].inputs)


def test_resuming_on_other_data_says_what_differs(caplog):
    position = dataset(write("a.txt", TEXT)).position({})
    with pytest.raises(InputError, match="data_shuffle_seed was 0 and is 1"):
        dataset("a.txt", data_shuffle_seed=1).batches(position)
    with pytest.raises(InputError, match=r"a\.txt has changed"):
        dataset(write("a.txt", TEXT.upper())).batches(position)

    builtin = dataset("", dataset_type="builtin")
    np.testing.assert_equal(read(builtin, 1, position=builtin.position({}) | {"files": []}), read(builtin, 1))
    assert "starts afresh" in caplog.text


def test_the_built_in_held_out_files_are_not_trained_on():
    train, held_out = (
        {tuple(file) for file in dataset("", dataset_type="builtin", is_training=flag).position({})["files"] if file[1]}
        for flag in (True, False)
    )
    assert len(train) > 10 * len(held_out) > 0
    assert not train & held_out


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": ', "a.jsonl, line 3: not a JSON record"),
        ("a.jsonl", '{"body": "a", "id": 1}', "line 1: no column text. The record has: body, id"),
        ("a.jsonl", '{"text": null}', "holds null, not text"),
        ("a.jsonl", '{"text": "\\ud800"}', "surrogate"),
        ("a.json", '[{"text": "a"}]', "expected an object"),
        ("a.txt", "one\ntwo\ncafé".encode("latin-1"), "a.txt, line 3: not UTF-8"),
        ("a.txt", "text".encode("utf-16"), "UTF-16"),
        ("a.txt", "", "holds no text"),
        ("a.csv", "text", "Set grain_file_type"),
    ],
)
def test_a_bad_file_is_named_with_its_line(name, content, message):
    with pytest.raises(InputError, match=message):
        dataset(write(name, content))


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


def test_a_format_or_tokenizer_that_only_compiles_is_refused_by_name():
    for key, value in (("tokenizer_type", "huggingface"), ("tokenizer_path", "a"), ("grain_file_type", "arrayrecord")):
        with pytest.raises(InputError, match=f"{key}={value} is not supported"):
            dataset(write("a.txt", "a"), **{key: value})

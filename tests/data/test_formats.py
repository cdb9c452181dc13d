import codecs
import csv
import gzip
import importlib
import io
import itertools
import json
import struct
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from array_record.python.array_record_module import ArrayRecordWriter
from hypothesis import given
from hypothesis import strategies as st

from maxmoe.data.cache import index
from maxmoe.data.encoding import encoder
from maxmoe.data.formats import base, json_files
from maxmoe.data.sources import files
from maxmoe.io.errors import InputError
from tests.data.helpers import TEXT, dataset, lines, pairs, predictions, read, records, write

zstd = importlib.import_module(files._ZSTD)
DOCUMENTS = [*TEXT.split("\n"), TEXT]
LLM_C_HEADER = struct.pack("<3i", 20240520, 1, 300).ljust(1024, b"\0")
IDS = [list(range(start, start + length)) for start, length in ((0, 5), (9, 1), (20, 90), (7, 2), (300, 20))]


def example(column, value):
    """A tf.train.Example, written out by the wire format's rules."""

    def varint(number):
        return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)

    def field(number, content):
        return varint(number << 3 | 2) + varint(len(content)) + content

    feature = (
        field(1, field(1, value.encode()))
        if isinstance(value, str)
        else field(3, field(1, b"".join(map(varint, value))))
    )
    return field(1, field(1, field(1, column.encode()) + field(2, feature)))


def array_record(name, values, column="text"):
    writer = ArrayRecordWriter(name, "group_size:1")
    for value in values:
        writer.write(value if isinstance(value, bytes) else example(column, value))
    writer.close()
    return name


def parquet(name, values, column="text"):
    pyarrow.parquet.write_table(pyarrow.table({"id": range(len(values)), column: values}), name, row_group_size=16)
    return name


def megatron(stem, sequences, bounds):
    sizes = np.int32([len(x) for x in sequences])
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(sizes), len(bounds))
    write(
        f"{stem}.idx",
        header + sizes.tobytes() + np.int64(2 * (np.cumsum(sizes) - sizes)).tobytes() + np.int64(bounds).tobytes(),
    )
    return write(f"{stem}.bin", np.concatenate(sequences).astype(np.uint16).tobytes())


def npy(name, array):
    np.save(name, array)
    return name


def messy(content):
    return codecs.BOM_UTF8 + content.replace("\n", "\r\n \r\n").rstrip().encode()


@pytest.mark.parametrize(
    "make",
    [
        lambda: write("b.JSONL", messy(records(DOCUMENTS))),
        lambda: write("c4-train.00000-of-01024.json.gz", gzip.compress(messy(records(DOCUMENTS)))),
        lambda: write(
            "b.jsonl.ZST",
            zstd.compress(records(DOCUMENTS[:9]).encode()) + zstd.compress(records(DOCUMENTS[9:]).encode()),
        ),
        lambda: parquet("b.parquet", DOCUMENTS),
        lambda: array_record("b.array_record-00000-of-00001", DOCUMENTS),
        lambda: write("b.json", messy(json.dumps([{"text": text} for text in DOCUMENTS], indent=2))),
        lambda: write("b.jsonl", records([None, *DOCUMENTS[:9], None, *DOCUMENTS[9:]])),
        lambda: parquet("b.parquet", [*DOCUMENTS, None]),
    ],
    ids=["as people save it", "gzip", "zstd", "parquet", "arrayrecord", "an array", "nulls", "a null in parquet"],
)
def test_every_format_gives_the_same_batches(make):
    clean = read(dataset(write("a.jsonl", records(DOCUMENTS))))
    assert predictions(clean) == pairs(DOCUMENTS)
    np.testing.assert_equal(read(dataset(make())), clean)


@pytest.fixture
def datasets_offline(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")


def test_the_datasets_library_gives_them_too(datasets_offline):
    keys = {
        "dataset_type": "hf",
        "hf_path": "json",
        "hf_train_files": write("a.jsonl", records(DOCUMENTS)),
        "eval_interval": -1,
    }
    np.testing.assert_equal(read(dataset("", **keys)), read(dataset("a.jsonl")))
    with pytest.raises(InputError, match=r"no column body\. There are: text"):
        dataset("", **keys, train_data_columns="body")

    def documents(is_training, **more):
        return predictions(read(dataset("", is_training=is_training, **keys | more)))

    assert documents(True, train_split="train[:2]") == pairs(DOCUMENTS[:2])
    assert documents(False, train_split="train[:2]", hf_eval_split="train[2:]") == pairs(DOCUMENTS[2:])
    for overlapping in ({"hf_eval_files": "a.jsonl"}, {"train_split": "train[:3]", "hf_eval_split": "train[2:]"}):
        with pytest.raises(InputError, match="so it is not held out"):
            documents(False, **overlapping)
    assert documents(False, hf_eval_files=write("b.jsonl", records(["held out"]))) == pairs(["held out"])

    for part in ("one", "two"):
        Path("set", part).mkdir(parents=True)
        write(f"set/{part}/train.jsonl", records([part]))
    keys |= {"hf_path": "set", "hf_train_files": ""}
    assert documents(True, hf_data_dir="one") == pairs(["one"])
    configs = [{"config_name": part, "data_files": f"{part}/train.jsonl"} for part in ("one", "two")]
    write("set/README.md", f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert documents(True, hf_name="two") == pairs(["two"])


def test_an_evaluation_set_of_the_datasets_library_leaves_the_training_sets_index_alone(datasets_offline):
    long, short = ([f"{name} {i} " * 150 for i in range(count)] for name, count in (("train", 120), ("eval", 80)))
    keys = {"dataset_type": "hf", "hf_path": "json", "max_target_length": 4096}
    keys |= {"hf_train_files": write("a.jsonl", records(long)), "hf_eval_files": write("b.jsonl", records(short))}
    training, evaluation = dataset("", **keys), dataset("", is_training=False, **keys)
    assert len(list(Path("runs/data_index").glob("*.json"))) == 2
    assert (predictions(read(training)), predictions(read(evaluation))) == (pairs(long), pairs(short))


def test_conversations_with_tools_read_the_same_from_every_format(datasets_offline):
    def conversation(**arguments):
        call = {"role": "assistant", "content": "", "tool_calls": [{"name": "look", "arguments": arguments}]}
        return {"messages": [{"role": "user", "content": "Hi"}, call], "tools": json.dumps([{"name": "look"}])}

    stored = [conversation(city="Paris"), conversation(ticker="X")]
    template = "{{ tools[0].function.name }}{% for m in messages %}<{{ m.content }}"
    template += "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}>{% endfor %}"
    keys = {"use_sft": True, "chat_template": template, "max_target_length": 128, "eval_interval": -1}
    keys |= {"sft_train_on_completion_only": False, "rows": 1}
    write("a.jsonl", lines(stored))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(stored), "a.parquet")
    expected = read(dataset("a.jsonl", **keys))
    assert b'look<Hi><{"name": "look", "arguments": {"city": "Paris"}}' in bytes(expected[0].inputs[0].tolist())
    np.testing.assert_equal(read(dataset("a.parquet", **keys)), expected)
    import datasets

    datasets.load_dataset("json", data_files="a.jsonl", split="train").save_to_disk("saved")
    np.testing.assert_equal(read(dataset("saved", **keys)), expected)
    for loader, name in (("json", "a.jsonl"), ("parquet", "a.parquet")):
        np.testing.assert_equal(
            read(dataset("", dataset_type="hf", hf_path=loader, hf_train_files=name, **keys)), expected
        )


def test_evaluation_has_its_own_column_and_the_index_its_own_folder():
    name = write("a.jsonl", json.dumps({"text": "unused" * 20_000, "ids": [5, 6, 7]}))
    keys = {"eval_data_columns": "ids", "tokenize_eval_data": False, "data_index_directory": "elsewhere"}
    assert predictions(read(dataset(name, is_training=False, **keys))) == {(5, 6): 1, (6, 7): 1}
    assert list(Path("elsewhere").glob("a.jsonl-*.json"))


@pytest.mark.parametrize(
    ("make", "documents"),
    [
        (lambda: write("a.jsonl", records(IDS)), IDS),
        (lambda: parquet("a.parquet", IDS), IDS),
        (lambda: array_record("a.array_record", IDS), IDS),
        (
            lambda: megatron("a", [*IDS[:2], IDS[2][:30], IDS[2][30:], *IDS[3:]], [0, 1, 2, 4, 5, 6]).removesuffix(
                ".bin"
            ),
            IDS,
        ),
        (lambda: npy("a.npy", np.arange(300, dtype=">i8")), [range(300)]),
        (lambda: npy("a.npy", np.arange(300).reshape(300, 1)), [range(300)]),
        (lambda: write("a.bin", np.arange(300, dtype="<u2").tobytes()), [range(300)]),
        (lambda: write("a.bin", np.arange(300, dtype="<u4").tobytes()), [range(300)]),
        (lambda: write("a.bin", LLM_C_HEADER + np.arange(300, dtype="<u2").tobytes()), [range(300)]),
        (lambda: npy("a.npy", np.arange(300, dtype=np.uint16).reshape(60, 5)), np.arange(300).reshape(60, 5).tolist()),
    ],
)
@pytest.mark.parametrize("is_read_in_place", [False, True])
def test_stored_ids_are_used_as_they_are(make, documents, is_read_in_place, monkeypatch):
    monkeypatch.setattr(index, "LARGE_FILE_BYTES", 0 if is_read_in_place else 1 << 20)
    name = make()
    expected = Counter(pair for ids in documents for pair in itertools.pairwise(ids))
    assert predictions(read(dataset(name, tokenize_train_data=False))) == expected
    with pytest.raises(InputError, match=r"a\.\w+, (line 5|row 5|record 5|document).* out of range for vocab_size=260"):
        dataset(name, tokenize_train_data=False, vocab_size=260)


@given(content=st.text("ab €\n", min_size=1, max_size=60), piece=st.integers(1, 9), block=st.integers(1, 7))
def test_pieces_cover_a_text_whatever_its_line_ends(content, piece, block):
    def pieces(stored, block_bytes):
        return list(encoder._pieces(base.decoded("", io.BufferedReader(io.BytesIO(stored.encode())), block_bytes)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoder, "PIECE_CHARACTERS", piece)
        clean = pieces(content, 1000)
        assert pieces(content.replace("\n", "\r\n"), block) == clean
    assert "".join(piece.text for piece in clean) == content
    assert [piece.is_last for piece in clean] == [False] * (len(clean) - 1) + [True]


def test_what_only_pythons_parser_takes_is_read_in_a_column_that_is_not_used():
    """JavaScript cuts titles in the middle of an emoji, and Python writes NaN."""
    deep = "[" * 300 + "]" * 300
    messy = f'{{"text": "one", "title": "\\ud83d"}}\n{{"text": "two", "score": NaN, "tree": {deep}}}'
    assert predictions(read(dataset(write("a.jsonl", messy)))) == pairs(["one", "two"])


def test_a_compressed_text_reads_like_a_plain_one():
    np.testing.assert_equal(
        read(dataset(write("a.txt.gz", gzip.compress(("\ufeff" + TEXT).encode())))), read(dataset(write("a.txt", TEXT)))
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: write("a.jsonl", '{"text": "a"}\n\n{"text": '), "a.jsonl, line 3: not a JSON record"),
        (lambda: write("a.json.gz", gzip.compress(b'\n{"text": "caf\xe9"}')), "a.json.gz, line 2: not UTF-8"),
        (lambda: write("a.jsonl", '{"body": "a", "id": 1}'), "line 1: no column text. There are: body, id"),
        (lambda: write("a.jsonl", '{"body": "a"}'), "Name one in train_data_columns. .* set skip_bad_records=true"),
        (lambda: write("a.jsonl", '{"messages": []}'), "or set use_sft=true"),
        (lambda: write("a.jsonl", '{"input_ids": [1]}'), "or set tokenize_train_data=false"),
        (lambda: write("a.jsonl", '{"text": null}'), "holds no text"),
        (lambda: write("a.jsonl", '{"text": 5}'), "holds 5, not text"),
        (lambda: write("a.jsonl", '{"text": [1]}'), "set tokenize_train_data=false"),
        (lambda: write("a.jsonl", '{"text": "\\ud800"}'), "surrogate"),
        (lambda: write("a.json", '["a"]'), "expected an object"),
        (lambda: write("a.json", '[{"text": "a"}, {"body": "b"}]'), "a.json, record 2: no column text"),
        (lambda: write("a.json", '[{"text": "a"}, {"text": '), "a.json, record 2: not JSON, or cut short"),
        (lambda: write("a.json", '[{"text": "a"}] [{"text": "b"}]'), "more follows the array"),
        (lambda: write("a.csv", "id;body\n1;a"), "a.csv, line 1: no column text. There are: id, body"),
        (lambda: write("a.csv", 'text\n"a\nb"\nc, d'), "a.csv, line 4: it has 2 cells for 1 columns"),
        (lambda: write("a.csv", 'text\na\n"b'), "a.csv, line 3: its quotes do not match"),
        (lambda: write("a.csv", "text\ncafé".encode("latin-1")), "a.csv, line 2: not UTF-8"),
        (lambda: write("a.jsonl.gz", gzip.compress(records(DOCUMENTS).encode())[:-20]), "damaged or cut short"),
        (lambda: write("a.jsonl.zst", zstd.compress(records(DOCUMENTS).encode())[:-20]), "damaged or cut short"),
        (lambda: write("a.txt", "one\ntwo\ncafé".encode("latin-1")), "a.txt, line 3: not UTF-8"),
        (lambda: write("a.txt", "text".encode("utf-16")), "UTF-16"),
        (lambda: write("a.txt", ""), "holds no text"),
        (lambda: write("a.doc", "text"), "Set grain_file_type"),
        (lambda: parquet("a.parquet", ["a"], "body"), "a.parquet: no column text. There are: id, body"),
        (lambda: parquet("a.parquet", [b"a", b"\xff"]), "a.parquet, row 2: not UTF-8"),
        (lambda: write("a.arrow", "text"), "a.arrow: "),
        (lambda: write("a.parquet", "text"), "a.parquet: "),
        (lambda: array_record("a.array_record", ["a"], "body"), "record 1: no column text. There are: body"),
        (lambda: array_record("a.array_record", ["a", b"\xff"]), "record 2: not a tf.train.Example"),
        (lambda: write("a.array_record", "text"), "not a whole ArrayRecord"),
        (lambda: npy("a.npy", np.ones(3)), "must hold integers"),
        (lambda: write("a.npy", Path(npy("a.npy", np.arange(9))).read_bytes()[:-1]), "its 9 ids need"),
        (lambda: write("a.bin", "abcd"), "out of range .* set token_dtype"),
        (lambda: (write("a.idx", "ab"), write("a.bin", "ab"))[1], "a.idx is not a whole Megatron index"),
        (lambda: npy("a.npy", np.arange(1)), "no document with a token to predict"),
    ],
)
def test_a_bad_file_is_named_with_its_line(make, message):
    with pytest.raises(InputError, match=message):
        dataset(make())
    assert not list(Path().rglob("*.partial"))


def test_a_compressed_record_is_refused_once_it_passes_the_limit(monkeypatch):
    monkeypatch.setattr(json_files, "MAX_RECORD_BYTES", 1000)
    # It is cut short, so reading to its end would fail in another way.
    endless = gzip.compress(json.dumps({"text": "a" * 10**7}).encode())[:-20]
    with pytest.raises(InputError, match="line 1: a record is larger than 256 MiB"):
        dataset(write("a.jsonl.gz", endless))


def test_token_dtype_overrules_the_look_of_the_ids():
    name = write("a.bin", np.uint16([5, 0, 6, 0]).tobytes())
    assert predictions(read(dataset(name))) == {(5, 6): 1}
    assert predictions(read(dataset(name, token_dtype="uint16"))) == {(5, 0): 1, (0, 6): 1, (6, 0): 1}


def test_a_json_array_is_read_in_parts_whatever_the_size_of_its_records():
    texts = ["a" * 700_000, "é" * 3_000_000, "]", *["b, c"] * 9]
    name = write("a.json", json.dumps([{"text": text} for text in texts], ensure_ascii=False))
    assert dataset(name).parts[0].key == dataset(write("a.jsonl", records(texts))).parts[0].key


@pytest.mark.parametrize(
    ("name", "delimiter", "start"),
    [
        ("a.csv", ",", "id,text\r\n"),
        ("a.CSV", ";", '\ufeffsep=;\nMy data;\n\n"id"; Text \n'),
        ("a.tsv", "\t", "id\ttext\n"),
    ],
)
def test_a_table_as_text_reads_like_its_records(name, delimiter, start, caplog):
    texts, table = [*filter(None, DOCUMENTS), 'a "b", c; d\te'], io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows([*enumerate(texts), ("", ""), (99, "")])
    np.testing.assert_equal(
        read(dataset(write(name, start + table.getvalue()))), read(dataset(write("a.jsonl", records(texts))))
    )
    assert "left out 1 record whose text is null" in caplog.text


def test_a_space_after_each_comma_is_no_part_of_the_text():
    assert predictions(read(dataset(write("a.csv", 'id, text\n1, "a, b"\n2, c')))) == pairs(["a, b", "c"])


def test_markdown_is_text():
    np.testing.assert_equal(read(dataset(write("a.md", TEXT))), read(dataset(write("a.txt", TEXT))))


def test_a_folder_from_save_to_disk_gives_the_split_that_is_meant(datasets_offline):
    import datasets

    splits = {"train": DOCUMENTS, "test": ["held out"]}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": own}) for name, own in splits.items()})
    saved.save_to_disk("set")
    datasets.load_from_disk("set/train").map(lambda record: {"text": "It leaves a cache file behind."})
    clean = read(dataset(write("a.jsonl", records(DOCUMENTS))))
    for name in ("set", "set/train"):
        np.testing.assert_equal(read(dataset(name)), clean)
        np.testing.assert_equal(read(dataset("", dataset_type="hf", hf_path=name, eval_interval=-1)), clean)
    assert predictions(read(dataset("set", is_training=False))) == pairs(["held out"])
    keys = {"dataset_type": "hf", "hf_path": "set", "hf_eval_split": "train[:2]", "eval_interval": -1}
    assert predictions(read(dataset("", is_training=False, **keys))) == pairs(DOCUMENTS[:2])


QUESTION, ANSWER = {"role": "user", "content": "Add.\n\n1, 2"}, {"role": "assistant", "content": "3"}


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": [{"from": "human", "value": "Add.\n\n1, 2"}, {"from": "gpt", "value": "3"}]},
        {"instruction": "Add.", "input": "1, 2", "output": "3"},
        {"instruction": "Add.\n\n1, 2", "input": "", "output": 3},
        {"prompt": "Add.\n\n1, 2", "completion": "3"},
        {"prompt": [QUESTION], "completion": [ANSWER]},
        {"messages": json.dumps([QUESTION, ANSWER])},
    ],
    ids=["sharegpt", "alpaca", "alpaca without input", "completion", "completion as messages", "as text"],
)
def test_every_form_of_a_conversation_reads_like_messages(record):
    keys = {"use_sft": True, "max_target_length": 64}
    clean = read(dataset(write("a.jsonl", lines([{"messages": [QUESTION, ANSWER]}] * 3)), **keys))
    assert predictions(clean) == {(32, 51): 3, (51, 257): 3}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record] * 3), "b.parquet")
    with open("b.csv", "w", newline="") as file:
        cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
        csv.writer(file).writerows([record, cells, cells, cells])
    with_nulls = [record, dict.fromkeys(record), record, {"messages": [QUESTION, ANSWER | {"content": None}]}, record]
    names = [write("b.json", json.dumps(with_nulls)), "b.parquet"]
    for name in names if isinstance(record.get("prompt"), list) else [*names, "b.csv"]:
        np.testing.assert_equal(read(dataset(name, **keys)), clean)


def test_labels_and_padding_beside_stored_ids_are_honoured():
    stored = [
        {"input_ids": [1, 2, 3, 4, 0], "labels": [-100, -100, 3, 4, -100], "attention_mask": [1, 1, 1, 1, 0]},
        {"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]},
    ]
    (batch,) = read(dataset(write("a.jsonl", lines(stored)), 1, tokenize_train_data=False, enable_data_shuffling=False))
    assert batch.targets.tolist() == [[2, 3, 4, 6, 7, 0, 0, 0]]
    assert batch.in_loss.tolist() == [[0, 1, 1, 0, 1, 0, 0, 0]]
    shifted = write("b.jsonl", lines([{"input_ids": [1, 2, 3], "labels": [2, 3, -100]}]))
    with pytest.raises(InputError, match=r"line 1: .* must not be shifted"):
        dataset(shifted, tokenize_train_data=False)


def test_bad_records_can_be_left_out_and_are_counted_at_every_start(caplog):
    texts = DOCUMENTS * 30
    name = write("a.jsonl", records(texts[:1]) + '{"text": \n{"body": "a"}\n' + records(texts[1:]))
    for _ in range(2):
        caplog.clear()
        assert (
            dataset(name, skip_bad_records=True).parts[0].key == dataset(write("b.jsonl", records(texts))).parts[0].key
        )
        assert "left out 2 bad records. The first is a.jsonl, line 2: not a JSON record" in caplog.text
    with pytest.raises(InputError, match="line 2"):
        dataset(name)


def test_an_error_in_the_evaluation_files_names_the_evaluations_keys():
    with pytest.raises(InputError, match="set tokenize_eval_data=false"):
        dataset(write("a.jsonl", records([[1, 2]])), is_training=False)
    with pytest.raises(InputError, match="Name one in eval_data_columns"):
        dataset(write("a.jsonl", '{"body": "a"}'), is_training=False)
    with pytest.raises(InputError, match="narrow grain_eval_files"):
        dataset(write("a.doc", "a"), is_training=False)

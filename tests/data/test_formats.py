import codecs
import gzip
import importlib
import itertools
import json
import os
import struct
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from array_record.python.array_record_module import ArrayRecordWriter
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given
from hypothesis import strategies as st

from maxmoe.data import files
from maxmoe.data.documents import Field
from maxmoe.data.formats import json_lines, text
from maxmoe.errors import InputError
from tests.data.helpers import TEXT, dataset, pairs, predictions, read, records, write

zstd = importlib.import_module(files._ZSTD)
DOCUMENTS = [*TEXT.split("\n"), TEXT]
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
    ],
    ids=["as people save it", "gzip", "zstd", "parquet", "arrayrecord"],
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
    assert documents(False, hf_eval_split="train[2:]") == pairs(DOCUMENTS[2:])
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
    assert len(list(Path("runs/data_index").glob("*.npy"))) == 2
    assert (predictions(read(training)), predictions(read(evaluation))) == (pairs(long), pairs(short))


def test_conversations_with_tools_read_the_same_from_every_format(datasets_offline):
    def conversation(**arguments):
        call = {"role": "assistant", "content": "", "tool_calls": [{"arguments": arguments}]}
        return {"messages": [{"role": "user", "content": "Hi"}, call], "tools": json.dumps([{"name": "look"}])}

    stored = [conversation(city="Paris"), conversation(ticker="X")]
    template = "{{ tools[0].name }}{% for m in messages %}<{{ m.content }}{{ m.tool_calls }}>{% endfor %}"
    keys = {"use_sft": True, "chat_template": template, "max_target_length": 128, "eval_interval": -1}
    keys |= {"sft_train_on_completion_only": False, "rows": 1}
    lines = write("a.jsonl", "".join(json.dumps(record) + "\n" for record in stored))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(stored), "a.parquet")
    expected = read(dataset(lines, **keys))
    assert b"look<Hi><[{'arguments': {'city': 'Paris'}}]" in bytes(expected[0].inputs[0].tolist())
    np.testing.assert_equal(read(dataset("a.parquet", **keys)), expected)
    for loader, name in (("json", lines), ("parquet", "a.parquet")):
        np.testing.assert_equal(
            read(dataset("", dataset_type="hf", hf_path=loader, hf_train_files=name, **keys)), expected
        )


@pytest.mark.parametrize(
    "pattern", ["data", "data/", "data/*", "data/**/*.txt", "data/.old", "data/.*/*", "data/.c.txt"]
)
def test_a_bucket_and_a_disk_hide_the_same_files(pattern, monkeypatch):
    bucket = MemoryFileSystem(global_store=False, skip_instance_cache=True)
    names = ["data/a.txt", "data/more/b.txt", "data/.c.txt", "data/.old/d.txt", "data/more/.old/e.txt", "data/_SUCCESS"]
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        bucket.pipe(write(name, "text"), b"text")

    def without_scheme(method):
        return lambda path: [found.lstrip("/") for found in method(path.removeprefix("gs://"))]

    listing = SimpleNamespace(glob=without_scheme(bucket.glob), find=without_scheme(bucket.find))
    monkeypatch.setattr(files, "_bucket", lambda: listing)
    assert files.find_files("key", f"gs://{pattern}") == [f"gs://{name}" for name in files.find_files("key", pattern)]


def test_evaluation_has_its_own_column_and_the_index_its_own_folder():
    name = write("a.jsonl.gz", gzip.compress(json.dumps({"text": "unused", "ids": [5, 6, 7]}).encode()))
    keys = {"eval_data_columns": "ids", "tokenize_eval_data": False, "data_index_directory": "elsewhere"}
    assert predictions(read(dataset(name, is_training=False, **keys))) == {(5, 6): 1, (6, 7): 1}
    assert list(Path("elsewhere").glob("a.jsonl.gz-*.npy"))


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
        (lambda: npy("a.npy", np.arange(300, dtype=np.uint16).reshape(60, 5)), np.arange(300).reshape(60, 5).tolist()),
    ],
)
def test_stored_ids_are_used_as_they_are(make, documents):
    name = make()
    expected = Counter(pair for ids in documents for pair in itertools.pairwise(ids))
    assert predictions(read(dataset(name, tokenize_train_data=False))) == expected
    with pytest.raises(InputError, match=r"a\.\w+, (line 5|row 5|record 5|document).* out of range for vocab_size=260"):
        dataset(name, tokenize_train_data=False, vocab_size=260)


@given(
    content=st.text("ab €\n", min_size=1, max_size=60),
    size=st.integers(1, 9),
    sizes=st.tuples(*[st.integers(1, 7)] * 2),
)
def test_passages_cover_a_text_whatever_its_line_ends(tmp_path_factory, content, size, sizes):
    def passages(name, stored):
        file = text.TextFile(write(tmp_path_factory.getbasetemp() / name, stored), Field("", "text", 0), "")
        return file.checksum, [piece for number in range(-(-file.size // size)) for piece in file.passage(number, size)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_STRIDE", sizes[0])
        patch.setattr(text, "_BLOCK_BYTES", sizes[1])
        clean = passages("clean.txt", content)
        assert passages("saved.txt", "\ufeff" + content.replace("\n", "\r\n")) == clean
    assert "".join(piece.content for piece in clean[1]) == content
    assert [piece.is_last for piece in clean[1]] == [False] * (len(clean[1]) - 1) + [True]


def test_a_compressed_text_reads_like_a_plain_one():
    np.testing.assert_equal(
        read(dataset(write("a.txt.gz", gzip.compress(("\ufeff" + TEXT).encode())))), read(dataset(write("a.txt", TEXT)))
    )


def test_the_index_is_made_once_and_again_when_it_or_its_file_changes(monkeypatch):
    scans, walk = [], json_lines.JsonLinesFile.walk
    monkeypatch.setattr(json_lines.JsonLinesFile, "walk", lambda *given: (scans.append(1), walk(*given))[1])
    first = read(dataset(write("a.jsonl", records(DOCUMENTS * 20))), 5)
    np.testing.assert_equal(read(dataset("a.jsonl"), 5), first)
    assert len(scans) == 1
    os.truncate(next(Path("runs/data_index").glob("*.npy")), 200)
    np.testing.assert_equal(read(dataset("a.jsonl"), 5), first)
    assert not np.array_equal(read(dataset(write("a.jsonl", records(DOCUMENTS[::-1] * 20))), 5), first)
    assert len(scans) == 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: write("a.jsonl", '{"text": "a"}\n\n{"text": '), "a.jsonl, line 3: not a JSON record"),
        (lambda: write("a.json.gz", gzip.compress(b'\n{"text": "caf\xe9"}')), "a.json.gz, line 2: not UTF-8"),
        (lambda: write("a.jsonl", '{"body": "a", "id": 1}'), "line 1: no column text. There are: body, id"),
        (lambda: write("a.jsonl", '{"text": null}'), "holds null, not text"),
        (lambda: write("a.jsonl", '{"text": [1]}'), "set tokenize_train_data=false"),
        (lambda: write("a.jsonl", '{"text": "\\ud800"}'), "surrogate"),
        (lambda: write("a.json", '[{"text": "a"}]'), "expected an object"),
        (lambda: write("a.jsonl.gz", gzip.compress(records(DOCUMENTS).encode())[:-20]), "damaged or cut short"),
        (lambda: write("a.jsonl.zst", zstd.compress(records(DOCUMENTS).encode())[:-20]), "damaged or cut short"),
        (lambda: write("a.txt", "one\ntwo\ncafé".encode("latin-1")), "a.txt, line 3: not UTF-8"),
        (lambda: write("a.txt", "text".encode("utf-16")), "UTF-16"),
        (lambda: write("a.txt", ""), "holds no text"),
        (lambda: write("a.csv", "text"), "Set grain_file_type"),
        (lambda: parquet("a.parquet", ["a"], "body"), "a.parquet: no column text. There are: id, body"),
        (lambda: parquet("a.parquet", ["a", None]), "a.parquet, row 2: the column text holds null"),
        (lambda: write("a.parquet", "text"), "a.parquet: "),
        (lambda: array_record("a.array_record", ["a"], "body"), "record 1: no column text. There are: body"),
        (lambda: array_record("a.array_record", ["a", b"\xff"]), "record 2: not a tf.train.Example"),
        (lambda: write("a.array_record", "text"), "not a whole ArrayRecord"),
        (lambda: npy("a.npy", np.ones(3)), "must hold integers"),
        (lambda: write("a.npy", Path(npy("a.npy", np.arange(9))).read_bytes()[:-1]), "its 9 ids need"),
        (lambda: write("a.bin", "ab"), "Cannot read a.idx"),
    ],
)
def test_a_bad_file_is_named_with_its_line(make, message):
    with pytest.raises(InputError, match=message):
        dataset(make())
    assert not list(Path().rglob("*.partial"))


def test_a_compressed_record_is_refused_once_it_passes_the_limit(monkeypatch):
    monkeypatch.setattr(json_lines, "MAX_RECORD_BYTES", 1000)
    # It is cut short, so reading to its end would fail in another way.
    endless = gzip.compress(json.dumps({"text": "a" * 10**6}).encode())[:-20]
    with pytest.raises(InputError, match="line 1: a record is larger than 256 MiB"):
        dataset(write("a.jsonl.gz", endless))

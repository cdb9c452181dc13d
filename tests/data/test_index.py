"""The index is made once, and is never trusted beyond what can be checked."""

import errno
import io
import os
import shutil
import sys
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import maxmoe
from maxmoe.data.cache import index, indexing, pages
from maxmoe.data.dataset import Dataset
from maxmoe.io import paths, progress
from maxmoe.io.errors import InputError, RunError
from tests.data.helpers import TEXT, dataset, read, records, write

DOCUMENTS = TEXT.split("\n") * 40
KEYS = {"rows": 16, "max_target_length": 512, "grain_eval_files": "", "eval_interval": -1}


@pytest.fixture
def scans(monkeypatch):
    scanned, scan = [], index.Index._scan
    monkeypatch.setattr(index.Index, "_scan", lambda own, file, *x: (scanned.append(file.name), scan(own, file, *x))[1])
    return scanned


def index_file(pattern):
    (path,) = Path("runs/data_index").glob(pattern)
    return path


@given(
    sizes=st.lists(st.integers(1, 700), min_size=1, max_size=5),
    dtype=st.sampled_from(["u1", "<u2", "<u8"]),
    data=st.data(),
)
def test_any_ranges_of_a_paged_array_are_read_back(tmp_path_factory, sizes, dtype, data):
    values = np.random.default_rng(0).integers(256, size=sum(sizes)).astype(dtype)
    starts = np.array(data.draw(st.lists(st.integers(0, len(values) - 1), min_size=1, max_size=5)))
    counts = np.array([data.draw(st.integers(1, len(values) - start)) for start in starts])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pages, "_PAGES_IN_A_FILE", 2)
        array = pages.PagedArray(str(tmp_path_factory.getbasetemp() / "array"), dtype, seed=1)
        for part in np.split(values, np.cumsum(sizes)):
            array.append(part)
        array.finish()
        found, places = array.read(starts, counts)
    for start, count, place in zip(starts, counts, places, strict=True):
        np.testing.assert_equal(found[place : place + count], values[start : start + count])


def test_it_is_made_once_and_again_when_its_file_or_the_way_to_read_that_changes(scans):
    first = read(dataset(write("a.jsonl", records(DOCUMENTS)), **KEYS))
    np.testing.assert_equal(read(dataset("a.jsonl", **KEYS)), first)
    dataset("a.jsonl", **KEYS | {"max_target_length": 64, "data_shuffle_seed": 1})
    assert len(scans) == 1
    assert not np.array_equal(read(dataset("a.jsonl", **KEYS, add_bos=False)), first)
    assert not np.array_equal(read(dataset(write("a.jsonl", records(DOCUMENTS[::-1])), **KEYS)), first)
    assert len(scans) == 3


def test_many_small_files_share_an_index(scans):
    for number, text in enumerate(DOCUMENTS[:100]):
        write(f"{number}.txt", text * 30)
    first = read(dataset("*.txt", **KEYS))
    np.testing.assert_equal(read(dataset("*.txt", **KEYS)), first)
    assert (len(scans), len(list(Path("runs/data_index").iterdir()))) == (100, 3)


def change_a_digit(content):
    return content.replace(b'"passages": 2', b'"passages": 1')


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        *[(pattern, lambda content: bytes(len(content))) for pattern in ("*.json", "*.table.0", "*.ids.0")],
        *[(pattern, lambda content: content[:1024]) for pattern in ("*.table.0", "*.ids.0")],
        ("*.ids.0", lambda content: content[:9000] + bytes([content[9000] ^ 1]) + content[9001:]),
        ("*.table.0", lambda content: content[512:1024] + content[:512] + content[1024:]),
        ("*.json", change_a_digit),
    ],
)
def test_a_damaged_index_is_made_again(pattern, damage, scans):
    first = read(dataset(write("a.jsonl", records(DOCUMENTS)), **KEYS))
    index_file(pattern).write_bytes(damage(index_file(pattern).read_bytes()))
    for _ in range(2):
        np.testing.assert_equal(read(dataset("a.jsonl", **KEYS)), first)
        assert len(scans) == 2


@pytest.mark.parametrize(
    "disturb", [lambda: shutil.rmtree("runs"), lambda: os.utime("a.jsonl", (1, 1))], ids=["deleted", "touched"]
)
def test_a_run_goes_on_if_its_index_is_deleted_or_its_file_is_only_touched(disturb, caplog):
    source = dataset(write("a.jsonl", records(DOCUMENTS)), **KEYS)
    whole = read(source)
    with closing(source.batches()) as batches:
        first = next(batches)
        disturb()
        np.testing.assert_equal([first, *batches], whole)
    assert "Indexing a.jsonl again" in caplog.text


@pytest.mark.parametrize("change", ["other ids", "fewer ids", "removed"])
@pytest.mark.parametrize(("name", "count"), [("a.jsonl", 5000), ("a.jsonl", 90_000), ("a.npy", 200_000)])
def test_nothing_of_a_file_that_changes_during_a_run_is_trained_on(name, count, change):
    def save(letter, size):
        np.save("new.npy", np.full(size, ord(letter))) if name == "a.npy" else write(
            "new.npy", records([letter * size])
        )
        os.utime("new.npy", (ord(letter), ord(letter)))
        os.replace("new.npy", name)

    save("a", count)
    with closing(dataset(name, **KEYS | {"rows": 1}).batches()) as batches:
        given = [next(batches)]
        if change == "removed":
            os.remove(name)
        else:
            save("b", count if change == "other ids" else count - 9)
        with pytest.raises(InputError, match=f"{name} has .* since this run started"):
            given.extend(batches)
    assert not any(np.any(batch.targets == ord("b")) for batch in given)


@pytest.mark.parametrize("file_count", [1, 5])
def test_one_host_writes_each_index(file_count, scans):
    for number in range(file_count):
        np.save(f"{number}.npy", np.arange(140_000) % 250)
    config, barrier = maxmoe.load_config(dataset_type="grain", grain_train_files="*.npy"), threading.Barrier(3)

    def together(action):
        action()
        barrier.wait(30)

    def open_on(host):
        return Dataset(config, 2, True, indexing.Hosts(host, 3, together)).parts[0].key

    assert len(set(indexing.in_threads(open_on, [0, 1, 2], threads=3))) == 1
    assert sorted(scans) == [f"{number}.npy" for number in range(file_count)]


def test_a_disk_that_fails_is_not_taken_for_damage(monkeypatch, scans):
    def failing(*_):
        raise OSError(errno.EIO, "Input/output error")

    source = dataset(write("a.jsonl", records(DOCUMENTS)), **KEYS)
    monkeypatch.setenv("MAXMOE_RETRY_SECONDS", "0")
    monkeypatch.setattr(os, "pread", failing)
    with pytest.raises(RunError, match="Input/output error"):
        read(source)
    assert len(scans) == 1
    with pytest.raises(RunError, match=r"Cannot read b\.jsonl\.gz: Input/output error"):
        dataset(write("b.jsonl.gz", b"\x1f\x8b"), **KEYS)


def test_an_index_that_cannot_be_written_names_the_key():
    with pytest.raises(InputError, match="Set data_index_directory"):
        dataset(write("a.jsonl", records(DOCUMENTS)), **KEYS, data_index_directory=write("a file", ""))
    assert not paths.exists("runs")


def test_indexing_shows_a_bar_on_a_terminal_and_lines_in_a_log(monkeypatch, caplog):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    caplog.set_level("INFO", "maxmoe")
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    dataset(write("a.txt", "a" * 4_000_000), **KEYS)
    assert "Indexing a.txt (4 MB), once" in caplog.text
    assert "Indexing: 52% done" in caplog.text
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", Terminal())
    dataset(write("b.txt", "b" * 4_000_000), **KEYS)
    assert "100%" in sys.stdout.getvalue()

"""Data in a bucket or on the hub, with a fault at each request in turn."""

import gzip
import os
import shutil
from pathlib import Path

import huggingface_hub.constants  # noqa: F401
import numpy as np
import pytest

from maxmoe.data.cache import index, pages
from maxmoe.data.sources import listing
from maxmoe.io import faults, paths
from maxmoe.io.errors import InputError, RunError
from tests.data.helpers import TEXT, dataset, read, records, write
from tests.data.test_formats import IDS, array_record, megatron, parquet
from tests.stand_ins import HANG_UP

DOCUMENTS = TEXT.split("\n")
KEYS = {"rows": 64, "max_target_length": 64, "grain_eval_files": "", "eval_interval": -1}
FILES = {
    "json lines": lambda: write("a.jsonl.gz", gzip.compress(records(DOCUMENTS).encode())),
    "parquet": lambda: parquet("a.parquet", DOCUMENTS),
    "arrayrecord": lambda: array_record("a.array_record", DOCUMENTS),
    "megatron": lambda: megatron("a", IDS, range(6)),
}


@pytest.fixture(autouse=True)
def as_if_large_and_without_waiting(monkeypatch):
    monkeypatch.setattr(index, "_KEPT_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(index, "LARGE_FILE_BYTES", 0)
    monkeypatch.setattr(faults, "_pause", lambda _: None)


def upload(*names):
    for name in names:
        paths.write_bytes(f"gs://bucket/{name}", Path(name).read_bytes())


def from_bucket(pattern):
    return read(dataset(f"gs://bucket/{pattern}", **KEYS, data_index_directory="gs://bucket/index"))


def remove_index(bucket):
    bucket.inject(None)
    for path in paths.list_folder("gs://bucket/index"):
        paths.remove(path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FILES)
def test_a_failed_request_is_repeated_and_a_lasting_outage_is_exit_1(bucket, kind, monkeypatch, caplog):
    expected = read(dataset(FILES[kind](), **KEYS))
    shutil.rmtree("runs")
    upload(*os.listdir())
    for _ in range(2):  # A new client makes some requests that it then remembers.
        remove_index(bucket)
        bucket.inject(None)
        np.testing.assert_equal(from_bucket("a.*"), expected)
    count, repeats, outages = len(bucket.requests), 0, 0
    for number in range(count):
        remove_index(bucket)
        monkeypatch.setenv("MAXMOE_RETRY_SECONDS", "10")
        bucket.fail(number, count=1, status=(503, 429, HANG_UP)[number % 3])
        np.testing.assert_equal(from_bucket("a.*"), expected)
        repeats += bool(bucket.failed)

        remove_index(bucket)
        monkeypatch.setenv("MAXMOE_RETRY_SECONDS", "0")
        bucket.fail(number)
        try:
            np.testing.assert_equal(from_bucket("a.*"), expected)
        except RunError as error:
            assert "This may pass" in str(error)
            outages += 1
    # gcsfs races two requests and cancels the loser, so a read may end before the last few numbers come up.
    assert min(repeats, outages) >= count * 2 // 3
    assert "again, since" not in caplog.text


@pytest.mark.slow
def test_an_index_that_cannot_be_read_for_now_is_not_made_again(bucket, monkeypatch):
    upload(write("a.jsonl", records(DOCUMENTS)))
    expected = from_bucket("a.jsonl")
    bucket.inject(None)
    from_bucket("a.jsonl")
    monkeypatch.setenv("MAXMOE_RETRY_SECONDS", "10")
    for number in range(len(bucket.requests)):
        bucket.fail(number, count=1)
        np.testing.assert_equal(from_bucket("a.jsonl"), expected)
        assert all(request.startswith("GET") for request in bucket.requests)


def test_a_refusal_is_exit_2_and_a_replaced_object_is_noticed(bucket, monkeypatch):
    upload(write("a.jsonl", records(DOCUMENTS)))
    source = dataset("gs://bucket/a.jsonl", **KEYS)
    monkeypatch.setattr(index, "_REMOTE_CHECK_SECONDS", 0)
    upload(write("a.jsonl", records(DOCUMENTS[::-1])))
    with pytest.raises(InputError, match=r"a\.jsonl has changed since this run started"):
        read(source)
    bucket.fail(0, status=403)
    with pytest.raises(InputError, match="Forbidden"):
        from_bucket("a.jsonl")


@pytest.mark.slow
def test_a_bucket_and_a_disk_match_the_same_files(bucket):
    names = ["data/a.txt", "data/more/b.txt", "data/.c.txt", "data/.old/d.txt", "data/more/.old/e.txt", "data/_SUCCESS"]
    for name in [*names, "v[2]/f.txt", "v2/g.txt", "data2/h.txt"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        upload(write(name, "text"))
    patterns = ["data", "data/", "data/*", "data/**/*.txt", "data/.old", "data/.*/*", "data/.c.txt"]
    for pattern in [*patterns, "v[2]", "v[2]/*.txt", "v[23]/*", "none"]:
        found = listing.matching_files(pattern)
        assert listing.matching_files(f"gs://bucket/{pattern}") == [f"gs://bucket/{name}" for name in found]
        assert found or pattern == "none"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "kind"), [(503, RunError), (429, RunError), (HANG_UP, RunError), (None, InputError)]
)
def test_a_data_set_that_the_hub_fails_to_give_is_not_taken_for_a_missing_one(hub, status, kind, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("cache").absolute())
    monkeypatch.setenv("MAXMOE_RETRY_SECONDS", "0")
    hub.fail(0, status=status)
    with pytest.raises(kind, match="someone/corpus"):
        dataset("", dataset_type="hf", hf_path="someone/corpus", **KEYS)
    assert hub.requests
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="someone/corpus"):
        dataset("", dataset_type="hf", hf_path="someone/corpus", **KEYS)


def test_a_long_table_is_read_by_ranges_until_a_copy_is_cheaper(bucket, monkeypatch):
    values = np.arange(63 * 128 * 20, dtype="<u8")  # A copy of these pages is worth 20 requests.
    written = pages.PagedArray("gs://bucket/table", "<u8", seed=1)
    written.append(values)
    written.finish()
    table = pages.PagedArray("gs://bucket/table", "<u8", seed=1, is_read_often=True, length=len(values))
    copied = []
    monkeypatch.setattr(paths, "read_bytes", lambda path, read=paths.read_bytes: (copied.append(path), read(path))[1])
    for turn, copies in enumerate([0, 0, 1, 1]):
        places = np.arange(8) * 20_000 + turn
        found, starts = table.read(places, np.ones(8, int))
        assert (found[starts].tolist(), len(copied)) == (places.tolist(), copies)

"""Which files a pattern stands for."""

import errno
import gzip
import os
from pathlib import Path

import pytest

from maxmoe.io.errors import InputError, RunError
from tests.data.helpers import dataset, pairs, predictions, read, read_and_save, records, write


def put(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return write(name, content)


def documents(pattern, **keys):
    return predictions(read(dataset(pattern, **{"grain_eval_files": "", "eval_interval": -1} | keys)))


@pytest.mark.parametrize("name", ["README.md", "dataset_info.json", "LICENSE.txt", "LICENSE", "a.jsonl.crc"])
def test_a_file_that_describes_the_shards_is_left_out_and_named(name, caplog):
    put("data/a.jsonl", records(["ab"])), put("data/license_texts.jsonl", records(["cd"])), put(f"data/{name}", "{}")
    assert documents("data") == documents("data/*") == pairs(["ab", "cd"])
    assert f"leaves out data/{name}, since that describes the data" in caplog.text


def test_such_a_file_is_read_if_it_is_all_that_is_asked_for():
    assert documents(put("README.md", "ab")) == pairs(["ab"])


@pytest.mark.parametrize("pattern", ["v[2]", "v[2]/*.txt", "v[2]/**/a.txt", "*/a.txt,1", "v[[]2]/*"])
def test_brackets_in_a_name_mean_themselves(pattern):
    put("v[2]/a.txt", "ab"), put("v2/b.txt", "cd")
    assert documents(pattern) == pairs(["ab"])


@pytest.mark.parametrize("base", ["data/runs", "data"])
def test_the_output_of_runs_in_the_data_folder_is_no_data(base):
    keys = {"base_output_directory": base, "run_name": "now", "metrics_file": "data/metrics.jsonl"}
    put("data/a.txt", "ab" * 40_000)
    before = dataset("data", **keys).parts[0].key
    for name in ("data/metrics.jsonl", f"{base}/now/history.json", f"{base}/old/config.yml", f"{base}/old/report.png"):
        put(name, "{}")
    assert list(Path(base, "data_index").iterdir())
    assert dataset("data", **keys).parts[0].key == before


def test_evaluation_files_are_not_trained_on(caplog):
    put("data/a.txt", "ab"), put("data/held.txt", "cd")
    assert documents("data/*.txt", grain_eval_files="./data/held.txt", eval_interval=1) == pairs(["ab"])
    assert "leaves out data/held.txt, since that is in grain_eval_files" in caplog.text
    held_out = dataset("data/held.txt", is_training=False, grain_train_files="data/*.txt")
    assert predictions(read(held_out)) == pairs(["cd"])


@pytest.mark.parametrize(
    ("training", "evaluation"),
    [("data/a.txt", "data/a.txt"), ("data/a.txt", "data"), ("data/b.txt,1;link.txt,1", "data/a.txt")],
)
def test_an_evaluation_file_that_training_cannot_leave_out_is_refused(training, evaluation):
    put("data/a.txt", "ab"), put("data/b.txt", "cd"), os.symlink("data/a.txt", "link.txt")
    with pytest.raises(InputError, match=r"grain_eval_files has data/a\.txt, which grain_train_files has too"):
        dataset(evaluation, is_training=False, grain_train_files=training)


def test_a_file_that_a_checkpoint_was_trained_on_is_not_held_out():
    put("data/a.txt", "ab"), put("data/b.txt", "cd"), put("copy.txt", "ab"), put("other.txt", "ef")
    _, position = read_and_save(dataset("data"), 1)
    for name in ("data/a.txt", "copy.txt"):
        with pytest.raises(InputError, match=f"was trained on {name}"):
            dataset(name, is_training=False, grain_train_files="data").refuse_trained_files(position)
    dataset("other.txt", is_training=False, grain_train_files="data").refuse_trained_files(position)
    dataset("data/a.txt", is_training=False).refuse_trained_files(position)


def test_a_file_under_several_names_is_read_once(caplog):
    put("data/v1/a.jsonl", records(["ab"])), put("data/v1/a.jsonl.gz", gzip.compress(records(["ab"]).encode()))
    put("data/v1/b.jsonl.gz", gzip.compress(records(["cd"]).encode()))
    os.symlink("v1", "data/latest"), os.symlink("..", "data/v1/up")
    assert documents("data") == pairs(["ab", "cd"])
    assert "leaves out data/latest/a.jsonl, data/latest/a.jsonl.gz, data/latest/b.jsonl.gz and 1 more" in caplog.text
    documents("data/v1/a.jsonl,1;data/latest/a.jsonl,1")
    assert "Several parts of grain_train_files have" in caplog.text


def test_a_link_whose_target_is_gone_is_an_error():
    put("data/a.txt", "ab"), os.symlink("gone.txt", "data/b.txt")
    with pytest.raises(InputError, match=r"Cannot read data/b\.txt"):
        documents("data")


def test_a_folder_that_cannot_be_listed_is_not_taken_for_an_empty_one(monkeypatch):
    def list_folder(path, real=os.listdir):
        if path == "data/more":
            raise OSError(errno.EIO, "Input/output error")
        return real(path)

    put("data/a.txt", "ab"), put("data/more/b.txt", "cd")
    monkeypatch.setenv("MAXMOE_RETRY_SECONDS", "0")
    monkeypatch.setattr(os, "listdir", list_folder)
    with pytest.raises(RunError, match="Cannot list data/more: Input/output error"):
        documents("data")

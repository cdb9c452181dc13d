"""Worker processes give the index that one process gives."""

import os
import pickle
import shutil
from contextlib import closing

import numpy as np
import pytest

import maxmoe
from maxmoe.data.cache import indexing
from maxmoe.data.encoding import workers
from maxmoe.data.tokenization.tokenizers import load_tokenizer
from maxmoe.io.errors import InputError, RunError
from tests.data.helpers import dataset, lines, read, write
from tests.data.test_tokenizers import hugging_face, sentence_piece, tiktoken


def conversation(number):
    """Some are cut, some too long, some null and some bad."""
    turns = [("user", "?" * (9 if number % 7 else 99)), ("assistant", f"A{number}." if number % 50 else None)]
    turns += [("user", "And?"), ("assistant", "So." * 20)] * (number % 3 == 0)
    turns += [("narrator", "Night.")] * (number % 100 == 99)
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


@pytest.fixture
def started(monkeypatch):
    """The worker processes, which here serve files of any size."""
    processes = []
    start = workers.Worker
    monkeypatch.setattr(workers, "Worker", lambda f: (worker := start(f), processes.append(worker._process))[0])
    monkeypatch.setattr(workers, "_BATCH_BYTES", 4096)
    monkeypatch.setattr(indexing, "_BYTES_WORTH_PROCESSES", 0)
    return processes


def test_the_index_and_the_report_do_not_depend_on_the_workers(started):
    name = write("a.jsonl", lines(map(conversation, range(600))))
    keys = {"use_sft": True, "max_target_length": 96, "skip_bad_records": True}
    alone = dataset(name, grain_worker_count=1, **keys, data_index_directory="alone")
    assert not started
    shared = dataset(name, grain_worker_count=2, **keys)
    assert [process.returncode is not None for process in started] == [True, True]
    ((_, summary),) = shared.parts[0].files
    assert summary == alone.parts[0].files[0][1]
    assert all((summary.skipped.cut, summary.skipped.too_long, summary.skipped.nulls, summary.skipped.bad))
    np.testing.assert_equal(read(shared), read(alone))


@pytest.mark.slow
def test_the_first_bad_record_is_named_and_the_workers_end(started):
    name = write("a.jsonl", lines(map(conversation, range(120))) + "not JSON\n")
    with pytest.raises(InputError, match='line 100: the role "narrator" is unknown'):
        dataset(name, grain_worker_count=2, use_sft=True, max_target_length=96)
    assert started and all(process.returncode is not None for process in started)


@pytest.mark.slow
def test_workers_encode_pairs(started):
    name = write("a.jsonl", lines({"prompt": "Q" * 200, "chosen": f"{x}", "rejected": "b"} for x in range(400)))
    keys = {"use_dpo": True, "max_target_length": 512, "tokenizer_path": hugging_face()[0], "vocab_size": 600}
    shared = read(dataset(name, grain_worker_count=2, **keys))
    shutil.rmtree("runs")
    assert started
    np.testing.assert_equal(shared, read(dataset(name, grain_worker_count=1, **keys)))


def test_a_worker_that_dies_fails_the_run():
    with closing(workers.WorkerPool(os._exit, 1)) as pool, pytest.raises(RunError, match="grain_worker_count=1"):
        list(pool.map([(1, 9)]))


@pytest.mark.parametrize("make", [hugging_face, sentence_piece, tiktoken])
def test_every_tokenizer_can_be_sent_to_a_worker(make):
    tokenizer = load_tokenizer(maxmoe.load_config(tokenizer_path=make()[0], vocab_size=600, chat_template="T"))
    sent = pickle.loads(pickle.dumps(tokenizer))
    text = f"the line 1{tokenizer.eos}"
    assert (sent.encode_with_specials(text), sent.chat_template) == (tokenizer.encode_with_specials(text), "T")

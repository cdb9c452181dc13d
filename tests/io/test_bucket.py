"""Runs whose data and folder are in an emulated bucket, which fails each request in turn."""

import copy
import functools
import gzip
import itertools
import json
import threading
from pathlib import Path

import jax
import pytest

import maxmoe
from maxmoe.checkpoint.storage.orbax_arrays import OrbaxArrays
from maxmoe.checkpoint.storage.writer import CheckpointWriter
from maxmoe.commands import cli
from maxmoe.commands import train as train_command
from maxmoe.io import faults, paths
from maxmoe.io.errors import InputError, RunError
from maxmoe.training.run_folder import ownership
from maxmoe.training.step import Steps
from tests.stand_ins import HANG_UP
from tests.support import SMALL, arguments, learning_figures, small_steps

RUN = "gs://bucket/runs/a"
KEYS = SMALL | {
    "model_name": "default",
    "base_num_decoder_layers": 1,
    "num_experts": 1,
    "head_dim": 4,
    "opt_type": "sgd",
    "learning_rate": 0.1,
    "learning_rate_schedule_steps": 4,
    "dataset_type": "grain",
    "grain_train_files": "gs://bucket/data",
    "base_output_directory": "gs://bucket/runs",
    "run_name": "a",
    "max_num_checkpoints_to_keep": 1,
    "metrics_file": "metrics.jsonl",
    "enable_report": False,
}


def train(**keys):
    return cli.run(["train", *arguments(KEYS | keys)])


@pytest.fixture(autouse=True)
def data(bucket, monkeypatch):
    monkeypatch.setattr(ownership, "BEAT_SECONDS", 0.2)
    records = "".join(json.dumps({"text": f"{i} squared is {i * i}"}) + "\n" for i in range(100)).encode()
    paths.write_bytes("gs://bucket/data/a.jsonl", records)
    paths.write_bytes("gs://bucket/data/b.json.gz", gzip.compress(records.upper().replace(b"TEXT", b"text")))


@pytest.mark.parametrize("size", [10, 6 << 20])
def test_a_failed_write_leaves_the_old_object(bucket, size):
    name = "gs://bucket/file"
    paths.write_with(name, lambda file: file.write(b"old"))

    def give_up(file):
        file.write(bytes(size))
        raise KeyError

    with pytest.raises(KeyError):
        paths.write_with(name, give_up)
    bucket.inject(lambda _, request: None if request.startswith("GET") else 503)
    with pytest.raises(RunError):
        paths.write_with(name, lambda file: file.write(bytes(size)))
    bucket.inject(None)
    assert paths.read_bytes(name) == b"old"
    bucket.fail(0, count=1)
    paths.write_with(name, lambda file: file.write(bytes(size)))
    assert bucket.failed and paths.read_bytes(name) == bytes(size)


@pytest.mark.parametrize(
    ("status", "error"), [(503, RunError), (429, RunError), (HANG_UP, RunError), (403, InputError)]
)
def test_a_failed_request_is_never_a_missing_file(bucket, monkeypatch, status, error):
    monkeypatch.setenv(faults.PATIENCE_VARIABLE, "0")
    name = "gs://bucket/gone"
    assert (paths.exists(name), paths.list_folder(name), paths.read_if_present(name)) == (False, [], None)
    bucket.fail(0, status=status)
    for function in (paths.exists, paths.list_folder, paths.read_if_present):
        with pytest.raises(error):
            function(name)
    with pytest.raises(error):  # This is how Orbax asks.
        faults.attempt("look", paths.as_path(name).is_dir)


@pytest.mark.slow
def test_a_run_resumes_from_a_bucket_as_from_a_disk_also_past_a_damaged_checkpoint(capsys):
    assert train(steps=4, base_output_directory="local", metrics_file="local.jsonl") == 0
    assert train(steps=3, checkpoint_period=2, max_num_checkpoints_to_keep=2) == 0
    paths.write_bytes(f"{RUN}/checkpoints/3/run/metadata", b"")
    assert train(steps=4) == 0
    output = capsys.readouterr().out
    assert "step 3 is damaged" in output and "Resuming at step 2" in output
    assert learning_figures("metrics.jsonl") == learning_figures("local.jsonl")
    assert [path.name for path in paths.list_folder(f"{RUN}/checkpoints")] == ["4"]
    assert paths.exists(f"{RUN}/damaged/3/run/metadata")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_fault_at_any_request_of_a_resumed_run_loses_nothing(bucket, monkeypatch, capsys):
    monkeypatch.setattr(ownership, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr(ownership.Heartbeat, "_keep_beating", lambda _: None)  # Its requests would shift the count.
    monkeypatch.setattr(ownership.Heartbeat, "check", lambda _: None)
    monkeypatch.setattr(ownership.Heartbeat, "_end_if_cut_off", lambda _: None)
    monkeypatch.setattr(faults, "_pause", lambda _: None)
    monkeypatch.setenv(faults.PATIENCE_VARIABLE, "60")
    assert train(steps=2) == 0
    storage, metrics = bucket.storage, Path("metrics.jsonl").read_bytes()
    objects = copy.deepcopy(storage.objects)
    contents = {name: storage.get_file("bucket", name) for name in objects["bucket"]}
    steps, numbers = small_steps(**KEYS | {"steps": 3}), itertools.count()
    monkeypatch.setattr(train_command, "Steps", lambda *_: steps)
    monkeypatch.setattr(Steps, "lower_train", functools.cache(Steps.lower_train))

    def resumed():
        """Each run gets a copy in a folder of its own, which no late request of the run before it can touch."""
        folder = f"runs{next(numbers)}"
        run, metrics_file = f"gs://bucket/{folder}/a", Path(folder, "metrics.jsonl")
        with bucket.lock:
            storage.wipe(keep_buckets=True)
            for name, content in contents.items():
                moved = name.replace("runs/", f"{folder}/")
                storage.create_file("bucket", moved, content, objects["bucket"][name] | {"name": moved})
        paths.write_bytes(metrics_file, metrics)
        code = train(steps=3, base_output_directory=f"gs://bucket/{folder}", metrics_file=metrics_file)
        output = capsys.readouterr()
        requests, failed = bucket.requests, bucket.failed
        bucket.inject(None)
        assert (code, "Resuming at step 2" in output.out) == (0, True), (failed, output)
        assert not paths.exists(f"{run}/damaged") and paths.exists(f"{run}/checkpoints/3/commit_success.txt")
        saved = OrbaxArrays(paths.as_path(f"{run}/checkpoints/3/arrays")).open("weights.head").read().result()
        return len(requests), (learning_figures(metrics_file), saved.tobytes())

    bucket.inject(None)
    count, expected = resumed()
    assert count > 100
    for number in range(count):
        bucket.fail(number, count=1, status=(503, 429, HANG_UP)[number % 3])
        assert resumed()[1] == expected, number


@pytest.mark.parametrize(
    ("folder", "unfinished"), [("gs://bucket/runs", "3"), ("local", "3.orbax-checkpoint-tmp")], ids=["bucket", "disk"]
)
def test_unfinished_saves_are_gone_once_the_writer_is_open(folder, unfinished):
    config = maxmoe.load_config(base_output_directory=folder, run_name="a")
    CheckpointWriter(config, 1).save(2, {"weights": {"w": jax.numpy.ones(2)}}, wait=True)
    paths.write_bytes(f"{folder}/a/checkpoints/{unfinished}/run/metadata", b"{}")
    CheckpointWriter(config, 1)
    assert [path.name for path in paths.list_folder(f"{folder}/a/checkpoints")] == ["2"]


@pytest.mark.slow
def test_a_bucket_that_stays_down_is_exit_1_and_the_restart_goes_on(bucket, capsys):
    assert train(steps=2) == 0
    for part in ("data/a.jsonl", "checkpoints/2", "POST"):
        bucket.inject(lambda _, request, part=part: 503 if part in request else None)
        assert train(steps=3) == 1
        assert "This may pass" in capsys.readouterr().err
    for status, code in ((503, 1), (None, 2)):
        bucket.inject(lambda _, request, status=status: status if "step.bin" in request else None)
        assert train(steps=3, compiled_trainstep_file="gs://bucket/step.bin") == code
    assert train(steps=3) == 0
    assert "Resuming at step 2" in capsys.readouterr().out


@pytest.mark.slow
def test_a_job_whose_folder_was_taken_during_an_outage_stops_and_leaves_it_alone(bucket, monkeypatch, capsys):
    beat, metrics = ownership.Heartbeat._beat, Path("metrics.jsonl").absolute()

    def beat_too_late(heartbeat):
        """Once the run is training, another job takes the folder between two of its beats."""
        if metrics.exists() and metrics.stat().st_size:
            paths.write_bytes(f"{RUN}/.heartbeat", b"another job")
        beat(heartbeat)

    monkeypatch.setattr(ownership.Heartbeat, "_beat", beat_too_late)
    assert train(steps=10**6, num_epoch=10**6) == 1
    assert "Another job has taken" in capsys.readouterr().err
    assert paths.read_bytes(f"{RUN}/.heartbeat") == b"another job"
    assert not paths.list_folder(f"{RUN}/checkpoints")


def test_an_outage_past_the_patience_ends_the_process(bucket, monkeypatch):
    ended = threading.Event()
    monkeypatch.setattr(ownership, "BEAT_SECONDS", 0.05)
    monkeypatch.setenv(faults.PATIENCE_VARIABLE, "0")
    monkeypatch.setattr(ownership.stopping, "abort", lambda message: ended.set())
    with ownership.owning(paths.as_path(RUN)):
        bucket.fail(0)
        assert ended.wait(timeout=10)


def test_a_zonal_bucket_is_read_through_the_driver_that_orbax_writes_it_with(monkeypatch):
    arrays = OrbaxArrays(paths.as_path(f"{RUN}/arrays"))
    assert arrays._spec("x")["kvstore"]["base"] == {"driver": "gcs", "bucket": "bucket", "path": "runs/a/arrays/"}
    monkeypatch.setattr("orbax.checkpoint._src.path.gcs_utils.is_zonal_bucket", lambda _: True)
    assert arrays._spec("x")["kvstore"]["base"]["driver"] == "gcs_grpc"

"""Weights & Biases, offline, and against a server on loopback that is down."""

import json
import socket
import struct
import threading
from pathlib import Path

import numpy as np
import pytest

from maxmoe.training.reporting import weights_and_biases
from maxmoe.training.reporting.metrics import StepReport
from maxmoe.training.reporting.weights_and_biases import WandbRun
from tests.support import read_metrics, run_command, small_config
from tests.training import runs

SECRET = "hf_aSecretThatMustStayHere"


@pytest.fixture(autouse=True)
def kept_on_this_host(monkeypatch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{free.getsockname()[1]}")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb home"))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)


def wandb_run(config, first_step=0):
    return WandbRun(config.reporting, config.directory, first_step, config.to_dict())


def loss_at(step, loss):
    return StepReport(step, {"learning/loss": loss}, np.zeros((0, 8)), {})


def records(path):
    """Reads a run's file, which is a LevelDB log: blocks of 32 KiB, and in them pieces with headers of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, payload = path.read_bytes(), 7, b""
    while place + 7 <= len(content):
        if (left := -place % 32768) and left < 7:
            place += left
            continue
        _, size, kind = struct.unpack_from("<IHB", content, place)
        payload, place = payload + content[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):  # The piece is a whole record, or its last part.
            yield Record.FromString(payload)
            payload = b""


def sent(folder):
    """Gives the description of the run at each start, and each step's metrics."""
    every = [record for path in sorted(Path(folder).glob("wandb/offline-*/*.wandb")) for record in records(path)]
    rows = [{x.key or x.nested_key[0]: json.loads(x.value_json) for x in own.history.item} for own in every]
    return [own.run for own in every if own.HasField("run")], {row["_step"]: row for row in rows if row}


@pytest.mark.slow
def test_a_restarted_run_is_one_run_with_every_metric_and_no_secret(tmp_path):
    runs.write_data(tmp_path)
    keys = {"enable_wandb": True, "wandb_project_name": "moe", "wandb_run_name": "first try", "hf_access_token": SECRET}
    assert run_command("train", *runs.words(**keys, steps=4)).returncode == runs.train(**keys) == 0
    starts, steps = sent(runs.RUN)
    assert len(list(runs.RUN.glob("wandb/offline-*"))) == 2
    assert len({(x.run_id, x.project, x.display_name) for x in starts}) == 1
    assert (starts[0].project, starts[0].display_name) == ("moe", "first try")
    assert {x.key: x.value_json for x in starts[0].config.update}["learning_rate"] == "0.01"
    for line in read_metrics("out/metrics.jsonl"):
        row = steps[line.pop("step")]
        assert {name: [row[f"{name}/0"]] if isinstance(x, list) else row[name] for name, x in line.items()} == line
    assert [path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()] == []


@pytest.mark.slow
@pytest.mark.parametrize(("key", "reason"), [("k" * 40, "cannot be reached"), ("", "no API key")])
def test_without_a_server_or_a_key_the_metrics_stay_on_disk(key, reason, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_API_KEY", key)
    monkeypatch.setattr(weights_and_biases, "_SECONDS_TO_START", 1)
    config, threads = small_config(enable_wandb=True), set(threading.enumerate())
    run = wandb_run(config)
    run.log_step(loss_at(7, 2.5))
    run.close()
    assert sent(config.directory)[1][7]["learning/loss"] == 2.5
    assert [reason in message for message in caplog.messages if "Biases" in message] == [True]
    assert set(threading.enumerate()) <= threads


def test_a_run_that_starts_over_with_other_settings_is_a_new_run(monkeypatch):
    """The server would drop its steps, as being before those that it has."""
    monkeypatch.setattr(WandbRun, "_send_all", lambda _: None)

    def run_id(first_step, **keys):
        return wandb_run(small_config(enable_wandb=True, **keys), first_step)._id

    assert run_id(0) == run_id(0) == run_id(5, steps=9) != run_id(0, steps=9) == run_id(5)


def test_neither_a_hang_nor_a_failure_reaches_training(monkeypatch, caplog):
    released = threading.Event()

    def send(_):
        released.wait()
        raise ConnectionError("gone")

    monkeypatch.setattr(WandbRun, "_send_all", send)
    run = wandb_run(small_config(enable_wandb=True))
    run.log_step(loss_at(0, 1.0))
    released.set()
    run.close()
    assert caplog.messages[-1:] == ["Weights & Biases has failed, and training goes on without it: gone"]

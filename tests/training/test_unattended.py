"""A run that nobody watches: nothing changes in silence, no other run is harmed, and a full disk loses nothing."""

import errno
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import maxmoe
from maxmoe.checkpoint.storage import writer
from maxmoe.checkpoint.storage.store import Checkpoint, saved_steps
from maxmoe.commands import cli
from maxmoe.io.errors import InputError
from maxmoe.parallel.process import allocator, runtime
from maxmoe.training.hooks import open_writers
from maxmoe.training.reporting import metrics_file
from maxmoe.training.reporting.metrics import StepReport
from maxmoe.training.resume.changes import log_changes
from maxmoe.training.run_folder import claims
from tests.support import learning_figures, read_metrics, saved_arrays
from tests.training.runs import KEYS, RUN, steps_in_tensorboard, train, words, write_data


@pytest.fixture(scope="module")
def four_steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("four_steps")
    write_data(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert train(steps=4, eval_interval=-1) == 0
    return folder


@pytest.fixture(autouse=True)
def copy_of_four_steps(four_steps, tmp_path):
    shutil.copytree(four_steps, tmp_path, dirs_exist_ok=True)


def checkpoints(run=RUN):
    return sorted(int(path.name) for path in (run / "checkpoints").iterdir())


@pytest.mark.slow
def test_a_resumed_run_logs_each_changed_key_and_the_rate_before_and_after(capsys):
    keys = {"steps": 6, "learning_rate_schedule_steps": 5, "adam_b2": 0.99, "weight_dtype": "bfloat16"}
    assert train(eval_interval=-1, **keys) == 0
    output, rates = (
        capsys.readouterr().out,
        [x["learning/current_learning_rate"] for x in read_metrics("out/metrics.jsonl")],
    )
    assert {line.partition(": ")[2] for line in output.splitlines() if line.startswith("Changed since")} == {
        "steps was 4 and is 6",
        "learning_rate_schedule_steps was 10 and is 5",
        "adam_b2 was 0.95 and is 0.99",
        "weight_dtype was 'float32' and is 'bfloat16'",
    }
    assert f"the learning rate was {rates[3]:.3g} at step 3, and is {rates[4]:.3g} at step 4" in output
    assert rates[5] == 0 and "steps 5 to 5 have a learning rate of 0" in output


def test_a_new_schedule_that_keeps_the_rate_is_no_warning_and_shows_that_rate_once(caplog):
    checkpoint = Checkpoint(RUN / "checkpoints/4")
    checkpoint.config |= {"lr_schedule_type": "wsd"}
    caplog.set_level("INFO", "maxmoe")
    log_changes(
        checkpoint, maxmoe.load_config(**KEYS | {"lr_schedule_type": "wsd", "learning_rate_schedule_steps": 20})
    )
    assert caplog.messages[-1] == "The schedule has changed from step 4 on. The learning rate there stays 0.01."
    assert {record.levelname for record in caplog.records} == {"INFO"}


def files_of_the_first_run():
    return {path: path.read_bytes() for path in (*RUN.rglob("*"), Path("out/metrics.jsonl")) if path.is_file()}


def test_a_run_from_a_saved_config_leaves_that_runs_files_alone():
    before = files_of_the_first_run()
    assert cli.run(["train", str(RUN / "config.yml"), "run_name=new"]) == 0
    assert files_of_the_first_run() == before
    assert learning_figures("my runs/new/metrics.jsonl") == learning_figures("out/metrics.jsonl")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"run_name": "new"}, "holds the metrics of the run"),
        ({"base_output_directory": "elsewhere", "metrics_file": "out/../out/metrics.jsonl"}, "holds the metrics of"),
        ({"run_name": "001/checkpoints/8", "metrics_file": ""}, "lies in the checkpoints of the run"),
    ],
)
def test_another_runs_files_are_refused(capsys, keys, message):
    before = files_of_the_first_run()
    assert train(**keys) == 2
    assert message in capsys.readouterr().err and files_of_the_first_run() == before


def test_a_metrics_file_is_free_once_its_run_is_gone_and_one_with_no_claim_is_only_its_own_runs(capsys):
    Path("out/.metrics.jsonl.run").unlink()
    assert (train(run_name="new"), train(steps=4, eval_interval=-1)) == (2, 0)
    assert "holds the metrics of another run" in capsys.readouterr().err
    assert Path("out/.metrics.jsonl.run").exists()
    shutil.rmtree(RUN)
    assert train(run_name="new", steps=2, eval_interval=-1) == 0
    assert len(read_metrics("out/metrics.jsonl")) == 2


def test_of_two_runs_that_start_together_only_one_gets_a_new_metrics_file():
    for folder in ("runs/a", "runs/b"):
        claims.check_outputs(folder, "both.jsonl")
        Path(folder).mkdir(parents=True)
    claims.claim_metrics_file("runs/a", "both.jsonl")
    with pytest.raises(InputError, match="holds the metrics of the run"):
        claims.claim_metrics_file("runs/b", "both.jsonl")


def test_expert_load_is_labelled_with_each_layers_own_number():
    config = maxmoe.load_config(first_num_dense_layers=0, mlp_only_layers=[1, 3], run_name="gaps")
    report = StepReport(0, {"learning/loss": 1.0, "perf/step_time_seconds": 1.0}, np.ones((2, 16), int), {})
    with ExitStack() as cleanup:
        for tracker in open_writers(config, 0, "nats", cleanup):
            tracker.log_step(report)
            tracker.finish(is_complete=True)
    assert Path("runs/gaps/report.png").exists()
    (events,) = Path("runs/gaps/tensorboard").iterdir()
    assert set(re.findall(rb"expert_load/layer_(\d)", events.read_bytes())) == {b"0", b"2"}


def test_earlier_event_files_are_never_changed_and_tensorboard_shows_each_step_once():
    (RUN / "tensorboard/events.out.tfevents.1.other").write_bytes(b"not a record")
    before = {path: path.read_bytes() for path in (RUN / "tensorboard").iterdir()}
    shutil.rmtree(RUN / "checkpoints")
    assert train(steps=3, eval_interval=-1) == 0
    assert {path: path.read_bytes() for path in before} == before
    assert steps_in_tensorboard("learning/loss") == [0, 1, 2]


def test_saves_by_time_give_way_to_newer_ones_also_across_a_restart():
    keys = {"eval_interval": -1, "checkpoint_period_seconds": 1e-9, "checkpoint_period": 8}
    assert train(steps=7, **keys) == 0
    assert checkpoints() == [4, 5, 7]
    assert train(steps=14, **keys) == 0
    assert checkpoints() == [4, 7, 8, 12, 14]
    assert maxmoe.load_config().checkpoint_period_seconds == 900


def test_reuse_example_batch_trains_on_one_batch_past_the_end_of_the_data():
    keys = {"run_name": "new", "metrics_file": "new.jsonl", "num_epoch": 1, "eval_interval": -1}
    assert train(reuse_example_batch=True, learning_rate=0, routed_bias_update_rate=0, **keys) == 0
    losses = [line["learning/loss"] for line in read_metrics("new.jsonl")]
    assert losses == losses[:1] * 10


def fail_with_a_full_disk(monkeypatch, owner, name, times):
    left, plain = iter(range(times)), getattr(owner, name)

    def action(*arguments, **options):
        if next(left, None) is not None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return plain(*arguments, **options)

    monkeypatch.setattr(owner, name, action)


@pytest.mark.parametrize("is_async", [True, False])
def test_a_save_that_fails_for_a_while_is_made_up_for(monkeypatch, capsys, is_async):
    monkeypatch.setenv("MAXMOE_RETRY_SECONDS", "60")
    fail_with_a_full_disk(monkeypatch, ocp.PyTreeCheckpointHandler, "finalize", times=2)
    assert train(eval_interval=-1, async_checkpointing=is_async) == 0
    assert "No space left on device" in capsys.readouterr().out
    assert checkpoints()[-1] == 10 and saved_arrays(RUN / "checkpoints/10")["optimizer"]["count"] == 10


def test_metrics_that_cannot_be_written_stop_the_run_after_a_save(monkeypatch, capsys):
    monkeypatch.setattr(metrics_file, "os", type(os)("os"))
    vars(metrics_file.os).update(vars(os))
    fail_with_a_full_disk(monkeypatch, metrics_file.os, "write", times=10**6)
    assert train(eval_interval=-1, checkpoint_period=100) == 1
    assert "Cannot write metrics_file out/metrics.jsonl: No space left on device" in capsys.readouterr().err
    assert 4 < checkpoints()[-1] < 10


@pytest.mark.slow
def test_a_disk_that_really_fills_up_is_one_line_and_exit_1():
    Path("small").mkdir()
    unshare = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=400k none small && exec "$@"',
        "sh",
    ]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare, to mount a small disk")
    keys = words(base_output_directory="small", metrics_file="", checkpoint_period=1, eval_interval=-1)
    result = subprocess.run([*unshare, sys.executable, "-m", "maxmoe.train", *keys], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    assert "No space left on device" in result.stderr


@pytest.mark.parametrize("is_tight", [True, False])
def test_scratch_memory_is_returned_after_each_step_only_where_memory_is_tight(monkeypatch, capsys, is_tight):
    returns = []
    monkeypatch.setattr(allocator, "LARGE_BYTES", 0)
    monkeypatch.setattr(allocator, "return_freed_memory", lambda: returns.append(True))
    monkeypatch.setattr(runtime, "host_memory_bytes", lambda: 1000 if is_tight else 2**40)
    assert train(steps=5, eval_interval=-1) == 0
    assert ("Memory is tight" in "".join(capsys.readouterr()), len(returns)) == (is_tight, is_tight)


@pytest.mark.parametrize(("keys", "is_kept"), [([], False), (["hardware=cpu"], True)])
def test_a_host_with_an_accelerator_keeps_glibcs_own_allocator(monkeypatch, keys, is_kept):
    """One arena for all threads would slow its compiler and its tokenizer down."""
    calls = []
    monkeypatch.setattr(allocator, "may_have_accelerator", lambda: True)
    monkeypatch.setattr(allocator, "keep_freed_memory", lambda: calls.append(True))
    monkeypatch.setattr("maxmoe.commands.train.train", lambda _: 0)
    assert cli.run(["train", "base.yml", *keys]) == 0
    assert bool(calls) == is_kept


def test_a_host_holds_no_more_of_a_checkpoint_than_its_limit(monkeypatch, caplog):
    def most_arrays_held(name, **keys):
        held = [0]
        monkeypatch.setattr(writer._Transfers, "on_transfer_end", lambda *_: held.append(held[-1] + 1))
        monkeypatch.setattr(writer._Transfers, "on_write_end", lambda *_: held.append(held[-1] - 1))
        config = maxmoe.load_config(run_name=name, async_checkpointing_timeout_secs=77)
        config = config.model_copy(update={"checkpoints": config.checkpoints.model_copy(update=keys)})  # Under 1 GB.
        arrays = {f"w{index}": jax.device_put(np.full(100_000, index, np.float32)) for index in range(6)}
        saver = writer.CheckpointWriter(config, 1)
        saver.save(1, {"weights": arrays}, data_position={})
        for array in arrays.values():  # The next step donates them.
            array.delete()
        saver.check(wait=True)
        assert saver._manager._checkpointer._async_manager._timeout_secs == 77
        assert saved_arrays(saved_steps(config)[0])["weights"]["w5"][0] == 5
        return max(held)

    assert most_arrays_held("a") == 6
    with caplog.at_level("INFO", "maxmoe"):
        assert most_arrays_held("b", checkpoint_storage_concurrent_gb=0.001) == 2
        assert most_arrays_held("c", checkpoint_storage_device_host_concurrent_gb=0.001) == 2
    assert caplog.text.count("Training waits for each save") == 2

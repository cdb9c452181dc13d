"""Whole runs, through the command line."""

import contextlib
import errno
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest

import maxmoe
from maxmoe.model.layers import weights
from maxmoe.objectives.feed import Feed
from scripts.benchmarks.killing import kill_until_done
from tests.support import (
    learning_figures,
    read_metrics,
    run_command,
    saved_arrays,
    start_command,
)
from tests.training.runs import KEYS, RUN, steps_in_tensorboard, train, words, write_data

WITH_EXTRAS = {"profiler": "xplane", "enable_report": True}


@pytest.fixture(autouse=True)
def data(tmp_path):
    write_data(tmp_path)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The folder and output of ten undisturbed steps."""
    folder = tmp_path_factory.mktemp("finished")
    write_data(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        result = run_command(
            "train", *words(**WITH_EXTRAS, hf_access_token="hf_secret"), environment={"JAX_LOG_COMPILES": "1"}
        )
    assert result.returncode == 0, result.stderr
    return folder, result


@pytest.fixture
def copy_of_finished(finished, tmp_path):
    shutil.copytree(finished[0], tmp_path, dirs_exist_ok=True)


@pytest.mark.slow
def test_a_run_ends_with_its_result_its_files_and_the_next_commands(finished):
    folder, result = finished
    lines = read_metrics(folder / "out/metrics.jsonl")
    loss = np.mean([line["learning/loss"] for line in lines if "learning/loss" in line])
    assert result.stdout.splitlines()[-4:] == [
        f"Result:  loss {loss:.3f} over the last 10 steps, held-out loss {lines[-1]['eval/avg_loss']:.3f}",
        f"Files:   {RUN} holds config.yml, checkpoints/10, report.png, tensorboard. "
        "The metrics are in out/metrics.jsonl",
        f"Next:    python -m maxmoe.decode '{RUN}/config.yml' prompt=TEXT",
        f"         python -m maxmoe.export '{RUN}/config.yml' export_path=FOLDER",
    ]
    assert all((folder / RUN / name).exists() for name in ("config.yml", "checkpoints/10", "report.png", "tensorboard"))


def test_a_run_learns_and_leaves_what_it_promises(finished):
    folder, result = finished
    pattern = (
        r"^completed step: (\d), seconds: [\d.]+, TFLOP/s/device: [\d.]+, Tokens/s/device: [\d.]+, "
        r"total_weights: 64, loss: [\d.]+$"
    )
    assert re.findall(pattern, result.stdout, re.MULTILINE) == list("0123456789")
    assert result.stderr.count("Compiling jit(train_step)") == 1

    lines = read_metrics(folder / "out/metrics.jsonl")
    evaluations = [line for line in lines if "eval/avg_loss" in line]
    assert [(line["step"], line["eval/total_weights"]) for line in evaluations] == [(3, 163), (7, 163), (9, 163)]
    assert evaluations[-1]["eval/avg_loss"] < evaluations[0]["eval/avg_loss"] < lines[0]["learning/loss"]
    names = "loss lm_loss raw_grad_norm param_norm total_weights current_learning_rate"
    names += " moe_lb_loss moe_max_load_ratio moe_dropped_tokens"
    assert lines[0].keys() >= {
        *(f"learning/{name}" for name in names.split()),
        "perf/step_time_seconds",
        "perf/per_device_tokens_per_sec",
    }

    assert {path.name for path in (folder / RUN / "checkpoints").iterdir()} == {"4", "8", "10"}
    assert maxmoe.load_config(folder / RUN / "config.yml") == maxmoe.load_config(**KEYS | WITH_EXTRAS)
    (events,) = (folder / RUN / "tensorboard").glob("events.*")
    assert events.read_bytes().count(b"expert_load/layer_1/max_ratio") == 10
    assert list((folder / RUN / "tensorboard").rglob("*.xplane.pb"))
    assert (folder / RUN / "report.png").read_bytes().startswith(b"\x89PNG")
    written = [path.read_bytes() for path in (folder / RUN).rglob("*") if path.is_file()]
    assert not any(b"hf_secret" in content for content in (*written, result.stdout.encode()))


@pytest.mark.slow
def test_five_steps_and_five_more_in_a_new_process_equal_ten(finished):
    assert train(steps=5, eval_interval=-1) == 0
    result = run_command("train", *words(), environment={"JAX_LOG_COMPILES": "1"})
    assert "Resuming at step 5" in result.stdout
    assert result.stderr.count("Compiling jit(train_step)") == 1
    np.testing.assert_equal(saved_arrays(RUN / "checkpoints/10"), saved_arrays(finished[0] / RUN / "checkpoints/10"))
    expected = learning_figures(finished[0] / "out/metrics.jsonl")
    assert learning_figures("out/metrics.jsonl") == expected[:4] + expected[5:]  # Less the first evaluation.


@pytest.mark.slow
def test_a_run_goes_on_with_other_devices_and_repeats_no_metrics(finished, copy_of_finished):
    shutil.rmtree(RUN / "checkpoints/10")
    assert train(cpu_devices=4, per_device_batch_size=1, scan_layers=False, max_num_checkpoints_to_keep=1) == 0
    expected = learning_figures(finished[0] / "out/metrics.jsonl")
    assert learning_figures("out/metrics.jsonl") == [pytest.approx(line, rel=1e-4) for line in expected]
    assert [path.name for path in (RUN / "checkpoints").iterdir()] == ["10"]
    assert (steps_in_tensorboard("learning/lm_loss"), steps_in_tensorboard("eval/avg_loss")) == (
        [*range(10)],
        [3, 7, 9],
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"per_device_batch_size": 8}, "Keep per_device_batch_size x gradient_accumulation_steps x devices at 4"),
        ({"routed_scaling_factor": 1}, "routed_scaling_factor was 2.5 and is 1.0"),
        ({"opt_type": "muon"}, "saved with opt_type=adamw"),
        (
            {"base_emb_dim": 10**6, "vocab_size": 10**7},
            "Out of memory: the model with its optimizer needs\n.*per_device_batch_size",
        ),
        ({"packing": False}, "packing was True and is False"),
        ({"run_name": "new", "metrics_file": "", "load_parameters_path": RUN}, "is not a whole maxmoe checkpoint"),
        ({"metrics_file": "eval.txt/metrics"}, "Cannot write eval.txt/metrics, from metrics_file"),
        ({"run_name": "new", "metrics_file": "eval.txt"}, "holds something other than metrics"),
        (
            {"run_name": "new", "metrics_file": "", "load_parameters_path": RUN / "checkpoints/4"}
            | {"vocab_size": 300, "q_lora_rank": 0},
            "query_down is [2, 16, 8] there and absent in the model\n.*"
            "head is [16, 264] there and [16, 300] in the model",
        ),
    ],
)
def test_what_cannot_go_on_is_refused_and_changes_nothing(copy_of_finished, capsys, overrides, message):
    def contents():
        return [Path(name).read_bytes() for name in (RUN / "config.yml", "out/metrics.jsonl", "eval.txt")]

    before = contents()
    assert train(steps=12, **overrides) == 2
    errors = capsys.readouterr().err
    assert all(part in errors for part in message.split("\n.*"))
    assert contents() == before


def test_load_model_takes_the_runs_checkpoint_unless_other_weights_are_named(copy_of_finished):
    named = {"load_parameters_path": RUN / "checkpoints/4"}
    for keys, step in (({}, 10), (named, 4), (named | {"run_name": "new"}, 4)):
        found = weights.values(maxmoe.load_model(maxmoe.load_config(**KEYS | keys)))["moe_layers/router/bias"]
        np.testing.assert_array_equal(
            found, saved_arrays(RUN / f"checkpoints/{step}")["weights"]["moe_layers"]["router"]["bias"]
        )
        assert found.any()


def test_a_newer_format_is_refused(copy_of_finished, capsys):
    record = RUN / "checkpoints/10/run/metadata"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 99}))
    assert train() == 2
    assert "format version 99" in capsys.readouterr().err


def test_when_data_ends_the_run_says_so_saves_and_succeeds(capsys):
    assert train(num_epoch=1) == 0
    assert "The data ran out" in capsys.readouterr().out
    steps = [line for line in read_metrics("out/metrics.jsonl") if "learning/loss" in line]
    assert sum(line["learning/total_weights"] for line in steps) == sum(
        len(f"{i} squared is {i * i}") + 1 for i in range(17)
    )
    assert (RUN / f"checkpoints/{len(steps)}").is_dir()


def test_a_failed_last_save_fails_the_run_and_harms_no_earlier_checkpoint(copy_of_finished, monkeypatch, capsys):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(ocp.PyTreeCheckpointHandler, "finalize", fail)
        assert train(steps=11, max_num_checkpoints_to_keep=1) == 1
    assert "No space left on device" in capsys.readouterr().err
    assert train(steps=11) == 0
    assert "Resuming at step 10" in capsys.readouterr().out


def flip_a_bit(step):
    """In the largest file, which holds only arrays."""
    path = max((path for path in (step / "arrays").rglob("d/*")), key=lambda path: path.stat().st_size)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        lambda step: shutil.rmtree(step / "arrays/ocdbt.process_0"),
        lambda step: (step / "run/metadata").write_text(
            (step / "run/metadata").read_text().replace('"step": 10', '"step": 11')
        ),
    ],
)
def test_a_damaged_checkpoint_is_set_aside_and_the_run_goes_on_from_the_one_before(
    finished, copy_of_finished, capsys, damage
):
    damage(RUN / "checkpoints/10")
    assert train() == 0
    output = capsys.readouterr().out
    assert "step 10 is damaged" in output and "Resuming at step 8" in output
    assert (RUN / "damaged/10/arrays").is_dir()
    np.testing.assert_equal(saved_arrays(RUN / "checkpoints/10"), saved_arrays(finished[0] / RUN / "checkpoints/10"))


def test_a_run_with_no_whole_checkpoint_does_not_start_afresh(copy_of_finished, capsys):
    for step in (RUN / "checkpoints").iterdir():
        flip_a_bit(step)
    assert train() == 2
    assert "all damaged" in capsys.readouterr().err
    assert len(list((RUN / "checkpoints").iterdir())) == 3


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_ends_where_an_undisturbed_one_does(finished):
    keys = words(checkpoint_period=2, max_num_checkpoints_to_keep=2)
    kills = kill_until_done(keys, kills=2, longest_wait=0.5, seed=0)
    assert kills == 2
    np.testing.assert_equal(saved_arrays(RUN / "checkpoints/10"), saved_arrays(finished[0] / RUN / "checkpoints/10"))
    assert learning_figures("out/metrics.jsonl") == learning_figures(finished[0] / "out/metrics.jsonl")


@pytest.mark.slow
def test_eval_steps_limits_an_evaluation_and_a_sample_can_end_the_run(capsys):
    keys = {"eval_steps": 1, "sample_after_training": True, "prompt": "3 squared", "max_new_tokens": 2}
    assert train(enable_checkpointing=False, moe_runner="cpu", **keys) == 0
    # The text fills ten rows, and leaves 3 tokens for an eleventh, which is among the four that are drawn.
    assert read_metrics("out/metrics.jsonl")[-1]["eval/total_weights"] == 3 * 16 + 3
    assert "\n3 squared" in capsys.readouterr().out


def test_a_stalled_step_prints_every_stack(monkeypatch, capfd):
    monkeypatch.setattr(Feed, "take", lambda feed, take=Feed.take: (time.sleep(0.3), take(feed))[1])
    assert train(steps=1, stalled_step_seconds=0.1, enable_checkpointing=False) == 0
    errors = capfd.readouterr().err
    assert "in _take_steps" in errors and errors.count("Thread 0x") > 1


def test_a_loss_that_is_not_finite_stops_the_run_unsaved(capsys):
    assert train(learning_rate=1e30, eval_interval=-1) == 1
    assert re.search(r"is (nan|inf) at step 1", capsys.readouterr().err)
    assert not list((RUN / "checkpoints").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "awaited", "saved"),
    [
        ({"max_target_length": 24, "jax_cache_dir": "empty"}, "Compiling the step", []),
        ({"grain_eval_files": "long.txt"}, "completed step: 3", ["4"]),
    ],
    ids=["compiling", "evaluating"],
)
def test_sigterm_ends_the_run_promptly_and_resumably(keys, awaited, saved, capsys):
    Path("long.txt").write_text("An evaluation of many minutes.\n" * 500_000)
    process = start_command("train", *words(checkpoint_period=100, **keys))
    assert any(line.startswith(awaited) for line in process.stdout)
    if saved:
        assert train() == 2
        assert f"Another job (process {process.pid} on" in capsys.readouterr().err
    process.send_signal(signal.SIGTERM)
    output, errors = process.communicate(timeout=30)
    assert process.returncode == 143, errors
    assert [path.name for path in RUN.glob("checkpoints/*")] == saved
    assert "eval metrics" not in output


@pytest.mark.slow
def test_a_hang_up_saves_unless_the_run_is_under_nohup():
    line = [sys.executable, "-m", "maxmoe.train", *words(steps=10**6, eval_interval=-1, checkpoint_period=10**6)]
    for prefix, code in (([], 129), (["nohup"], 143)):
        inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests themselves may run under nohup.
        process = subprocess.Popen([*prefix, *line], stdout=subprocess.PIPE, text=True)
        signal.signal(signal.SIGHUP, inherited)
        assert any(line.startswith("completed step") for line in process.stdout)
        process.send_signal(signal.SIGHUP)
        if prefix:
            time.sleep(0.2)
            process.send_signal(signal.SIGTERM)
        assert "Saved " in process.communicate(timeout=60)[0]
        assert process.returncode == code


@pytest.mark.slow
def test_a_run_whose_reader_has_gone_saves_before_it_stops():
    process = start_command("train", *words(steps=10**6, eval_interval=-1, checkpoint_period=10**6))
    assert any(line.startswith("completed step") for line in process.stdout)
    process.stdout.close()
    assert process.wait(timeout=60) == 143
    assert len(list(RUN.glob("checkpoints/*"))) == 1


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "maxmoe.train", *words(enable_checkpointing=False, eval_interval=-1)]
    process = subprocess.Popen(command, stdout=theirs, env=os.environ | {"TERM": "xterm", "NO_COLOR": "1"})
    os.close(theirs)
    screen = b""
    with contextlib.suppress(OSError):  # How Linux reports the end of a terminal.
        while chunk := os.read(ours, 4096):
            screen += chunk
    assert process.wait() == 0
    assert re.search(rb"10/10.*loss \d.*left", screen)
    assert b"completed step" not in screen


def test_a_bad_config_is_exit_2_without_a_traceback():
    result = run_command("train", "smoke.yml", "stps=3")
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert "Did you mean steps?" in result.stderr


def test_a_new_router_is_balanced_without_being_asked(finished):
    assert saved_arrays(finished[0] / RUN / "checkpoints/4")["weights"]["moe_layers"]["router"]["bias"].any()


@pytest.mark.slow
def test_train_runs_the_step_that_train_compile_saved_and_refuses_another(finished, capsys):
    keys = {"compiled_trainstep_file": "step.bin", "eval_interval": -1, "enable_checkpointing": False}
    assert (
        run_command("train_compile", *words(**keys), environment={"JAX_ENABLE_COMPILATION_CACHE": "0"}).returncode == 0
    )
    assert train(**keys) == 0
    expected = learning_figures(finished[0] / "out/metrics.jsonl")
    assert learning_figures("out/metrics.jsonl") == [line for line in expected if "learning/loss" in line]

    assert train(**keys, learning_rate=0.02) == 2
    assert "learning_rate was 0.01 and is 0.02" in capsys.readouterr().err
    Path("step.bin").write_bytes(Path("step.bin").read_bytes()[:-1])
    assert train(**keys) == 2
    assert "is damaged" in capsys.readouterr().err

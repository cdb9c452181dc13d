"""Jobs of two real processes on loopback."""

import contextlib
import shutil
import signal
import socket
from pathlib import Path

import pytest

from maxmoe.commands import cli
from tests.hf.helpers import saved_run
from tests.support import (
    ALL_LOSSES,
    FEWEST_WEIGHTS,
    FIXTURES,
    SMALL,
    arguments,
    assert_trees_close,
    learning_figures,
    read_metrics,
    saved_arrays,
    start_command,
)

KEYS = {
    **SMALL,
    **ALL_LOSSES,
    "base_num_decoder_layers": 1,
    "first_num_dense_layers": 0,
    "mtp_num_layers": 0,
    "dataset_type": "grain",
    "grain_train_files": "train.txt",
    "grain_eval_files": "eval.txt",
    "learning_rate": 0.01,
    "learning_rate_schedule_steps": 20,
    "adam_eps": 1e-3,
    "eval_interval": 100_000,
    "enable_tensorboard": False,
    "enable_report": False,
}
TWO_HOSTS = {"cpu_devices": 4, "per_device_batch_size": 1, "ici_expert_parallelism": 2, "ici_tensor_parallelism": 2}
ONE_DEVICE_EACH = {"cpu_devices": 1, "per_device_batch_size": 4, **FEWEST_WEIGHTS}
FOREVER = {"num_epoch": 100_000, "steps": 100_000}


def words(run_name, **keys):
    return ["base.yml", *arguments(KEYS | keys), f"run_name={run_name}", f"metrics_file={run_name}.jsonl"]


@pytest.fixture
def start_hosts():
    # The last batch has rows for the first host alone.
    Path("train.txt").write_text("".join(f"{i} cubed is {i**3}\n" for i in range(70)))
    Path("eval.txt").write_text("99 cubed is 970299\n" * 9)
    started = []

    def start(*command, **keys):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            cluster = {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{probe.getsockname()[1]}", "JAX_NUM_PROCESSES": "2"}
        command = command or words("pair", **keys)
        started.extend(
            start_command("train", *command, environment=cluster | {"JAX_PROCESS_ID": rank}) for rank in "01"
        )
        return started[-2:]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def wait_for_a_step(process):
    assert any(line.startswith("completed step: 1") for line in process.stdout), process.stderr.read()


@pytest.mark.slow
def test_a_signal_to_one_host_stops_both_and_one_device_goes_on_with_the_same_numbers(start_hosts):
    first, second = start_hosts(**TWO_HOSTS, **FOREVER)
    wait_for_a_step(first)
    second.send_signal(signal.SIGTERM)
    outputs = [process.communicate(timeout=120) for process in (first, second)]
    assert (first.returncode, second.returncode) == (143, 143), outputs
    assert "step" not in outputs[1][0]  # Only the first host prints.

    (saved,) = (int(path.name) for path in Path("runs/pair/checkpoints").iterdir())
    for run_name in ("pair", "alone"):
        assert cli.run(["train", *words(run_name, **FOREVER | {"steps": saved + 3, "checkpoint_period": saved})]) == 0
    assert learning_figures("pair.jsonl") == [pytest.approx(line, rel=1e-4) for line in learning_figures("alone.jsonl")]
    # Adam's first moment holds every leaf's gradient, and the bias every expert's count.
    assert_trees_close(
        *(saved_arrays(f"runs/{name}/checkpoints/{saved}") for name in ("pair", "alone")), tolerance=1e-4
    )


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_hosts_tune_adapters_and_know_the_frozen_weights_that_neither_reads_whole(start_hosts):
    keys = {"enable_lora": True, "lora_rank": 2, "lora_weight_qtype": "fp8_per_tensor", "checkpoint_period": 1}
    keys |= {"load_parameters_path": "runs/base/checkpoints/1", "eval_interval": -1, "shared_experts": 0}

    def make_base(seed):
        shutil.rmtree("runs/base", ignore_errors=True)
        saved_run(lambda arrays: arrays.update(head=arrays["head"] + seed), **KEYS, shared_experts=0, run_name="base")

    def finish(steps):
        hosts = start_hosts(**keys, steps=steps, cpu_devices=1, per_device_batch_size=4)
        errors = [process.communicate(timeout=200)[1] for process in hosts]
        return [process.returncode for process in hosts], errors

    make_base(0)
    assert (result := finish(steps=1))[0] == [0, 0], result
    assert (
        cli.run(["train", *words("pair", **keys, steps=2)]) == cli.run(["train", *words("alone", **keys, steps=2)]) == 0
    )
    assert_trees_close(*(saved_arrays(f"runs/{name}/checkpoints/2") for name in ("pair", "alone")), tolerance=1e-4)
    make_base(1)
    codes, errors = finish(steps=3)
    assert codes == [2, 2] and "head differs" in errors[0]


@pytest.mark.slow
def test_uneven_shards_end_together_with_every_token_trained_and_evaluated(start_hosts):
    hosts = start_hosts(**ONE_DEVICE_EACH)
    outputs = [process.communicate(timeout=120) for process in hosts]
    assert [process.returncode for process in hosts] == [0, 0], outputs
    *steps, evaluation = read_metrics("pair.jsonl")
    assert sum(line["learning/total_weights"] for line in steps) == len(Path("train.txt").read_bytes()) + 1
    assert evaluation["eval/total_weights"] == len(Path("eval.txt").read_bytes()) + 1


@pytest.mark.slow
def test_hosts_share_the_indexing_and_a_bad_record_on_one_is_exit_2_on_both(start_hosts):
    Path("a.jsonl").write_text('{"text": "a good record"}\n' * 50_000)
    Path("b.jsonl").write_text('{"text": "another one"}\n' * 50_000 + "{")
    hosts = start_hosts(**ONE_DEVICE_EACH, grain_train_files="?.jsonl", steps=2)
    outputs = [process.communicate(timeout=120) for process in hosts]
    assert [process.returncode for process in hosts] == [2, 2], outputs
    assert "Indexing a.jsonl" in outputs[0][0] and "b.jsonl, line 50001" in outputs[1][1]

    hosts = start_hosts(**ONE_DEVICE_EACH, grain_train_files="?.jsonl", steps=2, skip_bad_records=True)
    outputs = [process.communicate(timeout=120) for process in hosts]
    assert [process.returncode for process in hosts] == [0, 0], outputs
    assert "Indexing b.jsonl" not in outputs[0][0] and "left out 1 bad record" in outputs[0][0]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_hosts_migrate_a_run_of_format_1_as_one_does(start_hosts):
    shutil.copytree(FIXTURES / "format_1", ".", dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "format_1", "alone")
    command = ["runs/saved/config.yml", "jax_cache_dir=", "steps=1000", "num_epoch=2"]
    hosts = start_hosts(*command, "per_device_batch_size=1")
    outputs = [process.communicate(timeout=120) for process in hosts]
    assert [process.returncode for process in hosts] == [0, 0], outputs
    with contextlib.chdir("alone"):
        assert cli.run(["train", *command]) == 0
    expected = learning_figures("alone/metrics.jsonl")
    assert learning_figures("metrics.jsonl") == [pytest.approx(line, rel=1e-3) for line in expected]


@pytest.mark.slow
def test_one_hosts_death_ends_the_job(start_hosts):
    first, second = start_hosts(**ONE_DEVICE_EACH, **FOREVER, eval_interval=-1)
    wait_for_a_step(first)
    second.kill()
    errors = first.communicate(timeout=90)[1]
    assert (first.returncode, "Traceback" in errors) == (1, False), errors
    assert "Another host has been lost" in errors


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_pipeline_across_two_hosts_resumes_saves_and_gives_one_devices_numbers(start_hosts):
    model = {"base_num_decoder_layers": 3, "attention_type": "global", "head_dim": 4, "shared_experts": 0}
    model |= {"routed_bias_update_rate": 0.01, "eval_interval": 2, "checkpoint_period": 2}
    stages = {"dcn_pipeline_parallelism": 2, "ici_expert_parallelism": 2, "cpu_devices": 2, "per_device_batch_size": 2}
    assert cli.run(["train", *words("pair", **model, steps=2)]) == 0
    hosts = start_hosts(**model, **stages, steps=4)
    outputs = [process.communicate(timeout=300) for process in hosts]
    assert [process.returncode for process in hosts] == [0, 0], outputs
    assert "as stage 2 x expert 2" in outputs[0][0] and "Resuming at step 2" in outputs[0][0]
    assert cli.run(["train", *words("alone", **model, steps=4)]) == 0
    assert learning_figures("pair.jsonl") == [pytest.approx(line, rel=1e-4) for line in learning_figures("alone.jsonl")]
    assert_trees_close(*(saved_arrays(f"runs/{name}/checkpoints/4") for name in ("pair", "alone")), tolerance=1e-4)

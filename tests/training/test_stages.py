"""Runs that go on from other runs, grow their batch, pass over data, or fit their steps to it."""

import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import maxmoe
from maxmoe.checkpoint.provenance import trained_length
from maxmoe.checkpoint.storage.store import Checkpoint, chosen_step
from maxmoe.commands import cli
from maxmoe.io.errors import InputError
from maxmoe.model.layers import weights
from tests.support import FIXTURES, arguments, learning_figures, read_metrics, saved_arrays
from tests.training.runs import KEYS, RUN, steps_in_tensorboard, train, words, write_data

TOKENS_IN_A_PASS = sum(len(f"{i} squared is {i * i}") + 1 for i in range(17))
QUICK = {"eval_interval": -1}


@pytest.fixture(autouse=True)
def data(tmp_path):
    write_data(tmp_path)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first_stage")
    write_data(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert train(**QUICK) == 0
    return folder


@pytest.fixture
def first_stage(finished, tmp_path):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)


def stage(step=4, **keys):
    own = {"run_name": "next", "metrics_file": "next.jsonl", "load_full_state_path": RUN / f"checkpoints/{step}"}
    return train(**QUICK | own | keys)


def column(name, path="out/metrics.jsonl"):
    return [line[name] for line in read_metrics(path) if name in line]


@pytest.mark.slow
def test_a_stage_with_nothing_changed_equals_the_old_run_and_resumes_from_its_own_checkpoints(first_stage, capsys):
    assert stage(steps=6) == 0
    assert "Starting this stage at step 4" in capsys.readouterr().out
    shutil.rmtree(RUN / "checkpoints/4")
    assert stage() == 0
    assert "Resuming at step 6" in capsys.readouterr().out
    np.testing.assert_equal(saved_arrays("my runs/next/checkpoints/10"), saved_arrays(RUN / "checkpoints/10"))
    assert learning_figures("next.jsonl") == learning_figures("out/metrics.jsonl")[4:]
    assert steps_in_tensorboard("data/tokens_by_part/0", Path("my runs/next")) == [*range(4, 10)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"steps": 4}, "is at step 4 already"),
        ({"opt_type": "muon"}, "saved with opt_type=adamw"),
        ({"run_name": "001", "metrics_file": ""}, "is this run's own checkpoint"),
        ({"load_full_state_path": RUN}, "is not a whole maxmoe checkpoint"),
        ({"vocab_size": 300}, "head is [16, 264] there and [16, 300] in the model"),
        ({"step": 8, "num_epoch": 1}, "train.jsonl has had its num_epoch=1 passes"),
    ],
)
def test_a_stage_that_cannot_start_says_why(first_stage, capsys, keys, message):
    assert stage(**keys) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_checkpoint_step_chooses_the_weights_and_a_stage_remembers_its_origin(first_stage):
    def embedding(**keys):
        return weights.values(maxmoe.load_model(maxmoe.load_config(**KEYS | keys)))["embedding"]

    for step, keys in (
        (4, {"checkpoint_step": 4}),
        (10, {"checkpoint_step": -1}),
        (8, {"run_name": "next", "load_full_state_path": RUN / "checkpoints/8"}),
    ):
        np.testing.assert_equal(
            np.asarray(embedding(**keys)), saved_arrays(RUN / f"checkpoints/{step}")["weights"]["embedding"]
        )
    with pytest.raises(InputError, match=r"checkpoint_step=5: .* The nearest are 4, 8, 10"):
        embedding(checkpoint_step=5)

    assert train(**QUICK, steps=11) == 0
    chosen = [chosen_step(maxmoe.load_config(**KEYS, checkpoint_step=step)) for step in (10, -1)]
    assert [Checkpoint(path).config["steps"] for path in chosen] == [10, 11]
    not_started = maxmoe.load_config(**KEYS | {"run_name": "next"}, load_full_state_path=RUN / "checkpoints/8")
    assert trained_length(not_started) == 16


@pytest.mark.slow
def test_skipped_batches_are_never_trained_on_and_a_resumed_run_skips_them_once():
    """At a rate of 0 the weights stay as they are, so a step's loss tells its batch."""
    keys = QUICK | {"learning_rate": 0, "routed_bias_update_rate": 0}
    assert train(**keys) == 0
    losses = column("learning/loss")
    keys |= {"run_name": "skips", "metrics_file": "skips.jsonl", "skip_data_steps": "2-3,6-7"}
    for steps in (2, 3, 6):
        assert train(**keys, steps=steps) == 0
    assert column("learning/loss", "skips.jsonl") == [losses[step] for step in (0, 1, 4, 5, 8, 9)]
    assert len(set(losses)) == 10


@pytest.mark.slow
def test_a_ramp_up_trains_each_token_once_and_steps_minus_one_ends_the_schedule_with_the_data(capsys):
    keys = QUICK | {"steps": -1, "learning_rate_schedule_steps": -1, "num_epoch": 2, "checkpoint_period": 2}
    keys |= {"enable_rampup_batch_size": True, "per_device_batch_size_start": 2, "global_rampup_samples": 5}
    assert train(**keys) == 0
    output, tokens = capsys.readouterr().out, column("learning/total_weights")
    assert tokens == [32] * 3 + [64] * 7 + [2 * TOKENS_IN_A_PASS - 544]
    assert column("data/tokens_by_part") == [[count] for count in tokens]
    assert "Steps:   11, which end with the data" in output and "2.00 passes" in output and "ran out" not in output
    assert column("learning/current_learning_rate")[-1] == pytest.approx(0.001)
    rates = np.multiply(column("perf/per_device_tokens_per_sec"), column("perf/step_time_seconds"))
    np.testing.assert_allclose(rates, [32] * 3 + [64] * 8)

    whole = saved_arrays(RUN / "checkpoints/11"), learning_figures("out/metrics.jsonl")
    for step in (4, 6, 8, 10, 11):
        shutil.rmtree(RUN / f"checkpoints/{step}")
    assert train(**keys) == 0
    assert "Changed since" not in capsys.readouterr().out
    np.testing.assert_equal((saved_arrays(RUN / "checkpoints/11"), learning_figures("out/metrics.jsonl")), whole)


@pytest.mark.slow
def test_the_summary_says_which_part_ends_the_run_and_warns_before_step_0(capsys):
    keys = {"grain_train_files": "train.jsonl,3;eval.txt,1", "num_epoch": 1, "grain_eval_files": ""}
    assert train(**QUICK | keys, steps=-1) == 0  # That stands for the schedule's 10 steps.
    before, _, after = capsys.readouterr().out.partition("Compiling")
    assert "train.jsonl: 75.0% of the tokens, 1.00 passes, and it ends the run" in before
    assert f"eval.txt: 25.0% of the tokens, {TOKENS_IN_A_PASS / 3 / 163:.2f} passes\n" in before
    assert "the data will run out after 6 steps, before steps=10" in before
    assert "The data ran out after 6 steps" in after
    assert column("data/tokens_by_part")[:5] == [[48, 16]] * 5


@pytest.mark.slow
def test_without_steps_the_schedule_ends_with_the_data_also_after_a_restart(capsys):
    unset = ("steps", "learning_rate_schedule_steps")
    keys = {
        key: value
        for key, value in (KEYS | QUICK | {"num_epoch": 2, "grain_eval_files": ""}).items()
        if key not in unset
    }
    command = ["train", "base.yml", *arguments(keys)]
    assert cli.run(command) == 0
    rates = column("learning/current_learning_rate")
    assert sum(column("learning/total_weights")) == 2 * TOKENS_IN_A_PASS
    assert (max(rates), rates[-1]) == pytest.approx((0.01, 0.001))
    shutil.rmtree(RUN / f"checkpoints/{len(rates)}")
    assert cli.run(command) == 0
    assert column("learning/current_learning_rate") == rates
    output = capsys.readouterr().out
    assert "Resuming at step 8" in output and "Warning" not in output


def test_show_data_prints_rows_and_starts_no_run(capsys):
    assert train(show_data=3) == 0
    assert re.findall(r"Row (\d): 16 of 16 tokens", capsys.readouterr().out) == ["1", "2", "3"]
    assert not RUN.exists()


@pytest.mark.slow
def test_a_data_file_that_changes_saves_the_run_and_stops_it(monkeypatch, capsys):
    from maxmoe.objectives.feed import Feed

    def take(feed, real=Feed.take):
        Path("train.jsonl").write_text('{"text": "other"}')
        return real(feed)

    monkeypatch.setattr(Feed, "take", take)
    assert train(**QUICK, checkpoint_period=100) == 2
    assert "train.jsonl has changed since this run started" in capsys.readouterr().err
    (saved,) = (RUN / "checkpoints").iterdir()
    assert int(saved.name) == len(column("learning/loss")) < 10


@pytest.mark.slow
def test_a_cool_down_branched_from_a_constant_rate_equals_a_run_that_had_it_planned(capsys):
    keys = QUICK | {"lr_schedule_type": "wsd", "warmup_steps_fraction": 0, "learning_rate_schedule_steps": -1}
    assert train(**keys, wsd_decay_steps_fraction=0, steps=10) == 0
    assert set(column("learning/current_learning_rate")) == {float(np.float32(0.01))}
    keys |= {"wsd_decay_steps_fraction": 0.5, "steps": 8, "learning_rate_final_fraction": 0}
    assert stage(**keys) == 0
    assert "The schedule has changed" in capsys.readouterr().out
    assert column("learning/current_learning_rate", "next.jsonl") == pytest.approx([0.01, 0.02 / 3, 0.01 / 3, 0])
    assert train(**keys, run_name="planned", metrics_file="") == 0
    np.testing.assert_equal(saved_arrays("my runs/next/checkpoints/8"), saved_arrays("my runs/planned/checkpoints/8"))


@pytest.mark.slow
def test_a_checkpoint_of_format_version_2_opens_and_goes_on():
    """It was saved by: python -m maxmoe.train config.yml steps=3, in its folder. Never remake it."""
    shutil.copytree(FIXTURES / "format_2", ".", dirs_exist_ok=True)
    assert json.loads(Path("runs/saved/checkpoints/3/run/metadata").read_text())["format_version"] == 2
    assert cli.run(["train", "runs/saved/config.yml", "steps=6", "jax_cache_dir="]) == 0
    expected = learning_figures("six_steps.jsonl")
    found = [
        {name: x[name] for name in line} for x, line in zip(learning_figures("metrics.jsonl"), expected, strict=True)
    ]
    assert found == [pytest.approx(line, rel=1e-4) for line in expected]


def killed_after_a_checkpoint(keys, step):
    """Sends SIGKILL once a checkpoint is there, while the run is held within a few steps of it."""
    script = f"""if True:
        import sys, time
        from maxmoe.commands import cli
        from maxmoe.training.reporting.hook import Hook
        Hook.before_step = lambda hook, step, state: time.sleep(600 * (step == {step + 2}))
        sys.exit(cli.run(["train", *sys.argv[1:]]))"""
    with subprocess.Popen([sys.executable, "-c", script, *words(**keys)], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not Path(f"my runs/{keys['run_name']}/checkpoints/{step}").exists():
            time.sleep(0.05)
        process.kill()
    return process.returncode


@pytest.mark.slow
@pytest.mark.exhaustive
def test_three_stages_on_real_text_end_the_same_if_each_is_killed():
    """The batch ramps up, a new mixture cools down past a spike, and the rows grow under YaRN on another mesh."""
    licence = (FIXTURES.parents[1] / "LICENSE").read_text()
    Path("licence.jsonl").write_text("".join(json.dumps({"text": x.strip()}) + "\n" for x in licence.split("\n\n")))
    shutil.copy(json.decoder.__file__, "code.txt")
    shared = QUICK | {"grain_eval_files": "", "num_epoch": 1, "learning_rate_schedule_steps": 24}
    stages = [
        {"steps": 8, "grain_train_files": "licence.jsonl,1;train.jsonl,0.1", "enable_rampup_batch_size": True}
        | {"per_device_batch_size_start": 2, "global_rampup_samples": 10},
        {"steps": 16, "grain_train_files": "code.txt,3;licence.jsonl,1", "skip_data_steps": "10,14-15"},
        {"steps": 24, "grain_train_files": "code.txt", "max_target_length": 64, "cpu_devices": 2}
        | {"per_device_batch_size": 1, "rope_type": "yarn", "original_max_position_embeddings": 16, "rope_factor": 4},
    ]
    for name in ("calm", "killed"):
        origin = ""
        for number, own in enumerate(stages):
            keys = shared | own | {"run_name": f"{name}{number}", "metrics_file": f"{name}{number}.jsonl"}
            keys["load_full_state_path"] = origin
            if name == "killed":
                assert killed_after_a_checkpoint(keys, own["steps"] - 4) == -9
            assert train(**keys) == 0
            origin = f"my runs/{name}{number}/checkpoints/{own['steps']}"
    np.testing.assert_equal(saved_arrays(origin), saved_arrays("my runs/calm2/checkpoints/24"))
    for number in range(3):
        assert learning_figures(f"killed{number}.jsonl") == learning_figures(f"calm{number}.jsonl")
    assert column("data/tokens_by_part", "calm1.jsonl") == [[48, 16]] * 8
    assert column("learning/total_weights", "calm2.jsonl") == [128] * 8
    assert np.mean(column("learning/loss", "calm2.jsonl")) < np.mean(column("learning/loss", "calm0.jsonl")) - 1

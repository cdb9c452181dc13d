"""Which weights a command reads, and what they bring with them. The runs are those that a release saved."""

import shutil
from pathlib import Path

import pytest

import maxmoe
from maxmoe.checkpoint.choice import require_checkpoint
from maxmoe.checkpoint.provenance import as_trained, for_training
from maxmoe.checkpoint.weights import find_weights, starting_weights
from maxmoe.commands import cli
from maxmoe.commands.loading.loader import config_from_arguments
from maxmoe.io.errors import InputError
from tests.support import FIXTURES

PRETRAINED, PAIRS, WITH_TOKENIZER = (f"runs/{run}/checkpoints/4" for run in ("pretraining", "dpo", "misread_tokens"))


@pytest.fixture(autouse=True)
def saved_runs():
    shutil.copytree(FIXTURES / "format_2_runs", ".", dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "families/qwen3_moe", "model")


def load(line):
    path, *words = line.split()
    return config_from_arguments(path, words, opens_run=True)


def weights_of(config):
    require_checkpoint(config)
    return find_weights(as_trained(config)).describe().replace(f"{Path.cwd()}/", "")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("dpo.yml", PAIRS),
        ("runs/dpo/config.yml", PAIRS),
        (f"dpo.yml load_parameters_path={PRETRAINED}", PRETRAINED),
        (f"runs/dpo/config.yml load_parameters_path={WITH_TOKENIZER}", WITH_TOKENIZER),
        (f"pretraining.yml run_name=dpo load_parameters_path={PRETRAINED}", PAIRS),  # The line that trained it.
        (f"dpo.yml run_name=untrained load_parameters_path={PAIRS}", PAIRS),
        ("base.yml hf_model_path=model", "model"),
        ("lora.yml", f"{PRETRAINED}, with runs/lora/checkpoints/4"),
    ],
)
def test_weights_that_the_command_line_names_are_the_weights_used(line, expected):
    assert weights_of(load(line)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("command", ["export", "decode", "evaluate"])
def test_a_command_says_in_one_line_which_weights_it_uses(command, capsys):
    Path("held_out.txt").write_text("Some words.")
    words = ["export_path=out", "max_new_tokens=1", "grain_eval_files=held_out.txt", "prompt=a"]
    assert cli.run([command, "pretraining.yml", f"load_parameters_path={PAIRS}", *words]) == 0
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "Weights:" in line)
    assert line == f"Weights: from {Path(PAIRS).absolute()}"


def test_named_weights_that_do_not_exist_are_refused_though_the_run_has_a_checkpoint():
    with pytest.raises(InputError, match="nowhere is not a whole maxmoe checkpoint"):
        weights_of(load("dpo.yml load_parameters_path=nowhere"))


def test_a_runs_folder_is_not_taken_for_a_checkpoint_of_maxtexts(capsys):
    assert cli.run(["train", "pretraining.yml", "run_name=new", "metrics_file=", "load_parameters_path=runs/dpo"]) == 2
    assert "That run's newest is" in capsys.readouterr().err


def test_frozen_weights_that_have_moved_are_found_by_their_key():
    shutil.move("runs/pretraining", "moved")
    assert "runs/lora/checkpoints/4" in weights_of(load("lora.yml load_parameters_path=moved/checkpoints/4"))


@pytest.mark.slow
def test_an_unnamed_run_does_not_stand_in_for_the_model_that_it_tuned(capsys):
    keys = {"hf_model_path": "model", "dataset_type": "synthetic", "max_target_length": 8, "cpu_devices": 1}
    line = ["base.yml", *(f"{key}={value}" for key, value in keys.items())]
    assert cli.run(["train", *line, "steps=1", "enable_report=false"]) == 0
    assert weights_of(load(" ".join(line))) == "model"
    assert weights_of(load("runs/model/config.yml")) == "runs/model/checkpoints/1"
    assert weights_of(maxmoe.load_config(**keys)) == "model"
    assert weights_of(maxmoe.load_config(**keys, steps=1)) == "runs/model/checkpoints/1"  # As after `fit`.
    assert cli.run(["export", *line, "dataset_type=grain", "grain_train_files=lines.txt", "export_path=out"]) == 2
    assert "pass runs/model/config.yml" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["export", "decode", "evaluate"])
@pytest.mark.parametrize("start", ["hf_model_path: model", "model_name: deepseek3-tiny"])
@pytest.mark.parametrize("training", ["steps: 5", "enable_lora: true\nlora_rank: 2", "num_epoch: 2"])
def test_a_config_that_describes_training_needs_its_checkpoint(command, start, training, capsys):
    Path("tune.yml").write_text(f"{start}\n{training}\nexport_path: out\n")
    assert cli.run([command, "tune.yml"]) == 2
    assert "has no checkpoint" in capsys.readouterr().err


def test_a_run_with_a_checkpoint_refuses_another_start(capsys):
    assert cli.run(["train", "dpo.yml", f"load_parameters_path={WITH_TOKENIZER}"]) == 2
    assert f"did not start from load_parameters_path={WITH_TOKENIZER}" in capsys.readouterr().err


@pytest.mark.parametrize("config", ["pretraining.yml", "runs/pretraining/config.yml"])
@pytest.mark.parametrize("key", ["load_parameters_path", "load_full_state_path"])
def test_weights_bring_their_tokenizer_unless_another_is_asked_for(config, key):
    line = f"{config} run_name=new {key}={WITH_TOKENIZER}"
    for complete in (for_training, as_trained):
        assert complete(load(line)).tokenizer.tokenizer_path == "tokenizer"
        assert complete(load(line)).tokenizer.tokenizer_type == "huggingface"
        assert complete(load(f"{line} tokenizer_type=byte")).tokenizer.tokenizer_type == "byte"


def test_a_models_tokenizer_outranks_saved_bytes_and_a_model_without_one_gets_none():
    Path("saved.yml").write_text(maxmoe.load_config(hf_model_path="model", tokenizer_type="byte").to_yaml())
    assert load("base.yml hf_model_path=model").tokenizer_type == ""
    shutil.copytree("tokenizer", "model", dirs_exist_ok=True)
    assert load("saved.yml").tokenizer_type == "huggingface"
    assert load("runs/pretraining/config.yml run_name=new hf_model_path=model").tokenizer_type == "huggingface"


def test_weights_of_another_architecture_are_refused_unless_the_change_was_asked_for():
    Path("other.yml").write_text(Path("runs/pretraining/config.yml").read_text().replace("10000.0", "500.0"))
    with pytest.raises(InputError, match=r"rope_max_timescale was 10000.0 and is 500.0"):
        starting_weights(load(f"other.yml run_name=new load_parameters_path={PRETRAINED}"))
    assert starting_weights(load(f"pretraining.yml load_parameters_path={PRETRAINED} rope_max_timescale=500"))


def test_a_run_under_way_and_its_heirs_keep_their_routers_balance_and_their_prediction_input():
    preset = "model_name=deepseek3-671b n_routing_groups=-1 first_num_dense_layers=1 num_experts_per_tok=2"
    resumed = for_training(load(f"pretraining.yml {preset}"))
    tuned = for_training(load(f"dpo.yml run_name=new {preset}"))
    for config in (resumed, tuned):
        assert (config.routed_bias_update_rate, config.load_balance_loss_weight) == (1e-3, 0)
        assert not config.mtp_norm_main_hidden_state
    new = for_training(load(f"pretraining.yml run_name=new {preset}"))
    assert (new.load_balance_loss_weight, new.mtp_norm_main_hidden_state) == (1e-4, True)

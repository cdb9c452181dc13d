"""Defaults that follow from other keys, and keys whose neglect is refused."""

from pathlib import Path

import pytest

import maxmoe
from maxmoe.commands import cli
from maxmoe.commands.loading.loader import config_from_arguments
from maxmoe.config import sources
from maxmoe.config.checks.unused_keys import refuse_unused_keys
from maxmoe.config.origins import Origin
from maxmoe.io.errors import InputError
from tests.support import FEWEST_WEIGHTS, FIXTURES, SMALL, arguments, read_metrics


def load(line, **options):
    path, *words = line.split()
    return config_from_arguments(path, words, **options)


@pytest.mark.parametrize("name", sources.presets())
def test_each_preset_balances_a_new_router_and_leaves_a_published_one_alone(name):
    new = maxmoe.load_config(model_name=name)
    assert new.load_balance_loss_weight or (new.routed_bias and new.routed_bias_update_rate)
    published = maxmoe.load_config(model_name=name, hf_model_path=FIXTURES / "families/deepseek_v3")
    assert published.load_balance_loss_weight == published.routed_bias_update_rate == 0
    assert published.router_z_loss_weight == 0


@pytest.mark.parametrize(
    ("keys", "rate", "weight"),
    [
        ("model_name=default num_experts=4", 0, 0.01),
        ("model_name=default num_experts=4 routed_bias=true", 0.001, 0),
        ("model_name=default num_experts=4 load_balance_loss_weight=0", 0, 0),
        ("model_name=deepseek3-671b", 0.001, 0.0001),
        ("routed_bias=false", 0.001, 0.01),
        (f"hf_model_path={FIXTURES}/families/llama upcycle=true", 0, 0.01),
    ],
)
def test_any_other_new_router_is_balanced_unless_the_user_says_not(keys, rate, weight):
    config = load(f"base.yml {keys}")
    assert (config.routed_bias_update_rate, config.load_balance_loss_weight) == (rate, weight)


@pytest.mark.parametrize(
    ("keys", "strategy"),
    [
        ({}, "greedy"),
        ({"decode_sampling_temperature": 0.7}, "weighted"),
        ({"decode_sampling_top_k": 5}, "topk"),
        ({"decode_sampling_nucleus_p": 0.9}, "nucleus"),
        ({"decode_sampling_top_k": 5, "decode_sampling_nucleus_p": 0.9}, "composite"),
        ({"decode_sampling_top_k": 5, "decode_sampling_strategy": "greedy"}, "greedy"),
    ],
)
def test_the_sampling_strategy_follows_from_its_keys(keys, strategy):
    assert maxmoe.load_config(**keys).decode_sampling_strategy == strategy
    assert maxmoe.load_config().replace(**keys).decode_sampling_strategy == strategy


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("base.yml dataset_path=gs://bucket/c4", "dataset_path is for TFDS"),
        ("smoke.yml dataset_path=data", "dataset_path is for TFDS"),
        ("base.yml hf_train_files=a.json", "Set dataset_type=hf"),
        ("smoke.yml grain_eval_files=a.txt", "Set dataset_type=grain"),
        ("base.yml lora_rank=8", "lora_rank=8 has no effect with enable_lora=False"),
        ("base.yml dpo_beta=0.2", "Set use_dpo"),
        ("base.yml reward_functions=exact_match", "Set use_grpo"),
        ("base.yml rope_factor=4", "Set rope_type"),
        ("base.yml muon_beta=0.9", "Set opt_type"),
        ("base.yml wsd_decay_steps_fraction=0.3", "Set lr_schedule_type"),
        ("base.yml routing_replay=false", "Set use_grpo"),
        ("base.yml use_qk_norm=true", "Set attention_type"),
        ("base.yml sliding_window_pattern=true,false", "Set sliding_window_size"),
        ("base.yml model_name=default shared_experts=1", "Set num_experts"),
    ],
)
def test_training_is_refused_where_a_key_shows_that_another_run_was_meant(line, message):
    config = load(line)  # It loads, as plan needs.
    with pytest.raises(InputError, match=message):
        refuse_unused_keys(config)


@pytest.mark.parametrize(
    "line", ["base.yml dataset_path=c4 dataset_type=synthetic", "lora.yml enable_lora=false", "base.yml dataset_path="]
)
def test_a_switch_that_is_set_on_purpose_stands(line):
    assert refuse_unused_keys(load(line)) is None


@pytest.mark.parametrize("line", ["train", "train show_data=1", "evaluate", "submit launcher=local dry_run=true"])
def test_no_command_takes_the_demo_corpus_for_the_data_that_was_named(line, capsys):
    assert cli.run([*line.split(), "dataset_path=c4", *arguments(SMALL)]) == 2
    assert "dataset_path is for TFDS" in capsys.readouterr().err


def test_nor_does_fit():
    with pytest.raises(InputError, match="dataset_path is for TFDS"):
        maxmoe.fit(maxmoe.load_config(**SMALL).replace(dataset_path="c4"))


def test_edits_to_a_file_that_spells_out_every_key_are_the_users_choices():
    Path("saved.yml").write_text(maxmoe.load_config(lora_rank=8).to_yaml())
    assert load("saved.yml").origin("lora_rank") is Origin.SAVED_CONFIG
    assert refuse_unused_keys(load("saved.yml")) is None  # The run goes on as it began.

    Path("added.yml").write_text(Path("saved.yml").read_text() + "dataset_path: c4\n")
    copy = sources.BASE.read_text().replace("model_name: deepseek3-tiny", "model_name: default")
    Path("copy.yml").write_text(
        copy.replace("lora_rank: 0", "lora_rank: 8").replace("q_lora_rank: 8", "q_lora_rank: 0")
    )
    for name, message in [("added.yml", "dataset_path is for TFDS"), ("copy.yml", "Set enable_lora")]:
        with pytest.raises(InputError, match=message):
            refuse_unused_keys(load(name))


def test_only_a_saved_configs_columns_give_way_to_another_objectives():
    Path("saved.yml").write_text(maxmoe.load_config().to_yaml())
    Path("mine.yml").write_text("train_data_columns: [text]")
    columns = [load(f"{name} use_sft=true dataset_type=grain").train_data_columns for name in ("saved.yml", "mine.yml")]
    assert columns == [("messages",), ("text",)]


def test_a_changed_copy_stays_changed():
    scoring = load("dpo.yml steps=3", evaluates=True)
    assert not scoring.use_dpo and not scoring.replace(tokenizer_path="folder").use_dpo
    changed = load("base.yml").with_values(model_name="mixtral-8x7b", steps=7)
    assert changed.num_experts == load("base.yml").num_experts  # Nothing else follows from an internal copy.
    assert changed.replace(use_dpo=True).steps == 7


def test_an_internal_copy_reads_and_logs_nothing(monkeypatch, caplog):
    config = maxmoe.load_config(hf_model_path=FIXTURES / "families/llama")
    monkeypatch.setattr("maxmoe.commands.loading.loader._resolve", None)
    with caplog.at_level("INFO"):
        copy = config.with_values(hf_model_path="gone", use_dpo=True, lora_rank=8)
    assert not caplog.messages and config.origin("use_dpo") is Origin.DEFAULT
    assert {key for key, value in config.to_dict().items() if copy.to_dict()[key] != value} == {
        *("hf_model_path", "use_dpo", "lora_rank")
    }


def test_a_copy_keeps_the_commit_of_its_model_also_for_a_run_in_a_bucket(hub, monkeypatch):
    settings = (FIXTURES / "families/llama/config.json").read_bytes()
    first = hub.publish("org/model", {"config.json": settings})
    config = load("base.yml hf_model_path=org/model")
    second = hub.publish("org/model", {"config.json": settings + b"\n"})
    assert config.replace(use_dpo=True).hf_revision == first
    assert config.replace(hf_revision="main").hf_revision == second

    monkeypatch.setattr("maxmoe.commands.loading.model.read_if_present", lambda _: config.to_yaml().encode())
    resumed = load("base.yml hf_model_path=org/model base_output_directory=gs://bucket/runs", opens_run=True)
    assert resumed.hf_revision == resumed.replace(use_dpo=True).hf_revision == first


@pytest.mark.slow
@pytest.mark.parametrize(("given", "last_rate"), [({}, 0.1), ({"steps": 1000}, 0.09)])
def test_the_schedule_ends_with_short_data_unless_steps_was_given(given, last_rate):
    Path("train.txt").write_text("x" * (10 * 8 * 16 - 1))
    keys = SMALL | FEWEST_WEIGHTS | {"dataset_type": "grain", "grain_train_files": "train.txt", "learning_rate": 1}
    keys |= {"metrics_file": "metrics.jsonl", "enable_report": False}
    assert cli.run(["train", "base.yml", *arguments(keys | given)]) == 0
    rates = [line["learning/current_learning_rate"] for line in read_metrics("metrics.jsonl")]
    assert (len(rates), rates[-1]) == (10, pytest.approx(last_rate))
    assert max(rates) == pytest.approx(last_rate if given else 1)

"""Which weights a command takes when several keys name some, as they do once a run's config.yml serves another."""

import json
import shutil
from pathlib import Path

import pytest

import maxmoe
from maxmoe.checkpoint.weights import find_weights
from maxmoe.commands import cli
from maxmoe.io.errors import InputError
from maxmoe.launch.job import job_config
from tests.support import FIXTURES, arguments, assert_trees_close, stored_weights
from tests.tuning.helpers import LORA, export_random_adapters, merged_weights

pytestmark = pytest.mark.slow

KEYS = {"hf_model_path": "base", "dataset_type": "synthetic", "dtype": "float32", "cpu_devices": 1, "jax_cache_dir": ""}
KEYS |= {"max_target_length": 8, "per_device_batch_size": 2, "remat_policy": "none", "enable_report": False}
KEYS |= {"learning_rate": 0.03, "steps": 1, "warmup_steps_fraction": 0, "enable_tensorboard": False}


def step_of(run):
    return f"runs/{run}/checkpoints/1"


def config_of(run, **keys):
    return maxmoe.load_config(f"runs/{run}/config.yml", **keys)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The run `first` starts from PEFT's folder, and `second` from `first`. `norms` trains more than its adapters."""
    folder = tmp_path_factory.mktemp("finished")
    shutil.copytree(FIXTURES / "families/llama", folder / "base")
    export_random_adapters("llama", folder / "adapter")
    runs = {
        "full": {},
        "first": {"lora_restore_path": "adapter"},
        "second": LORA | {"load_parameters_path": step_of("first")},
        "norms": LORA | {"trainable_parameters_mask": ["final_norm"], "load_parameters_path": step_of("full")},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name, keys in runs.items():
            assert cli.run(["train", "base.yml", *arguments(KEYS | keys), f"run_name={name}"]) == 0
    return folder


@pytest.fixture(autouse=True)
def copy_of_finished(finished):
    shutil.copytree(finished, ".", dirs_exist_ok=True)


def test_an_adapter_goes_on_a_run_that_has_none():
    expected = maxmoe.load_config(**KEYS, load_parameters_path=step_of("full"), lora_restore_path="adapter")
    for config in (
        config_of("full", lora_restore_path="adapter"),
        config_of("full").replace(lora_restore_path="adapter"),
        maxmoe.load_config(**KEYS, run_name="full", lora_restore_path="adapter"),
    ):
        assert_trees_close(merged_weights(config), merged_weights(expected), 0)


def test_a_saved_configs_start_gives_way_to_a_new_one():
    trained = stored_weights(config_of("first"))
    assert_trees_close(
        stored_weights(config_of("first", run_name="", load_parameters_path=step_of("first"))), trained, 0
    )
    Path("stage.yml").write_text(config_of("full", load_full_state_path=step_of("full")).to_yaml())
    later = maxmoe.load_config("stage.yml", run_name="", load_parameters_path=step_of("first"))
    assert_trees_close(stored_weights(later), merged_weights(config_of("first")), 0)


def test_weights_that_are_named_go_before_the_runs_checkpoint(caplog):
    for run in ("full", "first", "second"):
        assert step_of(run) in find_weights(config_of(run)).describe()
    assert "is not read" not in caplog.text
    on_the_base = merged_weights(maxmoe.load_config(**KEYS, lora_restore_path="adapter"))
    assert_trees_close(merged_weights(config_of("second", lora_restore_path="adapter")), on_the_base, 0)
    named = stored_weights(config_of("full", load_parameters_path=step_of("first")))
    assert_trees_close(named, merged_weights(config_of("first")), 0)
    for run in ("second", "full"):
        assert caplog.text.count(f"The checkpoint in runs/{run} is not read") == 1


def test_a_setting_that_is_changed_from_the_adapters_model_is_logged(caplog):
    find_weights(maxmoe.load_config(**KEYS, lora_restore_path=step_of("first"), rope_max_timescale=77))
    assert "Changed from the model in lora_restore_path: rope_max_timescale was 100.0 and is 77" in caplog.text


def test_the_frozen_weights_of_an_earlier_run_can_move_too(finished):
    expected = stored_weights(config_of("second"))
    Path("base").rename("moved")
    (finished / "base").rename(finished / "away")
    try:
        assert_trees_close(stored_weights(config_of("second", hf_model_path="moved")), expected, 0)
    finally:
        (finished / "away").rename(finished / "base")


def test_a_run_finds_the_weights_that_it_froze_after_its_adapters_run_had_trained_them():
    keys = {"run_name": "later", "lora_restore_path": step_of("norms"), "trainable_parameters_mask": []}
    assert cli.run(["train", "runs/norms/config.yml", *arguments(keys)]) == 0
    later, norms, full = (stored_weights(config_of(run))["final_norm"].tolist() for run in ("later", "norms", "full"))
    assert later == norms != full


@pytest.mark.parametrize("name", ["runs/full", "runs/full/checkpoints", "runs/full/checkpoints/7"])
def test_a_path_that_is_near_a_checkpoint_is_pointed_to_it(name):
    with pytest.raises(InputError, match=f"That run's newest is .*{step_of('full')}"):
        find_weights(maxmoe.load_config(**KEYS, load_parameters_path=name))


def export(**keys):
    return cli.run(["export", "base.yml", *arguments({"hf_model_path": "base", "export_path": "out"} | keys)])


def test_an_adapter_does_not_replace_the_folder_that_it_is_read_from(capsys):
    assert export(lora_restore_path="adapter", export_path="adapter") == 2
    assert "the one that is being read" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "base"),
    [
        ({"lora_restore_path": step_of("first")}, "base"),
        ({"lora_restore_path": step_of("norms")}, "out/base_model"),
        ({"lora_restore_path": "adapter", "run_name": "full"}, "out/base_model"),
    ],
)
def test_an_exported_adapter_names_a_model_on_which_it_is_whole(keys, base):
    assert export(**keys, export_format="peft", dtype="float32") == 0
    named = json.loads(Path("out/adapter_config.json").read_text())["base_model_name_or_path"]
    assert named == str(Path(base).resolve())
    assert export(**keys, export_format="float32", export_path="merged") == 0
    apart = maxmoe.load_config(hf_model_path=named, lora_restore_path="out")
    assert_trees_close(merged_weights(apart), stored_weights(maxmoe.load_config(hf_model_path="merged")), 1e-6)


@pytest.mark.parametrize("keys", [{"lora_alpha": 0}, {"enable_lora": False}])
def test_a_job_keeps_the_keys_that_its_adapter_would_set_otherwise(keys):
    config = maxmoe.load_config(**KEYS, lora_restore_path="adapter", **keys)
    Path("sent.yml").write_text("\n".join(job_config(config).files["config.yml"]))
    assert maxmoe.load_config("sent.yml").lora == config.lora

"""The families whose layers differ from one another, beyond what tests/hf/test_every_family.py asks of each family."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import maxmoe
from maxmoe.commands import cli
from maxmoe.commands.export import write_export
from maxmoe.config.groups.model import ARCHITECTURE_KEYS
from maxmoe.hf.to_hf import translate
from maxmoe.io.errors import InputError
from tests.hf.helpers import export, saved_run, tensors, written
from tests.support import FIXTURES, arguments, family_config, stored_weights, sweep
from tests.tuning.helpers import LORA, with_random_adapters

VARIANTS = sorted((FIXTURES / "variants").iterdir())
PRESETS = {
    "gemma4-26b": "gemma4_text",
    "deepseek3.2-671b": "deepseek_v32",
    "deepseek4-284b": "deepseek_v4",
    "glm5-744b": "glm_moe_dsa",
    "qwen3.8-flash-next": "qwen4_moe_text",
    "granite-4.0-h-tiny": "granitemoehybrid",
    "kimi-linear-48b-a3b": "kimi_linear",
    "nemotron3-super-120b-a12b": "nemotron_h",
}


def changed(name, edit_tensors=lambda found: found, **settings):
    folder = Path(shutil.copytree(FIXTURES / "families" / name, "changed")).absolute()
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    save_file(edit_tensors(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("folder", VARIANTS, ids=lambda folder: folder.name)
@pytest.mark.slow
def test_a_model_with_its_other_settings_turned_has_transformers_logits_and_exports_whole(folder):
    expected = np.load(folder / "expected.npz")
    before = family_config(folder)
    np.testing.assert_allclose(maxmoe.load_model(before).logits(expected["tokens"]), expected["logits"], atol=2e-5)
    assert export(hf_model_path=folder) == 0
    after = family_config(Path("out").absolute())
    assert after.spec == before.spec
    np.testing.assert_equal(stored_weights(after), stored_weights(before))


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_exports_as_its_family(preset):
    assert translate(maxmoe.load_config(model_name=preset)).family.model_type == PRESETS[preset]


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("gemma4_text", "hidden_size_per_layer_input", 256),
        ("gemma4_text", "num_kv_shared_layers", 1),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "hidden_activation", "gelu"),
        ("gemma4_text", "per_layer_config", {"0": {"head_dim": 4}}),
        ("granitemoehybrid", "mamba_proj_bias", True),
        ("granitemoehybrid", "time_step_limit", [0.001, 100]),
        ("granitemoehybrid", "layer_types", ["mamba", "conv"]),
        ("nemotron_h", "mlp_hidden_act", "silu"),
        ("nemotron_h", "mlp_bias", True),
        ("nemotron_h", "block_configs", [{"n_routed_experts": 4}]),
        ("kimi_linear", "mla_use_nope", False),
        ("kimi_linear", "moe_router_activation_func", "softmax"),
        ("deepseek_v32", "rope_interleave", False),
        ("glm_moe_dsa", "indexer_types", ["full"]),
        ("deepseek_v4", "n_shared_experts", 2),
        ("deepseek_v4", "mlp_layer_types", ["moe", "hash_moe", "moe"]),
        ("qwen4_moe_text", "indexer_kv_heads", 2),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(name, setting, value):
    with pytest.raises(InputError, match=setting):
        family_config(changed(name, **{setting: value}))


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("deepseek_v4", "attn.kv_norm", "attn.norm"),
        ("kimi_k25", "model.layers.", "model.blocks."),
        ("kimi_linear", ".0.mlp.", ".0.block_sparse_moe."),
    ],
)
def test_a_folder_loads_under_the_names_that_transformers_saves(name, ours, theirs):
    folder = changed(name, lambda found: {key.replace(ours, theirs): x for key, x in found.items()})
    assert tensors(folder).keys() != tensors(FIXTURES / "families" / name).keys()
    np.testing.assert_equal(stored_weights(family_config(folder)), stored_weights(family_config(name)))


@pytest.mark.parametrize("name", ["gemma4", "kimi_k25"])
def test_the_towers_pass_through_a_run(name):
    origin = FIXTURES / "families" / name
    saved_run(hf_model_path=origin, run_name="tuned")
    assert export(hf_model_path=origin, run_name="tuned") == 0
    found, given = tensors("out"), tensors(origin)
    is_unchanged = {key: np.array_equal(found[key], tensor) for key, tensor in given.items()}
    assert is_unchanged == {key: "language_model" not in key for key in given} and any(is_unchanged.values())
    assert written()["vision_config"] == json.loads((origin / "config.json").read_text())["vision_config"]


def test_int4_experts_are_decoded():
    """Eight values share a 32-bit word, the first in its lowest bits, and each is stored 8 higher."""
    config, _ = saved_run(
        hf_model_path=FIXTURES / "families/kimi_k25", base_emb_dim=64, base_moe_mlp_dim=32, run_name="wide"
    )
    Path("wide.yml").write_text(config.to_yaml())
    assert cli.run(["export", "wide.yml", "export_path=out", "export_format=float32"]) == 0
    stored = tensors("out")
    name = "language_model.model.layers.1.mlp.experts.2.up_proj.weight"
    generator = np.random.default_rng(0)
    values = generator.integers(-8, 8, stored.pop(name).shape)
    scales = generator.random((32, 2)).astype(ml_dtypes.bfloat16)
    words = ((values + 8).reshape(32, 8, 8) << 4 * np.arange(8)).sum(axis=2).astype(np.uint32).view(np.int32)
    stored |= {f"{name}_packed": words, f"{name}_scale": scales, f"{name}_shape": np.array(values.shape)}
    save_file(stored, "out/model.safetensors")
    scheme = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 32}
    settings = written()
    settings["text_config"]["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": {"weights": scheme}},
    }
    Path("out/config.json").write_text(json.dumps(settings))
    found = stored_weights(family_config(Path("out").absolute()))["moe_layers/experts/up"][0, 2]
    np.testing.assert_array_equal(found.T, values * np.repeat(scales.astype(np.float32), 32, axis=1))


def test_deepseek_v4s_fp8_and_fp4_are_decoded():
    """Each has powers of two as scales. Two values of FP4 share a signed byte, the first in its lower half."""
    saved_run(hf_model_path=FIXTURES / "families/deepseek_v4", base_emb_dim=64, run_name="wide")
    assert export(hf_model_path=FIXTURES / "families/deepseek_v4", base_emb_dim=64, run_name="wide") == 0
    stored = tensors("out")
    generator = np.random.default_rng(0)
    codes = generator.integers(16, size=(10, 64))
    exponents = generator.integers(-3, 3, (10, 2))
    narrow = generator.normal(size=(8, 64)).astype(ml_dtypes.float8_e4m3fn)
    stored |= {
        "layers.1.ffn.experts.2.w3.weight": (codes[:, ::2] + 16 * codes[:, 1::2]).astype(np.uint8).view(np.int8),
        "layers.1.ffn.experts.2.w3.scale": (exponents + 127).astype(np.uint8),
        "layers.1.attn.wkv.weight": narrow,
        "layers.1.attn.wkv.scale": np.uint8([[125]]),
    }
    save_file(stored, "out/model.safetensors")
    found = stored_weights(family_config(Path("out").absolute()))
    values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * np.where(codes < 8, 1, -1)
    np.testing.assert_array_equal(found["moe_2_layers/experts/up"][0, 2].T, values * np.repeat(2.0**exponents, 32, 1))
    np.testing.assert_array_equal(found["moe_2_layers/attention/kv_down"][0].T, narrow.astype(np.float32) / 4)


def test_a_table_of_ngrams_under_another_hash_is_refused():
    with pytest.raises(InputError, match="layer_multipliers"):
        stored_weights(family_config(changed("qwen4_moe_text", seed=1)))


def test_an_adapter_that_peft_would_refuse_is_not_exported():
    config = family_config("nemotron_h", **LORA, lora_module_path="out", export_format="peft", export_path="out")
    with pytest.raises(InputError, match="Leave mamba2_mixer_layers/attention/out out of lora_module_path"):
        write_export(config, with_random_adapters(config))


def wide_keys(name):
    """Gives the keys of a family's tiny model, wide enough for the byte tokenizer and for packed experts."""
    config = family_config(name)
    keys = {key: getattr(config, key) for key in ARCHITECTURE_KEYS} | {"model_name": "default", "vocab_size": 264}
    keys |= {"base_emb_dim": 32, "base_moe_mlp_dim": 32, "cpu_devices": 1, "jax_cache_dir": ""}
    keys |= {"moe_expert_input_dim": 64} if name == "nemotron_h" else {}
    keys |= {"mamba_head_dim": 8} if name == "granitemoehybrid" else {}
    return keys | ({"embedding_multiplier": 32**0.5} if name == "gemma4_text" else {})


@pytest.mark.slow
@pytest.mark.parametrize("name", sweep(PRESETS.values(), "nemotron_h"))
def test_a_folder_is_tuned_on_conversations_over_packed_experts_and_exported_by_the_command_line(name):
    config = maxmoe.load_config(**wide_keys(name))
    maxmoe.save_model(maxmoe.load_model(config), config, "base")
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    for file, count in {"chats.jsonl": 160, "held_out.jsonl": 4}.items():
        Path(file).write_text((json.dumps({"messages": chat}) + "\n") * count)
    keys = {"hf_model_path": "base", "run_name": "tuned", "use_sft": True, "dataset_type": "grain", "cpu_devices": 1}
    keys |= {"grain_train_files": "chats.jsonl", "grain_eval_files": "held_out.jsonl", "max_target_length": 64}
    keys |= {"enable_lora": True, "lora_rank": 8, "lora_weight_qtype": "nvfp4", "learning_rate": 0.02}
    keys |= {"steps": 40, "per_device_batch_size": 2, "enable_report": False, "jax_cache_dir": ""}
    assert cli.run(["train", "base.yml", *arguments(keys)]) == 0
    assert cli.run(["export", "runs/tuned/config.yml", "export_path=out"]) == 0
    assert written()["model_type"] == name

    def loss(*words):
        assert cli.run(["evaluate", *words, "report_file=report.json"]) == 0
        return json.loads(Path("report.json").read_text())["loss"]

    of_data = arguments({key: value for key, value in keys.items() if "lora" not in key and key != "run_name"})
    of_run = loss("runs/tuned/config.yml")
    assert of_run < 4  # It starts above the logarithm of the vocabulary, which is 5.6.
    assert loss("base.yml", *of_data, "hf_model_path=out") == pytest.approx(of_run, abs=0.05)

"""Against the models that scripts/fixtures/families.py made with transformers."""

import json
import shutil
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import maxmoe
from maxmoe.checkpoint.weights import find_weights
from maxmoe.io.errors import InputError
from maxmoe.model.layers import weights
from maxmoe.model.sources.source import gather_on_device, whole
from tests.support import FAMILIES, FIXTURES, family_config, from_transformers, stored_weights

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def edited(name, tensors=None, **settings):
    """A copy of a family's folder. `tensors` changes their dictionary in place."""
    folder = Path(shutil.copytree(FIXTURES / "families" / name, "model", dirs_exist_ok=True)).absolute()
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    if tensors:
        stored = load_file(folder / "model.safetensors")
        tensors(stored)
        save_file(stored, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match(name):
    expected = from_transformers(name)
    np.testing.assert_allclose(
        maxmoe.load_model(family_config(name)).logits(expected["tokens"]), expected["logits"], atol=2e-5
    )


@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v2", "mixtral"])
def test_each_device_gets_its_own_slices(name):
    mesh = {"cpu_devices": 8, "ici_expert_parallelism": 2, "ici_tensor_parallelism": 2}
    sharded = weights.values(maxmoe.load_model(family_config(name, **mesh)))
    assert len({str(shard.index) for shard in sharded["moe_layers/experts/up"].addressable_shards}) == 8
    np.testing.assert_equal(jax.device_get(sharded), stored_weights(family_config(name)))


def test_an_accelerators_shard_crosses_in_small_parts():
    config, name, sizes = family_config("gpt_oss"), "moe_layers/experts/gate", []
    expected, source = stored_weights(config)[name], find_weights(config)
    read = source.read
    source.read = lambda *arguments: (sizes.append(arguments[2].nbytes), read(*arguments))
    shard = gather_on_device(source, name, whole(expected.shape), np.float32, jax.devices()[0], part_bytes=1000)
    np.testing.assert_array_equal(shard, expected)
    assert max(sizes) <= 1000 < expected.nbytes


def test_an_upcycled_model_computes_the_same():
    expected = from_transformers("llama")
    model = maxmoe.load_model(family_config("llama", upcycle=True, num_experts=5, num_experts_per_tok=3))
    np.testing.assert_allclose(model.logits(expected["tokens"]), expected["logits"], atol=2e-5)
    assert weights.values(model)["moe_layers/router/kernel"].std() > 0.1
    for keys, message in (
        ({"shared_experts": 1}, "only with shared_experts=0"),
        ({"num_experts": 1}, "no layer with experts"),
    ):
        with pytest.raises(InputError, match=message):
            family_config("llama", upcycle=True, **keys)
    with pytest.raises(InputError, match="has experts already"):
        family_config("mixtral", upcycle=True)


def test_block_fp8_with_partial_blocks():
    name, generator = "model.layers.1.mlp.experts.2.down_proj.weight", np.random.default_rng(0)
    values, scales = (
        generator.normal(0, 50, (12, 6)).astype(ml_dtypes.float8_e4m3fn),
        np.float32(generator.random((3, 2))),
    )
    settings = {"quant_method": "fp8", "weight_block_size": [5, 4]}
    folder = edited(
        "deepseek_v3", lambda x: x.update({name: values, f"{name}_scale_inv": scales}), quantization_config=settings
    )
    expected = [
        [float(values[row, column]) * scales[row // 5, column // 4] for row in range(12)] for column in range(6)
    ]
    np.testing.assert_allclose(
        stored_weights(family_config(folder))["moe_layers/experts/down"][0, 2], expected, rtol=1e-6
    )
    with pytest.raises(InputError, match=f"{name}_scale_inv is missing"):
        stored_weights(family_config(edited("deepseek_v3", lambda x: x.update({name: values}))))


def test_mxfp4_has_gate_in_even_rows_and_the_even_input_in_the_low_half():
    generator = np.random.default_rng(0)
    blocks, exponents = (
        generator.integers(256, size=(4, 12, 2, 16), dtype=np.uint8),
        generator.integers(120, 130, (4, 12, 2), np.uint8),
    )

    def widen(tensors):
        for prefix in ("model.layers.0.mlp.experts.", "model.layers.1.mlp.experts."):
            del tensors[prefix + "down_proj"]
            tensors[prefix + "gate_up_proj"] = np.zeros((4, 12, 128), np.float32)
            tensors[prefix + "gate_up_proj_bias"] = np.zeros((4, 128), np.float32)
            tensors |= {prefix + "down_proj_blocks": blocks, prefix + "down_proj_scales": exponents}

    down = stored_weights(family_config(edited("gpt_oss", widen, intermediate_size=64)))["moe_layers/experts/down"][1]
    for expert, hidden, output in np.ndindex(down.shape):
        code = blocks[expert, output, hidden // 32, hidden % 32 // 2] >> 4 * (hidden % 2) & 15
        assert down[expert, hidden, output] == E2M1[code] * 2.0 ** (int(exponents[expert, output, hidden // 32]) - 127)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda x: x.pop("model.layers.1.mlp.experts.3.up_proj.weight"),
            r"experts.3.up_proj.weight is missing there and \[6, 12\]",
        ),
        (lambda x: x.update({"model.extra": np.ones(2, np.float32)}), r"model.extra is \[2\] there and absent"),
        (lambda x: x.update({"model.norm.weight": np.ones(13, np.float32)}), r"norm.weight is \[13\] there and \[12\]"),
        (lambda x: x.update({"model.norm.weight": np.ones(12, np.int32)}), "model.norm.weight in .* unsupported type"),
    ],
)
def test_a_wrong_tensor_is_named(change, message):
    with pytest.raises(InputError, match=message):
        find_weights(family_config(edited("qwen3_moe", change)))


def test_a_truncated_file_names_the_tensor_that_it_cuts():
    path = edited("qwen3_moe") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match=r"truncated: it ends within model\.norm\.weight"):
        find_weights(family_config(path.parent))


@pytest.mark.parametrize("outside", ["../elsewhere.safetensors", "/etc/hostname"])
def test_an_index_cannot_lead_out_of_its_folder(outside):
    index = edited("mixtral") / "model.safetensors.index.json"
    index.write_text(
        json.dumps({"weight_map": json.loads(index.read_text())["weight_map"] | {"lm_head.weight": outside}})
    )
    with pytest.raises(InputError, match=r"puts lm_head\.weight in .* outside"):
        find_weights(family_config(index.parent))


def test_pickles_are_never_read():
    folder = edited("llama")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="save the model as safetensors"):
        find_weights(family_config(folder))


def test_a_tied_head_may_be_stored_but_must_not_differ():
    def with_head(offset):
        return edited("llama", lambda x: x.update({"lm_head.weight": x["model.embed_tokens.weight"] + offset}))

    assert "head" not in stored_weights(family_config(with_head(0)))
    with pytest.raises(InputError, match=r"lm_head\.weight differs"):
        find_weights(family_config(with_head(1)))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act=gelu"),
        ("llama", {"model_type": "gpt2"}, "model_type=gpt2"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type=dynamic"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama", {"hidden_size": "wide"}, r"base_emb_dim=wide \(config.json of"),
        ("qwen3_next", {"attn_output_gate": False}, "attn_output_gate=False"),
        ("qwen3_next", {"layer_types": ["sliding_attention"] * 3}, "layer_types must name"),
        ("qwen3_5_moe_text", {"norm_topk_prob": False}, "norm_topk_prob=False"),
        ("qwen3_5_moe", {"text_config": None}, "lacks text_config"),
        ("minimax_m2", {"attn_type_list": [0, 1]}, "lightning attention"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type=per_head"),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}, "mlp_layer_types"),
        ("gpt_oss", {"layer_types": ["chunked_attention"] * 2}, "layer_types"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func=softmax"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq=2"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quant_method=gptq"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(name, settings, message):
    with pytest.raises(InputError, match=message):
        find_weights(family_config(edited(name, **settings)))


def test_an_unknown_quantization_is_refused_before_any_tensors_are_downloaded(hub):
    folder = edited("llama", quantization_config={"quant_method": "awq"})
    hub.publish("some/model", {name: (folder / name).read_bytes() for name in ("config.json", "model.safetensors")})
    with pytest.raises(InputError, match="quant_method=awq"):
        find_weights(family_config("llama", hf_model_path="some/model"))
    assert [file.name for file in Path("hub cache").glob("*/snapshots/*/*")] == ["config.json"]


def test_an_announced_prediction_layer_that_the_files_lack_is_dropped(caplog):
    caplog.set_level("INFO", "maxmoe")
    assert family_config(edited("deepseek_v3", num_nextn_predict_layers=1)).mtp_num_layers == 0
    assert "that the files lack" in caplog.text
    Path("model/model.safetensors").unlink()  # A config alone plans the model that the whole folder would train.
    assert family_config(Path("model").absolute()).mtp_num_layers == 1


def test_a_saved_config_outlives_its_folder_and_a_file_cannot_contradict_one():
    config = family_config(edited("gpt_oss"))
    Path("mine.yml").write_text("hf_model_path: model\nhead_dim: 16\n")
    with pytest.raises(InputError, match="contradicts model: head_dim=16"):
        maxmoe.load_config("mine.yml")
    Path("saved.yml").write_text(config.to_yaml())
    assert maxmoe.load_config("saved.yml") == config
    shutil.rmtree("model")
    assert maxmoe.load_config("saved.yml") == config


def test_a_mistral_with_layer_types_slides_only_there():
    folder = edited("mistral", layer_types=["full_attention", "sliding_attention"])
    assert family_config(folder).sliding_window_pattern == (False, True)

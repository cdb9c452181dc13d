"""scripts/fixtures/families.py --compare checks the same folders in transformers itself."""

import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors import SafetensorError
from safetensors.numpy import save_file

import maxmoe
from maxmoe.checkpoint.weights import find_weights
from maxmoe.commands import cli
from maxmoe.commands.export import calibration_batch
from maxmoe.config.groups.model import ARCHITECTURE_KEYS
from maxmoe.config.sources import presets
from maxmoe.data.tokenization.tokenizers import load_tokenizer
from maxmoe.hf.export import folder as folders
from maxmoe.hf.export.calibration import largest_inputs
from maxmoe.hf.to_hf import translate
from maxmoe.io.errors import InputError
from maxmoe.io.hub import read_header
from maxmoe.model.sources.adapters import weight_shapes
from tests.hf.helpers import export, saved_run, tensors, written
from tests.support import FAMILIES, FIXTURES, SMALL, family_config, from_transformers, stored_weights

TOKENS = np.arange(24).reshape(2, 12) * 7 % 37
WIDE = SMALL | {"base_emb_dim": 160, "base_moe_mlp_dim": 32, "num_experts": 4, "base_num_decoder_layers": 2}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_round_trip_is_exact(name):
    original = FIXTURES / "families" / name
    assert export(hf_model_path=original, export_shard_bytes=5000) == 0
    assert len(list(Path("out").glob("*.safetensors"))) > 1
    before, after = family_config(name), family_config(Path("out").absolute())
    if name == "deepseek_v3":  # Its RoPE pairs the halves, which vLLM cannot do, so the export reorders them.
        assert [key for key in ARCHITECTURE_KEYS if getattr(before, key) != getattr(after, key)] == ["rope_interleave"]
        expected = from_transformers(name)
        np.testing.assert_allclose(maxmoe.load_model(after).logits(expected["tokens"]), expected["logits"], atol=2e-5)
        stored, moved = tensors(original), ("q_b_proj.weight", "kv_a_proj_with_mqa.weight", "kv_a_proj_with_mqa.bias")
        for key, tensor in tensors("out").items():
            sort = np.sort if key.endswith(moved) else lambda x, axis: x
            np.testing.assert_equal(sort(tensor, axis=0), sort(stored.pop(key), axis=0))
        assert not stored
        return
    np.testing.assert_equal(stored_weights(after), stored_weights(before))
    assert [key for key in (*ARCHITECTURE_KEYS, "eos_token_ids") if getattr(before, key) != getattr(after, key)] == []
    # The fixtures of these two have their experts as transformers holds them in memory.
    left_out = ".experts." if name in ("deepseek_v2", "qwen3_5_moe") else "no name has this"
    found, wanted = ({key: x for key, x in tensors(at).items() if left_out not in key} for at in ("out", original))
    np.testing.assert_equal(found, wanted)


def test_a_vision_tower_passes_through_a_run_with_its_settings_and_files(capsys):
    origin = Path(shutil.copytree(FIXTURES / "families/qwen3_5_moe", "origin"))
    (origin / "preprocessor_config.json").write_text('{"patch_size": 2}')
    saved_run(hf_model_path=origin, run_name="tuned")
    assert export(hf_model_path=origin, run_name="tuned") == 0
    found, given = tensors("out"), tensors(origin)
    vision = [name for name in given if name.startswith("model.visual.")]
    assert vision and all(np.array_equal(found[name], given[name]) for name in vision)
    assert not np.array_equal(found["lm_head.weight"], given["lm_head.weight"])
    assert written()["vision_config"] == json.loads((origin / "config.json").read_text())["vision_config"]
    assert written()["text_config"]["rope_scaling"]["mrope_section"] == [1, 1, 0]
    assert written("preprocessor_config.json") == {"patch_size": 2}
    assert export(hf_model_path=origin, base_output_directory="other") == 0
    assert "Only the text model is loaded" in capsys.readouterr().out


@pytest.mark.parametrize("preset", presets())
def test_every_preset_has_a_family(preset):
    config = maxmoe.load_config(model_name=preset)
    assert weight_shapes(translate(config).loaded) == weight_shapes(config)


@pytest.mark.parametrize(
    "keys",
    [
        {"routed_score_func": "softmax", "routed_bias": False, "routed_bias_update_rate": 0, "norm_topk_prob": False}
        | {"rope_interleave": False, "shared_experts": 0, "logits_via_embedding": True},
        {"model_name": "default", "head_dim": 8, "base_num_kv_heads": 2, "use_qk_norm": True, "attention_bias": True},
        {"model_name": "gpt-oss-20b", "head_dim": 8, "rope_type": "default", "rope_interleave": True}
        | {"attention_bias": False, "logits_via_embedding": True},
        {"model_name": "qwen3-next-80b-a3b", "mixer_pattern": "[gated_delta_net,global]", "rope_interleave": True}
        | {"head_dim": 16, "gdn_num_key_heads": 2, "gdn_num_value_heads": 2, "gdn_key_head_dim": 16}
        | {"gdn_value_head_dim": 4, "gdn_conv_kernel_dim": 1, "logits_via_embedding": True},
    ],
    ids=["latent", "grouped", "gpt-oss", "hybrid"],
)
def test_what_a_family_lacks_is_made_up_for_in_the_weights(keys):
    keys = SMALL | {"base_num_decoder_layers": 2, "num_experts_per_tok": 2} | keys
    config, _ = saved_run(**keys)
    assert export(**keys) == 0
    loaded = family_config(Path("out").absolute())
    assert loaded.rope_interleave != config.rope_interleave
    assert ("lm_head.weight" in tensors("out")) == (not loaded.logits_via_embedding)
    np.testing.assert_allclose(
        maxmoe.load_model(loaded).logits(TOKENS), maxmoe.load_model(config).logits(TOKENS), atol=2e-5
    )


def test_a_run_exports_in_bf16_with_its_prediction_layer_and_tokenizer():
    _, arrays = saved_run(**SMALL, mtp_num_layers=1)
    assert export(**SMALL, mtp_num_layers=1, export_format="bf16") == 0
    loaded = family_config(Path("out").absolute())
    rounded = {
        name: x if name.endswith("router/bias") else np.float32(x.astype(ml_dtypes.bfloat16))
        for name, x in arrays.items()
    }
    np.testing.assert_equal(stored_weights(loaded), rounded)
    np.testing.assert_equal(np.float32(tensors("out")["model.layers.3.eh_proj.weight"]), rounded["mtp/0/merge"].T)
    assert "mtp/0/merge" not in stored_weights(family_config(Path("out").absolute(), mtp_num_layers=0))
    tokenizer, text = load_tokenizer(loaded), "".join(map(chr, range(300)))
    assert list(tokenizer.encode([text])[0]) == list(text.encode())
    assert (tokenizer.specials, loaded.eos_token_ids) == ({"<s>": 256, "</s>": 257}, (257,))


def float32_tensors(folder):
    return {name: x for name, x in tensors(folder).items() if x.dtype == np.float32}


def test_tensors_that_are_published_in_float32_stay_so():
    origin = Path(shutil.copytree(FIXTURES / "families/qwen3_5_moe", "origin"))
    assert export(hf_model_path=origin, export_format="bf16") == 0
    usual = ("A_log", "dt_bias", "linear_attn.norm.weight")
    np.testing.assert_equal(float32_tensors("out"), {x: y for x, y in tensors(origin).items() if x.endswith(usual)})

    # This publisher has also kept the routers, and a norm of the vision tower.
    kept = (*usual, "mlp.gate.weight", "visual.merger.norm.weight")
    mixed = {x: y if x.endswith(kept) else y.astype(ml_dtypes.bfloat16) for x, y in tensors(origin).items()}
    assert all(any(name.endswith(end) for name in mixed) for end in kept)
    save_file(mixed, origin / "model.safetensors")
    assert export(hf_model_path=origin, export_format="bf16") == 0
    np.testing.assert_equal(float32_tensors("out"), float32_tensors(origin))


def test_a_small_export_prints_no_progress(capsys):
    assert export(hf_model_path=FIXTURES / "families/mixtral") == 0
    weights_line, tokenizer_line, result_line = capsys.readouterr().out.splitlines()
    assert "Weights: from" in weights_line and "no tokenizer" in tokenizer_line and "Wrote" in result_line


def test_the_samplers_format_is_not_taken_for_the_exports(capsys):
    line = [f"hf_model_path={FIXTURES / 'families/mixtral'}", "export_path=out"]
    assert cli.run(["export", "base.yml", *line, "moe_quant=w4a16"]) == 2
    assert "Choose that with export_format" in capsys.readouterr().err
    Path("for_decode.yml").write_text("moe_quant: w4a16")
    assert cli.run(["export", "for_decode.yml", *line]) == 0


@pytest.mark.parametrize(
    ("format", "keys", "error"),
    [
        ("fp8_block", WIDE, 0.03),
        ("nvfp4", WIDE | {"dataset_type": "synthetic"}, 0.11),
        ("mxfp4", WIDE | {"model_name": "gpt-oss-20b", "head_dim": 8, "base_mlp_dim": 32}, 0.13),
    ],
)
def test_a_quantized_export_reads_back(format, keys, error):
    _, arrays = saved_run(**keys)
    assert export(**keys, export_format=format) == 0
    for name, found in stored_weights(family_config(Path("out").absolute())).items():
        relative = np.linalg.norm(found - arrays[name]) / np.linalg.norm(arrays[name])
        assert error / 2 * name.endswith("experts/up") <= relative < error, name
    header = read_header(Path("out/model.safetensors"))[0]
    prefix = "model.layers.1.mlp.experts."
    expected = {
        "fp8_block": {"0.down_proj.weight": ("F8_E4M3", [160, 32]), "0.down_proj.weight_scale_inv": ("F32", [2, 1])},
        "nvfp4": {"0.up_proj.weight": ("U8", [32, 80]), "0.up_proj.weight_scale": ("F8_E4M3", [32, 10])}
        | {"0.up_proj.weight_scale_2": ("F32", []), "0.down_proj.input_scale": ("F32", [])},
        "mxfp4": {"gate_up_proj_blocks": ("U8", [4, 64, 5, 16]), "down_proj_scales": ("U8", [4, 160, 1])},
    }[format]
    assert {name: (header[prefix + name]["dtype"], header[prefix + name]["shape"]) for name in expected} == expected
    assert Path("out/hf_quant_config.json").exists() == (format == "nvfp4")
    method = {"fp8_block": "fp8", "nvfp4": "modelopt", "mxfp4": "mxfp4"}[format]
    assert written()["quantization_config"]["quant_method"] == method
    if format == "nvfp4":  # vLLM takes config.json's, and otherwise this file. It knows either only by the method.
        own, inline = written("hf_quant_config.json"), written()["quantization_config"]
        assert (own["quant_method"], own["quantization"]["quant_algo"]) == ("modelopt", inline["quant_algo"])
        assert (inline["quant_algo"], inline["group_size"]) == ("NVFP4", 16)
        unpacked = {name for name, entry in header.items() if entry["dtype"] == "BF16" and len(entry["shape"]) == 2}
        assert {f"{module}.weight" for module in inline["ignore"]} == unpacked


@pytest.mark.slow
def test_a_grpo_run_is_calibrated_on_its_prompts():
    keys = WIDE | {"dataset_type": "grain", "grain_train_files": "a.jsonl", "max_target_length": 64}
    Path("a.jsonl").write_text("".join(json.dumps({"prompt": x, "text": x}) + "\n" for x in ("Why not?", "So")))
    config, _ = saved_run(**keys)
    rewarded = config.replace(use_grpo=True, reward_functions_path="unread.py", reward_functions="f")
    as_text, as_prompts = (
        list(largest_inputs(config, find_weights(config), calibration_batch(x)).values())
        for x in (config.replace(packing=False), rewarded)
    )
    np.testing.assert_allclose(as_prompts, as_text, rtol=0.02)


def test_no_export_is_calibrated_on_the_demo_corpus_in_place_of_the_named_data(capsys):
    saved_run(**WIDE)
    assert export(**WIDE, export_format="nvfp4", dataset_path="my/data") == 2
    assert "dataset_path is for TFDS" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"run_name": "mistyped"}, "has no checkpoint"),
        ({"hf_model_path": ""}, "no weights to export"),
        ({"export_path": "mine"}, "holds notes.txt, which export did not write"),
        ({"export_format": "mxfp4"}, "no published layout"),
        ({"export_format": "nvfp4"}, "multiples of 16"),
        ({"attn_logits_soft_cap": 30}, "The nearest, mixtral, cannot have attn_logits_soft_cap=30"),
    ],
)
def test_what_cannot_be_exported_is_refused(keys, message, capsys):
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("mine")
    assert export(**{"hf_model_path": FIXTURES / "families/mixtral"} | keys) == 2
    assert message in capsys.readouterr().err
    assert (os.listdir(), os.listdir("mine")) == (["mine"], ["notes.txt"])


@pytest.mark.parametrize("keys", [{"mlp_activations_limit": -1}, {"num_experts": 1}])
def test_a_gpt_oss_that_transformers_would_misread_has_no_family(keys):
    with pytest.raises(InputError, match="no family for this model"):
        translate(maxmoe.load_config(model_name="gpt-oss-20b", **keys))


def test_an_export_ends_its_texts_where_decode_does():
    assert export(hf_model_path=FIXTURES / "families/llama", eos_token_ids="[5]") == 0
    assert json.loads(Path("out/config.json").read_text())["eos_token_id"] == 5
    assert maxmoe.load_config(hf_model_path="out").eos_token_ids == (5,)


def test_a_failed_export_leaves_the_earlier_one_and_a_good_one_replaces_it(monkeypatch, capsys):
    def fail(*_, **__):
        raise OSError("No space left on device")

    assert export(hf_model_path=FIXTURES / "families/mixtral", export_shard_bytes=5000) == 0
    with monkeypatch.context() as patch:
        patch.setattr(folders, "save_file", fail)
        assert export(hf_model_path=FIXTURES / "families/llama") == 1
    assert "No space left" in capsys.readouterr().err
    assert os.listdir() == ["out"]
    np.testing.assert_equal(tensors("out"), tensors(FIXTURES / "families/mixtral"))
    assert export(hf_model_path=FIXTURES / "families/llama") == 0
    assert json.loads(Path("out/config.json").read_text())["model_type"] == "llama"
    assert [path.name for path in Path("out").glob("model*")] == ["model.safetensors"]


@pytest.mark.parametrize(
    ("number", "failures", "code"), [(errno.ENOSPC, 1, 0), (errno.ENOSPC, 100, 1), (errno.EACCES, 1, 2)]
)
def test_a_full_disk_is_waited_for_and_a_refusal_is_not(number, failures, code, monkeypatch, capsys):
    def fail_at_first(*arguments, **options):
        if next(calls) < failures:
            raise SafetensorError(f"Error while serializing: I/O error: {os.strerror(number)} (os error {number})")
        save_file(*arguments, **options)

    calls = itertools.count()
    monkeypatch.setenv("MAXMOE_RETRY_SECONDS", "0.3")
    monkeypatch.setattr(folders, "save_file", fail_at_first)
    assert export(hf_model_path=FIXTURES / "families/llama") == code
    assert os.strerror(number) in "".join(capsys.readouterr())
    assert os.listdir() == ([] if code else ["out"])


def test_two_exports_do_not_write_one_folder_and_a_killed_ones_files_are_cleared(capsys):
    with folders.staged(Path("out").absolute()) as stage:
        (stage / "mine").write_text("")
        assert export(hf_model_path=FIXTURES / "families/llama") == 2
        assert "Another export is writing" in capsys.readouterr().err
    assert Path("out/mine").exists()
    Path(".out.partial/new").mkdir(parents=True)
    Path(".out.partial/new/0").write_text("")
    assert export(hf_model_path=FIXTURES / "families/llama") == 0
    assert os.listdir() == ["out"] and not Path("out/0").exists()

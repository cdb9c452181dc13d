"""Adapters both ways, against what scripts/fixtures/peft_adapters.py recorded of PEFT."""

import json
import shlex
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file, save_file

import maxmoe
from maxmoe.checkpoint.weights import find_weights
from maxmoe.commands import cli
from maxmoe.commands.export import write_export
from maxmoe.io.errors import InputError
from maxmoe.model.layers import weights
from maxmoe.model.sources.adapters import without_adapters
from tests.hf.helpers import saved_run
from tests.support import (
    FAMILIES,
    FIXTURES,
    arguments,
    assert_trees_close,
    family_config,
    from_transformers,
    small_config,
    stored_weights,
    sweep,
)
from tests.tuning.helpers import (
    EXPORTED,
    LORA,
    export_random_adapters,
    merged_weights,
    summary_of,
    with_random_adapters,
)

ADAPTED = sorted(path.name for path in (FIXTURES / "peft").iterdir())
TENSORS, SETTINGS = "adapter_model.safetensors", "adapter_config.json"


def edited(family, tensors=lambda tensors: tensors, **settings):
    folder = Path(shutil.copytree(FIXTURES / "peft" / family, "edited", dirs_exist_ok=True))
    (folder / SETTINGS).write_text(json.dumps(json.loads((folder / SETTINGS).read_text()) | settings))
    save_file(
        {name: np.ascontiguousarray(x) for name, x in tensors(load_file(folder / TENSORS)).items()}, folder / TENSORS
    )
    return family_config(family, lora_restore_path="edited")


def test_every_family_that_transformers_has_is_recorded():
    assert set(FAMILIES) - set(ADAPTED) == {"kimi_k2"}


def unpacked(name):
    shutil.unpack_archive(FIXTURES / "peft" / name / "settings.tar.xz", ".", filter="data")


@pytest.mark.slow
@pytest.mark.parametrize("name", sweep(ADAPTED, "deepseek_v3", "gemma4", "gpt_oss", "llama", "qwen3_next"))
def test_pefts_adapters_give_pefts_logits_and_ours_give_them_by_each_way_of_loading(name):
    tokens, plain = (from_transformers(name)[key][:1] for key in ("tokens", "logits"))
    keys = {"lora_module_path": ".|router/kernel", "lora_rank": 4, "lora_alpha": 6, "logits_via_embedding": False}
    model = maxmoe.load_model(family_config(name, lora_restore_path=FIXTURES / "peft" / name, **keys))
    declared = weights.values(model)

    def last_logits(arrays):
        """The model that is compiled already takes merged weights, beside adapters of 0."""
        arrays = (
            {x: np.zeros(like.shape, like.dtype) for x, like in declared.items()}
            | {"head": arrays["embedding"].T}
            | arrays
        )
        placed = {x: jax.device_put(array, declared[x].sharding) for x, array in arrays.items()}
        return weights.with_values(model, placed).logits(tokens)[0, -3:]

    def check(found, expected, label):
        assert np.abs(expected - plain[0, -len(expected) :]).max() > 0.01, label
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0, err_msg=label)

    check(model.logits(tokens)[0], np.load(FIXTURES / "peft" / name / "expected.npz")["logits"][0], "unmerged")
    unpacked(name)
    for folder in sorted(Path("theirs").iterdir()):
        config = family_config(name, lora_restore_path=folder)  # The folder gives every other key.
        check(last_logits(merged_weights(config)), np.load(folder / "logits.npy"), str(folder))
        if folder.name == "all_linear":  # It reaches the router, and the other small matrices.
            check(
                last_logits(stored_weights(family_config(name, lora_restore_path=folder, **keys))),
                np.load(folder / "logits.npy"),
                "unmerged",
            )

    for variant in EXPORTED:
        config = export_random_adapters(name, variant, variant)
        assert summary_of(variant) == json.loads(Path("ours", variant, "summary.json").read_text())
        found, ways = (
            last_logits(merged_weights(config, with_random_adapters(config))),
            np.load(f"ours/{variant}/logits.npz"),
        )
        usual = {"PeftModel", "AutoPeftModelForCausalLM", "load_adapter", "from_pretrained", "pipeline"}
        assert ({"PeftModel with vision"} if name == "kimi_k25" else usual) <= set(ways)  # That has no class for text.
        for way, expected in ways.items():
            check(found, expected, f"{variant} by {way}")


@pytest.mark.slow
@pytest.mark.parametrize("name", sweep(["deepseek_v3", "gpt_oss", "qwen3_next"], "deepseek_v3"))
def test_the_sampler_and_evaluate_give_pefts_log_probabilities_under_tensor_parallelism(name):
    tokens = from_transformers(name)["tokens"][0]
    expected = jax.nn.log_softmax(np.load(FIXTURES / "peft" / name / "expected.npz")["logits"][0])
    keys = {"lora_restore_path": FIXTURES / "peft" / name, "lora_module_path": ".", "moe_runner": "xla"}
    config = family_config(name, **keys, cpu_devices=2, ici_tensor_parallelism=2, eos_token_ids=[0])
    sampler = maxmoe.Sampler(config)
    (new,), (scores,) = sampler.generate([tokens[:9]], 2, logprobs=True)
    assert (new[0], scores[0]) == (expected[8].argmax(), pytest.approx(float(expected[8].max()), abs=1e-4))
    # The second token came through the cache, and must be as if the first had been in the prompt.
    assert sampler.generate([[*tokens[:9], new[0]]], 1, logprobs=True)[1][0] == pytest.approx(scores[1:], abs=1e-4)

    Path("config.yml").write_text(config.to_yaml())
    Path("a.jsonl").write_text(json.dumps({"input_ids": tokens.tolist()}))
    keys = {"dataset_type": "grain", "grain_eval_files": "a.jsonl", "tokenize_eval_data": False, "enable_report": False}
    assert cli.run(["evaluate", "config.yml", *arguments(keys), "max_target_length=16", "report_file=out.json"]) == 0
    loss = -float(expected[np.arange(13), tokens[1:]].mean())
    assert json.loads(Path("out.json").read_text())["loss"] == pytest.approx(loss, abs=1e-4)


@pytest.mark.parametrize("name", ["qwen3_next", "gpt_oss"])
def test_an_exported_adapter_comes_back_at_its_own_rank(name):
    """Qwen3-Next fuses up to four matrices of ours in one module, which then has four times the rank."""
    ours = export_random_adapters(name, "ours")
    back = family_config(name, **LORA, lora_restore_path="ours")
    assert_trees_close(merged_weights(back), merged_weights(ours, with_random_adapters(ours)), 1e-6)


def test_the_adapter_of_a_model_of_ones_own_fits_the_export_of_its_frozen_weights():
    """The family pairs RoPE's dimensions the other way, so the adapter's outputs must move as the matrices' do."""
    config = small_config(**LORA, rope_interleave=False, base_num_decoder_layers=2, export_format="float32")
    source = with_random_adapters(config)
    write_export(config.replace(export_path="merged"), source)
    write_export(config.replace(export_path="adapter", export_format="peft"), source)
    write_export(without_adapters(config).replace(export_path="frozen"), source)
    apart = maxmoe.load_config(hf_model_path="frozen", lora_restore_path="adapter")
    assert apart.rope_interleave
    assert_trees_close(merged_weights(apart), merged_weights(maxmoe.load_config(hf_model_path="merged")), 1e-6)
    back = config.replace(lora_restore_path="adapter")
    assert_trees_close(merged_weights(back), merged_weights(config, source), 1e-6)


def test_an_adapter_that_was_exported_with_its_base_model_comes_back_on_the_model_that_it_tuned():
    """The changed key puts the model into base_model/, where RoPE's pairs are reordered, and the adapter with them."""
    keys = LORA | {"rope_max_timescale": 500, "override_model_config": True}
    config = family_config("deepseek_v3", **keys, export_format="peft", export_path="out")
    write_export(config, with_random_adapters(config))
    assert json.loads(Path("out", SETTINGS).read_text())["base_model_name_or_path"] == str(
        Path("out/base_model").absolute()
    )
    back = family_config("deepseek_v3", **keys, lora_restore_path="out")
    assert_trees_close(merged_weights(back), merged_weights(config, with_random_adapters(config)), 1e-6)


def test_an_adapter_with_whole_weights_on_a_runs_checkpoint_is_exported_with_that_model():
    export_random_adapters("mixtral", "adapter", "everything")
    _, tuned = saved_run(hf_model_path=FIXTURES / "families/mixtral", run_name="tuned")
    keys = {"run_name": "tuned", "lora_restore_path": "adapter", "export_format": "peft", "export_path": "out"}
    config = family_config("mixtral", **keys)
    write_export(config, find_weights(config))
    base = stored_weights(family_config(Path("out/base_model").absolute()))
    np.testing.assert_array_equal(base["moe_layers/experts/down"], tuned["moe_layers/experts/down"])


def test_the_folder_gives_the_keys_that_the_user_leaves_out():
    config = family_config("deepseek_v3", lora_restore_path=FIXTURES / "peft/deepseek_v3")
    assert (config.enable_lora, config.lora_rank, config.lora_alpha) == (True, 3, 7.5)
    assert_trees_close(merged_weights(config.replace(lora_rank=5, lora_alpha=1)), merged_weights(config), 1e-6)
    with pytest.raises(InputError, match=r"needs lora_rank=3 for .*attention/out, not 2"):
        merged_weights(config.replace(lora_rank=2))


def test_experts_that_an_older_peft_or_transformers_saved_are_the_same():
    expected, experts, rank = merged_weights(edited("mixtral")), 4, 2

    def relaid(tensors, of_experts):
        new = {name: x for name, x in tensors.items() if ".experts." not in name}
        for stem in {name.partition(".lora_")[0] for name in tensors.keys() - new.keys()}:
            a_ERI = tensors[f"{stem}.lora_A.weight"].reshape(experts, rank, -1)
            b_EOR = tensors[f"{stem}.lora_B.weight"].reshape(-1, rank, experts).transpose(2, 0, 1)
            for module, a, b in of_experts(stem, a_ERI, b_EOR):
                new |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
        return new

    def swapped(stem, a_ERI, b_EOR):
        yield stem, b_EOR.transpose(0, 2, 1).reshape(experts * rank, -1), a_ERI.T.reshape(-1, rank * experts)

    def one_by_one(stem, a_ERI, b_EOR):
        names = ["w1", "w3"] if stem.endswith("base_layer") else ["w2"]
        for expert in range(experts):
            for name, b in zip(names, np.split(b_EOR[expert], len(names)), strict=True):
                yield f"{stem.partition('mlp.')[0]}block_sparse_moe.experts.{expert}.{name}", a_ERI[expert], b

    before_0_19 = edited("mixtral", lambda x: relaid(x, swapped), peft_version="0.18.1")
    assert_trees_close(merged_weights(before_0_19), expected, 1e-6)
    modules = ["q_proj", "k_proj", "v_proj", "o_proj", "w1", "w2", "w3"]
    before_5 = edited("mixtral", lambda x: relaid(x, one_by_one), target_modules=modules, target_parameters=None)
    assert_trees_close(merged_weights(before_5), expected, 1e-6)


def test_an_adapter_that_would_change_nothing_is_not_exported():
    config = family_config("mixtral", **LORA, export_format="peft", export_path="out")
    with pytest.raises(InputError, match="The adapters change nothing"):
        write_export(config, find_weights(config))


def test_the_model_card_gives_the_base_model_and_the_command_that_serves_expert_adapters(hub):
    original = FIXTURES / "families/qwen3_moe"
    hub.publish("some/model", {name: (original / name).read_bytes() for name in ("config.json", "model.safetensors")})
    config = family_config("qwen3_moe", **LORA, hf_model_path="some/model", export_format="peft", export_path="out")
    write_export(config, with_random_adapters(config))
    _, metadata, text = Path("out/README.md").read_text().split("---\n")
    assert {"base_model": "some/model", "library_name": "peft"}.items() <= yaml.safe_load(metadata).items()
    words = shlex.split(text.partition("```sh")[2].partition("```")[0])
    assert words[:3] == ["vllm", "serve", "some/model"] and "--enable-mixed-moe-lora-format" in words
    assert json.loads(words[words.index("--lora-modules") + 1])["is_3d_lora_weight"]


def test_a_path_that_holds_no_adapter_is_named():
    Path("empty").mkdir()
    with pytest.raises(InputError, match=r"empty has neither PEFT's adapter_config\.json nor a checkpoint's"):
        family_config("mixtral", lora_restore_path="empty")


QUERY = "base_model.model.model.layers.1.self_attn.q_proj"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "has use_dora=True. Only plain LoRA"),
        ({"init_lora_weights": "pissa_niter_4"}, "has init_lora_weights=pissa_niter_4"),
        ({"r": "eight"}, "r of adapter_config.json in edited must be a positive number"),
        ({"r": 4}, r"q_proj.lora_A.weight is \[2, 12\] there and \[4, 12\]"),
        ({"tensors": lambda x: {k: v for k, v in x.items() if QUERY not in k}}, f"{QUERY}.lora_A.weight is missing"),
        ({"tensors": lambda x: x | {"base_model.model.lm_head.weight": np.ones(3)}}, r"lm_head.weight is \[3\] there"),
    ],
)
def test_a_folder_that_is_not_plain_lora_for_this_model_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        find_weights(edited("mixtral", **change))


def test_no_part_of_an_adapter_is_dropped():
    with pytest.raises(InputError, match=r"adapts model.layers.0.mlp.experts.*Name it in lora_module_path"):
        find_weights(edited("mixtral").replace(lora_module_path="attention"))
    config = small_config(**LORA, trainable_parameters_mask=["router"], export_format="peft", export_path="out")
    with pytest.raises(InputError, match=r"has trained moe_layers/router/[a-z]+ too"):
        write_export(config, with_random_adapters(config))
    with pytest.raises(InputError, match="enable_lora is false"):
        write_export(without_adapters(config), None)

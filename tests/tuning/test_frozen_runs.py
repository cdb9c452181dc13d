"""Runs with frozen weights through the command line: what they save, what they refuse, and who can read them."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import maxmoe
from maxmoe.checkpoint.fingerprints import Fingerprinted
from maxmoe.checkpoint.storage.store import Checkpoint
from maxmoe.checkpoint.weights import find_weights
from maxmoe.commands import cli
from maxmoe.io.errors import InputError
from maxmoe.model.layers import weights
from maxmoe.model.sources.adapters import adapter_shapes, weight_shapes
from maxmoe.model.sources.source import read_part, whole
from tests.support import FIXTURES, arguments, assert_trees_close, from_transformers, saved_arrays, stored_weights
from tests.tuning.helpers import LORA

KEYS = {"hf_model_path": "base", "dataset_type": "synthetic", "dtype": "float32", "cpu_devices": 1, "jax_cache_dir": ""}
KEYS |= {"max_target_length": 8, "per_device_batch_size": 2, "remat_policy": "none", "enable_report": False}
KEYS |= {"learning_rate": 0.03, "learning_rate_schedule_steps": 4, "steps": 4, "checkpoint_period": 2}
KEYS |= {"base_output_directory": "runs", "run_name": "lora", **LORA}
SAVED, TOKENS = Path("runs/lora/checkpoints/4"), from_transformers("mixtral")["tokens"]
NO_LORA = {"enable_lora": False, "lora_rank": 0, "lora_alpha": 0}


def command(name, **keys):
    return cli.run([name, "base.yml", *arguments(KEYS | keys)])


def config_of(**keys):
    return maxmoe.load_config(**KEYS | keys)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    shutil.copytree(FIXTURES / "families/mixtral", folder / "base")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert command("train") == 0
    return folder


@pytest.fixture
def run(finished):
    """The run and its model have both moved since it was trained."""
    shutil.copytree(finished, ".", dirs_exist_ok=True)


def swap_two_experts():
    for file in Path("base").glob("*.safetensors"):
        tensors = load_file(file)
        first, second = (f"model.layers.1.block_sparse_moe.experts.{expert}.w2.weight" for expert in (0, 1))
        if first in tensors:
            save_file(tensors | {first: tensors[second], second: tensors[first]}, file)


@pytest.mark.slow
def test_a_checkpoint_holds_the_adapters_alone_and_resumes_bit_for_bit(run):
    checkpoint, straight = Checkpoint(SAVED), saved_arrays(SAVED)
    assert checkpoint.groups["weights"].keys() == adapter_shapes(config_of()).keys()
    assert checkpoint.frozen == weight_shapes(config_of(**NO_LORA))
    assert all(np.any(x) for x in jax.tree.leaves(straight))
    shutil.rmtree(SAVED)
    assert command("train") == 0
    assert_trees_close(saved_arrays(SAVED), straight, 0)
    frozen = stored_weights(config_of(**NO_LORA, run_name=""))
    assert_trees_close({name: x for name, x in stored_weights(config_of()).items() if name in frozen}, frozen, 0)


@pytest.mark.slow
def test_other_frozen_weights_are_refused_by_every_reader(run, capfd):
    swap_two_experts()
    assert command("train", steps=5) == command("export", export_path="out") == 2
    assert capfd.readouterr().err.count("moe_layers/experts/down differs: the weights from") == 2
    assert not Path("out").exists() and not Path("runs/lora/damaged").exists()
    for read in (maxmoe.load_model, maxmoe.Sampler):
        for keys in ({}, {"run_name": "", "lora_restore_path": SAVED}, {"run_name": "", "load_parameters_path": SAVED}):
            with pytest.raises(InputError, match=r"are not those that .*checkpoints/4 was trained from"):
                read(config_of(**keys))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lora_alpha": 4}, "lora_alpha was 3.0 and is 4.0"),
        (NO_LORA, "enable_lora was True and is False"),
        ({"trainable_parameters_mask": ["final_norm"]}, "under which final_norm was frozen"),
        ({"run_name": "next", "load_full_state_path": SAVED, "lora_rank": 3}, "load_full_state_path has other adapt"),
        ({"run_name": "next", "lora_restore_path": SAVED, "lora_rank": 3}, "has other adapters: lora_rank was 2"),
    ],
)
def test_a_run_does_not_go_on_with_other_adapters(run, capfd, keys, message):
    assert command("train", **keys, steps=5) == 2
    assert message in capfd.readouterr().err


@pytest.mark.slow
def test_merged_and_unmerged_weights_give_the_same_logits_and_samples(run):
    model = maxmoe.load_model(config_of())
    logits = model.logits(TOKENS)
    assert np.abs(logits - from_transformers("mixtral")["logits"]).max() > 0.1
    assert command("export", export_path="merged", export_format="float32") == 0
    assert command("export", export_path="adapter", export_format="peft") == 0
    plain = {"run_name": "", **NO_LORA}
    for keys in [
        plain | {"hf_model_path": "merged"},
        plain | {"load_parameters_path": SAVED},
        NO_LORA,
        {"run_name": "", "lora_restore_path": "adapter"},
        {"run_name": "", "lora_restore_path": SAVED},
    ]:
        np.testing.assert_allclose(maxmoe.load_model(config_of(**keys)).logits(TOKENS), logits, atol=2e-5)

    keys = {"cpu_devices": 2, "ici_tensor_parallelism": 2, "moe_runner": "xla"}
    (new,), (scores,) = maxmoe.Sampler(config_of(**keys)).generate([TOKENS[0, :5]], 9, logprobs=True)
    assert_scores_are_the_models(model, new, scores, 1e-4)


def assert_scores_are_the_models(model, new, scores, tolerance):
    tokens = np.zeros_like(TOKENS)
    tokens[0, : 5 + len(new)] = [*TOKENS[0, :5], *new]
    expected = jax.nn.log_softmax(model.logits(tokens))[0, 4 + np.arange(len(new)), np.array(new)]
    np.testing.assert_allclose(scores, expected, atol=tolerance)


@pytest.mark.slow
def test_a_later_stage_needs_the_frozen_weights_but_not_the_earlier_run(run):
    assert command("train", run_name="next", load_full_state_path=SAVED, steps=5) == 0
    expected = stored_weights(config_of(run_name="next", load_full_state_path=SAVED))
    shutil.rmtree("runs/lora")
    assert_trees_close(stored_weights(config_of(run_name="next", load_full_state_path=SAVED)), expected, 0)
    Path("base/model-00002-of-00003.safetensors").unlink()
    with pytest.raises(InputError, match="does not hold its frozen weights, and they are needed"):
        find_weights(maxmoe.load_config("runs/next/config.yml"))


OWN = {"hf_model_path": "", "model_name": "default", "base_emb_dim": 32, "base_moe_mlp_dim": 32, "num_experts": 4}
OWN |= {"num_experts_per_tok": 2, "base_num_decoder_layers": 1, "base_num_query_heads": 2, "base_num_kv_heads": 1}
OWN |= {"head_dim": 8, "vocab_size": 40, "norm_topk_prob": True, "tokenizer_type": "byte"}


@pytest.mark.slow
def test_a_mask_leaves_seeded_weights_out_of_checkpoints_too(capfd):
    keys = OWN | NO_LORA | {"trainable_parameters_mask": ["router"], "vocab_size": 264}
    assert command("train", **keys) == 0
    straight = saved_arrays(SAVED)
    assert list(Checkpoint(SAVED).groups["weights"]) == ["moe_layers/router/kernel"]
    shutil.rmtree(SAVED)
    assert command("train", **keys, init_weights_seed=1) == 2
    assert "which came from init_weights_seed=0" in capfd.readouterr().err
    assert command("train", **keys) == 0
    assert_trees_close(saved_arrays(SAVED), straight, 0)

    after = stored_weights(config_of(**keys))
    before = weights.values(maxmoe.load_model(config_of(**keys | {"trainable_parameters_mask": [], "run_name": ""})))
    assert [name for name in before if np.any(before[name] != after[name])] == ["moe_layers/router/kernel"]


@pytest.mark.slow
def test_packed_experts_train_merge_and_sync(caplog):
    keys = OWN | {"lora_weight_qtype": "w4a16", "vocab_size": 264}
    assert command("train", **keys, steps=2) == command("train", **keys) == 0
    config = config_of(**keys)
    model = maxmoe.load_model(config)
    assert weights.values(model)["moe_layers/experts/down_packed_values"].dtype == np.uint8
    assert command("export", **keys, export_path="merged", export_format="float32") == 0
    maxmoe.save_model(model, config, "saved", export_format="float32")
    assert_trees_close(load_file("saved/model.safetensors"), load_file("merged/model.safetensors"), 0)
    with pytest.raises(InputError, match=r"is 1\.5 in that model, and 2 in the config"):
        maxmoe.save_model(model, config.replace(lora_alpha=4), "saved")
    exported = maxmoe.load_model(config_of(**NO_LORA, run_name="", hf_model_path="merged"))
    np.testing.assert_allclose(exported.logits(TOKENS), model.logits(TOKENS), atol=2e-5)

    untrained = maxmoe.load_model(config_of(**keys, run_name=""))
    sampler, prompts = maxmoe.Sampler(config.replace(moe_quant="", moe_runner="xla"), model=untrained), [TOKENS[0, :5]]
    sampler.sync_weights(untrained, only_trained=True)
    before, held = sampler.generate(prompts, 9, logprobs=True), dict(sampler.model.weights.arrays)
    with jax.log_compiles():
        caplog.clear()
        sampler.sync_weights(model, only_trained=True)
        (new,), (scores,) = after = sampler.generate(prompts, 9, logprobs=True)
        assert "Compiling" not in caplog.text
    assert after != before
    assert_scores_are_the_models(model, new, scores, 0.03)  # w4a16 rounds the experts' inputs to bfloat16.
    assert all(("_lora_" in key) != (array is held[key]) for key, array in sampler.model.weights.arrays.items())
    assert maxmoe.Sampler(config.replace(moe_runner="xla")).generate(prompts, 9, logprobs=True) == after


class Array:
    def __init__(self, array):
        self.array = array

    def read(self, name, index, out):
        out[...] = self.array[index]


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.data())
def test_a_fingerprint_does_not_depend_on_the_parts_or_the_type_in_which_a_weight_is_read(shape, data):
    array, axis = np.random.default_rng(0).normal(size=shape), data.draw(st.integers(0, len(shape) - 1))
    cut, index = data.draw(st.integers(1, shape[axis])), whole(tuple(shape))
    at_once, in_parts, changed = (Fingerprinted(Array(x), {"w": shape}, {}) for x in (array, array, array * 1.01))
    read_part(at_once, "w", index, np.float32)
    read_part(changed, "w", index, np.float32)
    for part in [slice(0, cut), slice(0, cut), *[slice(cut, shape[axis])] * (cut < shape[axis])]:
        read_part(in_parts, "w", (*index[:axis], part, *index[axis + 1 :]), jax.numpy.bfloat16)
    assert at_once.found["w"] == in_parts.found["w"] != changed.found["w"]

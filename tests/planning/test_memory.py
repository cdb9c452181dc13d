"""`plan`'s memory, beside the compilers' own figures and beside counts by hand."""

import json
from pathlib import Path

import jax
import pytest
from jax.extend.core import jaxprs_in_params

import maxmoe
from maxmoe.commands import cli
from maxmoe.commands.loading.loader import config_from_arguments
from maxmoe.commands.plan import planner_for
from maxmoe.parallel.mesh import build_mesh
from maxmoe.parallel.target import Target
from maxmoe.planning.layouts import Verdict
from maxmoe.training.step import Steps
from scripts.benchmarks.compiling import MIXERS, NODE, ON_GPUS, RECIPES
from tests.support import FEWEST_WEIGHTS, SMALL, arguments

GIB = 1 << 30
HYBRID = "recipes/qwen3-next-80b-bf16-h100-32.yml"
MIXTRAL = f"{NODE} model_name=mixtral-8x7b"
EXPERTS, OTHERS = 32 * 8 * 3 * 4096 * 14336, 1_605_636_096  # Mixtral's parameters.


def estimate(words):
    path, *keys = words.split()
    config = config_from_arguments(path, keys)
    return planner_for(config).estimate(config.mesh)


CASES = ON_GPUS | RECIPES | MIXERS
# What scripts/benchmarks/compiling.py gave with jax 0.12.1. When the step's program changes, measure them again.
COMPILED_GIB = {"stages": 38.3, "one-gather": 84.4, "wide-gather": 26.2, "repeated-heads": 41.0, "ring": 48.4}
COMPILED_GIB |= {"pieces": 98.4, "lora": 87.1, "dpo": 45.9, "small-cards": 16.2, "unbounded": 84.3, "edge": 38.1}
COMPILED_GIB |= {"lora-4-bit": 40.8, "long": 30.3, "pipeline": 60.1, "hybrid": 63.8}
COMPILED_GIB |= {"gemma": 36.5, "nemotron": 42.7, "granite": 28.7, "kimi": 58.4}
COMPILED_GIB |= {"node": 63.4, "glm": 55.7, "fsdp-nodes": 64.3}
COMPILED_GIB |= {"delta-kept": 8.94, "delta-shards": 2.14, "delta-and-gated": 6.66, "gated": 1.72, "gated-kept": 5.38}
COMPILED_GIB |= {"scores": 3.76, "clipped-kept": 11.12, "latent-kept": 9.39}


@pytest.mark.parametrize("name", COMPILED_GIB)
def test_the_estimate_is_near_the_gpu_compilers_figure(name):
    estimated = estimate(CASES[name]).hbm_bytes
    compiled = round(COMPILED_GIB[name] * GIB)
    assert Verdict.of(estimated, capacity=compiled - 1) is not Verdict.FITS
    assert Verdict.of(estimated, capacity=compiled) is not Verdict.TOO_LARGE
    # Fused experts spare Gemma 7 GiB, of which the estimate sees 1. It counts no rows for the waiting layers of a turn.
    assert estimated < compiled * (1.16 if name == "gemma" else 1.15)


def loops(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "scan":
            yield equation
        else:
            yield from (loop for inner in jaxprs_in_params(equation.params) for loop in loops(inner))


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        "qwen3-next-80b-a3b mixer_pattern=[global]",
        "qwen3-next-80b-a3b mixer_pattern=[gated_delta_net]",
        "qwen3-next-80b-a3b mixer_pattern=[gated_delta_net] gdn_key_head_dim=32 gdn_num_key_heads=32",
        "granite-4.0-h-tiny mixer_pattern=[mamba2]",
        "kimi-linear-48b-a3b mixer_pattern=[kda]",
        "olmoe-1b-7b clip_qkv=8",
        "deepseek3-671b base_num_query_heads=16 base_num_kv_heads=16",
        "gpt-oss-20b sliding_window_size=0",
        "mixtral-8x7b attention=dot_product attn_logits_soft_cap=30",
        "mixtral-8x7b enable_lora=true lora_rank=8",
    ],
)
def test_kept_activations_are_those_that_autodiff_stacks_over_the_layers(keys, monkeypatch):
    """The model is narrow, since the compiler would merge the copies of a layer's input that this counts."""
    sizes = "base_num_decoder_layers=3 first_num_dense_layers=0 base_emb_dim=256 base_moe_mlp_dim=512 remat_policy=none"
    planned = estimate(f"{NODE} {sizes} compile_topology=a100-80gb-1 per_device_batch_size=4 model_name={keys}")
    mesh = build_mesh(planned.config.mesh, jax.devices()[:1])
    monkeypatch.setattr(Target, "of", lambda _: planned.layout.target)
    steps = Steps(planned.config, mesh)
    program = jax.make_jaxpr(steps.gradients)(steps.state.weights, steps.batch).jaxpr
    forward = next(loop for loop in loops(program) if loop.params["length"] == 3)
    stacked = sum(x.aval.size * x.aval.dtype.itemsize for x in forward.outvars if x.aval.shape[:1] == (3,))
    assert 0.95 * stacked < planned.memory["kept activations"] < 1.1 * stacked


def test_a_verdict_leaves_room_for_the_estimates_error():
    verdicts = [Verdict.of(needed, 1000) for needed in (900, 920, 1000, 1240, 1260)]
    assert verdicts == [Verdict.FITS, Verdict.UNSURE, Verdict.UNSURE, Verdict.UNSURE, Verdict.TOO_LARGE]


def test_gathering_ahead_costs_a_whole_period_of_a_hybrid_models_weights():
    words = f"{HYBRID} ici_expert_parallelism=1 ici_fsdp_parallelism=8 max_target_length=64"
    ahead, in_time = (estimate(f"{words} {x}") for x in ("", "xla_flags=[--xla_gpu_pipeline_all_gather=off]"))
    # That is four layers. Without it, the gradients of three also take the room of weights that are done.
    assert ahead.hbm_bytes - in_time.hbm_bytes == pytest.approx((4 + 3) * 512 * 3 * 2048 * 512 * 2, rel=0.03)


def test_frozen_weights_have_no_gradients_or_moments():
    memory, trained = estimate(f"{MIXTRAL} trainable_parameters_mask=[experts]").memory, EXPERTS * 4 / 8
    assert (memory["gradients"], memory["optimizer"]) == (trained, 2 * trained)
    assert memory["weights"] == pytest.approx((EXPERTS + OTHERS) * 4 / 8, rel=1e-3)


@pytest.mark.parametrize(("packing", "expert_bytes"), [("", 2), ("lora_weight_qtype=w4a16", 1 / 2 + 1 / 32)])
def test_lora_holds_narrow_weights_and_trains_only_adapters(packing, expert_bytes):
    memory = estimate(f"{MIXTRAL} enable_lora=true lora_rank=1 {packing}").memory
    assert memory["weights"] == pytest.approx((EXPERTS * expert_bytes + OTHERS * 2) / 8, rel=0.02)
    assert 0 < memory["optimizer"] == 2 * memory["gradients"] < GIB / 10


RECORDS = "dataset_type=grain grain_train_files=records.jsonl"
GRPO = f"{RECORDS} use_grpo=true reward_functions_path=rewards.py reward_functions=[length]"


@pytest.mark.parametrize(
    ("keys", "copies"), [("", 0), (f"{RECORDS} use_dpo=true", 1), (GRPO, 1), (f"{GRPO} grpo_beta=0", 0)]
)
def test_a_reference_is_a_copy_of_the_weights_that_train(keys, copies):
    memory = estimate(f"{MIXTRAL} trainable_parameters_mask=[experts] {keys}").memory
    assert memory["reference weights"] == copies * EXPERTS * 4 / 8


def test_the_sampler_holds_a_copy_that_fsdp_does_not_split():
    plain, by_expert, packed = (
        estimate(f"{MIXTRAL} {GRPO} {keys}").memory["sampler's weights"]
        for keys in ("", "ici_expert_parallelism=8", "moe_quant=w4a16")
    )
    assert (plain, by_expert) == (2 * (EXPERTS + OTHERS), 2 * (EXPERTS // 8 + OTHERS))
    assert packed == EXPERTS * (1 / 2 + 1 / 32) + 2 * OTHERS


@pytest.mark.slow
@pytest.mark.parametrize("tuning", ["", "enable_lora=true lora_rank=8 lora_weight_qtype=w4a16"])
def test_the_samplers_weights_are_those_of_a_real_one(tuning):
    sizes = "base_num_decoder_layers=1 base_emb_dim=128 base_moe_mlp_dim=128 base_num_query_heads=2 vocab_size=264"
    own = estimate(f"{MIXTRAL} {GRPO} {sizes} base_num_kv_heads=1 head_dim=16 {tuning}")
    held = maxmoe.Sampler(own.config, devices=jax.devices()[:1]).model.weights.arrays
    assert own.memory["sampler's weights"] == pytest.approx(sum(x.nbytes for x in jax.tree.leaves(held)), rel=0.02)


def test_the_samplers_cache_counts_where_it_is_larger_than_the_step():
    own = estimate(f"{MIXTRAL} {GRPO} per_device_batch_size=2 gradient_accumulation_steps=256 num_generations=8")
    lasting = sum(own.memory[part] for part in ("weights", "optimizer", "reference weights", "sampler's weights"))
    assert own.hbm_bytes - lasting == 512 * 4096 * 32 * 2 * 8 * 128 * 2


@pytest.mark.slow
def test_train_compile_counts_the_sampler_beside_the_step(monkeypatch):
    words = ["train_compile", "base.yml", *arguments(SMALL | FEWEST_WEIGHTS), *GRPO.split(), "cpu_devices=1"]
    words += ["max_new_tokens=4", "num_generations=2", "report_file=report.json"]
    assert cli.run(words) == 0
    report = json.loads(Path("report.json").read_text())
    assert report["sampler_bytes"] >= 2 * report["total_params"]
    monkeypatch.setattr(Target, "memory_bytes", report["hbm_bytes"] + 1)
    assert cli.run(words) == 2
    assert not json.loads(Path("report.json").read_text())["fits"]


def test_a_stage_holds_its_own_layers_and_an_input_for_each_turn():
    own = estimate(f"{MIXTRAL} ici_pipeline_parallelism=8 per_device_batch_size=2 num_pipeline_microbatches=16")
    tables, turns = 2 * 32000 * 4096, 4 * 16 + 7
    assert own.memory["weights"] == pytest.approx(4 * ((EXPERTS + OTHERS - tables) / 8 + tables), rel=1e-4)
    assert own.memory["kept activations"] == pytest.approx(turns * 4096 * 4096 * 2, rel=0.01)


def test_a_ring_and_pieces_each_shrink_a_layer_at_work():
    words = f"{NODE} model_name=olmoe-1b-7b ici_context_parallelism=8 max_target_length=524288 per_device_batch_size=1"
    savings = ("", "context_parallel_strategy=ring", "num_moe_token_chunks=8")
    plain, ring, pieces = (estimate(f"{words} {keys}").memory for keys in savings)
    keys_and_values_of_other_shards = 7 * 524288 * 2 * 2048 * 2
    assert plain["one layer at work"] - ring["one layer at work"] == keys_and_values_of_other_shards
    assert pieces["one layer at work"] < 0.8 * plain["one layer at work"]
    assert ring["kept activations"] == pieces["kept activations"] == plain["kept activations"]

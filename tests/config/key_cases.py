"""The keys whose effect shows without a run, and the effect that each must have. test_every_key.py runs them."""

import functools
import itertools
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import maxmoe
from maxmoe.checkpoint.storage.writer import CheckpointWriter
from maxmoe.config.sections.step import MESH_AXES, size_key
from maxmoe.data.dataset import Dataset
from maxmoe.generation.engine.request import Strategy
from maxmoe.kernels.attention.splash import SplashAttention
from maxmoe.kernels.attention.visibility import Visibility
from maxmoe.kernels.gmm.backend import Product
from maxmoe.kernels.gmm.tiles import TileKeys
from maxmoe.kernels.quant.recipes import choose_recipe
from maxmoe.model.declaring import declare_model, declare_shapes
from maxmoe.model.layers import weights
from maxmoe.parallel.mesh import build_mesh
from maxmoe.parallel.process import hosts, runtime
from maxmoe.training.optim import optimizer, schedule, spikes
from maxmoe.training.reporting.profiler import Profiler
from tests.support import FEWEST_WEIGHTS, SMALL

# ---- Keys of the model's function, which tests/reference.py spells out. Each model has its given and its turned keys.

TWO_LAYERS = {"base_num_decoder_layers": 2, "num_experts_per_tok": 2, "head_dim": 8}
FORMULAS = {
    "grouped queries, with YaRN and sigmoid scores": (
        TWO_LAYERS | {"shared_experts": 1, "logits_via_embedding": True, "base_num_kv_heads": 2},
        {"normalization_layer_epsilon": 0.1, "embedding_multiplier": 2, "residual_multiplier": 0.6}
        | {"logits_scaling": 3, "normalize_embedding_logits": False, "zero_centered_norms": True}
        | {"attn_logits_soft_cap": 2, "use_qk_norm": True, "clip_qkv": 1.2, "attention_multiplier": 0.7}
        | {"gated_attention": True, "attention_bias": True, "attention_sink": True}
        | {"sliding_window_size": 5, "sliding_window_pattern": [False, True]}
        | {"rope_type": "yarn", "rope_max_timescale": 50, "rope_interleave": False, "rope_factor": 4}
        | {"original_max_position_embeddings": 32, "beta_fast": 3, "beta_slow": 0.5, "rope_truncate": False}
        | {"rope_attention_scaling": True}
        | {"mlp_bias": True, "mlp_activations_limit": 1.5, "swiglu_alpha": 1.7, "swiglu_up_offset": 1}
        | {"num_experts_per_tok": 2, "gated_shared_expert": True, "routed_score_func": "sigmoid"}
        | {"norm_topk_prob": True, "routed_scaling_factor": 2.5, "routed_bias": True, "router_logit_bias": True},
    ),
    "groups of experts, with Llama 3.1's RoPE": (
        TWO_LAYERS | {"base_num_decoder_layers": 1, "head_dim": 16, "rope_max_timescale": 100},
        {"n_routing_groups": 4, "topk_routing_group": 1, "routing_group_top_k": 1, "partial_rotary_factor": 0.5}
        | {"rope_type": "llama3.1", "llama3_rope_factor": 3, "llama3_original_context": 64}
        | {"llama3_low_freq_factor": 2, "llama3_high_freq_factor": 9},
    ),
    "MLA, with YaRN's other gains": (
        {"base_num_decoder_layers": 1, "num_experts": 1, "attention_type": "mla", "rope_type": "yarn"},
        {"mscale": 0.5, "rope_attention_factor": 1.5},
    ),
    "Gated DeltaNet beside attention, with linear RoPE and adapters": (
        TWO_LAYERS
        | {"num_experts": 1, "num_experts_per_tok": 1, "mixer_pattern": ["gated_delta_net", "global"]}
        | {"gdn_num_key_heads": 2, "gdn_num_value_heads": 4, "gdn_key_head_dim": 4, "gdn_value_head_dim": 6}
        | {"enable_lora": True, "lora_rank": 2},
        {"rope_linear_scaling_factor": 4, "lora_alpha": 0.5},
    ),
    "Gemma's two kinds of attention, and its norms": (
        TWO_LAYERS
        | {"shared_experts": 1, "sliding_window_size": 5, "sliding_window_pattern": [True, False]}
        | {"use_post_attn_norm": True, "use_post_ffw_norm": True, "use_layer_scale": True}
        | {"global_head_dim": 12, "global_num_kv_heads": 1, "share_kv_projections": True},
        {"global_rope_max_timescale": 3, "global_rope_proportion": 0.5, "use_value_norm": True}
        | {"mlp_activations": ["gelu", "linear"], "final_logits_soft_cap": 2}
        | {"separate_expert_norms": True, "routed_expert_scale": True},
    ),
    "Mamba-2, latent experts without a gate and Kimi's delta attention, each alone in a layer": (
        TWO_LAYERS
        | {"base_num_decoder_layers": 3, "mixer_pattern": ["mamba2", "no_mixer", "kda"], "mlp_after_mixer": False}
        | {"mamba_num_heads": 6, "mamba_num_groups": 2, "mamba_head_dim": 3, "mamba_state_dim": 5}
        | {"kda_num_heads": 3, "kda_head_dim": 5, "mlp_activations": ["relu2"], "mlp_bias": True},
        {"moe_expert_input_dim": 7},
    ),
    "an indexer of blocks that two layers share, after Gated DeltaNet": (
        TWO_LAYERS
        | {"base_num_decoder_layers": 4, "mixer_pattern": ["global", "global", "global", "gated_delta_net"]}
        | {"gdn_num_key_heads": 1, "gdn_num_value_heads": 2, "gdn_key_head_dim": 4, "gdn_value_head_dim": 4}
        | {"indexer_n_heads": 16, "indexer_head_dim": 6, "index_select_block_size": 2, "indexer_topk": 6}
        | {"use_index_share": True, "index_share_pattern": "FFS", "indexer_loss_scaling_factor": 0},
        {"use_indexer": True, "indexer_topk": 6, "indexer_rope_interleave": True, "index_share_pattern": "FFS"}
        | {"use_index_share": True, "gdn_output_gate_activation": "sigmoid"},
    ),
    "compressed attention, hyper-connections and routing by id": (
        TWO_LAYERS
        | {"attention_type": "compressed", "base_num_kv_heads": 1, "compress_ratios": [5, 4], "sliding_window_size": 3}
        | {"mhc_expansion_rate": 3, "first_num_hash_layers": 1, "routed_score_func": "sqrtsoftplus"},
        {"compressed_rope_max_timescale": 3, "sinkhorn_iterations": 1, "mhc_epsilon": 0.05},
    ),
}
LOSSES = {"z_loss_multiplier": 0.01, "router_z_loss_weight": 0.02, "load_balance_loss_weight": 0.3}
LOSSES |= {"load_balance_scope": "global", "mtp_num_layers": 1, "mtp_loss_scaling_factor": 0.7}
LOSSES |= {"mtp_norm_main_hidden_state": False}

# ---- Keys that only tune a TPU's attention. Each has its given keys, and a value.

KERNEL_KEYS = {
    **{f"sa_block_{name}": ({}, 128) for name in ("q", "kv_compute", "q_dkv", "kv_dkv_compute", "q_dq", "kv_dq")},
    "sa_block_kv": ({"sa_block_kv_compute": 128}, 128),
    "sa_block_kv_dkv": ({"sa_block_kv_dkv_compute": 128}, 128),
    **{f"sa_{name}_layout": ({}, "SEQ_MINOR") for name in "qkv"},
    "sa_use_fused_bwd_kernel": ({}, True),
}


@functools.cache
def splash_program(**keys):
    return traced_attention(maxmoe.load_config(**keys))


def traced_attention(config):
    kernel = SplashAttention(config.splash, 0)
    attend = jax.grad(lambda x: kernel(x, x, x, Visibility(np.ones((1, 512), np.int32))).sum())
    return re.sub(r"0x[0-9a-f]+", "", str(jax.make_jaxpr(attend)(np.zeros((1, 512, 1, 128), np.float32))))


# ---- All other cases


class Case(NamedTuple):
    """With `given` and the turned `keys`, `observe` gives `expected`. If any one of `keys` is ignored, it does not."""

    given: dict[str, Any]  # These are set on base.yml, with no preset.
    keys: dict[str, Any]
    observe: Callable[[Any, pytest.MonkeyPatch], Any]  # It takes the config, and pytest's monkeypatch.
    expected: Any


CASES: dict[str, Case] = {}


def case(keys, expected, given=None, name=""):
    """Adds a case, in which the decorated function is `observe`."""

    def add(observe):
        CASES[f"{observe.__name__} {name}".strip()] = Case(given or {}, keys, observe, expected)
        return observe

    return add


def weight_shapes(names):
    def shapes(config, _):
        declared = weights.unpacked_shapes(declare_shapes(config))
        return {name: declared.get(name) for name in names}

    return shapes


SHAPES = {
    "grouped queries and experts": (
        {"use_qk_norm": True, "attention_bias": True},
        {"base_emb_dim": 10, "vocab_size": 11, "base_mlp_dim": 12, "logits_via_embedding": True}
        | {"base_num_query_heads": 32, "base_num_kv_heads": 2, "head_dim": 6}
        | {"qk_norm_across_heads": True, "attention_out_bias": False}
        | {"num_experts": 5, "base_moe_mlp_dim": 7, "shared_experts": 3, "shared_expert_mlp_dim": 13}
        | {"base_num_decoder_layers": 7, "first_num_dense_layers": 2, "mlp_only_layers": [4]},
        {"embedding": (11, 10), "head": None, "dense_layers/mlp/up": (3, 10, 12)}
        | {"moe_layers/attention/query": (4, 10, 32 * 6), "moe_layers/attention/key_norm": (4, 2 * 6)}
        | {"moe_layers/attention/key_bias": (4, 2 * 6), "moe_layers/attention/out_bias": None}
        | {"moe_layers/experts/down": (4, 5, 7, 10), "moe_layers/mlp/down": (4, 3 * 13, 10)},
    ),
    "MLA and Gated DeltaNet": (
        {"base_emb_dim": 10, "base_num_decoder_layers": 3, "base_num_query_heads": 2},
        {"attention_type": "mla", "mixer_pattern": ["mla", "gated_delta_net"], "q_lora_rank": 3, "kv_lora_rank": 5}
        | {"qk_nope_head_dim": 7, "qk_rope_head_dim": 4, "v_head_dim": 9, "gdn_conv_kernel_dim": 2}
        | {"gdn_num_key_heads": 4, "gdn_num_value_heads": 16, "gdn_key_head_dim": 11, "gdn_value_head_dim": 13},
        {"dense_layers/attention/query": (2, 3, 2 * (7 + 4)), "dense_layers/attention/kv_up": (2, 5, 2 * (7 + 9))}
        | {"gated_delta_net_dense_layers/attention/key_conv": (1, 2, 1, 4 * 11)}
        | {"gated_delta_net_dense_layers/attention/value": (1, 10, 16 * 13)},
    ),
    "Mamba-2 and Kimi's delta attention, alone in their layers": (
        {"base_emb_dim": 10, "base_num_decoder_layers": 2, "mixer_pattern": ["mamba2", "kda"]},
        {"mlp_after_mixer": False, "kda_num_heads": 3, "kda_head_dim": 5, "kda_conv_kernel_dim": 2}
        | {"mamba_num_heads": 16, "mamba_num_groups": 2, "mamba_head_dim": 7, "mamba_state_dim": 11}
        | {"mamba_conv_kernel_dim": 3, "mamba_conv_bias": False},
        {"kda_mixer_layers/attention/key_conv": (1, 2, 1, 3 * 5), "mamba2_mixer_layers/attention/key_conv_bias": None}
        | {"mamba2_mixer_layers/attention/key_conv": (1, 3, 1, 2 * 11)}
        | {"mamba2_mixer_layers/attention/value": (1, 10, 16 * 7)},
    ),
    "Gemma's layers without a window, and its norms": (
        {"base_emb_dim": 10, "base_num_decoder_layers": 2}
        | {"sliding_window_size": 4, "sliding_window_pattern": [True, False]},
        {"global_head_dim": 6, "global_num_kv_heads": 2, "share_kv_projections": True}
        | {"use_post_attn_norm": True, "use_post_ffw_norm": True, "use_layer_scale": True},
        {"dense_2_layers/attention/key": (1, 10, 2 * 6), "dense_2_layers/attention/value": None}
        | {"dense_layers/attention/value": (1, 10, 16 * 128), "dense_layers/mlp_connection/scale": (1, 1)}
        | {"dense_layers/attention_output_norm": (1, 10), "dense_layers/mlp_output_norm": (1, 10)},
    ),
    "compressed attention": (
        {"base_emb_dim": 10, "base_num_decoder_layers": 1, "attention_type": "compressed", "use_indexer": True}
        | {"compress_ratios": [3], "sparse_compress_ratio": 3},
        {"compress_ratios": [3], "sparse_compress_ratio": 3, "o_groups": 4, "o_lora_rank": 5, "mhc_expansion_rate": 2}
        | {"indexer_n_heads": 7, "indexer_head_dim": 70},
        {"dense_layers/attention/out_groups": (1, 4 * 128, 4 * 5), "residual/logits/kernel": (2 * 10, 2)}
        | {"dense_layers/attention/compressor/place_scores": (1, 2 * 128, 3)}
        | {"dense_layers/attention/indexer/queries": (1, 10, 7 * 70)},
    ),
    "Qwen4's streams, n-grams and indexer, and routing by id": (
        {"base_emb_dim": 16, "base_num_decoder_layers": 2, "num_experts": 2, "use_indexer": True},
        {"hc_count": 3, "hc_lowrank": 5, "index_select_block_size": 2, "first_num_hash_layers": 1}
        | {"use_ple_layer": True, "ple_layer_id": [0], "ple_embed_dim": 12, "ple_conv_kernel_size": 5, "ngram_size": 4}
        | {"heads_per_ngram": 1, "ngram_vocab_size_base": 10, "make_ngram_vocab_size_divisible_by": 5},
        {"residual/reader/down": (3 * 16, 5), "moe_layers/attention/indexer/query_norm": (1, 128)}
        | {"moe_layers/router/table": (1, 1, 32000), "moe_layers/ngrams/conv": (1, 5, 1, 3 * 16)}
        | {"ngram_tables/0": (11 + 13 + 17 + 4, 4)},
    ),
}
for _name, (_given, _keys, _shapes) in SHAPES.items():
    case(_keys, _shapes, _given, _name)(weight_shapes(_shapes))


@case({"enable_lora": True, "lora_rank": 3}, (16, 3, 2048))
def an_adapters_shape(config, _):
    return weights.unpacked_shapes(declare_shapes(config)).get("dense_layers/attention/out_lora_b")


@case({"max_position_embeddings": 4096}, 1, {"rope_type": "yarn", "attention_type": "mla"})
def the_gain_of_mla_in_a_context_that_is_not_extended(config, _):
    return config.spec.layers[0].spec.rope.latent_score_scale


@case({"init_weights_seed": 7}, True, SMALL | FEWEST_WEIGHTS)
def a_weight_is_drawn_from_the_seed_and_its_name(config, _):
    found = weights.values(maxmoe.load_model(config))["dense_layers/mlp/down"]
    key = jax.random.fold_in(jax.random.key(7), np.uint32(zlib.crc32(b"dense_layers/mlp/down")))
    return np.allclose(found, 24**-0.5 * jax.random.normal(key, found.shape), atol=1e-6)


@case({"run_name": "mine", "base_output_directory": "elsewhere"}, "elsewhere/mine")
def the_folder_of_a_run(config, _):
    return config.directory


# ---- Number formats and kernels


@case(
    {"quantization": "fp8_full", "weight_quantization_calibration_method": "fixed,-1,1"}
    | {"act_quantization_calibration_method": "fixed,-2,2", "bwd_quantization_calibration_method": "fixed,-3,3"},
    pytest.approx([1, 2, 3]),
)
def the_bounds_of_each_operand(config, _):
    recipe = choose_recipe(config.numerics)
    operands = (recipe.weights, recipe.activations, recipe.gradients) if recipe else ()
    return [quantize(np.full((1, 1), 9.0, np.float32), (1, 1)).dequantized().item() for quantize in operands]


for _projection, _product in itertools.product(("wi", "wo"), Product):
    _sizes = {"batch_seq": 128, "embed_dim": 256, "mlp_dim": 384, "buffer_count": 3}
    _prefix = f"{_projection}_tile_{_product.name.lower()}"
    # The axes are the rows, and then the matrix's inputs and outputs.
    _tiles = (128, 256, 384) if _projection == "wi" else (128, 384, 256)

    @case({f"{_prefix}_{axis}": size for axis, size in _sizes.items()}, (_tiles, 3), name=_prefix)
    def the_tiles_and_buffers_of(config, _, projection=_projection, product=_product):
        keys = TileKeys(config.tiles, projection)
        return keys.asked(product), keys.buffers(product)


@case(
    {"use_tokamax_splash": True, "cost_estimate_flops_fwd": 111222, "cost_estimate_flops_bwd": 333444},
    ["111222", "333444"],
)
def the_cost_estimates_of_attention(config, _):
    pytest.importorskip("tokamax")
    return re.findall(r"flops=(\d+)", traced_attention(config))


@case({"libtpu_flags": ["--mine=1", "--both=config"]}, "--mine=1 --both=config --both=environment")
def the_flags_that_the_tpu_compiler_gets(config, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", ""))  # So that it is put back afterwards.
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--both=environment")
    runtime.set_compiler_flags(config.compiling)
    return os.environ["LIBTPU_INIT_ARGS"]  # Of two flags with one name, the later wins.


# ---- The mesh and the hosts

for _network, _axis in itertools.product(("ici", "dcn"), MESH_AXES):
    _other = "fsdp" if _axis == "data" else "data"  # It takes the devices and the slices that are left.
    _rest = {size_key(network, axis): 1 for network in ("ici", "dcn") for axis in ("data", "fsdp")}
    _rest |= {size_key("ici", _other): -1, size_key("dcn", _other): -1}

    @case({size_key(_network, _axis): 2}, (2, 2 if _network == "dcn" else 1), _rest, size_key(_network, _axis))
    def the_devices_and_slices_along(config, _, axis=_axis):
        mesh = build_mesh(config.mesh, jax.devices(), slices=2)
        line = np.moveaxis(mesh.device_ids, mesh.axis_names.index(axis), 0).reshape(mesh.shape[axis], -1)[:, 0]
        return len(line), len(set(line // 4))


@case({"mesh_axes": ["expert", "fsdp"]}, [("expert", 2), ("fsdp", 4)], {"ici_expert_parallelism": 2})
def the_axes_of_the_mesh(config, _):
    return list(build_mesh(config.mesh, jax.devices()).shape.items())


@case({"logical_axis_rules": [["vocab", ["fsdp"]]]}, [33, 16], SMALL | FEWEST_WEIGHTS)
def a_devices_part_of_the_embedding(config, _):
    embedding = weights.values(declare_model(config, build_mesh(config.mesh, jax.devices())))["embedding"]
    return list(embedding.sharding.shard_shape(embedding.shape))


@case({"override_logical_axis_rules": True}, ["vocab"])
def the_rules_that_are_left_beside_new_ones(config, _):
    keys = {"override_logical_axis_rules": config.override_logical_axis_rules}
    rules = maxmoe.load_config(**keys, logical_axis_rules=[["vocab", ["fsdp"]]]).logical_axis_rules
    return [name for name, axes in rules if axes]


@case({"skip_jax_distributed_system": True}, [], name="alone")
@case({"jax_distributed_initialization_timeout": 7}, [7])
def the_timeouts_of_joining_other_hosts(config, monkeypatch):
    timeouts = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **x: timeouts.append(x["initialization_timeout"]))
    for name, value in {"COORDINATOR_ADDRESS": "127.0.0.1:1", "NUM_PROCESSES": "2", "PROCESS_ID": "1"}.items():
        monkeypatch.setenv(f"JAX_{name}", value)
    hosts.join_cluster(config.run)
    return timeouts


# ---- Data

A, B, C, D = b"abcd"
BOS = 256
FILES = {"dataset_type": "grain", "grain_train_files": "records.txt", "grain_file_type": "jsonl"}
ROWS = FILES | {"enable_data_shuffling": False, "max_target_length": 4}


@case(
    {"train_data_columns": "body", "add_bos": False, "add_eos": False, "num_epoch": 2},
    [[A, C, D, D]] * 2,
    ROWS,
    name="without BOS and EOS",
)
@case({"packing": False}, [[BOS, A, 0, 0], [BOS, B, 0, 0], [BOS, C, 0, 0]], ROWS, name="unpacked")
@case(ROWS, [[BOS, A, BOS, B], [BOS, C, 0, 0]])
def the_rows_of_a_file(config, _):
    records = [{"text": "a", "body": "ab"}, {"text": "b", "body": "cde"}, {"text": "c", "body": "de"}]
    Path("records.txt").write_text("\n".join(map(json.dumps, records)))
    if config.dataset_type == "builtin":
        return "the demo corpus, which takes seconds to index"
    batches = Dataset(config, 1, is_training=True).batches()
    return [batch.inputs[0].tolist() for batch in itertools.islice(batches, 5)]


# ---- The optimizer

FIRST, SECOND, PARAMETER = np.random.default_rng(0).normal(size=(3, 8, 4)).astype(np.float32)
MEAN = (0.6 * 0.4 * FIRST + 0.4 * SECOND) / (1 - 0.6**2)
SQUARE = (0.7 * 0.3 * FIRST**2 + 0.3 * SECOND**2) / (1 - 0.7**2)


def orthogonalized(matrix):
    """Takes the five steps of Newton and Schulz, with Muon's coefficients."""
    x = matrix.T / np.linalg.norm(matrix)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x.T


@case(
    {"adam_b1": 0.6, "adam_b2": 0.7, "adam_eps": 0.2, "adam_eps_root": 0.5, "adam_weight_decay": 0.3},
    pytest.approx(MEAN / (np.sqrt(SQUARE + 0.5) + 0.2) + 0.3 * PARAMETER, abs=1e-5),
    name="of AdamW",
)
@case(
    {"opt_type": "muon", "muon_beta": 0, "muon_weight_decay": 0.5, "muon_consistent_rms": 0.2},
    pytest.approx(0.2 * np.sqrt(8) * orthogonalized(SECOND) + 0.5 * PARAMETER, abs=1e-3),
    name="of Muon",
)
def the_second_update(config, _):
    built = optimizer.Optimizer(config.optimizer, {"w": True}, ["w"])

    @jax.jit
    def run(params):
        moments = built.update(params, {"w": FIRST}, built.initial_moments(params), 1.0, 0)[1]
        return built.update(params, {"w": SECOND}, moments, 1.0, 1)[0]["w"]

    return PARAMETER - np.asarray(run({"w": PARAMETER}))


@case({"skip_step_interval": 2, "skip_step_scaling_factor": 2.5}, [False, True], {"skip_step_on_spikes": True})
def which_losses_are_spikes(config, _):
    """The earlier ones have a mean of 2, and a deviation of 1."""
    earlier = np.float32([[1, 3], [1, 3]])
    return [bool(spikes.judge(config.optimizer, earlier, np.float32([loss, 2]))[0]) for loss in (4.4, 4.6)]


@case(
    {"learning_rate": 8, "lr_schedule_type": "wsd", "learning_rate_schedule_steps": 8, "warmup_steps_fraction": 0.25}
    | {"wsd_decay_steps_fraction": 0.5, "wsd_decay_style": "cosine", "learning_rate_final_fraction": 0.5},
    pytest.approx([0, 4, 8, 8, 8, 7, 5, 4, 0, 0]),
)
def the_learning_rates(config, _):
    return schedule.learning_rate(config.schedule, 10, np.arange(10), np).tolist()


# ---- Profiles and checkpoints


@case(
    {"skip_first_n_steps_for_profiler": 3, "profiler_steps": 2, "profile_periodically_period": 10},
    [("start", 103), ("stop", 105), ("start", 113), ("stop", 115)],
    {"profiler": "xplane"},
)
def the_steps_at_which_profiles_start_and_stop(config, monkeypatch):
    events = []
    monkeypatch.setattr(jax.profiler, "start_trace", lambda _: events.append(("start", step)))
    monkeypatch.setattr(jax.profiler, "stop_trace", lambda: events.append(("stop", step)))
    profiler = Profiler(config.reporting, "run", first_step=100, end_step=120)
    for step in range(100, 120):
        profiler.before_step(step, None)
    return events


@case(
    {"checkpoint_storage_target_data_file_size_bytes": 20_000, "checkpoint_storage_concurrent_gb": 3},
    (True, True),
    {"async_checkpointing": False},
)
def a_checkpoint_has_many_files_and_orbax_has_its_limit(config, _):
    limits = []
    initialize = ocp.PyTreeCheckpointHandler.__init__

    def noting_the_limit(handler, **options):
        limits.append(options.get("save_concurrent_gb"))
        initialize(handler, **options)

    shutil.rmtree(config.directory, ignore_errors=True)
    noise = np.random.default_rng(0).normal(size=(4, 128, 128)).astype(np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ocp.PyTreeCheckpointHandler, "__init__", noting_the_limit)
        CheckpointWriter(config, 1).save(1, {"weights": {"w": jax.device_put(noise)}})
    files = list(Path(config.directory).glob("checkpoints/1/arrays/ocdbt.process_0/d/*"))
    return len(files) > 5, 3 in limits


# ---- Sampling

CHOICES = {"decode_sampling_temperature": 0.5, "decode_sampling_top_k": 7, "decode_sampling_nucleus_p": 0.9}


@case({}, (0, 0, 1), CHOICES | {"decode_sampling_strategy": "greedy"}, "greedy")
@case({"decode_sampling_strategy": "weighted"}, (0.5, 0, 1), CHOICES, "weighted")
@case({"decode_sampling_strategy": "topk"}, (0.5, 7, 1), CHOICES, "topk")
@case({"decode_sampling_strategy": "nucleus"}, (0.5, 0, 0.9), CHOICES, "nucleus")
@case(CHOICES | {"decode_sampling_strategy": "composite"}, (0.5, 7, 0.9), name="composite")
def the_temperature_top_k_and_nucleus_of(config, _):
    strategy = Strategy.of(config.sampling)
    return strategy.temperature, strategy.top_k, strategy.top_p

"""Combinations of keys that are impossible."""

import math
import os
import re
from collections.abc import Iterator, Set

from maxmoe.config.checks.compression_conflicts import compression_conflicts
from maxmoe.config.checks.sparse_conflicts import sparse_conflicts
from maxmoe.config.checks.tuning_conflicts import tuning_conflicts
from maxmoe.config.defaults import changed_by_user, logical_axes
from maxmoe.config.groups.group import config_error
from maxmoe.config.parsing.conditions import Conflict
from maxmoe.config.schema import Config
from maxmoe.config.sections.step import MESH_AXES, MeshConfig, size_key
from maxmoe.config.tables.gmm_backends import unsupported
from maxmoe.io.errors import did_you_mean

# A device's share of one batch is several arrays of this many integers, which the host makes whole.
MOST_STEP_TOKENS_PER_DEVICE = 2**28
MOST_RAMPUP_SIZES = 256


def refuse_conflicts(config: Config) -> None:
    """Raises InputError if keys of the config cannot have their values together.

    Loading checks this, but `config.replace` does not, so each public function calls this on the config that it gets.
    """
    problems = [
        f"{', '.join(f'{key}={getattr(config, key)}' for key in keys)}: {reason}"
        for keys, reason in conflicts(config, changed_by_user(config))
    ]
    if problems:
        raise config_error(problems)


def conflicts(config: Config, changed: Set[str]) -> Iterator[Conflict]:
    """Gives each impossible combination. `changed` holds the keys that differ from base.yml and the preset."""
    yield from _model_conflicts(config)
    yield from sparse_conflicts(config)
    if config.moe.num_experts > 1:
        yield from _routing_conflicts(config, changed)
    yield from _kernel_conflicts(config)
    if config.optimizer.use_qk_clip:
        yield from _qk_clip_conflicts(config)
    yield from _size_conflicts(config.mesh, changed)
    yield from _axis_name_conflicts(config.mesh)
    if config.step_tokens_per_device > MOST_STEP_TOKENS_PER_DEVICE:
        sizes = ("per_device_batch_size", "gradient_accumulation_steps", "max_target_length")
        yield sizes, f"the limit for their product, a device's tokens in a step, is {MOST_STEP_TOKENS_PER_DEVICE:,}."
    yield from _data_conflicts(config)
    yield from tuning_conflicts(config)
    yield from compression_conflicts(config)
    yield from _duration_conflicts(config)
    yield from _run_conflicts(config)
    if config.hub.upcycle:
        yield from _upcycling_conflicts(config)


def _model_conflicts(config: Config) -> Iterator[Conflict]:
    for mixer in dict.fromkeys(layer.spec.mixer for layer in config.spec.all_layers):
        yield from mixer.conflicts() if mixer else ()
    if not any(layer.spec.mixer for layer in config.spec.layers):
        yield ("attention_type", "mixer_pattern"), "no layer has a mixer, so no token would see another."
    if not config.heads.mlp_after_mixer and config.moe.num_experts > 1 and "no_mixer" not in config.heads.mixers:
        yield ("mlp_after_mixer", "mixer_pattern"), "that leaves no layer for the experts. Add no_mixer to the pattern."
    if config.rope.rope_type == "yarn" and config.rope.beta_fast < config.rope.beta_slow:
        yield ("beta_fast", "beta_slow"), "beta_fast must be the larger."
    if (
        config.rope.rope_type == "llama3.1"
        and config.rope.llama3_high_freq_factor <= config.rope.llama3_low_freq_factor
    ):
        yield ("llama3_high_freq_factor", "llama3_low_freq_factor"), "the first must be the larger."
    if config.mtp.mtp_num_layers >= config.batch.max_target_length:
        yield ("mtp_num_layers", "max_target_length"), "a row is too short to predict that far ahead."


def _routing_conflicts(config: Config, changed: Set[str]) -> Iterator[Conflict]:
    moe = config.moe
    if moe.num_experts_per_tok > moe.num_experts:
        yield ("num_experts_per_tok", "num_experts"), "a token cannot use more experts than there are."
    if max(moe.mlp_only_layers, default=0) >= config.model.base_num_decoder_layers:
        yield ("mlp_only_layers", "base_num_decoder_layers"), "there is no such layer. They count from 0."
    if moe.first_num_dense_layers > config.model.base_num_decoder_layers:
        yield ("first_num_dense_layers", "base_num_decoder_layers"), "more dense layers than layers."
    if config.objective.routed_bias_update_rate and not moe.routed_bias and "routed_bias_update_rate" in changed:
        yield ("routed_bias_update_rate", "routed_bias"), "there is no bias to update."
    pieces = config.dispatch.num_moe_token_chunks
    if pieces > 1 and config.mesh.use_batch_split_schedule:
        yield ("num_moe_token_chunks", "use_batch_split_schedule"), "each orders an expert layer's work. Choose one."
    if pieces > config.batch.max_target_length:
        yield ("num_moe_token_chunks", "max_target_length"), "more pieces than a row has tokens."
    groups = ("n_routing_groups", "topk_routing_group")
    if moe.n_routing_groups == -1:
        return
    if moe.num_experts % moe.n_routing_groups:
        yield ("num_experts", "n_routing_groups"), "the experts must divide evenly into groups."
    elif not 1 <= moe.topk_routing_group <= moe.n_routing_groups:
        yield groups, f"topk_routing_group must be from 1 to {moe.n_routing_groups}."
    elif moe.topk_routing_group * moe.num_experts // moe.n_routing_groups < moe.num_experts_per_tok:
        yield ("num_experts_per_tok", "num_experts", *groups), "the chosen groups hold too few experts."


def _kernel_conflicts(config: Config) -> Iterator[Conflict]:
    kernels = config.kernels
    backend = config.kernels.accelerator_backend
    if kernels.gmm_backend == "auto" and kernels.use_gmm_v2 and not kernels.use_tokamax_gmm:
        yield ("use_gmm_v2", "use_tokamax_gmm"), "GMM v2 is tokamax's, so use_gmm_v2 needs use_tokamax_gmm=true."
    if kernels.use_gmm_v2_tiling_fn and backend != "tokamax_v2" and not kernels.use_gmm_v2:
        yield ("use_gmm_v2_tiling_fn", "use_gmm_v2"), "the heuristic needs use_gmm_v2=true and use_tokamax_gmm=true."
    if reason := unsupported(backend, config.numerics.quantization):
        chosen_by = "use_tokamax_gmm" if kernels.gmm_backend == "auto" else "gmm_backend"
        yield ("quantization", chosen_by), f"{backend} {reason}"


def _qk_clip_conflicts(config: Config) -> Iterator[Conflict]:
    if config.heads.attn_logits_soft_cap:
        yield ("use_qk_clip", "attn_logits_soft_cap"), "the cap bounds the logits already, and hides their size."
    if config.splash.use_tokamax_splash and config.splash.use_max_logit_estimate > 0:
        yield ("use_qk_clip", "use_max_logit_estimate"), "with an estimate, the kernel never finds the largest logit."
    if config.lora.enable_lora:
        yield ("use_qk_clip", "enable_lora"), "QK-Clip scales the attention's own weights, which LoRA freezes."


def _size_conflicts(mesh: MeshConfig, changed: Set[str]) -> Iterator[Conflict]:
    if mesh.use_batch_split_schedule and mesh.batch_split_factor < 2:
        yield ("use_batch_split_schedule", "batch_split_factor"), "the schedule needs 2 or more micro-batches."
    for network in ("ici", "dcn"):
        sizes = mesh.sizes(network)
        unset = tuple(size_key(network, axis) for axis, size in sizes.items() if size == -1)
        if len(unset) > 1:
            yield unset, f"only one {network} size can be -1."
        for axis, size in sizes.items():
            if axis not in mesh.mesh_axes and size != 1 and size_key(network, axis) in changed:
                yield (size_key(network, axis), "mesh_axes"), f"the mesh has no {axis} axis."


def _axis_name_conflicts(mesh: MeshConfig) -> Iterator[Conflict]:
    lists = [("mesh_axes", mesh.mesh_axes), ("data_sharding", sum(mesh.data_sharding, ()))]
    lists += [("logical_axis_rules", axes) for _, axes in mesh.logical_axis_rules]
    for key, axes in lists:
        for index, axis in enumerate(axes):
            if axis not in MESH_AXES:
                yield (key,), f"{axis} is not a mesh axis.{did_you_mean(axis, MESH_AXES)}"
            elif axis in axes[:index]:
                yield (key,), f"{axis} is listed twice."
    if any(name == "layers" and set(axes) - {"stage"} for name, axes in mesh.logical_axis_rules):
        yield ("logical_axis_rules",), "only the stage axis can split layers."
    if not mesh.mesh_axes:
        yield ("mesh_axes",), "a mesh needs an axis."
    for name in dict(mesh.logical_axis_rules):
        if name not in logical_axes():
            yield ("logical_axis_rules",), f"no array has an axis named {name}.{did_you_mean(name, logical_axes())}"


def _upcycling_conflicts(config: Config) -> Iterator[Conflict]:
    if not config.hub.hf_model_path:
        yield ("upcycle", "hf_model_path"), "name the dense model to make experts from."
    elif not config.moe_layer_count:
        yield ("upcycle", "num_experts", "first_num_dense_layers"), "that leaves no layer with experts."
    else:
        needed = {"norm_topk_prob": True, "routed_scaling_factor": 1, "shared_experts": 0}
        needed |= {"moe_expert_input_dim": -1, "separate_expert_norms": False, "routed_expert_scale": False}
        needed["first_num_hash_layers"] = 0
        needed["base_moe_mlp_dim"] = (
            config.moe.base_moe_mlp_dim if config.expert_size == config.model.base_mlp_dim else -1
        )
        for key, value in needed.items():
            if getattr(config, key) != value:
                yield (key, "upcycle"), f"the experts compute what the dense MLP did only with {key}={value}."


def _data_conflicts(config: Config) -> Iterator[Conflict]:
    data = config.data
    tokenizer = config.tokenizer
    evaluates = config.evaluation.eval_interval > 0
    if data.dataset_type == "grain" and evaluates and not data.grain_eval_files:
        yield ("eval_interval", "grain_eval_files"), "evaluation needs files. Name some, or set eval_interval=-1."
    if data.dataset_type == "hf" and evaluates and not (data.hf_eval_files or data.hf_eval_split):
        yield (
            ("eval_interval", "hf_eval_split"),
            "evaluation needs hf_eval_split or hf_eval_files, or eval_interval=-1.",
        )
    for key, kind in (("grain_train_files", "grain"), ("hf_path", "hf")):
        if data.is_built_in and getattr(data, key):
            yield (key, "dataset_type"), f"to train on this, set dataset_type={kind}."
    for key in ("train_data_columns", "eval_data_columns"):
        if config.dpo.use_dpo and len(getattr(data, key)) not in (2, 3):
            yield (
                (key, "use_dpo"),
                "name the fields of the prompt, the chosen and the rejected answer, or the last two.",
            )
        elif data.use_sft and len(getattr(data, key)) not in (1, 2):
            yield (key, "use_sft"), "name the field of the messages, or those of the prompt and the completion."
        elif not (config.dpo.use_dpo or data.use_sft) and len(getattr(data, key)) != 1:
            yield (key,), "name the one field of a record that holds its text or ids. For two, set use_sft=true."
    if data.use_sft and data.dataset_type not in ("grain", "hf"):
        yield ("use_sft", "dataset_type"), "fine-tuning needs records with messages, from dataset_type=grain or hf."
    if tokenizer.tokenizer_type in ("byte", "") and tokenizer.tokenizer_path:
        yield ("tokenizer_type", "tokenizer_path"), "the byte tokenizer has no file. Name the file's own type."


def _duration_conflicts(config: Config) -> Iterator[Conflict]:
    if config.run.steps == config.schedule.learning_rate_schedule_steps == -1:
        if config.data.dataset_type not in ("grain", "hf"):
            yield ("steps", "dataset_type"), "this data never runs out, so give steps a number."
        if config.compiling.compiled_trainstep_file:
            keys = ("steps", "compiled_trainstep_file", "learning_rate_schedule_steps")
            yield keys, "a compiled step holds its schedule, so give steps the number that train's summary shows."
    if config.data.reuse_example_batch and config.data.skip_data_steps:
        yield ("reuse_example_batch", "skip_data_steps"), "one batch serves every step, so none can be passed over."
    if not config.rampup.enable_rampup_batch_size:
        return
    if config.data.reuse_example_batch:
        yield ("reuse_example_batch", "enable_rampup_batch_size"), "one batch serves every step, so it cannot grow."
    sizes = ("per_device_batch_size_start", "per_device_batch_size_increment", "per_device_batch_size")
    increments = config.rampup.increments(config.batch.per_device_batch_size)
    if increments > MOST_RAMPUP_SIZES:
        yield sizes, f"each size compiles a step of its own, and the limit is {MOST_RAMPUP_SIZES} increments."
    elif increments < 0.5 or not math.isclose(increments, round(increments)):
        yield sizes, "the start and a whole number of increments must add up to per_device_batch_size."


def _run_conflicts(config: Config) -> Iterator[Conflict]:
    run_name = config.run.run_name
    schedule = config.schedule
    sampling = config.sampling
    if os.path.isabs(run_name) or ".." in run_name.split("/"):
        yield ("run_name",), "a run's folder must lie inside base_output_directory."
    if schedule.lr_schedule_type == "wsd" and schedule.warmup_steps_fraction + schedule.wsd_decay_steps_fraction > 1:
        yield ("warmup_steps_fraction", "wsd_decay_steps_fraction"), "warm-up and decay overlap."
    if config.optimizer.adam_eps == config.optimizer.adam_eps_root == 0:
        yield ("adam_eps", "adam_eps_root"), "an expert with no tokens would divide 0 by 0."
    strategy = sampling.decode_sampling_strategy
    if strategy in ("topk", "composite") and not sampling.decode_sampling_top_k:
        yield ("decode_sampling_strategy", "decode_sampling_top_k"), "this strategy needs a top-k of 1 or more."
    if strategy in ("nucleus", "composite") and sampling.decode_sampling_nucleus_p < 0:
        yield ("decode_sampling_strategy", "decode_sampling_nucleus_p"), "this strategy needs a p above 0."
    if "://" in config.reporting.metrics_file:
        yield ("metrics_file",), "it must be a local file. TensorBoard's files hold the same figures."
    for pattern in config.optimizer.adamw_mask:
        try:
            re.compile(pattern)
        except re.error as error:
            yield ("adamw_mask",), f"{pattern} is not a regular expression: {error}."

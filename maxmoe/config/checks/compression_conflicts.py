"""Impossible combinations of the keys of distillation, pruning and quantization-aware training."""

from collections.abc import Iterator

from maxmoe.config.groups.model import Architecture
from maxmoe.config.parsing.conditions import Conflict
from maxmoe.config.schema import Config
from maxmoe.config.sections.host import TokenizerConfig
from maxmoe.config.sections.step import DispatchConfig, PipelineConfig
from maxmoe.config.sections.tuning import LoraConfig
from maxmoe.io.errors import did_you_mean

# A teacher can have its own value of these. It shares the mesh, the batch and the kernels with the student.
TEACHER_KEYS = (
    *Architecture.section_of_key(),
    *("model_name", "override_model_config", "hf_model_path", "hf_revision", "init_weights_seed"),
    *("load_parameters_path", "load_full_state_path", "run_name", "base_output_directory", "checkpoint_step"),
    *("moe_quant", "qat_format", "quantization"),
    *(key for section in (TokenizerConfig, LoraConfig, DispatchConfig, PipelineConfig) for key in section.model_fields),
)


def compression_conflicts(config: Config) -> Iterator[Conflict]:
    if config.distillation.teacher_overrides:
        yield from _teacher_conflicts(config)
    if config.numerics.qat_format and config.lora.enable_lora and config.lora.lora_weight_qtype not in ("", "bf16"):
        yield ("qat_format", "lora_weight_qtype"), "packed experts cannot be rounded together with their adapters."
    if config.pruning.prune_to_experts != -1:
        yield from _pruning_conflicts(config)


def _teacher_conflicts(config: Config) -> Iterator[Conflict]:
    for key in ("use_dpo", "use_grpo"):
        if getattr(config, key):
            yield ("teacher_overrides", key), "a run has one objective. To do without the teacher, give it no value."
    for key in config.distillation.teacher_overrides:
        if key in Config.section_of_key() and key not in TEACHER_KEYS:
            yield ("teacher_overrides",), f"a teacher has no {key} of its own. Set it for the run, or leave it out."
        elif key not in TEACHER_KEYS:
            yield ("teacher_overrides",), f"{key} is an unknown key.{did_you_mean(key, TEACHER_KEYS)}"
    if config.distillation.distill_on_policy and not config.sampling.decode_sampling_temperature:
        yield ("distill_on_policy", "decode_sampling_temperature"), "the student's completions must be sampled."


def _pruning_conflicts(config: Config) -> Iterator[Conflict]:
    moe = config.moe
    kept = config.pruning.prune_to_experts
    groups = max(moe.n_routing_groups, 1)
    if not config.moe_layer_count:
        yield ("prune_to_experts", "num_experts"), "the model has no experts."
    elif kept > moe.num_experts:
        yield ("prune_to_experts", "num_experts"), "that is more than there are."
    elif kept < max(moe.num_experts_per_tok, 2):
        yield ("prune_to_experts", "num_experts_per_tok"), "keep as many as a token uses, and at least two."
    elif kept % groups:
        yield ("prune_to_experts", "n_routing_groups"), "each group must keep the same number."
    elif groups > 1:
        fewest = max(-(-moe.num_experts_per_tok // max(moe.topk_routing_group, 1)), moe.routing_group_top_k)
        if kept // groups < fewest:
            yield ("prune_to_experts", "n_routing_groups"), f"the router needs {fewest} experts in each group."

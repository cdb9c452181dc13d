"""The schema: which keys exist, their types, and the section that each belongs to.

Defaults and meanings are in configs/base.yml alone.
"""

import functools
import math
import os
from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from maxmoe.config.fields import (
    Calibration,
    Count,
    Decay,
    Factor,
    FloatType,
    Fraction,
    HeadLayout,
    Names,
    Placement,
    Positive,
    PositiveOrUnset,
    PositiveReal,
    Section,
    Seed,
    Weight,
)


class RunConfig(Section):
    run_name: str
    base_output_directory: str
    model_name: str
    steps: Annotated[int, Field(gt=0, lt=2**31)]
    init_weights_seed: Seed
    jax_cache_dir: str
    cpu_devices: Annotated[int, Field(ge=0, le=4096)]
    skip_jax_distributed_system: bool
    jax_distributed_initialization_timeout: Positive

    @property
    def directory(self) -> str:
        return os.path.join(os.path.expanduser(self.base_output_directory), self.run_name or self.model_name)


class ModelConfig(Section):
    base_emb_dim: Positive
    base_mlp_dim: Positive
    base_num_decoder_layers: Positive
    vocab_size: Positive
    normalization_layer_epsilon: PositiveReal


class AttentionConfig(Section):
    attention_type: Literal["global", "mla"]
    base_num_query_heads: Positive
    base_num_kv_heads: Positive
    head_dim: Positive
    q_lora_rank: Count
    kv_lora_rank: Positive
    qk_nope_head_dim: Positive
    qk_rope_head_dim: Positive
    v_head_dim: Positive
    attn_logits_soft_cap: Weight

    @property
    def rotary_size(self) -> int:
        return self.qk_rope_head_dim if self.attention_type == "mla" else self.head_dim

    @property
    def key_size(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim if self.attention_type == "mla" else self.head_dim

    @property
    def value_size(self) -> int:
        return self.v_head_dim if self.attention_type == "mla" else self.head_dim


class RopeConfig(Section):
    rope_type: Literal["default", "yarn"]
    rope_max_timescale: Annotated[float, Field(gt=1)]
    rope_interleave: bool
    max_position_embeddings: Positive
    original_max_position_embeddings: Positive
    rope_factor: Annotated[float, Field(ge=1)]
    beta_fast: PositiveReal
    beta_slow: PositiveReal
    mscale: Weight
    rope_truncate: bool
    rope_attention_scaling: bool


class MoeConfig(Section):
    num_experts: Positive
    num_experts_per_tok: Positive
    base_moe_mlp_dim: PositiveOrUnset
    shared_experts: Count
    first_num_dense_layers: Count
    routed_score_func: Annotated[Literal["softmax", "sigmoid", ""], AfterValidator(lambda name: name or "softmax")]
    norm_topk_prob: bool
    routed_scaling_factor: PositiveReal
    routed_bias: bool
    n_routing_groups: PositiveOrUnset
    topk_routing_group: PositiveOrUnset


class DispatchConfig(Section):
    use_ring_of_experts: bool
    ragged_buffer_factor: Factor
    capacity_factor: Factor
    use_random_routing: bool


class ObjectiveConfig(Section):
    routed_bias_update_rate: Weight
    load_balance_loss_weight: Weight
    z_loss_multiplier: Weight
    mtp_num_layers: Count
    mtp_loss_scaling_factor: Weight
    num_vocab_tiling: Positive


class NumericsConfig(Section):
    dtype: FloatType
    weight_dtype: FloatType
    grad_dtype: FloatType
    mu_dtype: Literal["", "bfloat16", "float32"]
    quantization: Literal["", "fp8_full", "fp8", "fp8_block", "int8"]
    weight_quantization_calibration_method: Calibration
    act_quantization_calibration_method: Calibration
    bwd_quantization_calibration_method: Calibration


class KernelConfig(Section):
    gmm_backend: Literal["auto", "cpu", "xla", "megablox", "tokamax", "tokamax_v2"]
    megablox: bool
    use_tokamax_gmm: bool
    use_gmm_v2: bool
    use_gmm_v2_tiling_fn: bool
    attention: Literal["autoselected", "dot_product", "flash"]
    use_iota_embed: bool


class TileConfig(Section):
    wi_tile_fwd_batch_seq: PositiveOrUnset
    wi_tile_fwd_embed_dim: PositiveOrUnset
    wi_tile_fwd_mlp_dim: PositiveOrUnset
    wi_tile_dlhs_batch_seq: PositiveOrUnset
    wi_tile_dlhs_embed_dim: PositiveOrUnset
    wi_tile_dlhs_mlp_dim: PositiveOrUnset
    wi_tile_drhs_batch_seq: PositiveOrUnset
    wi_tile_drhs_embed_dim: PositiveOrUnset
    wi_tile_drhs_mlp_dim: PositiveOrUnset
    wo_tile_fwd_batch_seq: PositiveOrUnset
    wo_tile_fwd_embed_dim: PositiveOrUnset
    wo_tile_fwd_mlp_dim: PositiveOrUnset
    wo_tile_dlhs_batch_seq: PositiveOrUnset
    wo_tile_dlhs_embed_dim: PositiveOrUnset
    wo_tile_dlhs_mlp_dim: PositiveOrUnset
    wo_tile_drhs_batch_seq: PositiveOrUnset
    wo_tile_drhs_embed_dim: PositiveOrUnset
    wo_tile_drhs_mlp_dim: PositiveOrUnset
    wi_tile_fwd_buffer_count: Positive
    wi_tile_dlhs_buffer_count: Positive
    wi_tile_drhs_buffer_count: Positive
    wo_tile_fwd_buffer_count: Positive
    wo_tile_dlhs_buffer_count: Positive
    wo_tile_drhs_buffer_count: Positive


class SplashConfig(Section):
    use_tokamax_splash: bool
    sa_block_q: Positive
    sa_block_kv: Positive
    sa_block_kv_compute: Positive
    sa_block_q_dkv: Positive
    sa_block_kv_dkv: Positive
    sa_block_kv_dkv_compute: Positive
    sa_block_q_dq: Positive
    sa_block_kv_dq: Positive
    sa_use_fused_bwd_kernel: bool
    sa_q_layout: HeadLayout
    sa_k_layout: HeadLayout
    sa_v_layout: HeadLayout
    use_max_logit_estimate: float
    cost_estimate_flops_fwd: PositiveOrUnset
    cost_estimate_flops_bwd: PositiveOrUnset


class CompilingConfig(Section):
    compile_topology: str
    compile_topology_num_slices: PositiveOrUnset
    compiled_trainstep_file: str
    report_file: str
    libtpu_flags: tuple[Annotated[str, Field(pattern=r"^--\S+$")], ...]

    @property
    def slices(self) -> int:
        return max(self.compile_topology_num_slices, 1)


class MemoryConfig(Section):
    scan_layers: bool
    remat_policy: Literal["none", "minimal", "full", "custom"]
    optimizer_memory_host_offload: bool
    decoder_layer_input: Literal["device", "offload"]
    query_wa_proj: Placement
    kv_wa_proj: Placement
    query_proj: Placement
    key_proj: Placement
    value_proj: Placement
    context: Placement
    out_proj: Placement
    mlpwi_0: Placement
    mlpwi_1: Placement
    moe_mlpwi_0: Placement
    moe_mlpwi_1: Placement


REMAT_TENSORS = tuple(key for key, field in MemoryConfig.model_fields.items() if field.annotation == Placement)

# Each mesh axis, and the word for it in the ici_* and dcn_* keys.
MESH_AXES = {
    "data": "data",
    "stage": "pipeline",
    "fsdp": "fsdp",
    "fsdp_transpose": "fsdp_transpose",
    "context": "context",
    "tensor": "tensor",
    "expert": "expert",
}


def size_key(network: str, axis: str) -> str:
    return f"{network}_{MESH_AXES[axis]}_parallelism"


class MeshConfig(Section):
    mesh_axes: Names
    data_sharding: tuple[Names, ...]
    override_logical_axis_rules: bool
    logical_axis_rules: tuple[tuple[str, Names], ...]
    ici_data_parallelism: PositiveOrUnset
    ici_fsdp_parallelism: PositiveOrUnset
    ici_fsdp_transpose_parallelism: PositiveOrUnset
    ici_context_parallelism: PositiveOrUnset
    ici_tensor_parallelism: PositiveOrUnset
    ici_expert_parallelism: PositiveOrUnset
    ici_pipeline_parallelism: PositiveOrUnset
    dcn_data_parallelism: PositiveOrUnset
    dcn_fsdp_parallelism: PositiveOrUnset
    dcn_fsdp_transpose_parallelism: PositiveOrUnset
    dcn_context_parallelism: PositiveOrUnset
    dcn_tensor_parallelism: PositiveOrUnset
    dcn_expert_parallelism: PositiveOrUnset
    dcn_pipeline_parallelism: PositiveOrUnset
    allow_split_physical_axes: bool
    shard_exp_on_fsdp: bool
    use_2d_fsdp_sharding: bool
    moe_fsdp_use_two_stage_all_gather: bool
    use_batch_split_schedule: bool
    batch_split_factor: Positive

    def sizes(self, network: str) -> dict[str, int]:
        """The size asked of each axis on "ici" or "dcn", with -1 still in place."""
        return {axis: getattr(self, size_key(network, axis)) for axis in MESH_AXES}


class BatchConfig(Section):
    per_device_batch_size: PositiveReal
    gradient_accumulation_steps: Positive
    max_target_length: Positive


class DataConfig(Section):
    dataset_type: Literal["builtin", "synthetic", "grain"]
    grain_train_files: str
    grain_eval_files: str
    grain_file_type: Literal["", "text", "jsonl", "arrayrecord", "parquet"]
    train_data_columns: Annotated[Names, Field(min_length=1, max_length=1)]
    eval_data_columns: Annotated[Names, Field(min_length=1, max_length=1)]
    tokenizer_type: Literal["byte", "huggingface", "sentencepiece", "tiktoken"]
    tokenizer_path: str
    add_bos: bool
    add_eos: bool
    packing: bool
    enable_data_shuffling: bool
    data_shuffle_seed: Seed
    num_epoch: Positive


class OptimizerConfig(Section):
    opt_type: Literal["adamw"]
    gradient_clipping_threshold: Weight
    adam_b1: Decay
    adam_b2: Decay
    adam_eps: Weight
    adam_eps_root: Weight
    adam_weight_decay: Weight
    adamw_mask: Names


class ScheduleConfig(Section):
    learning_rate: Weight
    lr_schedule_type: Literal["cosine", "wsd"]
    learning_rate_schedule_steps: PositiveOrUnset
    warmup_steps_fraction: Fraction
    learning_rate_final_fraction: Fraction
    wsd_decay_steps_fraction: Fraction
    wsd_decay_style: Literal["linear", "cosine"]


class EvaluationConfig(Section):
    eval_interval: Annotated[int, Field(ge=-1)]
    eval_steps: PositiveOrUnset


class CheckpointConfig(Section):
    enable_checkpointing: bool
    checkpoint_period: Positive
    max_num_checkpoints_to_keep: Positive | None
    async_checkpointing: bool
    load_parameters_path: str
    checkpoint_storage_concurrent_gb: Positive
    checkpoint_storage_target_data_file_size_bytes: Positive


class ReportingConfig(Section):
    metrics_file: str
    enable_tensorboard: bool
    log_period: Positive
    profiler: Literal["", "xplane"]
    skip_first_n_steps_for_profiler: Count
    profiler_steps: Positive
    profile_periodically_period: PositiveOrUnset


class Config(BaseModel):
    """A resolved config. Read any key as an attribute, such as `config.steps`."""

    model_config = ConfigDict(frozen=True)

    run: RunConfig
    model: ModelConfig
    heads: AttentionConfig
    rope: RopeConfig
    moe: MoeConfig
    dispatch: DispatchConfig
    objective: ObjectiveConfig
    numerics: NumericsConfig
    kernels: KernelConfig
    tiles: TileConfig
    splash: SplashConfig
    compiling: CompilingConfig
    memory: MemoryConfig
    mesh: MeshConfig
    batch: BatchConfig
    data: DataConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    evaluation: EvaluationConfig
    checkpoints: CheckpointConfig
    reporting: ReportingConfig

    def __getattr__(self, key: str) -> Any:
        if key not in section_of_key():
            raise AttributeError(f"The config has no key {key}")
        return getattr(getattr(self, section_of_key()[key]), key)

    @property
    def moe_layer_count(self) -> int:
        if self.moe.num_experts == 1:
            return 0
        return self.model.base_num_decoder_layers - self.moe.first_num_dense_layers

    @property
    def expert_size(self) -> int:
        return self.model.base_mlp_dim if self.moe.base_moe_mlp_dim == -1 else self.moe.base_moe_mlp_dim

    def to_dict(self) -> dict[str, Any]:
        """Every key with its value, as JSON would hold them."""
        return {key: value for section in self.model_dump(mode="json").values() for key, value in section.items()}

    def to_yaml(self) -> str:
        """A file that loads to an equal config."""
        settings = {"override_model_config": True, **self.to_dict()}
        return "".join(f"{key}: {_to_flow_yaml(value)}\n" for key, value in settings.items())


def _to_flow_yaml(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_to_flow_yaml, value))}]"
    if isinstance(value, str):  # Always in quotes, so that no text reads as None.
        return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=math.inf).strip()
    return yaml.safe_dump(value).splitlines()[0]


@functools.cache
def sections() -> dict[str, type[Section]]:
    return dict(Config.__annotations__)


@functools.cache
def section_of_key() -> dict[str, str]:
    return {key: name for name, section in sections().items() for key in section.model_fields}


# The keys that decide which function the weights compute.
ARCHITECTURE_KEYS = tuple(
    key for section in (ModelConfig, AttentionConfig, RopeConfig, MoeConfig) for key in section.model_fields
)

# The keys that a compiled train step depends on.
_HOST_SECTIONS = ("run", "compiling", "data", "evaluation", "checkpoints", "reporting")
PROGRAM_KEYS = (
    "steps",
    "libtpu_flags",
    *(key for key, section in section_of_key().items() if section not in _HOST_SECTIONS),
)

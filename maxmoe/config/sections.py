"""Which keys exist, their types, and the section that each belongs to.

Defaults and meanings are in configs/base.yml alone.
"""

import math
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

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


class ModelConfig(Section):
    base_emb_dim: Positive
    base_mlp_dim: Positive
    base_num_decoder_layers: Positive
    vocab_size: Positive
    normalization_layer_epsilon: PositiveReal
    logits_via_embedding: bool
    normalize_embedding_logits: bool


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
    use_qk_norm: bool
    attention_bias: bool
    attention_out_bias: bool
    attention_sink: bool
    sliding_window_size: Count
    sliding_window_pattern: Annotated[tuple[bool, ...], Field(min_length=1)]

    def slides(self, layer: int) -> bool:
        return self.sliding_window_size > 0 and self.sliding_window_pattern[layer % len(self.sliding_window_pattern)]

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
    rope_type: Literal["default", "yarn", "llama3.1"]
    rope_max_timescale: Annotated[float, Field(gt=1)]
    rope_interleave: bool
    rope_linear_scaling_factor: PositiveReal
    max_position_embeddings: Positive
    original_max_position_embeddings: Positive
    rope_factor: Annotated[float, Field(ge=1)]
    beta_fast: PositiveReal
    beta_slow: PositiveReal
    mscale: Weight
    rope_truncate: bool
    rope_attention_scaling: bool
    rope_attention_factor: Factor
    llama3_rope_factor: PositiveReal
    llama3_low_freq_factor: PositiveReal
    llama3_high_freq_factor: PositiveReal
    llama3_original_context: Positive

    def _temperature(self, mscale: float) -> float:
        return 0.1 * mscale * math.log(self.rope_factor) + 1 if self.rope_type == "yarn" else 1.0

    @property
    def rotary_gain(self) -> float:
        """Multiplies sines and cosines."""
        if self.rope_type == "yarn" and self.rope_attention_factor > 0:
            return self.rope_attention_factor
        return self._temperature(self.rope_attention_scaling)

    @property
    def latent_score_scale(self) -> float:
        """DeepSeek applies YaRN's temperature to whole scores, since only a part of its heads is rotated."""
        is_extended = self.max_position_embeddings > self.original_max_position_embeddings
        return self._temperature(self.mscale) ** 2 if is_extended else 1.0


class MlpConfig(Section):
    mlp_bias: bool
    mlp_activations_limit: Factor
    swiglu_alpha: PositiveReal
    swiglu_up_offset: float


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
    routing_group_top_k: Positive
    router_logit_bias: bool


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
    dataset_type: Literal["builtin", "synthetic", "grain", "hf"]
    grain_train_files: str
    grain_eval_files: str
    grain_file_type: Literal["", "text", "jsonl", "parquet", "arrayrecord", "npy", "mmap"]
    hf_path: str
    hf_name: str
    hf_data_dir: str
    hf_train_files: str
    hf_eval_files: str
    train_split: str
    hf_eval_split: str
    train_data_columns: Annotated[Names, Field(min_length=1, max_length=1)]
    eval_data_columns: Annotated[Names, Field(min_length=1, max_length=1)]
    tokenize_train_data: bool
    tokenize_eval_data: bool
    use_sft: bool
    sft_train_on_completion_only: bool
    packing: bool
    enable_data_shuffling: bool
    data_shuffle_seed: Seed
    num_epoch: Positive
    grain_worker_count: Annotated[int, Field(ge=-1, le=1024)]
    data_index_directory: str


class TokenizerConfig(Section):
    tokenizer_type: Literal["byte", "huggingface", "sentencepiece", "tiktoken"]
    tokenizer_path: str
    add_bos: bool
    add_eos: bool
    chat_template: str


class OptimizerConfig(Section):
    opt_type: Literal["adamw", "muon"]
    gradient_clipping_threshold: Weight
    adam_b1: Decay
    adam_b2: Decay
    adam_eps: Weight
    adam_eps_root: Weight
    adam_weight_decay: Weight
    adamw_mask: Names
    muon_beta: Decay
    muon_weight_decay: Weight
    muon_consistent_rms: PositiveReal | None
    skip_step_on_spikes: bool
    skip_step_interval: Annotated[int, Field(ge=2, le=100_000)]
    skip_step_scaling_factor: PositiveReal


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
    stalled_step_seconds: Weight
    enable_report: bool


def _stripped(value: Any) -> Any:
    """A secret often comes with a line end, and an HTTP library would then print it in its complaint."""
    return value.strip() if isinstance(value, str) else value


class HubConfig(Section):
    hf_model_path: str
    hf_access_token: Annotated[str, BeforeValidator(_stripped), Field(pattern=r"^[!-~]*$", exclude=True, repr=False)]
    upcycle: bool
    export_path: str
    export_format: Literal["float32", "bf16", "fp8_block", "nvfp4", "mxfp4"]
    export_shard_bytes: Positive


class SamplingConfig(Section):
    prompt: str
    max_new_tokens: PositiveOrUnset
    eos_token_ids: tuple[Count, ...]
    use_chat_template: bool
    decode_sampling_strategy: Literal["greedy", "weighted", "topk", "nucleus", "composite"]
    decode_sampling_temperature: Weight
    decode_sampling_top_k: Count
    decode_sampling_nucleus_p: Annotated[Factor, Field(le=1)]
    decode_seed: Seed
    return_log_prob: bool
    sample_after_training: bool
    moe_runner: Literal["auto", "cpu", "xla", "pallas"]
    moe_quant: Literal[
        "", "bf16", "w4a16", "nvfp4", "fp8_per_tensor", "fp8_block", "mxfp8_mxfp4", "mxfp8", "w4a8", "humming"
    ]
    reshard_chunk_size: Positive
    delete_dst_buffers: bool


class LaunchConfig(Section):
    launcher: Literal["xpk", "jobset", "local"]
    dry_run: bool
    cluster: str
    project: str
    zone: str
    docker_image: str
    device_type: str
    num_slices: Positive
    num_processes: Annotated[int, Field(gt=0, le=256)]
    max_restarts: Count
    termination_grace_seconds: Positive
    volume_claim: str

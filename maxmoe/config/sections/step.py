"""The keys of the train step: its losses, kernels, memory, mesh, batch and optimizer."""

from typing import Annotated, Literal

from pydantic import Field

from maxmoe.config.parsing.conditions import WITH_EXPERTS, WITH_ROLLOUTS, WITHOUT_ROLLOUTS, Applies, needs, only, unless
from maxmoe.config.parsing.fields import (
    INT32,
    BackendName,
    Calibration,
    Count,
    Decay,
    ExpertFormat,
    Factor,
    FloatType,
    Fraction,
    HeadLayout,
    Names,
    Placement,
    Positive,
    PositiveOrUnset,
    PositiveReal,
    Real,
    Section,
    Weight,
    at_most,
)

Devices = Annotated[PositiveOrUnset, at_most(2**20)]
Tile = Annotated[PositiveOrUnset, INT32]
Block = Annotated[Positive, INT32]

CUSTOM_REMAT = only("remat_policy", "custom")
QUANTIZED = needs("quantization")
ADAM = unless("opt_type", "sgd")
MUON = only("opt_type", "muon")
WITH_MTP = needs("mtp_num_layers")
WITH_SPIKES = needs("skip_step_on_spikes")
AUTO_BACKEND = only("gmm_backend", "auto")
TOKAMAX_SPLASH = needs("use_tokamax_splash")
NEXT_TOKEN = only("use_dpo", False), WITHOUT_ROLLOUTS
WITHOUT_2D_FSDP = only("use_2d_fsdp_sharding", False)
UnfusedBlock = Annotated[Block, only("sa_use_fused_bwd_kernel", False), only("use_tokamax_splash", False)]


def _with_parallelism(kind: str) -> Applies:
    within = f"ici_{kind}_parallelism"
    across = f"dcn_{kind}_parallelism"
    return Applies(within, lambda config: (getattr(config, within), getattr(config, across)) != (1, 1))


EXPERT_PARALLEL, CONTEXT_PARALLEL, PIPELINED = map(_with_parallelism, ("expert", "context", "pipeline"))


def _with_backend(*names: str) -> Applies:
    return Applies(
        lambda config: config.kernels.backend_key, lambda config: config.kernels.accelerator_backend in names
    )


Buffers = Annotated[Positive, at_most(64), _with_backend("tokamax", "tokamax_v2")]
WeightGradientBuffers = Annotated[Positive, at_most(64), _with_backend("tokamax")]


class DispatchConfig(Section):
    """How tokens reach their experts, and which are dropped on the way."""

    applies = (WITH_EXPERTS,)

    use_ring_of_experts: Annotated[bool, EXPERT_PARALLEL, WITHOUT_2D_FSDP]
    ragged_buffer_factor: Factor
    capacity_factor: Factor
    use_random_routing: bool
    routing_replay: Annotated[bool, WITH_ROLLOUTS]
    num_moe_token_chunks: Annotated[Positive, at_most(4096)]


BALANCE_KEYS = ("routed_bias_update_rate", "load_balance_loss_weight", "load_balance_scope", "router_z_loss_weight")
INDEXER_STAGE_KEYS = ("indexer_loss_scaling_factor", "indexer_sparse_training")


class ObjectiveConfig(Section):
    """The auxiliary losses and the balancing of experts, which any objective may have."""

    routed_bias_update_rate: Annotated[Weight, WITH_EXPERTS]
    load_balance_loss_weight: Annotated[Weight, WITH_EXPERTS]
    load_balance_scope: Annotated[Literal["sequence", "global"], WITH_EXPERTS, needs("load_balance_loss_weight")]
    router_z_loss_weight: Annotated[Weight, WITH_EXPERTS]
    z_loss_multiplier: Annotated[Weight, *NEXT_TOKEN]
    mtp_loss_scaling_factor: Annotated[Weight, WITH_MTP, *NEXT_TOKEN]
    num_vocab_tiling: Positive
    indexer_loss_scaling_factor: Annotated[Weight, needs("use_indexer")]
    indexer_sparse_training: Annotated[bool, needs("use_indexer")]

    @property
    def warms_up_indexers(self) -> bool:
        """Whether any indexers are in their first stage, in which attention is dense and they alone learn."""
        return self.indexer_loss_scaling_factor > 0 and not self.indexer_sparse_training


class PredictionConfig(Section):
    """The layers of multi-token prediction. A model computes the same logits with them and without."""

    mtp_num_layers: Annotated[Count, at_most(64)]
    mtp_norm_main_hidden_state: Annotated[bool, WITH_MTP]


class NumericsConfig(Section):
    """The number formats of activations, weights, gradients and moments."""

    dtype: FloatType
    weight_dtype: FloatType
    grad_dtype: FloatType
    mu_dtype: Annotated[Literal["", "bfloat16", "float32"], ADAM]
    quantization: Literal["", "fp8_full", "fp8", "fp8_block", "int8"]
    weight_quantization_calibration_method: Annotated[Calibration, QUANTIZED]
    act_quantization_calibration_method: Annotated[Calibration, QUANTIZED]
    bwd_quantization_calibration_method: Annotated[Calibration, QUANTIZED]
    qat_format: ExpertFormat


class KernelConfig(Section):
    """The choice of the kernels for grouped matmuls, attention and the embedding."""

    kernel_check: bool
    gmm_backend: BackendName
    megablox: Annotated[bool, AUTO_BACKEND]
    use_tokamax_gmm: Annotated[bool, AUTO_BACKEND]
    use_gmm_v2: Annotated[bool, AUTO_BACKEND]
    use_gmm_v2_tiling_fn: Annotated[bool, _with_backend("tokamax_v2")]
    fuse_experts: Annotated[bool, WITH_EXPERTS]
    attention: Literal["autoselected", "dot_product", "flash"]
    use_iota_embed: bool

    @property
    def accelerator_backend(self) -> str:
        """This is `gmm_backend`, or under "auto" what MaxText's three booleans choose for a TPU."""
        if self.gmm_backend != "auto":
            return self.gmm_backend
        if self.use_tokamax_gmm:
            return "tokamax_v2" if self.use_gmm_v2 else "tokamax"
        return "megablox" if self.megablox else "xla"

    @property
    def backend_key(self) -> str:
        """The key that decided `accelerator_backend`."""
        if self.gmm_backend != "auto":
            return "gmm_backend"
        return "use_gmm_v2" if self.use_gmm_v2 else "use_tokamax_gmm" if self.megablox else "megablox"

    @property
    def has_heuristic_tiles(self) -> bool:
        return self.use_gmm_v2_tiling_fn and self.accelerator_backend == "tokamax_v2"


class TileConfig(Section):
    """The tiles and buffers of a TPU's grouped matmuls."""

    applies = (
        _with_backend("megablox", "tokamax", "tokamax_v2"),
        Applies("use_gmm_v2_tiling_fn", lambda config: not config.kernels.has_heuristic_tiles),
    )

    wi_tile_fwd_batch_seq: Tile
    wi_tile_fwd_embed_dim: Tile
    wi_tile_fwd_mlp_dim: Tile
    wi_tile_dlhs_batch_seq: Tile
    wi_tile_dlhs_embed_dim: Tile
    wi_tile_dlhs_mlp_dim: Tile
    wi_tile_drhs_batch_seq: Tile
    wi_tile_drhs_embed_dim: Tile
    wi_tile_drhs_mlp_dim: Tile
    wo_tile_fwd_batch_seq: Tile
    wo_tile_fwd_embed_dim: Tile
    wo_tile_fwd_mlp_dim: Tile
    wo_tile_dlhs_batch_seq: Tile
    wo_tile_dlhs_embed_dim: Tile
    wo_tile_dlhs_mlp_dim: Tile
    wo_tile_drhs_batch_seq: Tile
    wo_tile_drhs_embed_dim: Tile
    wo_tile_drhs_mlp_dim: Tile
    wi_tile_fwd_buffer_count: Buffers
    wi_tile_dlhs_buffer_count: Buffers
    wi_tile_drhs_buffer_count: WeightGradientBuffers
    wo_tile_fwd_buffer_count: Buffers
    wo_tile_dlhs_buffer_count: Buffers
    wo_tile_drhs_buffer_count: WeightGradientBuffers


class SplashConfig(Section):
    """The blocks and layouts of splash attention, on a TPU."""

    applies = (unless("attention", "dot_product"),)

    use_tokamax_splash: bool
    sa_block_q: Block
    sa_block_kv: Block
    sa_block_kv_compute: Block
    sa_block_q_dkv: Block
    sa_block_kv_dkv: Block
    sa_block_kv_dkv_compute: Block
    sa_block_q_dq: UnfusedBlock
    sa_block_kv_dq: UnfusedBlock
    sa_use_fused_bwd_kernel: bool
    sa_q_layout: HeadLayout
    sa_k_layout: HeadLayout
    sa_v_layout: HeadLayout
    use_max_logit_estimate: Annotated[Real, TOKAMAX_SPLASH]
    cost_estimate_flops_fwd: Annotated[PositiveOrUnset, TOKAMAX_SPLASH]
    cost_estimate_flops_bwd: Annotated[PositiveOrUnset, TOKAMAX_SPLASH]


class MemoryConfig(Section):
    """What the backward pass keeps, offloads to the host or computes again."""

    scan_layers: bool
    remat_policy: Literal["none", "minimal", "full", "custom"]
    optimizer_memory_host_offload: Annotated[bool, ADAM]
    decoder_layer_input: Annotated[Literal["device", "offload"], CUSTOM_REMAT]
    query_wa_proj: Annotated[Placement, CUSTOM_REMAT]
    kv_wa_proj: Annotated[Placement, CUSTOM_REMAT]
    query_proj: Annotated[Placement, CUSTOM_REMAT]
    key_proj: Annotated[Placement, CUSTOM_REMAT]
    value_proj: Annotated[Placement, CUSTOM_REMAT]
    context: Annotated[Placement, CUSTOM_REMAT]
    out_proj: Annotated[Placement, CUSTOM_REMAT]
    mlpwi_0: Annotated[Placement, CUSTOM_REMAT]
    mlpwi_1: Annotated[Placement, CUSTOM_REMAT]
    moe_mlpwi_0: Annotated[Placement, CUSTOM_REMAT]
    moe_mlpwi_1: Annotated[Placement, CUSTOM_REMAT]

    @property
    def placements(self) -> dict[str, str]:
        """Says of each named tensor whether it stays on the "device", goes to "offload", or is "remat"."""
        if self.remat_policy == "custom":
            return {name: getattr(self, name) for name in (LAYER_INPUT, *REMAT_TENSORS)}
        kept = {"none": REMAT_TENSORS, "minimal": set(REMAT_TENSORS) - {"context"}, "full": ()}[self.remat_policy]
        return {LAYER_INPUT: "device"} | {name: "device" if name in kept else "remat" for name in REMAT_TENSORS}


LAYER_INPUT = "decoder_layer_input"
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
    """Gives the key that holds the size of a mesh axis on "ici" or "dcn"."""
    return f"{network}_{MESH_AXES[axis]}_parallelism"


class MeshConfig(Section):
    """The mesh of devices, and the rules by which it splits each array."""

    mesh_axes: Names
    data_sharding: tuple[Names, ...]
    override_logical_axis_rules: bool
    logical_axis_rules: tuple[tuple[str, Names], ...]
    ici_data_parallelism: Devices
    ici_fsdp_parallelism: Devices
    ici_fsdp_transpose_parallelism: Devices
    ici_context_parallelism: Devices
    ici_tensor_parallelism: Devices
    ici_expert_parallelism: Devices
    ici_pipeline_parallelism: Devices
    dcn_data_parallelism: Devices
    dcn_fsdp_parallelism: Devices
    dcn_fsdp_transpose_parallelism: Devices
    dcn_context_parallelism: Devices
    dcn_tensor_parallelism: Devices
    dcn_expert_parallelism: Devices
    dcn_pipeline_parallelism: Devices
    allow_split_physical_axes: bool
    shard_exp_on_fsdp: Annotated[bool, WITH_EXPERTS, WITHOUT_2D_FSDP]
    use_2d_fsdp_sharding: Annotated[bool, WITH_EXPERTS]
    moe_fsdp_use_two_stage_all_gather: Annotated[bool, WITH_EXPERTS]
    use_batch_split_schedule: Annotated[bool, WITH_EXPERTS]
    batch_split_factor: Annotated[Positive, at_most(64), needs("use_batch_split_schedule")]
    context_parallel_load_balance: Annotated[bool, CONTEXT_PARALLEL]
    context_parallel_strategy: Annotated[Literal["all_gather", "ring"], CONTEXT_PARALLEL]

    def sizes(self, network: str) -> dict[str, int]:
        """Gives the size asked of each axis on "ici" or "dcn", with -1 still in place."""
        return {axis: getattr(self, size_key(network, axis)) for axis in MESH_AXES}


class PipelineConfig(Section):
    """How layers and micro-batches are shared out among the stages of a pipeline."""

    applies = (PIPELINED,)

    num_pipeline_microbatches: Annotated[PositiveOrUnset, at_most(2**16)]
    num_pipeline_repeats: Annotated[PositiveOrUnset, at_most(1024)]
    num_layers_per_pipeline_stage: Annotated[PositiveOrUnset, at_most(1024)]
    pipeline_parallel_layers: Annotated[PositiveOrUnset, at_most(2**16)]
    pipeline_fsdp_ag_once: bool


class BatchConfig(Section):
    """The number and length of a step's rows."""

    per_device_batch_size: Annotated[PositiveReal, at_most(2**20)]
    gradient_accumulation_steps: Annotated[Positive, at_most(2**20)]
    max_target_length: Annotated[Positive, at_most(2**24)]


class TrainableConfig(Section):
    """The optimizer's two keys that a model is built for: which weights train, and whether QK-Clip needs logits."""

    trainable_parameters_mask: Names
    use_qk_clip: bool


class OptimizerConfig(TrainableConfig):
    """The keys that turn a step's gradients into an update."""

    opt_type: Literal["adamw", "muon", "sgd"]
    gradient_clipping_threshold: Weight
    adam_b1: Annotated[Decay, ADAM]
    adam_b2: Annotated[Decay, ADAM]
    adam_eps: Annotated[Weight, ADAM]
    adam_eps_root: Annotated[Weight, ADAM]
    adam_weight_decay: Annotated[Weight, ADAM]
    adamw_mask: Annotated[Names, ADAM]
    muon_beta: Annotated[Decay, MUON]
    muon_weight_decay: Annotated[Weight, MUON]
    muon_consistent_rms: Annotated[PositiveReal | None, MUON]
    qk_clip_threshold: Annotated[PositiveReal, needs("use_qk_clip")]
    skip_step_on_spikes: bool
    skip_step_interval: Annotated[int, Field(ge=2), at_most(100_000), WITH_SPIKES]
    skip_step_scaling_factor: Annotated[PositiveReal, WITH_SPIKES]


class ScheduleConfig(Section):
    """The learning rate, and its course over the run."""

    learning_rate: Weight
    lr_schedule_type: Literal["cosine", "wsd"]
    learning_rate_schedule_steps: Annotated[PositiveOrUnset, INT32]
    warmup_steps_fraction: Fraction
    learning_rate_final_fraction: Fraction
    wsd_decay_steps_fraction: Annotated[Fraction, only("lr_schedule_type", "wsd")]
    wsd_decay_style: Annotated[Literal["linear", "cosine"], only("lr_schedule_type", "wsd")]

"""The keys that decide which function the weights compute."""

import math
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field

from maxmoe.config.parsing.conditions import WITH_EXPERTS, Applies, needs, only, unless, with_mixer
from maxmoe.config.parsing.fields import (
    INT32,
    Count,
    Factor,
    MixerName,
    Positive,
    PositiveOrUnset,
    PositiveReal,
    Real,
    Section,
    Weight,
    at_most,
)

Width = Annotated[Positive, at_most(2**20)]
Heads = Annotated[Positive, at_most(2**16)]
MOST_LAYERS = at_most(10_000)
MOST_EXPERTS = at_most(2**20)

GROUPED_QUERY = with_mixer("global")
LATENT = with_mixer("mla")
DELTA_NET = with_mixer("gated_delta_net")
MAMBA = with_mixer("mamba2")
KIMI_DELTA = with_mixer("kda")
COMPRESSED = with_mixer("compressed")
LATENT_OR_COMPRESSED = with_mixer("mla", "compressed")
WITH_HEAD_DIM = with_mixer("global", "compressed")
INDEXED = needs("use_indexer")
WITH_OWN_INDEXER = with_mixer("global", "mla")
WITH_NGRAMS = needs("use_ple_layer")
ROTATES = unless("rope_type", "nope")
SWIGLU = only("mlp_activations", ("silu", "linear"))
YARN = only("rope_type", "yarn")
LLAMA3 = only("rope_type", "llama3.1")
# Latent attention has as many key heads as query heads, so a config that says so is not corrected.
# Nor is one that gives compressed attention its one.
HAS_KV_HEADS = Applies(
    "attention_type",
    lambda config: (
        GROUPED_QUERY.holds(config)
        or config.base_num_kv_heads == (1 if COMPRESSED.holds(config) else config.base_num_query_heads)
    ),
)
HAS_GROUPS = Applies(
    "n_routing_groups", lambda config: config.n_routing_groups != -1 or config.topk_routing_group == -1
)

_ACTIVATIONS = (("silu", "linear"), ("gelu", "linear"), ("relu2",))


def _known_activations(names: tuple[str, ...]) -> tuple[str, ...]:
    if names not in _ACTIVATIONS:
        raise ValueError("expected " + " or ".join(f"[{','.join(known)}]" for known in _ACTIVATIONS))
    return names


def _above_one_or_unset(base: float) -> float:
    if 0 < base <= 1:
        raise ValueError("expected a number above 1, or -1")
    return base


def _full_or_shared(pattern: str) -> str:
    if not pattern.startswith("F") or set(pattern) - set("FS"):
        raise ValueError("expected the letters F and S, with F first")
    return pattern


class ModelConfig(Section):
    """The sizes of the model, its residual path and its embeddings, and the scales of those and of its logits."""

    base_emb_dim: Width
    base_mlp_dim: Annotated[Positive, at_most(2**22)]
    base_num_decoder_layers: Annotated[Positive, MOST_LAYERS]
    vocab_size: Annotated[Positive, at_most(2**26)]
    normalization_layer_epsilon: PositiveReal
    logits_via_embedding: bool
    normalize_embedding_logits: Annotated[bool, needs("logits_via_embedding")]
    embedding_multiplier: PositiveReal
    residual_multiplier: PositiveReal
    logits_scaling: PositiveReal
    final_logits_soft_cap: Weight
    zero_centered_norms: bool
    use_post_attn_norm: bool
    use_post_ffw_norm: bool
    use_layer_scale: bool
    mhc_expansion_rate: Annotated[Positive, at_most(16)]
    sinkhorn_iterations: Annotated[Positive, at_most(1000), unless("mhc_expansion_rate", 1)]
    mhc_epsilon: Annotated[Weight, unless("mhc_expansion_rate", 1)]
    hc_count: Annotated[Positive, at_most(16)]
    hc_lowrank: Annotated[Width, unless("hc_count", 1)]
    use_ple_layer: bool
    ple_layer_id: Annotated[tuple[Annotated[Count, MOST_LAYERS], ...], Field(min_length=1), WITH_NGRAMS]
    ple_embed_dim: Annotated[PositiveOrUnset, at_most(2**20), WITH_NGRAMS]
    ple_conv_kernel_size: Annotated[Positive, at_most(64), WITH_NGRAMS]
    ple_seed: Annotated[Count, WITH_NGRAMS]
    ple_eos_token_id: Annotated[Count, INT32, WITH_NGRAMS]
    ngram_size: Annotated[Positive, Field(ge=2), at_most(16), WITH_NGRAMS]
    heads_per_ngram: Annotated[Positive, at_most(256), WITH_NGRAMS]
    ngram_vocab_size_base: Annotated[Positive, at_most(2**27), WITH_NGRAMS]
    make_ngram_vocab_size_divisible_by: Annotated[Width, WITH_NGRAMS]

    @property
    def logit_scale(self) -> float:
        """Multiplies the logits."""
        is_normalized = self.logits_via_embedding and self.normalize_embedding_logits
        return (self.base_emb_dim**-0.5 if is_normalized else 1.0) / self.logits_scaling


class AttentionConfig(Section):
    """The kind of mixer that each layer has, and the sizes and options of each kind."""

    attention_type: MixerName
    mixer_pattern: tuple[MixerName, ...]
    mlp_after_mixer: bool
    base_num_query_heads: Heads
    base_num_kv_heads: Annotated[Heads, HAS_KV_HEADS]
    head_dim: Annotated[Positive, at_most(2**13), WITH_HEAD_DIM]
    global_head_dim: Annotated[Count, at_most(2**13), GROUPED_QUERY]
    global_num_kv_heads: Annotated[Count, at_most(2**16), GROUPED_QUERY]
    share_kv_projections: Annotated[bool, GROUPED_QUERY]
    use_value_norm: Annotated[bool, GROUPED_QUERY]
    q_lora_rank: Annotated[Count, at_most(2**20), LATENT_OR_COMPRESSED]
    kv_lora_rank: Annotated[Width, LATENT]
    qk_nope_head_dim: Annotated[Positive, at_most(2**13), LATENT]
    qk_rope_head_dim: Annotated[Positive, at_most(2**13), LATENT_OR_COMPRESSED]
    v_head_dim: Annotated[Positive, at_most(2**13), LATENT]
    attn_logits_soft_cap: Weight
    use_qk_norm: Annotated[bool, GROUPED_QUERY]
    qk_norm_across_heads: Annotated[bool, GROUPED_QUERY, needs("use_qk_norm")]
    clip_qkv: Annotated[Factor, GROUPED_QUERY]
    attention_multiplier: Annotated[Factor, GROUPED_QUERY]
    partial_rotary_factor: Annotated[PositiveReal, Field(le=1), GROUPED_QUERY]
    gated_attention: bool
    attention_bias: bool
    attention_out_bias: Annotated[bool, needs("attention_bias")]
    attention_sink: bool
    sliding_window_size: Annotated[Count, INT32]
    sliding_window_pattern: Annotated[tuple[bool, ...], Field(min_length=1), needs("sliding_window_size")]
    use_indexer: Annotated[bool, with_mixer("global", "mla", "compressed")]
    indexer_n_heads: Annotated[Heads, INDEXED]
    indexer_head_dim: Annotated[Positive, at_most(2**13), INDEXED]
    indexer_topk: Annotated[Positive, at_most(2**20), INDEXED]
    indexer_rope_interleave: Annotated[bool, INDEXED, WITH_OWN_INDEXER, ROTATES]
    index_select_block_size: Annotated[Count, at_most(2**12), INDEXED, WITH_OWN_INDEXER]
    use_index_share: Annotated[bool, INDEXED, WITH_OWN_INDEXER]
    index_share_pattern: Annotated[str, AfterValidator(_full_or_shared), INDEXED, needs("use_index_share")]
    compress_ratios: Annotated[tuple[Annotated[Count, at_most(2**12)], ...], COMPRESSED]
    sparse_compress_ratio: Annotated[Positive, at_most(2**12), COMPRESSED]
    o_groups: Annotated[Count, at_most(2**16), COMPRESSED]
    o_lora_rank: Annotated[Count, at_most(2**20), COMPRESSED]
    gdn_num_key_heads: Annotated[Heads, DELTA_NET]
    gdn_num_value_heads: Annotated[Heads, DELTA_NET]
    gdn_key_head_dim: Annotated[Positive, at_most(2**13), DELTA_NET]
    gdn_value_head_dim: Annotated[Positive, at_most(2**13), DELTA_NET]
    gdn_conv_kernel_dim: Annotated[Positive, at_most(64), DELTA_NET]
    gdn_output_gate_activation: Annotated[Literal["silu", "sigmoid"], DELTA_NET]
    kda_num_heads: Annotated[Heads, KIMI_DELTA]
    kda_head_dim: Annotated[Positive, at_most(2**13), KIMI_DELTA]
    kda_conv_kernel_dim: Annotated[Positive, at_most(64), KIMI_DELTA]
    mamba_num_heads: Annotated[Heads, MAMBA]
    mamba_num_groups: Annotated[Heads, MAMBA]
    mamba_head_dim: Annotated[Positive, at_most(2**13), MAMBA]
    mamba_state_dim: Annotated[Positive, at_most(2**13), MAMBA]
    mamba_conv_kernel_dim: Annotated[Positive, at_most(64), MAMBA]
    mamba_conv_bias: Annotated[bool, MAMBA]

    def of_global_layers(self) -> Self:
        """Gives the keys as a layer without the window sees them."""
        sizes = {"head_dim": self.global_head_dim, "base_num_kv_heads": self.global_num_kv_heads}
        return self.model_copy(update={key: size for key, size in sizes.items() if size})

    @property
    def score_scale(self) -> float:
        """Multiplies the scores of grouped-query attention."""
        return self.head_dim**-0.5 if self.attention_multiplier == -1 else self.attention_multiplier

    @property
    def mixers(self) -> tuple[str, ...]:
        """The kinds of mixer that the layers take in turn."""
        return self.mixer_pattern or (self.attention_type,)

    def slides(self, layer: int) -> bool:
        return self.sliding_window_size > 0 and self.sliding_window_pattern[layer % len(self.sliding_window_pattern)]

    @property
    def rotary_size(self) -> int:
        """RoPE rotates this many of each head's elements in grouped-query attention."""
        return int(self.head_dim * self.partial_rotary_factor)


class RopeConfig(Section):
    """The rotary position embedding (RoPE), and how it is stretched for long contexts."""

    rope_type: Literal["default", "yarn", "llama3.1", "nope"]
    rope_max_timescale: Annotated[PositiveReal, Field(gt=1), ROTATES]
    global_rope_max_timescale: Annotated[Factor, AfterValidator(_above_one_or_unset), ROTATES]
    global_rope_proportion: Annotated[PositiveReal, Field(le=1), ROTATES]
    compressed_rope_max_timescale: Annotated[PositiveReal, Field(gt=1), ROTATES, COMPRESSED]
    rope_interleave: Annotated[bool, ROTATES]
    rope_linear_scaling_factor: Annotated[PositiveReal, only("rope_type", "default")]
    max_position_embeddings: Positive
    original_max_position_embeddings: Annotated[Positive, YARN]
    rope_factor: Annotated[Weight, Field(ge=1), YARN]
    beta_fast: Annotated[PositiveReal, YARN]
    beta_slow: Annotated[PositiveReal, YARN]
    mscale: Annotated[Weight, LATENT, YARN]
    rope_truncate: Annotated[bool, YARN]
    rope_attention_scaling: Annotated[bool, YARN]
    rope_attention_factor: Annotated[Factor, YARN]
    llama3_rope_factor: Annotated[PositiveReal, LLAMA3]
    llama3_low_freq_factor: Annotated[PositiveReal, LLAMA3]
    llama3_high_freq_factor: Annotated[PositiveReal, LLAMA3]
    llama3_original_context: Annotated[Positive, LLAMA3]

    def of_layer(self, slides: bool) -> Self:
        """Gives the keys as a layer with the window, or one without, sees them."""
        if slides:
            return self.model_copy(update={"global_rope_proportion": 1.0})
        has_own_base = self.global_rope_max_timescale != -1
        return self.model_copy(update={"rope_max_timescale": self.global_rope_max_timescale} if has_own_base else {})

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
    """The biases and the activation function of dense MLPs and experts alike."""

    mlp_bias: bool
    mlp_activations: Annotated[tuple[str, ...], AfterValidator(_known_activations)]
    mlp_activations_limit: Annotated[Factor, SWIGLU]
    swiglu_alpha: Annotated[PositiveReal, SWIGLU]
    swiglu_up_offset: Annotated[Real, SWIGLU]

    @property
    def is_gated(self) -> bool:
        return len(self.mlp_activations) == 2

    @property
    def projections(self) -> tuple[str, ...]:
        """Names the matrices whose results the activation takes."""
        return ("gate", "up") if self.is_gated else ("up",)


class MoeConfig(Section):
    """The routed and shared experts, the layers that have them, and how a router chooses among them."""

    applies = (WITH_EXPERTS,)

    num_experts: Annotated[Positive, MOST_EXPERTS]
    num_experts_per_tok: Annotated[Positive, MOST_EXPERTS]
    base_moe_mlp_dim: Annotated[PositiveOrUnset, at_most(2**22)]
    moe_expert_input_dim: Annotated[PositiveOrUnset, at_most(2**20)]
    separate_expert_norms: bool
    shared_experts: Annotated[Count, at_most(1024)]
    shared_expert_mlp_dim: Annotated[PositiveOrUnset, at_most(2**22), needs("shared_experts")]
    gated_shared_expert: Annotated[bool, needs("shared_experts")]
    first_num_dense_layers: Annotated[Count, MOST_LAYERS]
    mlp_only_layers: tuple[Annotated[Count, MOST_LAYERS], ...]
    first_num_hash_layers: Annotated[Count, MOST_LAYERS]
    routed_score_func: Annotated[
        Literal["softmax", "sigmoid", "sqrtsoftplus", ""], AfterValidator(lambda name: name or "softmax")
    ]
    norm_topk_prob: bool
    routed_scaling_factor: PositiveReal
    routed_expert_scale: bool
    routed_bias: bool
    n_routing_groups: Annotated[PositiveOrUnset, MOST_EXPERTS]
    topk_routing_group: Annotated[PositiveOrUnset, MOST_EXPERTS, HAS_GROUPS]
    routing_group_top_k: Annotated[Positive, MOST_EXPERTS, unless("n_routing_groups", -1)]
    router_logit_bias: bool

    def has_experts(self, layer: int) -> bool:
        return self.num_experts > 1 and layer >= self.first_num_dense_layers and layer not in self.mlp_only_layers

    def expert_size(self, dense_size: int) -> int:
        return dense_size if self.base_moe_mlp_dim == -1 else self.base_moe_mlp_dim

    def expert_width(self, model_width: int) -> int:
        """Gives the width of an expert's input and of its output."""
        return model_width if self.moe_expert_input_dim == -1 else self.moe_expert_input_dim

    def shared_size(self, expert_size: int) -> int:
        """Gives the width of the one MLP that the shared experts amount to."""
        return self.shared_experts * (expert_size if self.shared_expert_mlp_dim == -1 else self.shared_expert_mlp_dim)

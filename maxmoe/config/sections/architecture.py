"""The keys that decide which function the weights compute."""

import math
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from maxmoe.config.fields import (
    Count,
    Factor,
    Positive,
    PositiveOrUnset,
    PositiveReal,
    Section,
    Weight,
)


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

"""transformers' model families: which of their config.json settings is which of our keys."""

from typing import Any, NamedTuple

REQUIRED: Any = object()


class Family(NamedTuple):
    architecture: str
    # For each of their settings, our key and transformers' default.
    settings: dict[str, tuple[str, Any]]
    fixed: dict[str, Any] = {}  # Our keys that their code does not let vary.  # noqa: RUF012
    rope_theta: float = 10_000.0
    windows: str = ""  # Which layers slide: "all", "switched" by use_sliding_window, "upper" ones, or "alternate".
    window: int | None = 4096  # Where config.json does not say.


_COMMON: dict[str, tuple[str, Any]] = {
    "vocab_size": ("vocab_size", REQUIRED),
    "hidden_size": ("base_emb_dim", REQUIRED),
    "intermediate_size": ("base_mlp_dim", REQUIRED),
    "num_hidden_layers": ("base_num_decoder_layers", REQUIRED),
    "num_attention_heads": ("base_num_query_heads", REQUIRED),
    "rms_norm_eps": ("normalization_layer_epsilon", 1e-6),
    "tie_word_embeddings": ("logits_via_embedding", False),
    "max_position_embeddings": ("max_position_embeddings", 4096),
}
_BIAS = {"attention_bias": ("attention_bias", False)}
_MIXTRAL = {
    "rms_norm_eps": ("normalization_layer_epsilon", 1e-5),
    "num_local_experts": ("num_experts", 8),
    "num_experts_per_tok": ("num_experts_per_tok", 2),
}


def _grouped(kv_heads: int | None, head_dim: int | None = None) -> dict[str, tuple[str, Any]]:
    return _COMMON | {"num_key_value_heads": ("base_num_kv_heads", kv_heads), "head_dim": ("head_dim", head_dim)}


_DEEPSEEK = (_COMMON | _BIAS) | {
    "q_lora_rank": ("q_lora_rank", 1536),
    "kv_lora_rank": ("kv_lora_rank", 512),
    "qk_nope_head_dim": ("qk_nope_head_dim", 128),
    "qk_rope_head_dim": ("qk_rope_head_dim", 64),
    "v_head_dim": ("v_head_dim", 128),
    "n_routed_experts": ("num_experts", REQUIRED),
    "num_experts_per_tok": ("num_experts_per_tok", REQUIRED),
    "moe_intermediate_size": ("base_moe_mlp_dim", REQUIRED),
}

# Export takes the first that can express a model.
FAMILIES = {
    "llama": Family("LlamaForCausalLM", _grouped(None) | _BIAS | {"mlp_bias": ("mlp_bias", False)}),
    "mistral": Family("MistralForCausalLM", _grouped(8), windows="all"),
    "qwen2": Family(
        "Qwen2ForCausalLM", _grouped(32), {"attention_bias": True, "attention_out_bias": False}, windows="upper"
    ),
    "qwen3": Family("Qwen3ForCausalLM", _grouped(32, 128) | _BIAS, {"use_qk_norm": True}, windows="upper"),
    "mixtral": Family("MixtralForCausalLM", _grouped(8) | _MIXTRAL, {"norm_topk_prob": True}, 1e6, "all", None),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        (_grouped(4) | _BIAS)
        | {
            "num_experts": ("num_experts", 128),
            "num_experts_per_tok": ("num_experts_per_tok", 8),
            "moe_intermediate_size": ("base_moe_mlp_dim", 768),
            "norm_topk_prob": ("norm_topk_prob", False),
        },
        {"use_qk_norm": True},
        windows="switched",
    ),
    "gpt_oss": Family(
        "GptOssForCausalLM",
        (_grouped(8, 64) | _MIXTRAL)
        | {
            "num_local_experts": ("num_experts", 128),
            "num_experts_per_tok": ("num_experts_per_tok", 4),
            "attention_bias": ("attention_bias", True),
            "swiglu_alpha": ("swiglu_alpha", 1.702),
            "swiglu_limit": ("mlp_activations_limit", 7.0),
        },
        # A softmax over the chosen logits is the normalized softmax over all.
        dict.fromkeys(["attention_sink", "mlp_bias", "router_logit_bias", "norm_topk_prob"], True)
        | {"swiglu_up_offset": 1.0},
        150_000.0,
        windows="alternate",
        window=128,
    ),
    "deepseek_v3": Family(
        "DeepseekV3ForCausalLM",
        _DEEPSEEK
        | {
            "first_k_dense_replace": ("first_num_dense_layers", 3),
            "n_shared_experts": ("shared_experts", 1),
            "routed_scaling_factor": ("routed_scaling_factor", 2.5),
            "n_group": ("n_routing_groups", 8),
            "topk_group": ("topk_routing_group", 4),
            "norm_topk_prob": ("norm_topk_prob", True),
            "rope_interleave": ("rope_interleave", True),
        },
        {"attention_type": "mla", "routed_score_func": "sigmoid", "routed_bias": True},
    ),
    "deepseek_v2": Family(
        "DeepseekV2ForCausalLM",
        _DEEPSEEK
        | {
            "first_k_dense_replace": ("first_num_dense_layers", 0),
            "n_shared_experts": ("shared_experts", 2),
            "routed_scaling_factor": ("routed_scaling_factor", 1.0),
            "n_group": ("n_routing_groups", None),
            "topk_group": ("topk_routing_group", None),
        },
        {"attention_type": "mla", "rope_interleave": True, "routing_group_top_k": 1},
    ),
}
OTHER_MODEL_TYPES = {"kimi_k2": "deepseek_v3"}
# Each group is one setting, which transformers has spelt in several ways.
SPELLINGS = (
    ("num_local_experts", "num_experts", "n_routed_experts"),
    ("num_experts_per_tok", "experts_per_token"),
    ("num_nextn_predict_layers", "num_mtp_layers"),
)

"""The family of `model_type=glm4_moe`."""

from collections.abc import Iterator

from maxmoe.config.groups.model import Architecture
from maxmoe.hf.families.deepseek import WithSharedExperts
from maxmoe.hf.families.deepseek_v3 import WithPredictionLayers
from maxmoe.hf.families.settings import ATTENTION_BIAS, Key, grouped_query

EXPERT_SETTINGS = {
    "rms_norm_eps": Key("normalization_layer_epsilon", 1e-5),
    "first_k_dense_replace": Key("first_num_dense_layers", 1, if_null=0),
    "n_shared_experts": Key("shared_experts", 1, if_null=0),
    "n_group": Key("n_routing_groups", 1, if_null=-1),
    "topk_group": Key("topk_routing_group", 1, if_null=-1),
    "norm_topk_prob": Key("norm_topk_prob", True, if_null=False),
}


class Glm4Moe(WithPredictionLayers, WithSharedExperts):
    """GLM-4.5 and its successors: DeepSeek-V3's experts and prediction layer, under grouped-query attention."""

    model_type = "glm4_moe"
    architecture = "Glm4MoeForCausalLM"
    settings = {
        **grouped_query(kv_heads=8),
        **ATTENTION_BIAS,
        **EXPERT_SETTINGS,
        "max_position_embeddings": Key("max_position_embeddings", 131072),
        "use_qk_norm": Key("use_qk_norm", False, if_null=False),
        "n_routed_experts": Key("num_experts", 128),
        "num_experts_per_tok": Key("num_experts_per_tok", 8),
        "moe_intermediate_size": Key("base_moe_mlp_dim", 1408),
        "routed_scaling_factor": Key("routed_scaling_factor", 1.0),
    }
    fixed = {"attention_out_bias": False, "routed_score_func": "sigmoid", "routed_bias": True}
    allowed = {**WithSharedExperts.allowed, "scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)}
    rotary_share = 0.5

    def as_exported(self, config: Architecture) -> Architecture:
        """Unties the head, since vLLM's GLM never ties it."""
        return config.with_values(logits_via_embedding=False)

    def vllm_differences(self, config: Architecture) -> Iterator[str]:
        return self.empty_shared_expert_in_vllm(config)

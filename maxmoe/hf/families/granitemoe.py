"""The family of `model_type=granitemoe`."""

from collections.abc import Iterator

from maxmoe.config.groups.model import Architecture
from maxmoe.hf.families.family import Family
from maxmoe.hf.families.names import FusedExperts
from maxmoe.hf.families.settings import ATTENTION_BIAS, Key, Settings, grouped_query


class GraniteMoe(Family):
    """IBM's Granite MoE: Mixtral with four multipliers, as in maximal update parametrization."""

    model_type = "granitemoe"
    architecture = "GraniteMoeForCausalLM"
    settings = {
        **grouped_query(),
        **ATTENTION_BIAS,
        "max_position_embeddings": Key("max_position_embeddings", 2048),
        "num_local_experts": Key("num_experts", 8),
        "num_experts_per_tok": Key("num_experts_per_tok", 2),
        "embedding_multiplier": Key("embedding_multiplier", 1.0),
        "residual_multiplier": Key("residual_multiplier", 1.0),
        "attention_multiplier": Key("attention_multiplier", 1.0),
        "logits_scaling": Key("logits_scaling", 1.0),
    }
    fixed = {"norm_topk_prob": True}  # Its softmax over the chosen logits is the normalized softmax over all.
    has_only_experts = True
    experts = FusedExperts(
        router="block_sparse_moe.router.layer",
        gate_up="block_sparse_moe.input_linear.weight",
        down="block_sparse_moe.output_linear.weight",
    )
    experts_in_memory = FusedExperts(
        router="block_sparse_moe.router",
        gate_up="block_sparse_moe.experts.gate_up_proj",
        down="block_sparse_moe.experts.down_proj",
    )
    packed_formats = ()

    def write(self, config: Architecture) -> Settings:
        return super().write(config) | {"attention_multiplier": config.heads.score_scale}

    def vllm_differences(self, config: Architecture) -> Iterator[str]:
        heads = config.heads
        if heads.attention_bias:
            yield "has no place for attention_bias=true"
        if heads.head_dim * heads.base_num_query_heads != config.model.base_emb_dim:
            yield "takes head_dim to be base_emb_dim / base_num_query_heads"

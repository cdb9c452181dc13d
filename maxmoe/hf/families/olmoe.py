"""The family of `model_type=olmoe`."""

from collections.abc import Iterator

from maxmoe.config.groups.model import Architecture
from maxmoe.hf.families.family import Family
from maxmoe.hf.families.settings import ATTENTION_BIAS, Key, Settings, grouped_query


class Olmoe(Family):
    """Ai2's OLMoE: queries and keys are normed across heads, and may be clipped."""

    model_type = "olmoe"
    architecture = "OlmoeForCausalLM"
    settings = {
        **grouped_query(),
        **ATTENTION_BIAS,
        "rms_norm_eps": Key("normalization_layer_epsilon", 1e-5),
        "clip_qkv": Key("clip_qkv", None, if_null=-1),
        "num_experts": Key("num_experts", 64),
        "num_experts_per_tok": Key("num_experts_per_tok", 8),
        "norm_topk_prob": Key("norm_topk_prob", False, if_null=False),
    }
    fixed = {"use_qk_norm": True, "qk_norm_across_heads": True}
    has_only_experts = True

    def write(self, config: Architecture) -> Settings:
        clip = None if config.heads.clip_qkv == -1 else config.heads.clip_qkv
        return super().write(config) | {"clip_qkv": clip}

    def obstacles(self, config: Architecture) -> Iterator[str]:
        yield from super().obstacles(config)
        if config.heads.head_dim * config.heads.base_num_query_heads != config.model.base_emb_dim:
            yield "heads that are not together as wide as base_emb_dim"  # transformers sizes its norms by that.

"""The family of `model_type=mixtral`."""

from maxmoe.config.groups.model import Architecture
from maxmoe.hf.families import windows
from maxmoe.hf.families.family import Family
from maxmoe.hf.families.names import SeparateExperts
from maxmoe.hf.families.settings import Key, Settings, grouped_query


class Mixtral(Family):
    """Mixtral: Mistral with experts in every layer, whose chosen weights sum to 1."""

    model_type = "mixtral"
    architecture = "MixtralForCausalLM"
    settings = grouped_query(kv_heads=8) | {
        "rms_norm_eps": Key("normalization_layer_epsilon", 1e-5),
        "num_local_experts": Key("num_experts", 8),
        "num_experts_per_tok": Key("num_experts_per_tok", 2),
    }
    fixed = {"norm_topk_prob": True}
    has_only_experts = True
    rope_theta = 1e6
    experts: SeparateExperts = SeparateExperts(
        router="block_sparse_moe.gate",
        gate="block_sparse_moe.experts.{}.w1",
        up="block_sparse_moe.experts.{}.w3",
        down="block_sparse_moe.experts.{}.w2",
    )

    def read(self, theirs: Settings) -> Settings:
        return super().read(theirs) | windows.in_every_layer(theirs.get("sliding_window"))

    def write(self, config: Architecture) -> Settings:
        return super().write(config) | {"sliding_window": config.heads.sliding_window_size or None}

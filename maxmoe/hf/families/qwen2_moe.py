"""Qwen1.5-MoE and Qwen2-MoE: Qwen2 with experts, and one wide shared expert behind a gate."""

from maxmoe.config.schema import Config
from maxmoe.hf.families import windows
from maxmoe.hf.families.family import Family
from maxmoe.hf.families.qwen2 import read_window_size, write_window_size
from maxmoe.hf.families.qwen3_moe import read_dense_layers
from maxmoe.hf.families.settings import Key, Settings, dense_layers, grouped_query


class WithGatedSharedExpert(Family):
    """What Qwen's later families have taken over from this one."""

    shared_expert_modules = {
        "mlp/gate": "mlp.shared_expert.gate_proj",
        "mlp/up": "mlp.shared_expert.up_proj",
        "mlp/down": "mlp.shared_expert.down_proj",
        "shared_gate": "mlp.shared_expert_gate",
    }

    def read(self, theirs: Settings) -> Settings:
        return super().read(theirs) | read_dense_layers(theirs) | {"shared_experts": 1, "gated_shared_expert": True}

    def write(self, config: Config) -> Settings:
        shared_size = config.moe.shared_size(config.expert_size) or config.expert_size  # Its shared expert is a must.
        return super().write(config) | {
            "shared_expert_intermediate_size": shared_size,
            "mlp_only_layers": dense_layers(config),
        }


class Qwen2Moe(WithGatedSharedExpert):
    model_type, architecture = "qwen2_moe", "Qwen2MoeForCausalLM"
    settings = grouped_query(kv_heads=16) | {
        "max_position_embeddings": Key("max_position_embeddings", 32768),
        "qkv_bias": Key("attention_bias", True, if_null=False),
        "num_experts": Key("num_experts", 60),
        "num_experts_per_tok": Key("num_experts_per_tok", 4),
        "moe_intermediate_size": Key("base_moe_mlp_dim", 1408),
        "shared_expert_intermediate_size": Key("shared_expert_mlp_dim", 5632),
        "norm_topk_prob": Key("norm_topk_prob", False, if_null=False),
    }
    fixed = {"attention_out_bias": False}

    def read(self, theirs: Settings) -> Settings:
        ours, end = super().read(theirs), theirs.get("max_window_layers", 28)
        return ours | windows.by_layer(theirs, read_window_size(theirs), lambda layer: layer % 2 == 0 and layer < end)

    def write(self, config: Config) -> Settings:
        return super().write(config) | write_window_size(config) | {"layer_types": windows.layer_types(config)}

"""The family of `model_type=qwen2_moe`."""

from maxmoe.config.groups.model import Architecture
from maxmoe.hf.families import windows
from maxmoe.hf.families.family import Family
from maxmoe.hf.families.qwen3_moe import read_dense_layers
from maxmoe.hf.families.settings import Key, Settings, dense_layers, grouped_query


class WithGatedSharedExpert(Family):
    """The base of Qwen's families that have one shared expert behind a sigmoid gate."""

    shared_expert_modules = {
        "mlp/gate": "mlp.shared_expert.gate_proj",
        "mlp/up": "mlp.shared_expert.up_proj",
        "mlp/down": "mlp.shared_expert.down_proj",
        "shared_gate": "mlp.shared_expert_gate",
    }

    def read(self, theirs: Settings) -> Settings:
        return super().read(theirs) | read_dense_layers(theirs) | {"shared_experts": 1, "gated_shared_expert": True}

    def write(self, config: Architecture) -> Settings:
        shared_size = config.moe.shared_size(config.expert_size) or config.expert_size  # It cannot have none.
        return super().write(config) | {
            "shared_expert_intermediate_size": shared_size,
            "mlp_only_layers": dense_layers(config),
        }


class Qwen2Moe(WithGatedSharedExpert):
    """Qwen1.5-MoE and Qwen2-MoE: Qwen2 with experts, and one wide shared expert behind a gate."""

    model_type = "qwen2_moe"
    architecture = "Qwen2MoeForCausalLM"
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
        ours = super().read(theirs)
        end = theirs.get("max_window_layers", 28)
        return ours | windows.by_layer(theirs, windows.qwen_size(theirs), lambda layer: layer % 2 == 0 and layer < end)

    def write(self, config: Architecture) -> Settings:
        window = windows.as_qwen_size(config.heads.sliding_window_size)
        return super().write(config) | window | {"layer_types": windows.layer_types(config)}

"""The family of `model_type=qwen3_moe`."""

from collections.abc import Iterator

from maxmoe.config.groups.model import Architecture
from maxmoe.hf.families import windows
from maxmoe.hf.families.family import Family
from maxmoe.hf.families.qwen3 import output_bias_in_vllm
from maxmoe.hf.families.settings import ATTENTION_BIAS, Key, Settings, as_dense_layers, dense_layers, grouped_query


def read_dense_layers(theirs: Settings) -> Settings:
    """Gives our keys for the dense layers that `decoder_sparse_step` and `mlp_only_layers` describe."""
    step = theirs.get("decoder_sparse_step", 1)
    listed = theirs.get("mlp_only_layers") or []
    layers = range(theirs["num_hidden_layers"])
    return as_dense_layers([layer for layer in layers if layer in listed or (layer + 1) % step])


class Qwen3Moe(Family):
    """Qwen3's mixtures of experts, in which any layer may be dense."""

    model_type = "qwen3_moe"
    architecture = "Qwen3MoeForCausalLM"
    settings = {
        **grouped_query(kv_heads=4),
        **ATTENTION_BIAS,
        "num_experts": Key("num_experts", 128),
        "num_experts_per_tok": Key("num_experts_per_tok", 8),
        "moe_intermediate_size": Key("base_moe_mlp_dim", 768),
        "norm_topk_prob": Key("norm_topk_prob", False, if_null=False),
    }
    fixed = {"use_qk_norm": True}

    def read(self, theirs: Settings) -> Settings:
        ours = super().read(theirs) | windows.in_every_layer(windows.qwen_size(theirs))
        return ours | read_dense_layers(theirs)

    def write(self, config: Architecture) -> Settings:
        window = windows.as_qwen_size(config.heads.sliding_window_size)
        return super().write(config) | window | {"mlp_only_layers": dense_layers(config)}

    def vllm_differences(self, config: Architecture) -> Iterator[str]:
        return output_bias_in_vllm(config)

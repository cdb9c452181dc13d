"""Qwen3's mixtures of experts, in which any layer may be dense."""

from collections.abc import Iterator

from maxmoe.config.schema import Config
from maxmoe.hf.families import windows
from maxmoe.hf.families.family import Family
from maxmoe.hf.families.qwen2 import read_window_size, write_window_size
from maxmoe.hf.families.qwen3 import output_bias_in_vllm
from maxmoe.hf.families.settings import ATTENTION_BIAS, Key, Settings, as_dense_layers, dense_layers, grouped_query


def read_dense_layers(theirs: Settings) -> Settings:
    step, listed = theirs.get("decoder_sparse_step", 1), theirs.get("mlp_only_layers") or []
    layers = range(theirs["num_hidden_layers"])
    return as_dense_layers([layer for layer in layers if layer in listed or (layer + 1) % step])


class Qwen3Moe(Family):
    model_type, architecture = "qwen3_moe", "Qwen3MoeForCausalLM"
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
        ours = super().read(theirs) | windows.in_every_layer(read_window_size(theirs))
        return ours | read_dense_layers(theirs)

    def write(self, config: Config) -> Settings:
        return super().write(config) | write_window_size(config) | {"mlp_only_layers": dense_layers(config)}

    def vllm_differences(self, config: Config) -> Iterator[str]:
        return output_bias_in_vllm(config)

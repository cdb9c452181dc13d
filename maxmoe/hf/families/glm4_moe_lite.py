"""The family of `model_type=glm4_moe_lite`."""

from collections.abc import Iterator

from maxmoe.config.groups.model import Architecture
from maxmoe.hf.families.deepseek_v3 import DeepSeekV3
from maxmoe.hf.families.glm4_moe import EXPERT_SETTINGS
from maxmoe.hf.families.settings import Key, Settings, as_dense_layers
from maxmoe.io.errors import InputError


class Glm4MoeLite(DeepSeekV3):
    """GLM-4.7-Flash: DeepSeek-V3 with other defaults, in which any layer may be dense."""

    model_type = "glm4_moe_lite"
    architecture = "Glm4MoeLiteForCausalLM"
    other_model_types = ()
    settings = {
        **DeepSeekV3.settings,
        **EXPERT_SETTINGS,
        "max_position_embeddings": Key("max_position_embeddings", 202752),
        "q_lora_rank": Key("q_lora_rank", 768, if_null=0),
        "qk_nope_head_dim": Key("qk_nope_head_dim", 192),
        "v_head_dim": Key("v_head_dim", 256),
        "routed_scaling_factor": Key("routed_scaling_factor", 1.8),
    }

    def read(self, theirs: Settings) -> Settings:
        ours = super().read(theirs)
        kinds = theirs.get("mlp_layer_types")
        if not kinds:
            return ours
        if len(kinds) != theirs["num_hidden_layers"] or set(kinds) - {"dense", "sparse"}:
            raise InputError("mlp_layer_types must name dense or sparse for each layer.")
        return ours | as_dense_layers([layer for layer, kind in enumerate(kinds) if kind == "dense"])

    def write(self, config: Architecture) -> Settings:
        """Also lists the dense layers, since transformers reads only that list, and vLLM only first_k_dense_replace."""
        kinds = ["sparse" if layer.spec.is_moe else "dense" for layer in config.spec.layers]
        return super().write(config) | {"mlp_layer_types": kinds}

    def vllm_differences(self, config: Architecture) -> Iterator[str]:
        yield from super().vllm_differences(config)
        if config.moe.mlp_only_layers:
            yield "has dense layers only before the first layer with experts"

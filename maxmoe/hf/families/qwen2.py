"""The family of `model_type=qwen2`."""

from maxmoe.config.groups.model import Architecture
from maxmoe.hf.families import windows
from maxmoe.hf.families.family import Family
from maxmoe.hf.families.settings import Settings, grouped_query


class Qwen2(Family):
    """Qwen2 and Qwen2.5: biases on queries, keys and values, and a window that the upper layers may have."""

    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"
    settings = grouped_query(kv_heads=32)
    fixed = {"attention_bias": True, "attention_out_bias": False}

    def read(self, theirs: Settings) -> Settings:
        ours = super().read(theirs)
        first_sliding = theirs.get("max_window_layers", 28)
        return ours | windows.by_layer(theirs, windows.qwen_size(theirs), lambda layer: layer >= first_sliding)

    def write(self, config: Architecture) -> Settings:
        window = windows.as_qwen_size(config.heads.sliding_window_size)
        return super().write(config) | window | {"layer_types": windows.layer_types(config)}

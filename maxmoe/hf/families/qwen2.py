"""Qwen2 and Qwen2.5: biases on queries, keys and values, and a window that the upper layers may have."""

from maxmoe.config.schema import Config
from maxmoe.hf.families import windows
from maxmoe.hf.families.family import Family
from maxmoe.hf.families.settings import Settings, grouped_query


def read_window_size(theirs: Settings) -> int | None:
    """Qwen's configs name a size even where their switch leaves the window off."""
    return theirs.get("sliding_window", 4096) if theirs.get("use_sliding_window") else None


def write_window_size(config: Config) -> Settings:
    size = config.heads.sliding_window_size
    return {"sliding_window": size or None, "use_sliding_window": size > 0}


class Qwen2(Family):
    model_type, architecture = "qwen2", "Qwen2ForCausalLM"
    settings = grouped_query(kv_heads=32)
    fixed = {"attention_bias": True, "attention_out_bias": False}

    def read(self, theirs: Settings) -> Settings:
        ours, first_sliding = super().read(theirs), theirs.get("max_window_layers", 28)
        return ours | windows.by_layer(theirs, read_window_size(theirs), lambda layer: layer >= first_sliding)

    def write(self, config: Config) -> Settings:
        return super().write(config) | write_window_size(config) | {"layer_types": windows.layer_types(config)}

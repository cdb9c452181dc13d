"""Mistral: Llama with a sliding window."""

from maxmoe.config.schema import Config
from maxmoe.hf.families import windows
from maxmoe.hf.families.family import Family
from maxmoe.hf.families.settings import Settings, grouped_query


class Mistral(Family):
    model_type, architecture = "mistral", "MistralForCausalLM"
    settings = grouped_query(kv_heads=8)

    def read(self, theirs: Settings) -> Settings:
        ours, size = super().read(theirs), theirs.get("sliding_window", 4096)
        # With layer_types it is a Ministral, whose layers may differ.
        return ours | windows.by_layer(theirs, size, lambda layer: True)

    def write(self, config: Config) -> Settings:
        return super().write(config) | {"sliding_window": config.heads.sliding_window_size or None}

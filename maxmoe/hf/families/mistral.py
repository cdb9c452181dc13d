"""The family of `model_type=mistral`."""

from maxmoe.config.groups.model import Architecture
from maxmoe.hf.families import windows
from maxmoe.hf.families.family import Family
from maxmoe.hf.families.settings import Settings, grouped_query


class Mistral(Family):
    """Mistral: Llama with a sliding window."""

    model_type = "mistral"
    architecture = "MistralForCausalLM"
    settings = grouped_query(kv_heads=8)

    def read(self, theirs: Settings) -> Settings:
        ours = super().read(theirs)
        size = theirs.get("sliding_window", 4096)
        # With layer_types it is a Ministral, whose layers may differ.
        return ours | windows.by_layer(theirs, size, lambda layer: True)

    def write(self, config: Architecture) -> Settings:
        return super().write(config) | {"sliding_window": config.heads.sliding_window_size or None}

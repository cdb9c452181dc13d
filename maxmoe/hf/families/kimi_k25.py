"""The family of `model_type=kimi_k25`."""

from collections.abc import Collection
from typing import Self

from maxmoe.hf.families.deepseek_v3 import DeepSeekV3
from maxmoe.hf.families.multimodal import WithTowers

_PREFIX_IN_MEMORY = "model.language_model."


class KimiK25(WithTowers, DeepSeekV3):
    """Kimi K2.5: Kimi K2 with a vision tower."""

    model_type = "kimi_k25"
    text_model_type = DeepSeekV3.model_type
    architecture = "Kimi_K25ForConditionalGeneration"
    other_model_types = ()
    ties_head_by_default = True
    prefix = "language_model.model."
    other_prefixes = (_PREFIX_IN_MEMORY,)
    head_module = "language_model.lm_head"
    packed_formats = ()
    carried_tensors = ("vision_tower.", "mm_projector.", "model.vision_tower.", "model.mm_projector.")

    def as_stored(self, tensors: Collection[str]) -> Self:
        stored = super().as_stored(tensors)
        if stored.prefix == _PREFIX_IN_MEMORY:
            stored.head_module = DeepSeekV3.head_module
        if any(name.startswith(f"{self.prefix}blocks.") for name in tensors):  # transformers saves the layers so.
            stored.layers_module = "blocks"
        return stored

    def in_memory(self) -> Self:
        loaded = super().in_memory()
        loaded.prefix = _PREFIX_IN_MEMORY
        loaded.head_module = DeepSeekV3.head_module
        return loaded

"""The family of `model_type=llama`."""

from maxmoe.hf.families.family import Family
from maxmoe.hf.families.settings import ATTENTION_BIAS, Key, grouped_query


class Llama(Family):
    """Llama, and the many dense models that are published under its name."""

    model_type = "llama"
    architecture = "LlamaForCausalLM"
    settings = grouped_query() | ATTENTION_BIAS | {"mlp_bias": Key("mlp_bias", False)}
    needs_divisible_width = True

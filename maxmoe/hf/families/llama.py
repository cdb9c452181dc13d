"""Llama, and the many dense models that are published under its name."""

from collections.abc import Iterator

from maxmoe.config.schema import Config
from maxmoe.hf.families.family import Family
from maxmoe.hf.families.settings import ATTENTION_BIAS, Key, grouped_query


def undivided_width(config: Config) -> Iterator[str]:
    """Some of transformers' configs insist on this, although the heads have a size of their own."""
    if config.model.base_emb_dim % config.heads.base_num_query_heads:
        yield "a base_emb_dim that base_num_query_heads does not divide"


class Llama(Family):
    model_type, architecture = "llama", "LlamaForCausalLM"
    settings = grouped_query() | ATTENTION_BIAS | {"mlp_bias": Key("mlp_bias", False)}

    def obstacles(self, config: Config) -> Iterator[str]:
        return undivided_width(config)

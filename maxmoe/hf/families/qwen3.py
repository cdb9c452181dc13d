"""The family of `model_type=qwen3`."""

from collections.abc import Iterator

from maxmoe.config.groups.model import Architecture
from maxmoe.hf.families import windows
from maxmoe.hf.families.qwen2 import Qwen2
from maxmoe.hf.families.settings import ATTENTION_BIAS, grouped_query


def output_bias_in_vllm(config: Architecture) -> Iterator[str]:
    if config.heads.attention_bias:
        yield "has no place for the bias on attention's output, which comes with attention_bias=true"


class Qwen3(Qwen2):
    """The dense Qwen3: Qwen2 with norms on queries and keys in place of its biases."""

    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"
    settings = grouped_query(kv_heads=32, head_dim=128) | ATTENTION_BIAS
    fixed = {"use_qk_norm": True}

    def vllm_differences(self, config: Architecture) -> Iterator[str]:
        yield from output_bias_in_vllm(config)
        if len(set(windows.layer_types(config))) > 1:
            yield "gives no layer of Qwen3 a window unless all have one"

"""The family of `model_type=gpt_oss`."""

import math
from collections.abc import Iterator

from maxmoe.config.groups.model import Architecture
from maxmoe.hf.families import windows
from maxmoe.hf.families.family import Family
from maxmoe.hf.families.names import FusedExperts
from maxmoe.hf.families.rope import yarn_temperature
from maxmoe.hf.families.settings import Key, Settings, grouped_query

_ALPHA = 1.702
_LIMIT = 7.0


class GptOss(Family):
    """gpt-oss: attention sinks, a window in every other layer, biases throughout, and a clamped SwiGLU."""

    model_type = "gpt_oss"
    architecture = "GptOssForCausalLM"
    settings = grouped_query(kv_heads=8, head_dim=64) | {
        "rms_norm_eps": Key("normalization_layer_epsilon", 1e-5),
        "num_local_experts": Key("num_experts", 128),
        "num_experts_per_tok": Key("num_experts_per_tok", 4),
        "attention_bias": Key("attention_bias", True, if_null=False),
        "swiglu_alpha": Key("swiglu_alpha", _ALPHA),
        "swiglu_limit": Key("mlp_activations_limit", _LIMIT),
    }
    fixed = {
        "attention_sink": True,
        "mlp_bias": True,
        "router_logit_bias": True,
        "norm_topk_prob": True,  # Its softmax over the chosen logits is the normalized softmax over all.
        "swiglu_up_offset": 1.0,
    }
    has_only_experts = True
    rope_theta = 150_000.0
    rope_scaling = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
    parameters = {"attention/sinks": "self_attn.sinks"}
    experts = experts_in_memory = FusedExperts(router="mlp.router", is_transposed=False, is_interleaved=True)
    packed_formats = ("mxfp4",)

    def read(self, theirs: Settings) -> Settings:
        ours = super().read(theirs)
        size = theirs.get("sliding_window", 128)
        return ours | windows.by_layer(theirs, size, lambda layer: layer % 2 == 0)

    def as_exported(self, config: Architecture) -> Architecture:
        """Adds what vLLM's gpt-oss always has: attention's biases, an untied head, and YaRN, which is idle at 1."""
        rope = config.rope
        if rope.rope_type == "default" and rope.rope_linear_scaling_factor == 1:
            config = config.with_values(
                rope_type="yarn",
                rope_factor=1,
                original_max_position_embeddings=rope.max_position_embeddings,
                rope_attention_scaling=True,
                rope_attention_factor=-1,
            )
        return config.with_values(attention_bias=True, attention_out_bias=True, logits_via_embedding=False)

    def write(self, config: Architecture) -> Settings:
        return super().write(config) | {
            # A size is needed even if no layer slides. One of the whole context is harmless wherever it is applied.
            "sliding_window": config.heads.sliding_window_size or config.rope.max_position_embeddings,
            "layer_types": windows.layer_types(config),
        }

    def obstacles(self, config: Architecture) -> Iterator[str]:
        yield from super().obstacles(config)
        if config.mlp.mlp_activations_limit == -1:  # transformers always clamps.
            yield "mlp_activations_limit=-1"

    def vllm_differences(self, config: Architecture) -> Iterator[str]:
        rope = config.rope
        heads = config.heads
        mlp = config.mlp
        if rope.rope_type != "yarn":
            yield "reads no scaling of gpt-oss's RoPE but YaRN"
        elif not math.isclose(rope.rotary_gain, yarn_temperature(rope.rope_factor)):
            yield "scales sines and cosines as rope_attention_scaling=true does, whatever was set"
        slides = [layer.spec.window > 0 for layer in config.spec.layers]
        is_alternating = slides == [layer % 2 == 0 for layer in range(len(slides))]
        if not (is_alternating or all(slides) or heads.sliding_window_size >= rope.max_position_embeddings):
            yield "gives the window to the even layers, whatever sliding_window_pattern says"
        if (mlp.swiglu_alpha, mlp.mlp_activations_limit) != (_ALPHA, _LIMIT):
            yield f"always takes swiglu_alpha={_ALPHA} and mlp_activations_limit={_LIMIT}"

"""The bases of DeepSeek's families and of GLM's."""

import math
from collections.abc import Iterator, Mapping

from maxmoe.config.groups.model import Architecture
from maxmoe.config.sections.architecture import RopeConfig
from maxmoe.config.specs.layer import LayerSpec
from maxmoe.config.specs.mixers import AttentionSpec
from maxmoe.hf.families.family import Family
from maxmoe.hf.families.names import Outputs, Place, Shape
from maxmoe.hf.families.rope import yarn_temperature
from maxmoe.hf.families.settings import (
    ATTENTION_BIAS,
    COMMON,
    Key,
    Settings,
    as_dense_layers,
    dense_layers,
    has_routing_groups,
)

NO_GROUPS = {"n_routing_groups": -1, "topk_routing_group": -1}


class WithSharedExperts(Family):
    """The base of the families with DeepSeek's layers of experts, which GLM has too."""

    allowed = {**Family.allowed, "moe_layer_freq": (1,), "mlp_bias": (False,)}
    shared_expert_modules = {f"mlp/{part}": f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")}

    def read(self, theirs: Settings) -> Settings:
        ours = super().read(theirs)
        return ours | (NO_GROUPS if ours["n_routing_groups"] == 1 else {})

    def write(self, config: Architecture) -> Settings:
        leading = as_dense_layers(dense_layers(config))["first_num_dense_layers"]
        groups = {} if has_routing_groups(config.moe) else {"n_group": 1, "topk_group": 1}
        return super().write(config) | {"first_k_dense_replace": leading} | groups

    def empty_shared_expert_in_vllm(self, config: Architecture) -> Iterator[str]:
        if config.moe_layer_count and not config.moe.shared_experts:
            yield "builds a shared expert of width 0 for shared_experts=0, which its kernels may refuse"

    def exported_places(self, config: Architecture, shapes: Mapping[str, Shape]) -> Iterator[Place]:
        """Adds the shared expert's tensors where its width is 0, since transformers has them all the same."""
        width = config.model.base_emb_dim
        shapes = dict(shapes)
        for router, (layers, *_) in [item for item in shapes.items() if item[0].endswith("router/kernel")]:
            for part, shape in {"gate": (width, 0), "up": (width, 0), "down": (0, width)}.items():
                shapes.setdefault(router.replace("router/kernel", f"mlp/{part}"), (layers, *shape))
        return super().exported_places(config, shapes)


class DeepSeek(WithSharedExperts):
    """The base of DeepSeek's families: latent attention, shared experts, routing groups and leading dense layers."""

    settings = {
        **COMMON,
        **ATTENTION_BIAS,
        "q_lora_rank": Key("q_lora_rank", 1536, if_null=0),
        "kv_lora_rank": Key("kv_lora_rank", 512),
        "qk_nope_head_dim": Key("qk_nope_head_dim", 128),
        "qk_rope_head_dim": Key("qk_rope_head_dim", 64),
        "v_head_dim": Key("v_head_dim", 128),
        "n_routed_experts": Key("num_experts"),
        "num_experts_per_tok": Key("num_experts_per_tok"),
        "moe_intermediate_size": Key("base_moe_mlp_dim"),
    }
    modules = {
        **Family.modules,
        "attention/query_down": "self_attn.q_a_proj",
        "attention/query_norm": "self_attn.q_a_layernorm",
        "attention/kv_down": "self_attn.kv_a_proj_with_mqa",
        "attention/kv_norm": "self_attn.kv_a_layernorm",
        "attention/kv_up": "self_attn.kv_b_proj",
    }

    def as_exported(self, config: Architecture) -> Architecture:
        """Rotates neighbouring pairs and unties the head, since vLLM's DeepSeek knows no other form."""
        return config.with_values(rope_interleave=True, logits_via_embedding=False)

    def write(self, config: Architecture) -> Settings:
        theirs = super().write(config)
        rope = config.rope
        theirs |= {
            "q_lora_rank": config.heads.q_lora_rank or None,
            "num_key_value_heads": config.heads.base_num_query_heads,
        }
        if rope.rope_type == "yarn":
            theirs["rope_scaling"].pop("attention_factor", None)
            theirs["rope_scaling"] |= _yarn_scales(rope)
        return theirs

    def vllm_differences(self, config: Architecture) -> Iterator[str]:
        rope = config.rope
        epsilon = config.model.normalization_layer_epsilon
        if rope.rope_type == "llama3.1" or (rope.rope_type == "default" and rope.rope_linear_scaling_factor != 1):
            yield "takes any scaling of DeepSeek's RoPE for YaRN"
        if rope.rope_type == "yarn" and not rope.rope_truncate:
            yield "ignores rope_truncate=false"
        if rope.rope_factor == 1 and rope.rotary_gain != 1:
            yield "ignores rope_attention_factor where rope_factor is 1"
        if config.heads.attention_bias:
            yield "has no place for attention_bias=true"
        if epsilon != 1e-6:
            yield f"gives normalization_layer_epsilon={epsilon} to attention's two inner norms too, in place of 1e-06"
        yield from self.empty_shared_expert_in_vllm(config)

    def layer_modules(self, config: Architecture, spec: LayerSpec) -> Mapping[str, str | Outputs]:
        return self.modules | ({"attention/query": "self_attn.q_b_proj"} if config.heads.q_lora_rank else {})

    def rotated_outputs(self, config: Architecture, mixer: AttentionSpec) -> Mapping[str, tuple[int, int]]:
        heads = config.heads
        unrotated = {"attention/query": heads.qk_nope_head_dim, "attention/kv_down": heads.kv_lora_rank}
        return {module: (size + heads.qk_rope_head_dim, size) for module, size in unrotated.items()}


def _yarn_scales(rope: RopeConfig) -> Settings:
    """States YaRN's two gains so that both engines find them.

    With T for `yarn_temperature`, both scale the scores by T(mscale_all_dim)^2. vLLM scales sines and cosines by
    T(mscale) / T(mscale_all_dim). transformers does so only if neither is 0, and otherwise takes `attention_factor`,
    or T(1). An `attention_factor` of 1 makes vLLM leave the scores unscaled, so it must not stand beside such a scale.
    """
    score_mscale = rope.mscale if rope.latent_score_scale != 1 else 0.0
    gain = rope.rotary_gain
    if not score_mscale and rope.rope_attention_scaling and rope.rope_attention_factor == -1:
        return {"mscale": 1.0, "mscale_all_dim": 0.0}
    rotary_mscale = score_mscale
    if gain != 1 and rope.rope_factor > 1:
        rotary_temperature = gain * yarn_temperature(rope.rope_factor, score_mscale)
        rotary_mscale = (rotary_temperature - 1) / (0.1 * math.log(rope.rope_factor))
    scales = {"mscale": rotary_mscale, "mscale_all_dim": score_mscale}
    return scales if score_mscale and gain == 1 else scales | {"attention_factor": gain}

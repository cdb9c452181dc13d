"""The family of `model_type=qwen3_next`."""

from collections.abc import Iterator, Mapping

from maxmoe.config.groups.model import Architecture
from maxmoe.config.sections.architecture import AttentionConfig
from maxmoe.config.specs.layer import LayerSpec
from maxmoe.config.specs.recurrent import DeltaNetSpec
from maxmoe.hf.families.names import Outputs, fused
from maxmoe.hf.families.qwen2_moe import WithGatedSharedExpert
from maxmoe.hf.families.settings import ATTENTION_BIAS, Key, Settings, grouped_query, mixer_pattern

DELTA_NET = "gated_delta_net"
_MIXERS = {"linear_attention": DELTA_NET, "full_attention": "global"}


def delta_net_sizes(heads: AttentionConfig) -> dict[str, int]:
    """Gives the outputs of Gated DeltaNet's three main projections."""
    keys = heads.gdn_num_key_heads * heads.gdn_key_head_dim
    return {"query": keys, "key": keys, "value": heads.gdn_num_value_heads * heads.gdn_value_head_dim}


class Qwen3Next(WithGatedSharedExpert):
    """Qwen3-Next: Gated DeltaNet in most layers, gated attention in the others, and zero-centred norms."""

    model_type = "qwen3_next"
    architecture = "Qwen3NextForCausalLM"
    settings = {
        **grouped_query(kv_heads=2, head_dim=256),
        **ATTENTION_BIAS,
        "max_position_embeddings": Key("max_position_embeddings", 32768),
        "linear_num_key_heads": Key("gdn_num_key_heads", 16),
        "linear_num_value_heads": Key("gdn_num_value_heads", 32),
        "linear_key_head_dim": Key("gdn_key_head_dim", 128),
        "linear_value_head_dim": Key("gdn_value_head_dim", 128),
        "linear_conv_kernel_dim": Key("gdn_conv_kernel_dim", 4),
        "num_experts": Key("num_experts", 512),
        "num_experts_per_tok": Key("num_experts_per_tok", 10),
        "moe_intermediate_size": Key("base_moe_mlp_dim", 512),
        "shared_expert_intermediate_size": Key("shared_expert_mlp_dim", 512),
        "norm_topk_prob": Key("norm_topk_prob", True, if_null=False),
    }
    fixed = {"use_qk_norm": True, "gated_attention": True, "zero_centered_norms": True}
    allowed = {**WithGatedSharedExpert.allowed, "attn_output_gate": (True,), "layer_scale": (False,)}
    rotary_share = 0.25
    modules = {**WithGatedSharedExpert.modules, "attention/out_norm": "linear_attn.norm"}
    float32_weights = ("attention/log_decay_rate", "attention/time_step_bias", "attention/out_norm")
    parameters = {"attention/time_step_bias": "linear_attn.dt_bias", "attention/log_decay_rate": "linear_attn.A_log"}
    carried_tensors: tuple[str, ...] = ("mtp.",)  # A prediction layer of another design than ours.

    def read(self, theirs: Settings) -> Settings:
        ours = super().read(theirs)
        interval = theirs.get("full_attention_interval", 4)
        layers = ours["base_num_decoder_layers"]
        by_default = ["linear_attention" if (layer + 1) % interval else "full_attention" for layer in range(layers)]
        return ours | mixer_pattern(theirs.get("layer_types") or by_default, _MIXERS, layers)

    def write(self, config: Architecture) -> Settings:
        mixers = (layer.spec.mixer for layer in config.spec.layers)
        kinds = ["linear_attention" if isinstance(mixer, DeltaNetSpec) else "full_attention" for mixer in mixers]
        return super().write(config) | {"layer_types": kinds}

    def vllm_differences(self, config: Architecture) -> Iterator[str]:
        if config.heads.attention_bias:
            yield "has no place for attention_bias=true"

    def layer_modules(self, config: Architecture, spec: LayerSpec) -> Mapping[str, str | Outputs]:
        if not isinstance(spec.mixer, DeltaNetSpec):  # Each head's gate follows its query.
            heads = config.heads.base_num_query_heads
            sizes = dict.fromkeys(["query", "gate"], heads * config.heads.head_dim)
            return {**self.modules, **fused("self_attn.q_proj", sizes, groups=heads)}
        convolved = {f"{name}_conv": size for name, size in delta_net_sizes(config.heads).items()}
        return {
            **self.modules,
            **self.delta_net_inputs(config.heads),
            **fused("linear_attn.conv1d", convolved),
            "attention/out": "linear_attn.out_proj",
        }

    def delta_net_inputs(self, heads: AttentionConfig) -> Mapping[str, str | Outputs]:
        """Places Gated DeltaNet's input projections. Each of two fused modules is grouped by the heads of the keys."""
        sizes = delta_net_sizes(heads)
        groups = heads.gdn_num_key_heads
        gates = dict.fromkeys(["strength", "time_step"], heads.gdn_num_value_heads)
        return {
            **fused("linear_attn.in_proj_qkvz", sizes | {"gate": sizes["value"]}, groups),
            **fused("linear_attn.in_proj_ba", gates, groups),
        }

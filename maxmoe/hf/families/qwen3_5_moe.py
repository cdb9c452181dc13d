"""The families of `model_type=qwen3_5_moe` and `qwen3_5_moe_text`."""

from collections.abc import Iterator, Mapping

from maxmoe.config.groups.model import Architecture
from maxmoe.config.sections.architecture import AttentionConfig
from maxmoe.hf.families.multimodal import WithTowers
from maxmoe.hf.families.names import Outputs, fused
from maxmoe.hf.families.qwen3_next import Qwen3Next, delta_net_sizes
from maxmoe.hf.families.settings import Key, Settings

# RoPE has three axes of position here. For text they are equal, and it is the plain one.
_FOR_IMAGES = ("mrope_section", "mrope_interleaved")


class Qwen35MoeText(Qwen3Next):
    """The text model of Qwen3.5's mixtures of experts: Qwen3-Next with its projections apart."""

    model_type = "qwen3_5_moe_text"
    architecture = "Qwen3_5MoeForCausalLM"
    settings = {
        **{
            name: key for name, key in Qwen3Next.settings.items() if name not in ("intermediate_size", "norm_topk_prob")
        },
        "num_experts": Key("num_experts", 256),
        "num_experts_per_tok": Key("num_experts_per_tok", 8),
    }
    fixed = Qwen3Next.fixed | {"norm_topk_prob": True}
    allowed = Qwen3Next.allowed | {"norm_topk_prob": (True,), "mlp_only_layers": ([],), "decoder_sparse_step": (1,)}
    other_prefixes: tuple[str, ...] = ("model.language_model.",)

    def write(self, config: Architecture) -> Settings:
        return super().write(config) | {"mlp_only_layers": []}

    def with_carried_settings(self, written: Settings, original: Settings) -> Settings:
        rope = original.get("rope_parameters") or original.get("rope_scaling") or {}
        for_images = {name: rope[name] for name in _FOR_IMAGES if name in rope}
        scaling = (written["rope_scaling"] or {"rope_type": "default"}) | for_images
        kept = {name: value for name, value in original.items() if name.startswith("mtp_") or name.endswith("token_id")}
        return kept | written | {"rope_scaling": scaling}

    def obstacles(self, config: Architecture) -> Iterator[str]:
        if not config.moe_layer_count:  # transformers would build a router all the same.
            yield "num_experts=1"

    def delta_net_inputs(self, heads: AttentionConfig) -> Mapping[str, str | Outputs]:
        return {
            **fused("linear_attn.in_proj_qkv", delta_net_sizes(heads)),
            "attention/gate": "linear_attn.in_proj_z",
            "attention/strength": "linear_attn.in_proj_b",
            "attention/time_step": "linear_attn.in_proj_a",
        }


class Qwen35Moe(WithTowers, Qwen35MoeText):
    """Qwen3.5 with its vision tower."""

    model_type = "qwen3_5_moe"
    text_model_type = Qwen35MoeText.model_type
    architecture = "Qwen3_5MoeForConditionalGeneration"
    prefix = "model.language_model."
    other_prefixes = ()
    carried_tensors = ("model.visual.", "mtp.")

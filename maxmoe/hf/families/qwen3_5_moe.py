"""The families of `model_type=qwen3_5_moe` and `qwen3_5_moe_text`."""

from collections.abc import Iterator, Mapping

from maxmoe.config.groups.model import Architecture
from maxmoe.config.sections.architecture import AttentionConfig
from maxmoe.hf.families.names import Outputs
from maxmoe.hf.families.qwen3_next import Qwen3Next, delta_net_sizes, fused
from maxmoe.hf.families.settings import Key, Settings
from maxmoe.io.errors import InputError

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


class Qwen35Moe(Qwen35MoeText):
    """Qwen3.5 with its vision tower. Only a model that came with one is exported as this."""

    model_type = "qwen3_5_moe"
    architecture = "Qwen3_5MoeForConditionalGeneration"
    prefix = "model.language_model."
    other_prefixes = ()
    carried_tensors = ("model.visual.", "mtp.")
    carried_settings = (
        *("vision_config", "image_token_id", "video_token_id"),
        *("vision_start_token_id", "vision_end_token_id"),
    )
    carried_files = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")

    def text_settings(self, theirs: Settings) -> Settings:
        if not isinstance(theirs.get("text_config"), dict):
            raise InputError("config.json lacks text_config.")
        return theirs["text_config"] | {"tie_word_embeddings": theirs.get("tie_word_embeddings", False)}

    def read(self, theirs: Settings) -> Settings:
        return super().read(self.text_settings(theirs))

    def write(self, config: Architecture) -> Settings:
        text = super().write(config)
        outer = {name: text[name] for name in ("model_type", "tie_word_embeddings")}
        return outer | {
            "architectures": text.pop("architectures"),
            "text_config": text | {"model_type": Qwen35MoeText.model_type},
        }

    def with_carried_settings(self, written: Settings, original: Settings) -> Settings:
        text = super().with_carried_settings(written["text_config"], original["text_config"])
        return Qwen3Next.with_carried_settings(self, written, original) | {"text_config": text}

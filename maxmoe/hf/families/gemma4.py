"""The families of `model_type=gemma4` and `gemma4_text`."""

from maxmoe.config.groups.model import Architecture
from maxmoe.hf.families import windows
from maxmoe.hf.families.family import Family
from maxmoe.hf.families.multimodal import WithTowers
from maxmoe.hf.families.names import FusedExperts
from maxmoe.hf.families.settings import ATTENTION_BIAS, Key, Settings, allow_only, grouped_query
from maxmoe.hf.families.windows import FULL, SLIDING
from maxmoe.io.errors import InputError

_DEFAULT_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0},
}
_OF_GLOBAL_LAYERS = {"head_dim": "global_head_dim", "num_key_value_heads": "global_num_kv_heads"}


class Gemma4Text(Family):
    """Gemma 4's text model: windows in most layers, wider heads in the others, and an MLP beside any experts."""

    model_type = "gemma4_text"
    architecture = "Gemma4ForCausalLM"
    settings = {
        **grouped_query(kv_heads=4, head_dim=256),
        **ATTENTION_BIAS,
        "max_position_embeddings": Key("max_position_embeddings", 131072),
        "tie_word_embeddings": Key("logits_via_embedding", True, if_null=False),
        "final_logit_softcapping": Key("final_logits_soft_cap", 0, if_null=0),
        "attention_k_eq_v": Key("share_kv_projections", False, if_null=False),
    }
    fixed = {
        **dict.fromkeys(["use_qk_norm", "use_value_norm", "use_post_attn_norm", "use_post_ffw_norm"], True),
        "use_layer_scale": True,
        "attention_multiplier": 1.0,
        "mlp_activations": ["gelu", "linear"],
    }
    allowed = {
        "hidden_activation": ("gelu_pytorch_tanh",),
        "hidden_size_per_layer_input": (0,),
        "num_kv_shared_layers": (0,),
        "use_bidirectional_attention": ("vision",),  # That is only among the tokens of an image.
    }

    other_prefixes: tuple[str, ...] = ("model.language_model.",)
    modules = {
        **Family.modules,
        "attention_output_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
        "shared_output_norm": "post_feedforward_layernorm_1",
        "experts_norm": "pre_feedforward_layernorm_2",
        "experts_output_norm": "post_feedforward_layernorm_2",
    }
    parameters = {
        "mlp_connection/scale": "layer_scalar",
        "router_scale": "router.scale",
        "router/expert_scale": "router.per_expert_scale",
    }
    experts = experts_in_memory = FusedExperts("router.proj", "experts.gate_up_proj", "experts.down_proj")
    packed_formats = ()

    def read(self, theirs: Settings) -> Settings:
        ours = super().read({"hidden_size_per_layer_input": 256} | theirs)
        layers = ours["base_num_decoder_layers"]
        kinds = theirs.get("layer_types") or [SLIDING if (number + 1) % 6 else FULL for number in range(layers)]
        kinds = [*kinds[:-1], FULL]  # transformers never gives the last layer a window.
        ours |= windows.by_layer(theirs | {"layer_types": kinds}, theirs.get("sliding_window", 512), bool)
        for setting, size in _of_global_layers(theirs, kinds).items():
            is_as_in_others = size == ours[self.settings[setting].name]
            ours[_OF_GLOBAL_LAYERS[setting]] = 0 if is_as_in_others else size
        ours["embedding_multiplier"] = ours["base_emb_dim"] ** 0.5
        if not theirs.get("enable_moe_block"):
            return ours
        sizes = {"num_experts": "num_experts", "num_experts_per_tok": "top_k_experts"}
        sizes |= {"base_moe_mlp_dim": "moe_intermediate_size", "shared_expert_mlp_dim": "intermediate_size"}
        if absent := [setting for setting in sizes.values() if not theirs.get(setting)]:
            raise InputError(f"config.json lacks {absent[0]}.")
        ours |= dict.fromkeys(["norm_topk_prob", "separate_expert_norms", "routed_expert_scale"], True)
        return ours | {key: theirs[setting] for key, setting in sizes.items()} | {"shared_experts": 1}

    def read_positions(self, theirs: Settings, context: int) -> Settings:
        by_kind = _DEFAULT_ROPE | (theirs.get("rope_parameters") or {})
        sliding = by_kind[SLIDING]
        full = by_kind[FULL]
        allow_only(sliding, "rope_type", "default")
        allow_only(full, "rope_type", "proportional", "default")
        allow_only(full, "factor", 1)
        is_proportional = full.get("rope_type") == "proportional"
        return {
            "rope_max_timescale": sliding.get("rope_theta"),
            "global_rope_max_timescale": -1 if full.get("rope_theta") == sliding["rope_theta"] else full["rope_theta"],
            "global_rope_proportion": full.get("partial_rotary_factor", 1.0) if is_proportional else 1.0,
        }

    def write(self, config: Architecture) -> Settings:
        theirs = super().write(config)
        del theirs["hidden_act"], theirs["rope_theta"], theirs["rope_scaling"]
        heads = config.heads.of_global_layers()
        rope = config.rope.of_layer(slides=False)
        full = {"rope_theta": rope.rope_max_timescale, "partial_rotary_factor": rope.global_rope_proportion}
        theirs |= {
            "hidden_activation": "gelu_pytorch_tanh",
            "hidden_size_per_layer_input": 0,
            "final_logit_softcapping": config.model.final_logits_soft_cap or None,
            "sliding_window": heads.sliding_window_size or rope.max_position_embeddings,
            "layer_types": windows.layer_types(config),
            "global_head_dim": heads.head_dim,
            "num_global_key_value_heads": heads.base_num_kv_heads,
            "rope_parameters": {
                SLIDING: _DEFAULT_ROPE[SLIDING] | {"rope_theta": config.rope.rope_max_timescale},
                FULL: _DEFAULT_ROPE[FULL] | full,
            },
            "enable_moe_block": bool(config.moe_layer_count),
        }
        if heads.global_num_kv_heads and not heads.share_kv_projections:  # transformers would ignore the setting above.
            sizes = {"head_dim": heads.head_dim, "num_key_value_heads": heads.base_num_kv_heads}
            theirs["per_layer_config"] = {str(x.number): sizes for x in config.spec.layers if not x.spec.window}
        if not config.moe_layer_count:
            return theirs
        return theirs | {
            "num_experts": config.moe.num_experts,
            "top_k_experts": config.moe.num_experts_per_tok,
            "moe_intermediate_size": config.expert_size,
            "intermediate_size": config.moe.shared_size(config.expert_size) or config.expert_size,
        }

    def with_carried_settings(self, written: Settings, original: Settings) -> Settings:
        kept = [name for name in original if name == "use_bidirectional_attention" or name.endswith("token_id")]
        return {name: original[name] for name in kept} | written


def _of_global_layers(theirs: Settings, kinds: list[str]) -> Settings:
    """Gives the head size and the KV heads of the layers without a window, if config.json states them.

    The published folders have a setting for each. transformers saves them for each layer, in `per_layer_config`.
    """
    if "per_layer_config" not in theirs:
        heads = theirs.get("num_global_key_value_heads") if theirs.get("attention_k_eq_v") else None
        return {"head_dim": theirs.get("global_head_dim", 512)} | ({"num_key_value_heads": heads} if heads else {})
    by_layer = {int(number): changes for number, changes in (theirs["per_layer_config"] or {}).items()}
    of_last = by_layer.get(len(kinds) - 1, {})
    is_by_kind = all(by_layer.get(x, {}) == (of_last if kind == FULL else {}) for x, kind in enumerate(kinds))
    if not is_by_kind or of_last.keys() - _OF_GLOBAL_LAYERS.keys():
        raise InputError(
            f"per_layer_config may set only {' and '.join(_OF_GLOBAL_LAYERS)}, and alike for all layers of {FULL}."
        )
    return of_last


class Gemma4(WithTowers, Gemma4Text):
    """Gemma 4 with its vision tower, and any audio tower."""

    model_type = "gemma4"
    text_model_type = Gemma4Text.model_type
    architecture = "Gemma4ForConditionalGeneration"
    ties_head_by_default = True
    has_look_alike_towers = True
    prefix = "model.language_model."
    other_prefixes = ()
    carried_tensors = ("model.vision_tower.", "model.embed_vision.", "model.audio_tower.", "model.embed_audio.")

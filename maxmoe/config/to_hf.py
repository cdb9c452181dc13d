"""Writes a config as the config.json of the first transformers family that computes the same function."""

from typing import Any

from maxmoe.config import from_hf
from maxmoe.config.families import FAMILIES
from maxmoe.config.idle import keys_without_effect
from maxmoe.config.loader import base_config
from maxmoe.config.schema import ARCHITECTURE_KEYS, Config
from maxmoe.config.sections.architecture import RopeConfig
from maxmoe.errors import InputError

# Export expresses these in the weights, or they are compared through what they amount to.
_NOT_COMPARED = {
    *("rope_interleave", "normalize_embedding_logits", "routed_bias", "base_mlp_dim", "base_moe_mlp_dim"),
    *("max_position_embeddings", "mscale", "rope_attention_scaling", "rope_attention_factor"),
    *("sliding_window_size", "sliding_window_pattern", "n_routing_groups", "topk_routing_group", "routing_group_top_k"),
}


def hf_config(config: Config) -> tuple[dict[str, Any], Config]:
    """The settings, and the config that they load as."""
    wanted, misses = _function(config), {}
    for name in FAMILIES:
        theirs = _settings(config, name)
        loaded = base_config().replace(**from_hf.translate(theirs))
        found = _function(loaded)
        misses[name] = [f"{key}={value}" for key, value in wanted.items() if found.get(key) != value]
        if config.moe_layer_count and config.moe.routed_bias and not loaded.moe.routed_bias:
            misses[name].append("routed_bias=True")
        if name in ("llama", "deepseek_v2") and config.model.base_emb_dim % config.heads.base_num_query_heads:
            misses[name].append("a base_emb_dim that base_num_query_heads does not divide")
        if name in ("mixtral", "gpt_oss") and not config.moe_layer_count:
            misses[name].append("num_experts=1")
        if name == "gpt_oss" and config.mlp.mlp_activations_limit == -1:  # transformers always clamps.
            misses[name].append("mlp_activations_limit=-1")
        if not misses[name]:
            return theirs, loaded
    nearest = min(misses, key=lambda name: len(misses[name]))
    raise InputError(
        f"transformers has no family for this model. The nearest, {nearest}, cannot have {', '.join(misses[nearest])}."
    )


def _function(config: Config) -> dict[str, Any]:
    """Equal for two configs whose weights can compute the same."""
    heads, moe, layers = config.heads, config.moe, config.model.base_num_decoder_layers
    left_out = _NOT_COMPARED | keys_without_effect(config)
    if heads.attention_type == "mla":
        left_out.add("base_num_kv_heads")
    found = {key: getattr(config, key) for key in ARCHITECTURE_KEYS if key not in left_out}
    found["sliding_window_size"] = [heads.sliding_window_size * heads.slides(layer) for layer in range(layers)]
    found["rope_attention_factor"] = round(config.rope.rotary_gain, 12)
    found["mscale"] = heads.attention_type == "mla" and round(config.rope.latent_score_scale, 12)
    found["MoE layers"] = config.moe_layer_count
    if config.moe_layer_count < layers:
        found["base_mlp_dim"] = config.model.base_mlp_dim
    if config.moe_layer_count:
        found["base_moe_mlp_dim"] = config.expert_size
        found["n_routing_groups"] = _has_groups(config) and (
            moe.n_routing_groups,
            moe.topk_routing_group,
            moe.routing_group_top_k,
        )
    return found


def _has_groups(config: Config) -> bool:
    return config.moe.n_routing_groups > config.moe.topk_routing_group and config.moe.n_routing_groups > 1


def _settings(config: Config, name: str) -> dict[str, Any]:
    family, heads, layers = FAMILIES[name], config.heads, config.model.base_num_decoder_layers
    ours: dict[str, Any] = config.to_dict() | {
        "base_moe_mlp_dim": config.expert_size,
        "first_num_dense_layers": layers - config.moe_layer_count,
        "q_lora_rank": heads.q_lora_rank or None,
    }
    if not _has_groups(config):
        ours |= {"n_routing_groups": 1, "topk_routing_group": 1}
    if name in ("mixtral", "gpt_oss"):
        ours["base_mlp_dim"] = config.expert_size
    theirs: dict[str, Any] = {"architectures": [family.architecture], "model_type": name, "hidden_act": "silu"}
    theirs |= {setting: ours[key] for setting, (key, _) in family.settings.items()}
    if name.startswith("deepseek"):
        method = "noaux_tc" if name == "deepseek_v3" else "group_limited_greedy" if _has_groups(config) else "greedy"
        theirs |= {"num_key_value_heads": heads.base_num_query_heads, "topk_method": method}
        theirs["scoring_func"] = family.fixed.get("routed_score_func", "softmax")
    if name == "deepseek_v3":
        theirs["num_nextn_predict_layers"] = config.objective.mtp_num_layers
    if name == "qwen3_moe":
        theirs["mlp_only_layers"] = list(range(ours["first_num_dense_layers"]))
    if family.windows:
        theirs["sliding_window"] = heads.sliding_window_size or (
            config.rope.max_position_embeddings if name == "gpt_oss" else None
        )
    if family.windows in ("switched", "upper"):
        theirs["use_sliding_window"] = heads.sliding_window_size > 0
    if family.windows in ("upper", "alternate"):
        theirs["layer_types"] = [f"{'sliding' if heads.slides(layer) else 'full'}_attention" for layer in range(layers)]
    # In the older spelling, which every version of transformers reads.
    scaling = _rope_scaling(config.rope, heads.attention_type == "mla") or (
        {"rope_type": "default"} if name == "gpt_oss" else None
    )
    return theirs | {"rope_theta": config.rope.rope_max_timescale, "rope_scaling": scaling}


def _rope_scaling(rope: RopeConfig, is_latent: bool) -> dict[str, Any] | None:
    if rope.rope_type == "default":
        return (
            {"rope_type": "linear", "factor": rope.rope_linear_scaling_factor}
            if rope.rope_linear_scaling_factor != 1
            else None
        )
    if rope.rope_type == "llama3.1":
        return {
            "rope_type": "llama3",
            "factor": rope.llama3_rope_factor,
            "low_freq_factor": rope.llama3_low_freq_factor,
            "high_freq_factor": rope.llama3_high_freq_factor,
            "original_max_position_embeddings": rope.llama3_original_context,
        }
    scaling: dict[str, Any] = {
        "rope_type": "yarn",
        "factor": rope.rope_factor,
        "original_max_position_embeddings": rope.original_max_position_embeddings,
        "beta_fast": rope.beta_fast,
        "beta_slow": rope.beta_slow,
        "truncate": rope.rope_truncate,
    }
    is_implied = rope.rope_attention_scaling and rope.rope_attention_factor == -1
    if is_latent and rope.latent_score_scale != 1:
        scaling |= {"mscale": rope.mscale, "mscale_all_dim": rope.mscale}
        is_implied = rope.rotary_gain == 1
    return scaling if is_implied else scaling | {"attention_factor": rope.rotary_gain}

"""Reads a Hugging Face config.json as our keys. A setting that changes the maths is honoured, or refused by name."""

import logging
import math
from typing import Any

from maxmoe.config.families import FAMILIES, OTHER_MODEL_TYPES, REQUIRED, SPELLINGS, Family
from maxmoe.config.hub import ModelFolder
from maxmoe.errors import InputError

logger = logging.getLogger(__name__)

Settings = dict[str, Any]

_NULL_MEANS = {
    "q_lora_rank": 0,
    "shared_experts": 0,
    "first_num_dense_layers": 0,
    "n_routing_groups": -1,
    "topk_routing_group": -1,
}
_NULL_MEANS |= dict.fromkeys(["norm_topk_prob", "rope_interleave", "attention_bias", "logits_via_embedding"], False)
_GPT_OSS_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def read_model(folder: ModelFolder) -> Settings:
    """The keys that a model's folder sets."""
    theirs = folder.read_json("config.json")
    if not theirs:
        raise InputError(f"hf_model_path={folder.name} has no config.json.")
    try:
        ours = translate(theirs)
        ends = folder.read_json("generation_config.json").get("eos_token_id", theirs.get("eos_token_id"))
        ours["eos_token_ids"] = [] if ends is None else ends if isinstance(ends, list) else [ends]
        if model_type(theirs) == "deepseek_v3":
            ours["mtp_num_layers"] = _prediction_depths(folder, theirs)
    except InputError as error:
        raise InputError(f"hf_model_path={folder.name}: {error}") from None
    except (TypeError, AttributeError, ValueError, ZeroDivisionError) as error:
        raise InputError(
            f"hf_model_path={folder.name}: config.json holds a value of the wrong kind ({error})."
        ) from None
    if noise := [name for name in ("attention_dropout", "router_jitter_noise") if theirs.get(name)]:
        logger.warning("Training here adds no noise, so %s in config.json has no effect.", " and ".join(noise))
    if model_type(theirs) == "deepseek_v2" and theirs.get("norm_topk_prob"):
        logger.warning("As in transformers, a deepseek_v2 model ignores norm_topk_prob in its config.json.")
    return ours


def model_type(theirs: Settings) -> str:
    name = OTHER_MODEL_TYPES.get(theirs.get("model_type", ""), theirs.get("model_type"))
    if name not in FAMILIES:
        raise InputError(
            f"model_type={name} is not supported. These are: {', '.join([*FAMILIES, *OTHER_MODEL_TYPES])}."
        )
    return name


def translate(theirs: Settings) -> Settings:
    name = model_type(theirs)
    family = FAMILIES[name]
    ours = {"rope_interleave": False, "normalize_embedding_logits": False} | family.fixed
    for setting, (key, default) in family.settings.items():
        value = _get(theirs, setting, default)
        if value is REQUIRED:
            raise InputError(f"config.json lacks {setting}.")
        ours[key] = _NULL_MEANS.get(key) if value is None else value
    heads, layers = ours["base_num_query_heads"], ours["base_num_decoder_layers"]
    if not isinstance(layers, int) or layers > 10_000:
        raise InputError(f"num_hidden_layers={layers} must be a whole number, of at most 10,000.")
    ours["base_num_kv_heads"] = ours.get("base_num_kv_heads") or heads
    if "head_dim" in ours:
        ours["head_dim"] = ours["head_dim"] or ours["base_emb_dim"] // heads
    _only(theirs, "hidden_act", "silu", "swish")
    if name.startswith("deepseek"):
        ours |= _deepseek_routing(theirs, name)
    if name == "qwen3_moe":
        ours["first_num_dense_layers"] = _leading_dense_layers(theirs, layers)
    rope = theirs.get("rope_scaling") or theirs.get("rope_parameters") or (_GPT_OSS_ROPE if name == "gpt_oss" else {})
    return ours | _windows(theirs, family, layers) | _rope(theirs, rope, family, ours["max_position_embeddings"])


def _get(theirs: Settings, setting: str, default: Any) -> Any:
    spellings = next((group for group in SPELLINGS if setting in group), ())
    return next((theirs[name] for name in (setting, *spellings) if name in theirs), default)


def _only(theirs: Settings, setting: str, *supported: Any) -> None:
    if theirs.get(setting) is not None and theirs[setting] not in supported:
        raise InputError(f"{setting}={theirs[setting]} is not supported, only {' or '.join(map(str, supported))}.")


def _deepseek_routing(theirs: Settings, name: str) -> Settings:
    _only(theirs, "moe_layer_freq", 1)
    _only(theirs, "mlp_bias", False)
    _only(theirs, "scoring_func", "sigmoid" if name == "deepseek_v3" else "softmax")
    _only(theirs, "topk_method", *(["noaux_tc"] if name == "deepseek_v3" else ["greedy", "group_limited_greedy"]))
    is_greedy = name == "deepseek_v2" and theirs.get("topk_method", "greedy") == "greedy"
    return {"n_routing_groups": -1, "topk_routing_group": -1} if is_greedy or theirs.get("n_group") == 1 else {}


def _leading_dense_layers(theirs: Settings, layers: int) -> int:
    step, listed = theirs.get("decoder_sparse_step", 1), theirs.get("mlp_only_layers") or []
    dense = [layer for layer in range(layers) if layer in listed or (layer + 1) % step]
    if dense != list(range(len(dense))):
        raise InputError(
            f"decoder_sparse_step={step} and mlp_only_layers={listed} put a dense layer after an MoE layer, "
            "which is not supported."
        )
    return len(dense)


def _windows(theirs: Settings, family: Family, layers: int) -> Settings:
    size = theirs.get("sliding_window", family.window) if family.windows else None
    if not size or (family.windows in ("switched", "upper") and not theirs.get("use_sliding_window")):
        return {}
    is_ministral = family is FAMILIES["mistral"] and theirs.get("layer_types")
    if family.windows in ("all", "switched") and not is_ministral:
        return {"sliding_window_size": size}
    if kinds := theirs.get("layer_types"):
        if len(kinds) != layers or set(kinds) - {"sliding_attention", "full_attention"}:
            raise InputError(f"layer_types must name sliding_attention or full_attention for each of {layers} layers.")
        slides = [kind == "sliding_attention" for kind in kinds]
    else:
        is_upper = family.windows == "upper"
        slides = [
            layer >= theirs.get("max_window_layers", 28) if is_upper else layer % 2 == 0 for layer in range(layers)
        ]
    period = next(size for size in range(1, layers + 1) if slides[size:] == slides[: layers - size])
    return {"sliding_window_size": size, "sliding_window_pattern": slides[:period]}


def _rope(theirs: Settings, rope: Settings, family: Family, context: int) -> Settings:
    if any(isinstance(value, dict) for value in rope.values()):
        raise InputError("rope_parameters that differ between layers are not supported.")
    rope = {
        "rope_type": rope.get("type", "default"),
        "partial_rotary_factor": theirs.get("partial_rotary_factor"),
    } | rope
    _only(rope, "partial_rotary_factor", 1)
    _only(rope, "rope_type", "default", "linear", "yarn", "llama3")
    ours = {"rope_max_timescale": rope.get("rope_theta") or theirs.get("rope_theta") or family.rope_theta}
    original = theirs.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings", context)
    if rope["rope_type"] == "yarn":
        return ours | _yarn(rope, original, context)
    if rope["rope_type"] == "default":
        return ours
    _only(rope, "mscale_all_dim", 0)
    if rope["rope_type"] == "linear":
        return ours | {"rope_linear_scaling_factor": rope.get("factor")}
    factors = {f"llama3_{name}": rope.get(name) for name in ("low_freq_factor", "high_freq_factor")}
    return (
        ours
        | factors
        | {"rope_type": "llama3.1", "llama3_rope_factor": rope.get("factor"), "llama3_original_context": original}
    )


def _yarn(rope: Settings, original: int, context: int) -> Settings:
    factor = rope.get("factor") or context / original
    whole, rotary = rope.get("mscale_all_dim") or 0, rope.get("mscale")
    gain = rope.get("attention_factor")
    if gain is None and whole and rotary:
        gain = (0.1 * rotary * math.log(factor) + 1) / (0.1 * whole * math.log(factor) + 1)
    return {
        "rope_type": "yarn",
        "rope_factor": factor,
        "original_max_position_embeddings": original,
        # Our mscale applies only to an extended context, and theirs always.
        "max_position_embeddings": math.ceil(original * factor) if whole and context <= original else context,
        "beta_fast": rope.get("beta_fast") or 32,
        "beta_slow": rope.get("beta_slow") or 1,
        "rope_truncate": rope.get("truncate", True),
        "mscale": whole,
        "rope_attention_scaling": gain is None,
        "rope_attention_factor": -1 if gain in (None, 1) else gain,
    }


def announced_depths(theirs: Settings) -> int:
    """Of multi-token prediction."""
    return _get(theirs, "num_nextn_predict_layers", 0) or 0


def _prediction_depths(folder: ModelFolder, theirs: Settings) -> int:
    announced, layers = announced_depths(theirs), theirs["num_hidden_layers"]
    try:
        is_stored = not announced or any(name.startswith(f"model.layers.{layers}.") for name in folder.tensor_files())
    except InputError:  # A config alone is enough to plan and compile. Loading the weights reports this.
        return announced
    if not is_stored:
        logger.info("config.json announces a multi-token prediction (MTP) layer that the files lack, so it is dropped.")
    return announced if is_stored else 0

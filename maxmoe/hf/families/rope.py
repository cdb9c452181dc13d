"""Rotary positions, between config.json and our keys."""

import math

from maxmoe.config.sections.architecture import RopeConfig
from maxmoe.hf.families.settings import Settings, allow_only
from maxmoe.io.errors import InputError


def read_rope(
    theirs: Settings, default_theta: float, default_scaling: Settings, default_share: float | None, context: int
) -> Settings:
    """Reads both the older spelling, `rope_scaling` beside `rope_theta`, and the newer one, `rope_parameters`.

    `default_share` is None for a family that always rotates whole heads.
    """
    given = theirs.get("rope_scaling") or theirs.get("rope_parameters") or default_scaling
    if any(isinstance(value, dict) for value in given.values()):
        raise InputError("rope_parameters that differ between layers are not supported.")
    rope = {"rope_type": given.get("type", "default"), "partial_rotary_factor": theirs.get("partial_rotary_factor")}
    rope |= given
    allow_only(rope, "rope_type", "default", "linear", "yarn", "llama3")
    ours = {"rope_max_timescale": rope.get("rope_theta") or theirs.get("rope_theta") or default_theta}
    if default_share is None:
        allow_only(rope, "partial_rotary_factor", 1)
    else:
        ours["partial_rotary_factor"] = rope["partial_rotary_factor"] or default_share
    original = theirs.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings", context)
    if rope["rope_type"] == "default":
        return ours
    if rope["rope_type"] == "yarn":
        return ours | _read_yarn(rope, original, context)
    allow_only(rope, "mscale_all_dim", 0)
    if rope["rope_type"] == "linear":
        return ours | {"rope_linear_scaling_factor": rope.get("factor")}
    return ours | {
        "rope_type": "llama3.1",
        "llama3_rope_factor": rope.get("factor"),
        "llama3_low_freq_factor": rope.get("low_freq_factor"),
        "llama3_high_freq_factor": rope.get("high_freq_factor"),
        "llama3_original_context": original,
    }


def yarn_temperature(factor: float, mscale: float = 1.0) -> float:
    """Gives YaRN's gain for a context that is stretched by `factor`."""
    return 0.1 * mscale * math.log(factor) + 1


def _read_yarn(rope: Settings, original: int, context: int) -> Settings:
    factor = rope.get("factor") or context / original
    score_mscale = rope.get("mscale_all_dim") or 0
    rotary_mscale = rope.get("mscale")
    gain = rope.get("attention_factor")
    if gain is None and score_mscale and rotary_mscale:
        gain = yarn_temperature(factor, rotary_mscale) / yarn_temperature(factor, score_mscale)
    # Our mscale applies only to an extended context, and theirs always.
    needs_extending = score_mscale and context <= original
    return {
        "rope_type": "yarn",
        "rope_factor": factor,
        "original_max_position_embeddings": original,
        "max_position_embeddings": math.ceil(original * factor) if needs_extending else context,
        "beta_fast": rope.get("beta_fast") or 32,
        "beta_slow": rope.get("beta_slow") or 1,
        "rope_truncate": rope.get("truncate", True),
        "mscale": score_mscale,
        "rope_attention_scaling": gain is None,
        "rope_attention_factor": -1 if gain in (None, 1) else gain,
    }


def write_rope_scaling(rope: RopeConfig) -> Settings | None:
    """Gives `rope_scaling`, the older spelling, which every version of transformers reads."""
    if rope.rope_type in ("default", "nope"):
        factor = rope.rope_linear_scaling_factor
        return None if factor == 1 else {"rope_type": "linear", "factor": factor}
    if rope.rope_type == "llama3.1":
        return {
            "rope_type": "llama3",
            "factor": rope.llama3_rope_factor,
            "low_freq_factor": rope.llama3_low_freq_factor,
            "high_freq_factor": rope.llama3_high_freq_factor,
            "original_max_position_embeddings": rope.llama3_original_context,
        }
    scaling: Settings = {
        "rope_type": "yarn",
        "factor": rope.rope_factor,
        "original_max_position_embeddings": rope.original_max_position_embeddings,
        "beta_fast": rope.beta_fast,
        "beta_slow": rope.beta_slow,
        "truncate": rope.rope_truncate,
    }
    has_default_gain = rope.rope_attention_scaling and rope.rope_attention_factor == -1
    return scaling if has_default_gain else scaling | {"attention_factor": rope.rotary_gain}

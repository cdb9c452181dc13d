"""Sliding windows, between config.json and our keys."""

from collections.abc import Callable

from maxmoe.config.groups.model import Architecture
from maxmoe.hf.families.settings import Settings, shortest_period
from maxmoe.io.errors import InputError

SLIDING = "sliding_attention"
FULL = "full_attention"


def in_every_layer(size: int | None) -> Settings:
    """Gives our keys for a window of this size in all layers."""
    return {"sliding_window_size": size} if size else {}


def by_layer(theirs: Settings, size: int | None, slides_by_default: Callable[[int], bool]) -> Settings:
    """Reads `layer_types`. Where it is absent, `slides_by_default` says whether a layer has the window."""
    if not size:
        return {}
    layers = theirs["num_hidden_layers"]
    kinds = theirs.get("layer_types") or [SLIDING if slides_by_default(layer) else FULL for layer in range(layers)]
    if len(kinds) != layers or set(kinds) - {SLIDING, FULL}:
        raise InputError(f"layer_types must name {SLIDING} or {FULL} for each of {layers} layers.")
    return {"sliding_window_size": size, "sliding_window_pattern": [kind == SLIDING for kind in shortest_period(kinds)]}


def qwen_size(theirs: Settings) -> int | None:
    """Reads a window's size in Qwen's spelling, which names one even where a switch leaves the window off."""
    return theirs.get("sliding_window", 4096) if theirs.get("use_sliding_window") else None


def as_qwen_size(size: int) -> Settings:
    return {"sliding_window": size or None, "use_sliding_window": size > 0}


def layer_types(config: Architecture) -> list[str]:
    """Gives `layer_types` of config.json."""
    return [SLIDING if layer.spec.window else FULL for layer in config.spec.layers]

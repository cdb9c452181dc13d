"""Sliding windows, between config.json and our keys."""

from collections.abc import Callable

from maxmoe.config.schema import Config
from maxmoe.hf.families.settings import Settings, shortest_period
from maxmoe.io.errors import InputError

SLIDING, FULL = "sliding_attention", "full_attention"


def in_every_layer(size: int | None) -> Settings:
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


def layer_types(config: Config) -> list[str]:
    return [SLIDING if layer.spec.window else FULL for layer in config.spec.layers]

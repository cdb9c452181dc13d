"""Finds the keys that other keys, or the hardware, leave without effect."""

from collections import defaultdict
from collections.abc import Set

from maxmoe.config.defaults import base_config, changed_keys
from maxmoe.config.groups.group import Group
from maxmoe.config.groups.model import ARCHITECTURE_KEYS, Architecture, ModelSettings
from maxmoe.config.parsing.conditions import Applies
from maxmoe.config.schema import Config
from maxmoe.config.sections.step import SplashConfig, TileConfig


def failed_causes(config: Group, key: str) -> list[str]:
    """Lists the keys whose values leave `key` without effect."""
    section = Config.sections()[Config.section_of_key()[key]]
    of_key = [note for note in Config.field(key).metadata if isinstance(note, Applies)]
    return [condition.cause_in(config) for condition in (*section.applies, *of_key) if not condition.holds(config)]


def idle_keys(config: Config, changed: Set[str]) -> str:
    """Names the changed keys that do nothing in this config, each with the setting that is the reason."""
    by_cause = defaultdict(list)
    for key in filter(changed.__contains__, Config.section_of_key()):
        if causes := [cause for cause in failed_causes(config, key) if cause != key]:
            by_cause[causes[0]].append(key)
    return "; ".join(f"{', '.join(keys)} (with {cause}={getattr(config, cause)})" for cause, keys in by_cause.items())


def keys_without_effect(config: Architecture) -> set[str]:
    """Lists the keys of the architecture on which this model's function does not depend."""
    return {key for key in ARCHITECTURE_KEYS if failed_causes(config, key)}


def keys_for_a_tpu(config: ModelSettings, interprets: bool) -> list[str]:
    """Lists the changed keys that only a TPU's kernels and compiler read.

    A host that `interprets` TPU kernels runs a named one with its tiles, so there the tile keys do have an effect.
    """
    keys = [*SplashConfig.model_fields, "libtpu_flags", "allow_split_physical_axes"]
    if config.kernels.gmm_backend == "auto" or not interprets:
        keys += ["use_gmm_v2_tiling_fn", *TileConfig.model_fields]
    changed = changed_keys(config, base_config())
    return [key for key in keys if key in changed]

"""Merges layers of settings, validates the result, and gives the configs that no user has changed."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from maxmoe.config import sources
from maxmoe.config.groups.group import Group
from maxmoe.config.parsing import values
from maxmoe.config.parsing.fields import faults_by_key
from maxmoe.config.schema import Config
from maxmoe.config.sources import Layer

_FLAG_KEYS = ("libtpu_flags", "xla_flags")
RULES = "logical_axis_rules"
OVERRIDE_RULES = "override_logical_axis_rules"
TEACHER = "teacher_overrides"
TEACHER_WEIGHT_KEYS = ("hf_model_path", "load_parameters_path", "load_full_state_path", "run_name")
# A higher layer adds to the values of these, where it replaces any other.
MERGED_KEYS = (*_FLAG_KEYS, RULES, OVERRIDE_RULES, TEACHER)


def parse(key: str, layer: Layer) -> Any:
    """Gives one key's value in its own type, and raises ValueError if it has none."""
    annotation: Any = Config.field(key).annotation if key in Config.section_of_key() else bool
    return _adapter(annotation).validate_python(values.prepare(layer[key].value, annotation))


_adapter = functools.cache(TypeAdapter)


def parse_or(fallback: Any, key: str, layer: Layer) -> Any:
    """Gives a key's value before validation, or `fallback` for a bad one, which validation will report."""
    with contextlib.suppress(ValueError):
        return parse(key, layer)
    return fallback


def flatten(layers: Sequence[Layer]) -> Layer:
    """Gives each key its value in the highest layer that sets it. Those of MERGED_KEYS join all layers' instead."""
    settings = {key: setting for layer in layers for key, setting in layer.items()}
    merges: dict[str, Any] = {RULES: _merge_rules, TEACHER: _merge_teachers}
    merges |= {key: functools.partial(_merge_flags, key) for key in _FLAG_KEYS}
    for key, merge in merges.items():
        if key in settings:
            with contextlib.suppress(ValueError):  # A malformed value stays as it is, for validation to report.
                settings[key] = dataclasses.replace(settings[key], value=merge(layers))
    return settings


def _merge_flags(key: str, layers: Sequence[Layer]) -> list[str]:
    """Joins all layers' compiler flags. Of those with one name, the highest layer's stays."""
    flags = (flag for layer in layers if key in layer for flag in parse(key, layer))
    return list({flag.partition("=")[0]: flag for flag in flags}.values())


def _merge_teachers(layers: Sequence[Layer]) -> dict[str, Any]:
    """Joins the layers' keys for the teacher. An empty mapping drops all lower ones, and new weights the old."""
    merged: dict[str, Any] = {}
    for keys in (parse(TEACHER, layer) for layer in layers if TEACHER in layer):
        is_another = any(keys.get(key) and key not in merged for key in TEACHER_WEIGHT_KEYS)
        outdated = merged if not keys else TEACHER_WEIGHT_KEYS if is_another else ()
        merged = {key: value for key, value in merged.items() if key not in outdated} | keys
    return merged


def _merge_rules(layers: Sequence[Layer]) -> list[tuple[str, tuple[str, ...]]]:
    """Joins the layers' rules. A layer's replace lower ones of the same name, or all under the override flag."""
    rules: list[tuple[str, tuple[str, ...]]] = []
    above: Layer = {}
    replaced = False
    for layer in reversed(layers):
        above = layer | above
        if RULES in layer:
            named = {name for name, _ in rules}
            added = [rule for rule in parse(RULES, layer) if rule[0] not in named]
            # A dropped name keeps an empty rule, so that a saved config reloads without reviving it.
            rules += [(name, ()) for name in dict(added)] if replaced else added
            replaced = replaced or (OVERRIDE_RULES in above and parse_or(False, OVERRIDE_RULES, above))
    return rules


def validate(settings: Layer, fallback: Layer) -> tuple[Config, dict[str, str]]:
    """Gives the config, with `fallback` in place of bad values so that checking can go on, and each bad key's fault."""
    parts = {}
    faults: dict[str, str] = {}
    for name, section in Config.sections().items():
        given = {key: settings[key].value for key in section.model_fields}
        try:
            parts[name] = section(**given)
        except ValidationError as error:
            faults |= (bad := faults_by_key(error))
            parts[name] = section(**given | {key: fallback[key].value for key in bad})
    return Config.model_validate(parts), faults


@functools.cache
def logical_axes() -> frozenset[str]:
    """Lists the names that arrays' axes have, each of which has a rule in base.yml."""
    return frozenset(name for name, _ in parse(RULES, sources.read_base()))


@functools.cache
def preset_config(name: str) -> Config:
    """Gives base.yml under one preset, with no environment."""
    preset = [] if name == sources.NO_PRESET else sources.read_chain(sources.presets()[name])
    return validate(flatten([sources.read_base(), *preset]), fallback={})[0]


def base_config() -> Config:
    """Gives base.yml alone, with no preset."""
    return preset_config(sources.NO_PRESET)


def changed_keys(config: Group, defaults: Config) -> set[str]:
    """Lists the keys of a config, or of a group of its sections, that have other values than in `defaults`."""
    return {key for key in config.section_of_key() if getattr(config, key) != getattr(defaults, key)}


def changed_by_user(config: Config) -> set[str]:
    """Lists the keys that the user has set to other values than base.yml and the preset give them."""
    return {key for key in changed_keys(config, preset_config(config.run.model_name)) if config.origin(key).is_chosen}

"""Resolves layers of flat keys into one validated Config, and reports every fault together."""

import contextlib
import dataclasses
import functools
import logging
import os
import re
import reprlib
from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from maxmoe.config import checks, from_hf, sources, spellings, values
from maxmoe.config.hub import ModelFolder
from maxmoe.config.idle import idle_keys
from maxmoe.config.schema import ARCHITECTURE_KEYS, Config, section_of_key, sections
from maxmoe.config.sections.architecture import MoeConfig
from maxmoe.config.sources import Layer, Setting
from maxmoe.errors import InputError, did_you_mean

logger = logging.getLogger(__name__)

_TOKENIZERS = {
    "tokenizer.json": "huggingface",
    "tokenizer.model": "sentencepiece",
    "tiktoken.model": "tiktoken",
    "vocab.json": "huggingface",
}
_FLAGS = "libtpu_flags"
_HF_MODEL, _SECRET = "hf_model_path", "hf_access_token"
_OVERRIDE_MODEL = "override_model_config"
_RULES, _OVERRIDE_RULES = "logical_axis_rules", "override_logical_axis_rules"


def load_config(path: str | os.PathLike[str] = "base.yml", /, **overrides: Any) -> Config:
    """Loads a config file. Keyword arguments rank highest, as the command line does."""
    return _resolve(path, {key: Setting(value, "keyword argument") for key, value in overrides.items()}, [])


def config_from_arguments(path: str, arguments: Sequence[str]) -> Config:
    """Loads a config file with `key=value` arguments, of which the last for a key wins."""
    overrides, problems = {}, []
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if key and equals:
            overrides[key] = Setting(value, "command line")
        else:
            shown = re.sub(r"hf_[A-Za-z0-9]{20,}", "***", argument)
            problems.append(f"{shown!r} (command line): expected key=value, with no spaces around the sign.")
    return _resolve(path, overrides, problems)


def _resolve(path: str | os.PathLike[str], overrides: Layer, problems: list[str]) -> Config:
    base = sources.read_file(sources.BASE)
    user_layers = [*sources.read_user_chain(path), sources.read_environment(), overrides]
    accepted = _take_maxtext_keys(user_layers, problems)
    problems += _unknown_keys(user_layers, known=base)

    given = _flatten(user_layers)
    model_layers = _read_model(base, given, problems)
    default_layers = [base, *model_layers, _implied(base | given)]
    default_settings = _flatten(default_layers)
    fallback = _flatten([base, *(layer for layer in model_layers if _HF_MODEL not in layer)])
    defaults, _ = _validate(default_settings, fallback)
    settings = _flatten([*default_layers, *user_layers])
    config, faults = _validate(settings, fallback)
    problems += [f"{_describe(key, settings)}: {fault}." for key, fault in faults.items()]

    changed = {key for key in section_of_key() if getattr(config, key) != getattr(defaults, key)}
    preset_keys = _flatten(model_layers).keys() - (MoeConfig.model_fields.keys() if config.hub.upcycle else set())
    model = config.hub.hf_model_path or f"the preset {config.run.model_name}"
    contradicted = [key for key in ARCHITECTURE_KEYS if key in changed and key in preset_keys]
    from_files = [key for key in contradicted if settings[key].from_file]
    if not _is_true(_OVERRIDE_MODEL, settings, problems) and from_files:
        listed = ", ".join(f"{_describe(key, settings)} against {getattr(defaults, key)}" for key in from_files)
        problems.append(f"A file contradicts {model}: {listed}. To mean it, add `{_OVERRIDE_MODEL}: true`.")
    for keys, reason in checks.conflicts(config, changed, logical_axes=_logical_axes(base)):
        if not faults.keys() & keys:  # Otherwise the check saw a default that stands in for a bad value.
            problems.append(f"{', '.join(_describe(key, settings) for key in keys)}: {reason}")
    if problems:
        heading = "The config has a problem:" if len(problems) == 1 else f"The config has {len(problems)} problems:"
        raise InputError("\n  - ".join([heading, *problems]))

    if contradicted:
        listed = ", ".join(f"{key}={getattr(config, key)}" for key in contradicted)
        logger.info("Changed from %s: %s", model, listed)
    if idle := idle_keys(config, changed):
        logger.warning("These keys have no effect here: %s", idle)
    if accepted:
        logger.info("These keys of MaxText are accepted and have no effect: %s", ", ".join(accepted))
    return config


def _take_maxtext_keys(layers: list[Layer], problems: list[str]) -> list[str]:
    """Respells keys in place, and removes and returns those without effect."""
    for layer in layers:
        for other, key in spellings.OTHER_SPELLINGS.items():
            if other in layer and key in layer:
                problems.append(f"{_describe(other, layer)}, {_describe(key, layer)}: one key under two names.")
            if other in layer:
                layer[key] = layer.pop(other)
    return sorted({key for layer in layers for key in spellings.WITHOUT_EFFECT if layer.pop(key, None)})


def _unknown_keys(layers: list[Layer], known: Layer) -> list[str]:
    problems = []
    for layer in layers:
        for key in [key for key in layer if key not in known]:
            hint = " Only a file can have one." if key == "base_config" else did_you_mean(key, known)
            problems.append(f"{key} ({layer.pop(key).origin}): unknown key.{hint}")
    return problems


def _text(key: str, settings: Layer) -> str:
    with contextlib.suppress(ValueError):  # Validation reports it.
        return _parse(key, settings)
    return ""


def _read_model(base: Layer, given: Layer, problems: list[str]) -> list[Layer]:
    """The preset, and above it the architecture of `hf_model_path`."""
    settings = base | given
    if not (name := _text(_HF_MODEL, settings)):
        return _read_preset(settings["model_name"], problems)
    presets = _read_preset(given["model_name"], problems) if "model_name" in given else []
    try:
        ours = from_hf.read_model(ModelFolder(name, _text(_SECRET, settings)))
    except InputError:
        if _is_true(_OVERRIDE_MODEL, settings, []) and "base_emb_dim" in given:  # A saved config outlives the folder.
            return presets
        raise
    ours = (
        {key: base[key].value for key in ARCHITECTURE_KEYS} | ours | {"model_name": sources.NO_PRESET, _HF_MODEL: name}
    )
    if _is_true("upcycle", settings, []):
        if ours["num_experts"] != base["num_experts"].value:
            problems.append(f"{_describe('upcycle', settings)}: {name} has experts already.")
        ours |= {"num_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": True}
    return [*presets, {key: Setting(value, f"config.json of {name}") for key, value in ours.items()}]


def _implied(settings: Layer) -> Layer:
    """Defaults that follow from other keys."""
    implied: dict[str, Any] = {}
    if path := _text("tokenizer_path", settings):
        kinds = {".model": "sentencepiece", ".tiktoken": "tiktoken"}
        implied["tokenizer_type"] = kinds.get(os.path.splitext(path)[1].lower(), "huggingface")
    elif (name := _text(_HF_MODEL, settings)) and settings["tokenizer_type"].origin.startswith(sources.BASE.name):
        implied["tokenizer_type"] = "huggingface"  # If the hub cannot say, the first use of it fails. Bytes would not.
        with contextlib.suppress(InputError):
            folder = ModelFolder(name, _text(_SECRET, settings))
            implied["tokenizer_type"] = next((kind for file, kind in _TOKENIZERS.items() if folder.find(file)), "byte")
    if _is_true("use_sft", settings, []):
        implied |= dict.fromkeys(["train_data_columns", "eval_data_columns"], "messages")
    return {key: Setting(value, "implied") for key, value in implied.items()}


def _read_preset(model_name: Setting, problems: list[str]) -> list[Layer]:
    name, presets = str(model_name.value), sources.presets()
    if name in presets:
        return sources.read_chain(presets[name])
    if name != sources.NO_PRESET:
        problems.append(
            f"model_name={name} ({model_name.origin}): unknown preset.{did_you_mean(name, presets)} "
            f"There are {', '.join(presets)}, and {sources.NO_PRESET} for none."
        )
    return []


def _flatten(layers: list[Layer]) -> Layer:
    settings = {key: setting for layer in layers for key, setting in layer.items()}
    for key, merge in ((_RULES, _merge_rules), (_FLAGS, _merge_flags)):
        if key in settings:
            with contextlib.suppress(ValueError):  # A malformed value stays as it is, for validation to report.
                settings[key] = dataclasses.replace(settings[key], value=merge(layers))
    return settings


def _parse(key: str, layer: Layer) -> Any:
    annotation: Any = sections()[section_of_key()[key]].model_fields[key].annotation
    return TypeAdapter(annotation).validate_python(values.prepare(layer[key].value, annotation))


def _merge_flags(layers: list[Layer]) -> list[str]:
    """A layer's compiler flags replace lower ones of the same name, and keep the rest."""
    flags = (flag for layer in layers if _FLAGS in layer for flag in _parse(_FLAGS, layer))
    return list({flag.partition("=")[0]: flag for flag in flags}.values())


def _merge_rules(layers: list[Layer]) -> list[tuple[str, tuple[str, ...]]]:
    """A layer's rules replace lower ones of the same name, or all of them under the override flag."""
    rules: list[tuple[str, tuple[str, ...]]] = []
    above: Layer = {}
    replaced = False
    for layer in reversed(layers):
        above = layer | above
        if _RULES in layer:
            named = {name for name, _ in rules}
            added = [rule for rule in _parse(_RULES, layer) if rule[0] not in named]
            # A dropped name keeps an empty rule, so that a saved config reloads without reviving it.
            rules += [(name, ()) for name in dict(added)] if replaced else added
            replaced = replaced or (_OVERRIDE_RULES in above and _is_true(_OVERRIDE_RULES, above, []))
    return rules


def _logical_axes(base: Layer) -> set[str]:
    return {name for name, _ in _parse(_RULES, base)}


def _is_true(key: str, settings: Layer, problems: list[str]) -> bool:
    try:
        return TypeAdapter(bool).validate_python(settings[key].value)
    except ValidationError:
        problems.append(f"{_describe(key, settings)}: expected true or false.")
        return False


def _validate(settings: Layer, fallback: Layer) -> tuple[Config, dict[str, str]]:
    """The config, with defaults in place of bad values so that checking can go on, and each bad key's fault."""
    parts, faults = {}, {}
    for name, section in sections().items():
        given = {key: settings[key].value for key in section.model_fields}
        try:
            parts[name] = section(**given)
        except ValidationError as error:
            for detail in error.errors():
                key = str(detail["loc"][0])
                message = detail["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
                faults[key] = message.rstrip(".")
                given[key] = fallback[key].value
            parts[name] = section(**given)
    return Config.model_validate(parts), faults


def _describe(key: str, settings: Layer) -> str:
    value = settings[key].value
    shown = value if isinstance(value, str) and len(value) < 200 else reprlib.repr(value)
    return f"{key}{'' if key in (_RULES, _SECRET) else f'={shown}'} ({settings[key].origin})"


@functools.cache
def preset_config(name: str) -> Config:
    """base.yml under one preset, and no environment."""
    layers = [sources.read_file(sources.BASE), *_read_preset(Setting(name, "preset"), [])]
    return _validate(_flatten(layers), fallback={})[0]


def base_config() -> Config:
    return preset_config(sources.NO_PRESET)

"""Resolves layers of flat keys into one validated Config, and reports every fault together."""

import logging
import os
import re
from collections.abc import Sequence, Set
from typing import Any, NamedTuple, Self, cast

from pydantic import PrivateAttr

from maxmoe.commands.loading import maxtext, model
from maxmoe.commands.loading.adapters import implied_by_adapter, without_idle_adapter_keys
from maxmoe.commands.loading.arguments import read_arguments
from maxmoe.commands.loading.model import HF_MODEL, OVERRIDE_MODEL
from maxmoe.commands.loading.objectives import for_scoring, with_columns_of_new_objective
from maxmoe.commands.loading.saved_runs import without_stale_keys
from maxmoe.config import sources
from maxmoe.config.checks import conflicts
from maxmoe.config.checks.idle_keys import idle_keys
from maxmoe.config.defaults import flatten, parse_or, validate
from maxmoe.config.groups.group import config_error
from maxmoe.config.origins import Origin
from maxmoe.config.parsing.values import is_nothing
from maxmoe.config.schema import ARCHITECTURE_KEYS, Config
from maxmoe.config.sections.architecture import MoeConfig
from maxmoe.config.sources import Layer, Setting

logger = logging.getLogger(__name__)

# Other keys' defaults follow from these, or their values are merged with lower layers'.
_KEYS_WITH_CONSEQUENCES = {
    *("model_name", HF_MODEL, "hf_revision", "upcycle", "tokenizer_path", "lora_restore_path"),
    *("use_sft", "use_dpo", "use_grpo", "num_experts", "routed_bias"),
    *("decode_sampling_temperature", "decode_sampling_top_k", "decode_sampling_nucleus_p"),
}


class _Request(NamedTuple):
    """All that a config is resolved from."""

    files: list[Layer]  # The user's file and its `base_config` chain, lowest first.
    above: list[Layer]  # The environment, the command line, and each later change.
    opens_run: bool = False  # Whether the run's folder may be read even in a bucket.
    evaluates: bool = False

    def with_keys(self, keys: dict[str, Any], kind: Origin) -> "_Request":
        layer = {key: Setting(value, "keyword argument", kind=kind) for key, value in keys.items()}
        return self._replace(above=[*self.above, layer])


class LoadedConfig(Config):
    """A config that remembers what the user gave, so that `replace` can resolve it again as `load_config` would."""

    _request: _Request = PrivateAttr(_Request([], []))

    def replace(self, **keys: Any) -> Self:
        if keys.keys() <= Config.section_of_key().keys() - _KEYS_WITH_CONSEQUENCES:
            return super().replace(**keys)
        return cast(Self, _resolve(self._request.with_keys(keys, Origin.KEYWORD), [], checks_combinations=False))

    def _with(self, keys: dict[str, Any], origin: Origin) -> Self:
        copy = super()._with(keys, origin)
        copy._request = self._request.with_keys(keys, origin)
        return copy

    __hash__ = Config.__hash__


def load_config(path: str | os.PathLike[str] = "base.yml", /, **overrides: Any) -> Config:
    """Loads a config file. Keyword arguments rank highest, as the command line does."""
    request = _Request(sources.read_user_chain(path), [sources.read_environment()])
    return _resolve(request.with_keys(overrides, Origin.KEYWORD), [])


def config_from_arguments(
    path: str, arguments: Sequence[str], opens_run: bool = False, evaluates: bool = False
) -> Config:
    """Loads a config file with `key=value` arguments.

    `opens_run` says that the command will read the run's folder, and `evaluates` that it will read the evaluation
    files whatever `eval_interval` says.
    """
    overrides, problems = read_arguments(arguments)
    above = [sources.read_environment(), overrides]
    return _resolve(_Request(sources.read_user_chain(path), above, opens_run, evaluates), problems)


def _resolve(request: _Request, problems: list[str], checks_combinations: bool = True) -> Config:
    base, above = sources.read_base(), flatten(request.above)
    columns = with_columns_of_new_objective(flatten(request.files), above)
    user_layers = [dict(layer) for layer in (*without_stale_keys(request.files, above), columns, *request.above)]
    translation = maxtext.translate(user_layers)
    problems += translation.problems + _take_unknown_keys(user_layers, known=base)
    evaluates = request.evaluates or parse_or("", "submit_command", base | flatten(user_layers)) == "evaluate"
    user_layers.append(for_scoring(flatten(user_layers)) if evaluates else {})
    user_layers.append(model.remembered_revisions(base | flatten(user_layers), request.opens_run))
    user_layers.append(model.pinned_revision(base | flatten(user_layers)))

    given = flatten(user_layers := without_idle_adapter_keys(user_layers))
    model_layers = model.read_model(base, given, problems)
    default_layers = [
        base,
        *model_layers,
        model.implied(flatten([base, *model_layers]), given),
        implied_by_adapter(base, given),
    ]
    fallback = flatten([base, *(layer for layer in model_layers if HF_MODEL not in layer)])
    defaults, _ = validate(flatten(default_layers), fallback)
    settings = flatten([*default_layers, *user_layers])
    config, faults = validate(settings, fallback)
    problems += [f"{settings[key].describe(key)}: {fault}." for key, fault in faults.items()]

    changed = {key for key in Config.section_of_key() if getattr(config, key) != getattr(defaults, key)}
    preset_keys = flatten(model_layers).keys() - (MoeConfig.model_fields.keys() if config.hub.upcycle else set())
    contradicted = [key for key in ARCHITECTURE_KEYS if key in changed and key in preset_keys]
    is_model_named = "model_name" in given or bool(config.hub.hf_model_path)
    problems += _contradictions(config, defaults, settings, contradicted, is_model_named)
    for keys, reason in conflicts.conflicts(config, changed) if checks_combinations else ():
        if not faults.keys() & keys:  # Otherwise the check saw a default that stands in for a bad value.
            problems.append(f"{', '.join(settings[key].describe(key) for key in keys)}: {reason}")
    if problems:
        raise config_error(problems)

    if contradicted and checks_combinations:
        listed = ", ".join(f"{key}={getattr(config, key)}" for key in contradicted)
        logger.info("Changed from %s: %s", _model_name(config), listed)
    if checks_combinations:
        _log_keys_without_effect(config.with_values(eval_interval=1) if evaluates else config, changed, translation)
    loaded = LoadedConfig.model_validate(dict(config))
    idle = {key: setting for key, setting in translation.idle.items() if not is_nothing(setting.value)}
    loaded._origins = {key: setting.kind for key, setting in (given | idle).items()}
    loaded._request = request
    return loaded


def _take_unknown_keys(layers: list[Layer], known: Layer) -> list[str]:
    problems = []
    for layer in layers:
        for key in [key for key in layer if key not in known]:
            # What follows the name may be a value, even a secret one, whose `=` or `:` was mistyped.
            name = re.sub(r"[^\w.\s-].*|(?<=\S)\s.*", " ...", sources.without_secrets(key), flags=re.DOTALL)
            is_parent = key == "base_config"
            reason = "unknown key. Only a file can have one." if is_parent else maxtext.explain_unknown(name, known)
            problems.append(f"{name} ({layer.pop(key).origin}): {reason}")
    return problems


def _model_name(config: Config) -> str:
    return config.hub.hf_model_path or f"the preset {config.run.model_name}"


def _contradictions(
    config: Config, defaults: Config, settings: Layer, contradicted: list[str], is_model_named: bool
) -> list[str]:
    """A file that disagrees with its preset is more often a mistake than a wish, so it must say that it is meant."""
    is_meant = parse_or(None, OVERRIDE_MODEL, settings)
    if is_meant is None:
        return [f"{settings[OVERRIDE_MODEL].describe(OVERRIDE_MODEL)}: expected true or false."]
    from_files = [key for key in contradicted if settings[key].from_file]
    if is_meant or not from_files:
        return []
    listed = ", ".join(f"{settings[key].describe(key)} against {getattr(defaults, key)}" for key in from_files)
    advice = f"To mean it, add `{OVERRIDE_MODEL}: true`."
    if not is_model_named:
        advice = (
            f"That preset is the default. For a model of your own sizes, add `model_name: {sources.NO_PRESET}`. "
            f"To keep the preset's attention, shared expert and other settings, add `{OVERRIDE_MODEL}: true`."
        )
    return [f"A file contradicts {_model_name(config)}: {listed}. {advice}"]


def _log_keys_without_effect(config: Config, changed: Set[str], translation: maxtext.Translation) -> None:
    if idle := idle_keys(config, changed):
        logger.warning("These keys have no effect here: %s", idle)
    if translation.idle:
        logger.info("These keys of MaxText are accepted and have no effect: %s", ", ".join(sorted(translation.idle)))
    for sentence in translation.respelt:
        logger.info("%s", sentence)

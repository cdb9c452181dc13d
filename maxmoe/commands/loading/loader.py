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
from maxmoe.commands.loading.model import HF_MODEL
from maxmoe.commands.loading.objectives import for_scoring, with_columns_of_new_objective, with_teacher_in_one_key
from maxmoe.commands.loading.saved_runs import without_stale_keys
from maxmoe.config import sources
from maxmoe.config.checks.conflicts import conflicts
from maxmoe.config.checks.idle_keys import idle_keys
from maxmoe.config.defaults import MERGED_KEYS, changed_keys, flatten, parse_or, validate
from maxmoe.config.groups.group import config_error
from maxmoe.config.groups.model import ARCHITECTURE_KEYS
from maxmoe.config.origins import Origin
from maxmoe.config.parsing.values import is_nothing
from maxmoe.config.schema import Config
from maxmoe.config.sections.architecture import MoeConfig
from maxmoe.config.sections.episodes import EpisodeConfig
from maxmoe.config.sources import Layer, Setting

logger = logging.getLogger(__name__)

_OVERRIDE_MODEL = "override_model_config"
# Other keys' defaults follow from these, or their values are merged with lower layers'.
_KEYS_WITH_CONSEQUENCES = {
    *("model_name", HF_MODEL, "hf_revision", "upcycle", "tokenizer_path", "run_name", "base_output_directory"),
    *("load_parameters_path", "load_full_state_path", "lora_restore_path", "enable_lora"),
    *("use_sft", "use_dpo", "use_grpo", "distill_on_policy", "environment", "submit_command"),
    *("num_experts", "routed_bias", "routed_bias_update_rate", "load_balance_loss_weight"),
    *("decode_sampling_temperature", "decode_sampling_top_k", "decode_sampling_nucleus_p"),
    *MERGED_KEYS,
}


class _Request(NamedTuple):
    """All that a config is resolved from."""

    files: list[Layer]  # The user's file and its `base_config` chain, lowest first.
    above: list[Layer]  # The environment, the command line, and each later change.
    opens_run: bool = False  # Whether the run's folder may be read even in a bucket.
    evaluates: bool = False
    model_commit: str = ""  # The commit of `hf_model_path` on the hub, once it has been looked up.

    def with_keys(self, keys: dict[str, Any], origin: Origin) -> "_Request":
        layer = {key: Setting(value, "keyword argument", origin) for key, value in keys.items()}
        commit = "" if keys.keys() & {HF_MODEL, "hf_revision"} else self.model_commit
        return self._replace(above=[*self.above, layer], model_commit=commit)


class LoadedConfig(Config):
    """A config that remembers what the user gave, so that `replace` can resolve it again as `load_config` would."""

    _request: _Request = PrivateAttr(_Request([], []))

    def replace(self, **keys: Any) -> Self:
        if keys.keys() <= Config.section_of_key().keys() - _KEYS_WITH_CONSEQUENCES:
            return super().replace(**keys)
        return cast(Self, _resolve(self._request.with_keys(keys, Origin.KEYWORD), [], is_replacement=True))

    def of_another_model(self, **keys: Any) -> Self:
        return cast(Self, _resolve(_Request([], []).with_keys(keys, Origin.KEYWORD), [], is_quiet=True))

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


def _resolve(request: _Request, problems: list[str], is_replacement: bool = False, is_quiet: bool = False) -> Config:
    """Gives the config, or raises InputError with `problems` and all further ones.

    A replacement may be one link of a chain, so its combinations of keys are neither checked nor reported.
    """
    base = sources.read_base()
    user_layers, translation = _user_layers(request, problems)
    given = flatten(user_layers)
    model_layers = model.read_model(base, given, problems)
    implied = model.implied(flatten([base, *model_layers]), given)
    default_layers = [base, *model_layers, implied, implied_by_adapter(base, given)]

    fallback = flatten([base, *(layer for layer in model_layers if HF_MODEL not in layer)])
    defaults, _ = validate(flatten(default_layers), fallback)
    settings = flatten([*default_layers, *user_layers])
    config, faults = validate(settings, fallback)
    problems += [f"{settings[key].describe(key)}: {fault}." for key, fault in faults.items()]

    changed = changed_keys(config, defaults)
    preset_keys = flatten(model_layers).keys() - (MoeConfig.model_fields.keys() if config.hub.upcycle else set())
    contradicted = [key for key in ARCHITECTURE_KEYS if key in changed and key in preset_keys]
    is_model_named = "model_name" in given or bool(config.hub.hf_model_path)
    problems += _contradictions(config, defaults, settings, contradicted, is_model_named)
    for keys, reason in () if is_replacement else conflicts(config, changed):
        if not faults.keys() & keys:  # Otherwise the check saw a default that stands in for a bad value.
            problems.append(f"{', '.join(settings[key].describe(key) for key in keys)}: {reason}")
    if problems:
        raise config_error(problems)

    if not (is_replacement or is_quiet):
        evaluates = _evaluates(request, given)  # That command and prune read held-out data without eval_interval.
        in_use = config.with_values(eval_interval=1) if evaluates or config.pruning.prune_to_experts > 0 else config
        needed = {*sources.saved_keys(given), *(EpisodeConfig.model_fields if evaluates else ())}
        _log_notes(in_use, changed - needed, contradicted, translation)
    loaded = LoadedConfig.model_validate(dict(config))
    idle = {key: setting for key, setting in translation.idle.items() if not is_nothing(setting.value)}
    loaded._origins = {key: setting.origin for key, setting in (given | idle).items()}
    loaded._request = request._replace(model_commit=config.hub.hf_revision)
    return loaded


def _user_layers(request: _Request, problems: list[str]) -> tuple[list[Layer], maxtext.Translation]:
    """Gives the layers that rank above all defaults, lowest first, with only known keys in maxmoe's spelling."""
    base = sources.read_base()
    above = flatten(request.above)
    columns = with_columns_of_new_objective(flatten(request.files), above)
    ranked = (*without_stale_keys(request.files, above), columns, *request.above)
    layers = [with_teacher_in_one_key(dict(layer)) for layer in ranked]
    translation = maxtext.translate(layers)
    problems += translation.problems + _take_unknown_keys(layers, known=base)
    if _evaluates(request, flatten(layers)):
        layers.append(for_scoring(flatten(layers)))
    layers.append(model.remembered_revisions(base | flatten(layers), request.opens_run))
    layers.append(model.pinned_revision(base | flatten(layers), request.model_commit))
    return without_idle_adapter_keys(layers), translation


def _evaluates(request: _Request, given: Layer) -> bool:
    return request.evaluates or parse_or("", "submit_command", sources.read_base() | given) == "evaluate"


def _take_unknown_keys(layers: list[Layer], known: Layer) -> list[str]:
    """Removes unknown keys from the layers, and gives a problem for each."""
    problems = []
    for layer in layers:
        for key in [key for key in layer if key not in known]:
            # What follows the name may be a value, even a secret one, whose `=` or `:` was mistyped.
            name = re.sub(r"[^\w.\s-].*|(?<=\S)\s.*", " ...", sources.without_secrets(key), flags=re.DOTALL)
            is_parent = key == "base_config"
            reason = "unknown key. Only a file can have one." if is_parent else maxtext.explain_unknown(name, known)
            problems.append(f"{name} ({layer.pop(key).place}): {reason}")
    return problems


def _model_name(config: Config) -> str:
    return config.hub.hf_model_path or f"the preset {config.run.model_name}"


def _contradictions(
    config: Config, defaults: Config, settings: Layer, contradicted: list[str], is_model_named: bool
) -> list[str]:
    """Gives a problem if a file contradicts its preset without saying that it means to. That is mostly a mistake."""
    is_meant = parse_or(None, _OVERRIDE_MODEL, settings)
    if is_meant is None:
        return [f"{settings[_OVERRIDE_MODEL].describe(_OVERRIDE_MODEL)}: expected true or false."]
    from_files = [key for key in contradicted if settings[key].origin.is_file]
    if is_meant or not from_files:
        return []
    listed = ", ".join(f"{settings[key].describe(key)} against {getattr(defaults, key)}" for key in from_files)
    advice = f"To mean it, add `{_OVERRIDE_MODEL}: true`."
    if not is_model_named:
        advice = (
            f"That preset is the default. For a model of your own sizes, add `model_name: {sources.NO_PRESET}`. "
            f"To keep the preset's attention, shared expert and other settings, add `{_OVERRIDE_MODEL}: true`."
        )
    return [f"A file contradicts {_model_name(config)}: {listed}. {advice}"]


def _log_notes(config: Config, changed: Set[str], contradicted: list[str], translation: maxtext.Translation) -> None:
    """Logs the keys that differ from the model's, that have no effect, or that were respelt."""
    if contradicted:
        listed = ", ".join(f"{key}={getattr(config, key)}" for key in contradicted)
        logger.info("Changed from %s: %s", _model_name(config), listed)
    if idle := idle_keys(config, changed):
        logger.warning("These keys have no effect here: %s", idle)
    if translation.idle:
        logger.info("These keys of MaxText are accepted and have no effect: %s", ", ".join(sorted(translation.idle)))
    for sentence in translation.respelt:
        logger.info("%s", sentence)

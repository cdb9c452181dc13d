"""Decides which weights a command other than `train` reads: the run's checkpoint, or those that a key names."""

from typing import Any, Generic, NamedTuple, TypeVar

from etils import epath

from maxmoe.checkpoint.storage.store import Checkpoint, chosen_step, saved_steps, step_folder
from maxmoe.config.defaults import base_config
from maxmoe.config.groups.weights import TRAINING_KEYS, TRAINING_TASK_KEYS, WeightSettings
from maxmoe.config.origins import Origin
from maxmoe.io.errors import InputError
from maxmoe.io.hub import ModelFolder
from maxmoe.io.paths import exists

# The keys that name a whole model. Each outranks those after it.
_MODEL_KEYS = ("load_full_state_path", "load_parameters_path", "hf_model_path")
_ADAPTER_KEY = "lora_restore_path"


_Settings = TypeVar("_Settings", bound=WeightSettings)


class Choice(NamedTuple, Generic[_Settings]):
    """The weights that a command reads."""

    checkpoint: epath.Path | None  # The run's checkpoint, or None for the weights that the config's keys name.
    config: _Settings  # The command's config, less any key of a file that would outrank the chosen weights.


def choose_weights(config: _Settings) -> Choice[_Settings]:
    """Chooses the weights that the command line names, or else the run's checkpoint, or else those of a file."""
    named = _named_directly(config)
    path = chosen_step(config)
    if not named or (path and _describe_the_run(named, Checkpoint(path), config)):
        return Choice(path, config)
    # A file's key that ranks above the named ones is cleared, and so is a file's adapter, which was for other weights.
    highest = next((key for key in _MODEL_KEYS if key in named), "load_parameters_path")
    outranking = {*_MODEL_KEYS[: _MODEL_KEYS.index(highest)], _ADAPTER_KEY} - set(named)
    return Choice(None, config.with_values(**{key: "" for key in outranking if getattr(config, key)}))


def _named_directly(config: WeightSettings) -> list[str]:
    """Lists the keys of weights that are set on the command line or as keyword arguments."""
    return [key for key in (*_MODEL_KEYS, _ADAPTER_KEY) if getattr(config, key) and config.origin(key).is_direct]


def _describe_the_run(named: list[str], checkpoint: Checkpoint, config: WeightSettings) -> bool:
    """Whether the `named` keys only say how the run began, and so ask for its checkpoint and no other weights."""
    if config.checkpoints.checkpoint_step != -1 and config.origin("checkpoint_step").is_direct:
        return True
    # A notebook has one config for `fit` and for `load_model`, as a command line with run_name has for all commands.
    trains_in_python = any(config.origin(key) is Origin.KEYWORD for key in _training_keys(config))
    names_the_run = trains_in_python or bool(config.run.run_name and config.origin("run_name").is_direct)

    def describes(key: str) -> bool:
        if key == _ADAPTER_KEY and not checkpoint.config["enable_lora"]:
            return True  # These adapters go on top of the checkpoint.
        if getattr(config, key) == checkpoint.config[key]:
            return names_the_run
        return _has_moved(key, checkpoint.frozen_record.get("origin", {}))

    return all(map(describes, named))


def _has_moved(key: str, origin: dict[str, Any]) -> bool:
    """Whether a run's frozen weights have left the place that `key` gave them. Fingerprints check the new place."""
    if not (name := origin.get(key)) or key == _ADAPTER_KEY:
        return False
    return not ModelFolder(name).is_on_the_hub and not exists(step_folder(name))


def _training_keys(config: WeightSettings) -> list[str]:
    """Lists the keys by which a config describes training, and not just a model."""
    given = [key for key in TRAINING_KEYS if config.origin(key) is not Origin.DEFAULT]
    found = [key for key in given if getattr(config, key) != getattr(base_config(), key)]
    trains_adapters = config.lora.enable_lora and not config.lora.lora_restore_path
    return found + ["enable_lora"] * trains_adapters


def require_checkpoint(config: WeightSettings, own_keys: tuple[str, ...] = ()) -> None:
    """Refuses to let starting weights pass for trained ones.

    A config that describes a run needs that run's checkpoint, unless other weights are named on the command line. An
    export outlives the line that says which weights it holds, so a command line that could mean either is refused too.
    The command reads `own_keys` itself, so they describe no run.
    """
    if choose_weights(config).checkpoint:
        return
    named = _named_directly(config)
    has_run = bool(saved_steps(config))
    of_training = [key for key in _training_keys(config) if key not in own_keys]
    tasks = (*TRAINING_TASK_KEYS, "enable_lora")
    on_the_line = [key for key in of_training if key in tasks and config.origin(key).is_direct]
    if config.hub.export_path and named and on_the_line:
        run = f"pass {config.directory}/config.yml" if has_run else f"train first: {config.directory} has no checkpoint"
        raise InputError(
            f"{on_the_line[0]} describes training, and {named[0]} names weights that it has not changed. For the "
            f"trained ones, {run}. For those of {named[0]}, leave {', '.join(on_the_line)} out."
        )
    # On the command line, run_name with nothing but hf_model_path is a training command that was typed again.
    is_run_meant = config.origin("run_name").is_direct and config.run.run_name and named == ["hf_model_path"]
    if named and (has_run or not is_run_meant):
        return
    if config.run.run_name or of_training:
        cause = "run_name" if config.run.run_name else of_training[0]
        raise InputError(
            f"The run {config.directory} has no checkpoint, and {cause} describes training. Train first, or check "
            "run_name and base_output_directory. For other weights, name them on the command line."
        )

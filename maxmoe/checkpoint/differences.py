"""Finds how a checkpoint's model differs from a config's, and refuses the differences that were not meant."""

import logging

from maxmoe.checkpoint.storage.store import Checkpoint, step_folder
from maxmoe.config.checks.idle_keys import keys_without_effect
from maxmoe.config.groups.model import ARCHITECTURE_KEYS
from maxmoe.config.groups.weights import WeightSettings
from maxmoe.config.origins import Origin
from maxmoe.io.errors import InputError
from maxmoe.io.paths import exists
from maxmoe.model.lora.tuning import adapter_scale
from maxmoe.model.sources.adapters import adapter_shapes

logger = logging.getLogger(__name__)

_ADAPTER_KEYS = ("enable_lora", "lora_rank", "lora_alpha", "lora_module_path")


def check_same_model(checkpoint: Checkpoint, config: WeightSettings) -> None:
    """Refuses a config whose model is not that of the run's checkpoint."""
    changed = _changed_keys(checkpoint, config)
    if changes := _describe(changed, checkpoint, config) or adapter_changes(checkpoint, config):
        raise InputError(
            f"The run in {config.directory} has another model: {changes}. Use its config.yml, or choose a new run_name."
        )


def check_same_start(checkpoint: Checkpoint, config: WeightSettings) -> None:
    """Refuses a key that names other weights than the run began with, since its checkpoint would outrank them.

    Frozen weights may move, so for those the fingerprints decide.
    """
    keys = ["load_full_state_path", "lora_restore_path", *(() if checkpoint.frozen else ("load_parameters_path",))]
    for key in keys:
        name = getattr(config, key)
        began_with = checkpoint.config[key]
        if name and name != began_with and step_folder(name) not in (checkpoint.path, step_folder(began_with)):
            if began_with and not exists(step_folder(began_with)):
                continue  # The earlier run has moved, and nothing more is read from it.
            raise InputError(
                f"The run in {config.directory} has a checkpoint, and did not start from {key}={name}. "
                f"For those weights choose a new run_name, and for the run's leave {key} out."
            )


def check_changes_are_meant(checkpoint: Checkpoint, config: WeightSettings, key: str) -> None:
    """Refuses another run's weights under an architecture that differs only by default. `key` names those weights."""
    changed = _changed_keys(checkpoint, config)
    is_saved_together = config.origin(key) is Origin.SAVED_CONFIG
    unmeant = [
        name
        for name in changed
        if not (config.origin(name).is_chosen or (is_saved_together and config.origin(name) is Origin.SAVED_CONFIG))
    ]
    if unmeant:
        raise InputError(
            f"The weights in {key} are of another model: {_describe(unmeant, checkpoint, config)}. Start from the "
            f"config.yml of their run, or set {'that key' if len(unmeant) == 1 else 'those keys'} to what you mean."
        )
    if changed:
        logger.info("Changed from the model in %s: %s.", key, _describe(changed, checkpoint, config))


def _changed_keys(checkpoint: Checkpoint, config: WeightSettings) -> list[str]:
    """Lists the keys by which the config's model computes another function than the checkpoint's did."""
    saved = checkpoint.config
    present = config.to_dict()
    idle = keys_without_effect(config)
    as_saved = config.with_values(max_position_embeddings=saved["max_position_embeddings"])
    if as_saved.rope.latent_score_scale == config.rope.latent_score_scale:
        idle.add("max_position_embeddings")  # Then it is only what export announces.
    if not config.mtp.mtp_num_layers:
        idle.add("mtp_norm_main_hidden_state")
    keys = (*ARCHITECTURE_KEYS, "mtp_num_layers", "mtp_norm_main_hidden_state")
    return [key for key in keys if saved[key] != present[key] and key not in idle]


def _describe(keys: list[str], checkpoint: Checkpoint, config: WeightSettings) -> str:
    saved = checkpoint.config
    present = config.to_dict()
    return "; ".join(f"{key} was {saved[key]} and is {present[key]}" for key in keys)


def with_saved_adapters(checkpoint: Checkpoint, config: WeightSettings) -> WeightSettings:
    """Gives the config with the adapters and the frozen weights that the checkpoint's run had."""
    saved = checkpoint.config
    keys = (*_ADAPTER_KEYS, "lora_weight_qtype", "trainable_parameters_mask")
    return config.with_values(**{key: saved[key] for key in keys})


def adapter_changes(checkpoint: Checkpoint, config: WeightSettings) -> str:
    """Describes how the config's adapters differ from the saved ones. It is empty if they amount to the same."""
    saved = with_saved_adapters(checkpoint, config)
    before, now = ((adapter_shapes(x), x.lora.enable_lora and adapter_scale(x.lora)) for x in (saved, config))
    keys = [key for key in _ADAPTER_KEYS if before != now and getattr(saved, key) != getattr(config, key)]
    return "; ".join(f"{key} was {getattr(saved, key)!r} and is {getattr(config, key)!r}" for key in keys)

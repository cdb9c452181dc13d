"""Where a run's frozen weights are. A checkpoint records that as the keys which name them."""

import os
from collections.abc import Collection
from typing import Any

from maxmoe.checkpoint.storage.store import Checkpoint, step_folder
from maxmoe.config.groups.weights import WeightSettings
from maxmoe.io.paths import is_remote

_HUB_KEYS = ("hf_model_path", "hf_revision", "upcycle")
_KEYS_OF_AN_EARLIER_RUN = ("load_parameters_path", "lora_restore_path")

FrozenOrigin = dict[str, Any]


def origin_to_record(config: WeightSettings, frozen: Collection[str], earlier: Checkpoint | None) -> FrozenOrigin:
    """Gives the keys that name a new run's `frozen` weights, for its checkpoints to record.

    `earlier` is the checkpoint of `load_full_state_path` or `lora_restore_path`, if the run starts from one. If that
    had these weights frozen too, the record passes over it, so that its run may be deleted.
    """
    if earlier is None:
        return _named_origin(config)
    if earlier.frozen.keys() >= set(frozen):
        return present_origin(earlier, config, is_same_base=not config.checkpoints.load_full_state_path)
    # It has trained some of them. The second key notes that the config's own load_parameters_path means other weights.
    return _named_origin(config) | dict.fromkeys(_KEYS_OF_AN_EARLIER_RUN, _absolute(str(earlier.path)))


def present_origin(checkpoint: Checkpoint, config: WeightSettings, is_same_base: bool) -> FrozenOrigin:
    """Gives the keys that name a checkpoint's frozen weights now.

    With `is_same_base`, the config's keys are meant to name the same frozen weights, as in a resumed run. They then go
    before the record, so that weights can move, and so that others are refused by their fingerprints.
    """
    origin = dict(checkpoint.frozen_record["origin"])
    named = _named_origin(config)
    # Under load_parameters_path, these say where the frozen weights of that earlier run are.
    if named["hf_model_path"] and (is_same_base or not origin["load_parameters_path"]):
        origin |= {key: named[key] for key in _HUB_KEYS}
    if is_same_base and not config.checkpoints.load_full_state_path:
        path = "" if "lora_restore_path" in origin else named["load_parameters_path"]
        if path and step_folder(path).parent != step_folder(_absolute(str(checkpoint.path))).parent:
            origin["load_parameters_path"] = path
        origin["init_weights_seed"] = named["init_weights_seed"]
    return origin


def _named_origin(config: WeightSettings) -> FrozenOrigin:
    """Gives the keys that name a model's weights, with paths that hold from any folder."""
    keys = {key: getattr(config, key) for key in (*_HUB_KEYS, "load_parameters_path", "init_weights_seed")}
    if keys["hf_model_path"] and not config.model_folder.is_on_the_hub:
        keys["hf_model_path"] = _absolute(keys["hf_model_path"])
    return keys | {"load_parameters_path": _absolute(keys["load_parameters_path"])}


def _absolute(name: str) -> str:
    return os.path.abspath(os.path.expanduser(name)) if name and not is_remote(name) else name

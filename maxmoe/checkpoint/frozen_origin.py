"""Where a run's frozen weights are. A checkpoint records that as the keys which name them."""

import os
from collections.abc import Collection
from typing import Any

from maxmoe.checkpoint.storage.store import Checkpoint, step_folder
from maxmoe.config.schema import Config
from maxmoe.io.paths import is_remote

_HUB_KEYS = ("hf_model_path", "hf_revision", "upcycle")
_KEYS_OF_AN_EARLIER_RUN = ("load_parameters_path", "lora_restore_path")

Origin = dict[str, Any]


def origin_to_record(config: Config, frozen: Collection[str], earlier: Checkpoint | None) -> Origin:
    """`earlier` is the checkpoint of `load_full_state_path` or `lora_restore_path`, if a new run starts from one.

    If it had these weights frozen too, the record passes over it, so that its run may be deleted.
    """
    if earlier is None:
        return _named_origin(config)
    if earlier.frozen.keys() >= set(frozen):
        return present_origin(earlier, config, is_own=not config.checkpoints.load_full_state_path)
    # It has trained some of them. The second key notes that the config's own load_parameters_path means other weights.
    return _named_origin(config) | dict.fromkeys(_KEYS_OF_AN_EARLIER_RUN, _absolute(str(earlier.path)))


def present_origin(checkpoint: Checkpoint, config: Config, is_own: bool) -> Origin:
    """What the config names goes before the record, so that frozen weights can move, and others are refused."""
    origin, named = dict(checkpoint.frozen_record["origin"]), _named_origin(config)
    # Under load_parameters_path, these say where the frozen weights of that earlier run are.
    if named["hf_model_path"] and (is_own or not origin["load_parameters_path"]):
        origin |= {key: named[key] for key in _HUB_KEYS}
    if is_own and not config.checkpoints.load_full_state_path:
        path = "" if "lora_restore_path" in origin else named["load_parameters_path"]
        if path and step_folder(path).parent != step_folder(_absolute(str(checkpoint.path))).parent:
            origin["load_parameters_path"] = path
        origin["init_weights_seed"] = named["init_weights_seed"]
    return origin


def _named_origin(config: Config) -> Origin:
    """Gives the keys that name a model's weights, with paths that hold from any folder."""
    keys = {key: getattr(config, key) for key in (*_HUB_KEYS, "load_parameters_path", "init_weights_seed")}
    if keys["hf_model_path"] and not config.model_folder.is_on_the_hub:
        keys["hf_model_path"] = _absolute(keys["hf_model_path"])
    return keys | {"load_parameters_path": _absolute(keys["load_parameters_path"])}


def _absolute(name: str) -> str:
    return os.path.abspath(os.path.expanduser(name)) if name and not is_remote(name) else name

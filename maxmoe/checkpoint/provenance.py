"""Completes a config with what its weights were trained with: their tokenizer, template, revision and routing."""

from typing import Any, TypeVar

from maxmoe.checkpoint.choice import choose_weights
from maxmoe.checkpoint.maxtext import maxtext_folder
from maxmoe.checkpoint.storage.store import Checkpoint, is_checkpoint, newest_readable, step_folder
from maxmoe.config.defaults import base_config
from maxmoe.config.groups.weights import WeightSettings, may_train_on_chat
from maxmoe.config.origins import Origin
from maxmoe.config.sections.step import BALANCE_KEYS
from maxmoe.data.order import positions
from maxmoe.io.errors import InputError
from maxmoe.io.paths import AnyPath

Keys = dict[str, Any]
_Settings = TypeVar("_Settings", bound=WeightSettings)

_MTP_NORM = "mtp_norm_main_hidden_state"
_TEMPLATE_KEYS = ("chat_template", "chat_template_kwargs", "eos_token_ids")


def as_trained(config: _Settings) -> _Settings:
    """Completes a config from the weights that `load_model` would read. Keys that the user has set stand."""
    path, config = choose_weights(config)
    return _inherit_to_infer(config, _open(path), is_same_run=True) if path else as_started(config)


def as_started(config: _Settings) -> _Settings:
    """Does as `as_trained` for the weights that the config's keys name, whatever its run has saved."""
    return _inherit_to_infer(config, _open(_start_of(config.to_dict())), is_same_run=False)


def _inherit_to_infer(config: _Settings, checkpoint: Checkpoint | None, is_same_run: bool) -> _Settings:
    """Weights that were trained through a rounding are the model only once they are rounded."""
    config = _inherit(config, checkpoint, is_same_run)
    is_open = config.origin("qat_format") is Origin.DEFAULT
    return config.with_values(qat_format=checkpoint.config["qat_format"]) if checkpoint and is_open else config


def for_training(config: _Settings) -> _Settings:
    """Completes a run's config from its newest checkpoint, or else from the weights that it starts with."""
    resumed = newest_readable(config)
    checkpoint = resumed or _open(_start_of(config.to_dict()))
    config = _inherit(config, checkpoint, is_same_run=bool(resumed))
    if not (checkpoint or config.checkpoints.load_parameters_path):
        return config
    saved = checkpoint.config if checkpoint else base_config().to_dict()
    goes_on = resumed or config.checkpoints.load_full_state_path
    # A preset's balancing is for weights that were trained with it. It would disturb the router of any others.
    return config.with_values(
        **{
            key: saved[key]
            for key in BALANCE_KEYS
            if config.origin(key) is Origin.DEFAULT and (goes_on or not saved[key])
        }
    )


def _inherit(config: _Settings, checkpoint: Checkpoint | None, is_same_run: bool) -> _Settings:
    """Takes from a checkpoint the keys that belong to its weights, and that the user has not set."""
    if checkpoint is None:
        return _for_maxtexts_weights(config)
    saved = checkpoint.config
    found = {}
    if not config.origin(_MTP_NORM).is_chosen:
        found[_MTP_NORM] = saved[_MTP_NORM]
    if config.hub.hf_model_path == saved["hf_model_path"] and config.origin("hf_revision") is Origin.DEFAULT:
        found["hf_revision"] = saved["hf_revision"] or config.hub.hf_revision
    if not _names_a_tokenizer(config):
        found |= _tokenizer_of(checkpoint, config, is_same_run)
    if config.tokenizer.tokenizer_path in ("", saved["tokenizer_path"]):
        found |= {key: saved[key] for key in _TEMPLATE_KEYS if saved[key] and _is_unset(config, key)}
        if config.tokenizer.tokenizer_path and _is_unset(config, "tokenizer_revision"):
            found["tokenizer_revision"] = saved["tokenizer_revision"]
    return config.with_values(**found)


def _is_unset(config: WeightSettings, key: str) -> bool:
    return config.origin(key) is Origin.DEFAULT or not (getattr(config, key) or config.origin(key).is_chosen)


def _names_a_tokenizer(config: WeightSettings) -> bool:
    return bool(config.tokenizer.tokenizer_path) or config.origin("tokenizer_type").is_chosen


def _tokenizer_of(checkpoint: Checkpoint, config: WeightSettings, is_same_run: bool) -> Keys:
    """Gives the keys that name the tokenizer of a checkpoint's weights."""
    saved = checkpoint.config
    kind = saved["tokenizer_type"]
    path = saved["tokenizer_path"]
    revision = saved["tokenizer_revision"]
    if kind == "byte" and not is_same_run and _read_only_stored_ids(checkpoint):
        kind = config.tokenizer.tokenizer_type if config.hub.hf_model_path else ""  # Bytes were only the default.
    elif kind not in ("byte", "") and not path and not config.hub.hf_model_path:
        path = saved["hf_model_path"]
        revision = saved["hf_revision"]
    return {"tokenizer_type": kind, "tokenizer_path": path, "tokenizer_revision": revision}


def _read_only_stored_ids(checkpoint: Checkpoint) -> bool:
    """Says whether a run trained on files of token ids, and so never used its tokenizer."""
    settings = (checkpoint.data_position or {}).get("settings", {})
    return settings.get("dataset_type") in ("grain", "hf") and positions.TOKENIZER not in settings


def _for_maxtexts_weights(config: _Settings) -> _Settings:
    """Completes a config for MaxText's weights, which name no tokenizer, and predict from the state before the norm."""
    if not maxtext_folder(config.checkpoints.load_parameters_path):
        return config
    found: Keys = {} if config.origin(_MTP_NORM).is_chosen else {_MTP_NORM: False}
    if not (_names_a_tokenizer(config) or config.hub.hf_model_path):
        found["tokenizer_type"] = ""
    return config.with_values(**found)


def _start_of(keys: Keys) -> str:
    """Gives the checkpoint of another run from which a run with these keys starts."""
    adapters = keys["lora_restore_path"] if keys["enable_lora"] else ""
    of_a_run = adapters if is_checkpoint(adapters) else ""
    return keys["load_full_state_path"] or of_a_run or keys["load_parameters_path"]


def _open(folder: AnyPath) -> Checkpoint | None:
    try:
        return Checkpoint(step_folder(folder)) if folder else None
    except InputError:  # It is MaxText's, or gone, or damaged. Whoever needs its weights reports that.
        return None


def was_tuned_on_chat(config: WeightSettings) -> bool:
    """Says whether this run, or any that the weights have come through, may have trained on conversations."""
    return any(
        may_train_on_chat(keys, config.tokenizer.tokenizer_type) for keys in [config.to_dict(), *_stages(config)]
    )


def trained_length(config: WeightSettings) -> int | None:
    """Gives the longest rows that the weights were trained on, in their own run or in one that it started from."""
    return max((stage["max_target_length"] for stage in _stages(config)), default=None)


def _stages(config: WeightSettings) -> list[Keys]:
    """Gives the keys of the run that trained the weights, and of each earlier run that they have come through."""
    path, config = choose_weights(config)
    checkpoint = _open(path or _start_of(config.to_dict()))
    stages = []
    while checkpoint is not None and checkpoint.config not in stages:
        stages.append(checkpoint.config)
        checkpoint = _open(_start_of(checkpoint.config))
    return stages

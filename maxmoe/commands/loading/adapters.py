"""Finds the keys that follow from `lora_restore_path`, so that naming an adapter is enough to use it."""

import json
import os
from typing import Any

from maxmoe.config.defaults import flatten, parse_or
from maxmoe.config.sources import SECRET_KEY, Layer, Setting
from maxmoe.hf.peft.adapter_config import PeftSettings
from maxmoe.io.errors import InputError
from maxmoe.io.hub import ModelFolder
from maxmoe.io.paths import as_path, read_bytes, read_if_present

_KEYS = ("lora_rank", "lora_alpha", "lora_module_path", "lora_weight_qtype")


def without_idle_adapter_keys(layers: list[Layer]) -> list[Layer]:
    """Drops LoRA's keys from files that have it off, such as a saved config, if the command line names an adapter."""
    given = flatten(layers)
    adapter = given.get("lora_restore_path")
    switch = given.get("enable_lora")
    is_named_later = adapter and adapter.value and not adapter.origin.is_file and switch and switch.origin.is_file
    if not is_named_later or parse_or(True, "enable_lora", given):
        return layers
    has_mask = parse_or((), "trainable_parameters_mask", given)
    idle = ("enable_lora", "lora_dropout", *_KEYS, *(() if has_mask else ("trainable_parameters_mask",)))
    return [{key: x for key, x in layer.items() if not (key in idle and x.origin.is_file)} for layer in layers]


def implied_by_adapter(base: Layer, given: Layer) -> Layer:
    """Gives the adapter's rank, scale and targets. Its folder is not read if `given` has them all."""
    name = parse_or("", "lora_restore_path", base | given)
    if not name or ("enable_lora" in given and not parse_or(True, "enable_lora", given)):
        return {}
    found: dict[str, Any] = {"enable_lora": True}
    if not given.keys() >= set(_KEYS):
        found |= _of_checkpoint(name) or _of_peft_folder(name, base | given)
    return {key: Setting(value, f"the adapter in {name}") for key, value in found.items()}


def _of_peft_folder(name: str, settings: Layer) -> dict[str, Any]:
    """Gives the keys of a PEFT folder, with its chat template if that differs from the model's."""
    token = parse_or("", SECRET_KEY, settings)
    folder = ModelFolder(name, token)
    keys = PeftSettings(folder).as_keys()
    model = ModelFolder(parse_or("", "hf_model_path", settings), token, parse_or("", "hf_revision", settings))
    if (template := _chat_template(folder)) and model.name and template != _chat_template(model):
        keys["chat_template"] = template
    return keys


def _chat_template(folder: ModelFolder) -> str:
    """Gives the default template of a folder's tokenizer, or empty text."""
    file = folder.find("chat_template.jinja")
    stated = (
        read_bytes(file).decode("utf-8-sig", "replace")
        if file
        else folder.read_json("tokenizer_config.json").get("chat_template")
    )
    if isinstance(stated, list):
        stated = next((x.get("template") for x in stated if isinstance(x, dict) and x.get("name") == "default"), "")
    return stated.replace("\r\n", "\n") if isinstance(stated, str) else ""


def _of_checkpoint(name: str) -> dict[str, Any]:
    """Gives the keys of the adapters in a checkpoint, or nothing if the folder is no checkpoint."""
    folder = as_path(name).parent if os.path.basename(name.rstrip("/")) in ("items", "arrays") else as_path(name)
    if (content := read_if_present(folder / "run" / "metadata")) is None:
        return {}
    try:
        saved = json.loads(content)["config"]
        keys = {key: saved[key] for key in _KEYS} if saved.get("enable_lora") else {}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"lora_restore_path={name} is not a whole maxmoe checkpoint.") from None
    if not keys:
        raise InputError(f"lora_restore_path={name} holds no adapters. For a whole model, use load_parameters_path.")
    return keys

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
    """The saved config of a run without LoRA spells out its keys, which must not turn off an adapter named later."""
    given = flatten(layers)
    adapter, switch = given.get("lora_restore_path"), given.get("enable_lora")
    is_named_later = adapter and adapter.value and not adapter.from_file and switch and switch.from_file
    if not is_named_later or parse_or(True, "enable_lora", given):
        return layers
    has_mask = parse_or((), "trainable_parameters_mask", given)
    idle = ("enable_lora", "lora_dropout", *_KEYS, *(() if has_mask else ("trainable_parameters_mask",)))
    return [{key: x for key, x in layer.items() if not (key in idle and x.from_file)} for layer in layers]


def implied_by_adapter(base: Layer, given: Layer) -> Layer:
    """A saved config has all of these keys, and so outlives the adapter's folder."""
    name = parse_or("", "lora_restore_path", base | given)
    if not name or ("enable_lora" in given and not parse_or(True, "enable_lora", given)):
        return {}
    found: dict[str, Any] = {"enable_lora": True}
    if not given.keys() >= set(_KEYS):
        found |= _of_checkpoint(name) or _of_peft_folder(name, base | given)
    return {key: Setting(value, f"the adapter in {name}") for key, value in found.items()}


def _of_peft_folder(name: str, settings: Layer) -> dict[str, Any]:
    """An adapter that was trained under another chat template than its model's brings that template along."""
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

"""Gives an exported folder its tokenizer and its chat templates."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from maxmoe.config.groups.data import TokenizerSettings
from maxmoe.data.tokenization.backends import Tokenizer
from maxmoe.data.tokenization.tokenizers import (
    TEMPLATE_FOLDER,
    find_tokenizer,
    has_tokenizer,
    load_tokenizer,
    read_settings,
)
from maxmoe.hf.export.byte_level import as_byte_level_bpe
from maxmoe.hf.export.folder import copy_files, write_json
from maxmoe.io import paths
from maxmoe.io.errors import InputError
from maxmoe.io.hub import ModelFolder

logger = logging.getLogger(__name__)

_GENERATION = "generation_config.json"
_SETTINGS = "tokenizer_config.json"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_COPIED = (*_VOCABULARIES, _SETTINGS, "special_tokens_map.json", "added_tokens.json", "merges.txt")
_FAST_CLASS = "PreTrainedTokenizerFast"


def write_tokenizer(config: TokenizerSettings, target: Path, stop_ids: list[int]) -> dict[str, Any]:
    """Writes the tokenizer's files and generation_config.json, and returns the special ids for config.json."""
    ids: dict[str, Any] = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    tokenizer = None
    generation = {}
    templates: Mapping[str, str] = {}
    is_converted = config.tokenizer.tokenizer_type in ("byte", "tiktoken") and has_tokenizer(config)
    if config.hub.hf_model_path and not config.tokenizer.tokenizer_path and not is_converted:
        folder = config.model_folder
        copy_files(folder, target, (*_COPIED, _GENERATION))
        generation = folder.read_json(_GENERATION)
        ids = {key: folder.read_json("config.json").get(key) for key in ids}
        templates = read_settings(folder)["chat_templates"]
    elif has_tokenizer(config):
        tokenizer = load_tokenizer(config)
        ids["bos_token_id"] = tokenizer.specials.get(tokenizer.bos)
        templates = tokenizer.chat_templates
        _write_loaded(config, tokenizer, target)
    # With a tokenizer other than the folder's, its EOS stands in where the config has none.
    ends = stop_ids or (tokenizer.marker(tokenizer.eos, True) if tokenizer else [])
    published = generation.get("eos_token_id", ids["eos_token_id"])
    if ends and ends not in (published, [published]):
        ids["eos_token_id"] = ends[0] if len(ends) == 1 else ends
        known = {key: value for key, value in ids.items() if value is not None}
        write_json(target / _GENERATION, known | generation | {"eos_token_id": ends})
    _write_templates(
        {"default": config.tokenizer.chat_template} if config.tokenizer.chat_template else templates, target
    )
    _make_settings_fit(target)
    if not any(paths.exists(target / name) for name in _VOCABULARIES):
        logger.info("The model has no tokenizer, so none is written.")
    return ids


def _write_loaded(config: TokenizerSettings, tokenizer: Tokenizer, target: Path) -> None:
    """Writes a tokenizer that is not hf_model_path's, converted if transformers cannot read its file."""
    kind = config.tokenizer.tokenizer_type
    if kind in ("byte", "tiktoken"):
        write_json(target / "tokenizer.json", as_byte_level_bpe(tokenizer))
    else:
        path, folder = find_tokenizer(config)
        paths.write_bytes(
            target / ("tokenizer.json" if kind == "huggingface" else "tokenizer.model"), paths.read_bytes(path)
        )
        copy_files(folder, target, _COPIED)
    if not paths.exists(target / _SETTINGS):
        named = {**tokenizer.named_tokens, "bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
        special = {key: token or None for key, token in named.items()}
        name = "LlamaTokenizer" if kind == "sentencepiece" else _FAST_CLASS
        write_json(target / _SETTINGS, {"tokenizer_class": name, **special})


def _write_templates(templates: Mapping[str, str], target: Path) -> None:
    """Saves the templates as transformers does: the default beside the tokenizer, and the others in a folder."""
    for name, text in templates.items():
        if Path(name).name != name:
            raise InputError(f"The tokenizer has a chat template named {name!r}, which cannot be a file's name.")
        file = target / "chat_template.jinja" if name == "default" else target / TEMPLATE_FOLDER / f"{name}.jinja"
        paths.make_folder(file.parent)
        paths.write_bytes(file, text.encode())


def _make_settings_fit(target: Path) -> None:
    """Removes from a copied tokenizer_config.json the templates that files now hold, and code that was not copied."""
    settings = ModelFolder(str(target)).read_json(_SETTINGS)
    fitting = {key: value for key, value in settings.items() if key != "chat_template"}
    if "auto_map" in settings and paths.exists(target / "tokenizer.json"):
        fitting = {key: value for key, value in fitting.items() if key != "auto_map"} | {"tokenizer_class": _FAST_CLASS}
    if fitting != settings:
        write_json(target / _SETTINGS, fitting)

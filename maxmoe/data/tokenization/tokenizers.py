"""Finds and loads the tokenizer that the settings name, with its added tokens and its chat templates."""

import re
import zlib
from pathlib import Path
from typing import Any

from maxmoe.config.groups.data import TokenizerSettings
from maxmoe.config.groups.generation import GenerationSettings
from maxmoe.data.tokenization.added_tokens import listed_tokens, with_added_tokens
from maxmoe.data.tokenization.backends import (
    ByteTokenizer,
    HuggingFaceTokenizer,
    SentencePieceTokenizer,
    TiktokenTokenizer,
    Tokenizer,
)
from maxmoe.io import paths
from maxmoe.io.errors import InputError, RunError, first_line
from maxmoe.io.hub import ModelFolder

TEMPLATE_FOLDER = "additional_chat_templates"  # Each template but the default is NAME.jinja in it.
_FILE_NAMES = {"huggingface": "tokenizer.json", "sentencepiece": "tokenizer.model", "tiktoken": "tokenizer.model"}
_CLASSES = {"huggingface": HuggingFaceTokenizer, "sentencepiece": SentencePieceTokenizer, "tiktoken": TiktokenTokenizer}


def find_tokenizer(config: TokenizerSettings) -> tuple[Any, ModelFolder | None]:
    """Returns the tokenizer's file and the folder of its settings. Either is None if there is none."""
    kind = config.tokenizer.tokenizer_type
    name = config.tokenizer.tokenizer_path or config.hub.hf_model_path
    if not name:
        raise InputError(f"tokenizer_type={kind} needs tokenizer_path.")
    path = paths.as_path(name)
    if paths.is_remote(name) or path.is_file():
        is_in_its_folder = path.name == _FILE_NAMES[kind] and not paths.is_remote(name)
        return path, ModelFolder(str(path.parent)) if is_in_its_folder else None
    if not path.exists() and path.suffix.lower() in (".json", ".model", ".tiktoken"):
        raise InputError(f"tokenizer_path={name} does not exist.")
    folder = config.tokenizer_folder
    return folder.find(_FILE_NAMES[kind]), folder


def has_tokenizer(config: TokenizerSettings) -> bool:
    """Says whether ids stand for known text. Bytes are only a default, which does not fit every model."""
    kind = config.tokenizer.tokenizer_type
    return config.model.vocab_size >= ByteTokenizer.vocab_size if kind == "byte" else bool(kind)


def prompt_start(config: TokenizerSettings, tokenizer: Tokenizer, text: str) -> list[int]:
    """Returns the BOS before a prompt, if any. A published model gets one only where its tokenizer would put one."""
    is_usual = tokenizer.starts_with_bos or not text or not config.hub.hf_model_path
    return tokenizer.marker(tokenizer.bos, config.tokenizer.add_bos and is_usual)


def end_ids(config: GenerationSettings, tokenizer: Tokenizer | None) -> list[int]:
    """Returns the ids that end a text: `eos_token_ids`, or else the tokenizer's EOS."""
    return list(config.sampling.eos_token_ids) or (tokenizer.marker(tokenizer.eos, True) if tokenizer else [])


def load_tokenizer(config: TokenizerSettings, adds_tokens: bool = True) -> Tokenizer:
    """Loads the tokenizer, or raises InputError if there is none or it has more ids than the model.

    Without `adds_tokens`, the vocabulary is that of the tokenizer's file alone, whatever its settings list.
    """
    if not (kind := config.tokenizer.tokenizer_type):
        raise InputError(
            "The weights come with no tokenizer. Name theirs in tokenizer_path, or to read text as bytes set "
            "tokenizer_type=byte."
        )
    id_limit = config.model.vocab_size
    loaded = ByteTokenizer() if kind == "byte" else _from_file(kind, *find_tokenizer(config), id_limit, adds_tokens)
    if config.tokenizer.chat_template:
        loaded.chat_template = config.tokenizer.chat_template
    if loaded.vocab_size > id_limit:
        raise InputError(f"The {kind} tokenizer has {loaded.vocab_size} ids, more than vocab_size={id_limit}.")
    return loaded


def _from_file(kind: str, path: Any, folder: ModelFolder | None, id_limit: int, adds_tokens: bool) -> Tokenizer:
    if path is None:
        raise InputError(
            f"{folder and folder.name} has no {_FILE_NAMES[kind]}. A tokenizer that needs the model's own code is "
            "never run: convert it to a tokenizer.json, and name that in tokenizer_path."
        )
    content = paths.read_bytes(path)
    try:
        settings = read_settings(folder)
        if not adds_tokens:
            settings |= {"added_tokens_decoder": {}, "added_tokens": {}}
        elif kind == "huggingface":
            content = with_added_tokens(content, settings, id_limit)
        tokenizer: Tokenizer = _CLASSES[kind](content, settings)
    except (InputError, RunError):
        raise
    except Exception as error:  # Each library raises its own kinds.
        raise InputError(f"Cannot read {path} with tokenizer_type={kind}: {first_line(error)}") from None
    listed = listed_tokens(settings) if kind != "huggingface" else []  # A tokenizer.json holds them by now.
    tokenizer.checksum = zlib.crc32(repr(listed).encode() if listed else b"", zlib.crc32(content))
    tokenizer.chat_templates = settings.get("chat_templates", {})
    return tokenizer


def read_settings(folder: ModelFolder | None) -> dict[str, Any]:
    """Reads tokenizer_config.json, with what older and newer versions of transformers keep in files beside it."""
    if folder is None:
        return {}
    settings = folder.read_json("special_tokens_map.json") | folder.read_json("tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings["added_tokens"] = folder.read_json("added_tokens.json")
    stated = settings.get("chat_template") or {}
    if isinstance(stated, list):
        stated = {x["name"]: x["template"] for x in stated}
    templates = _read_template_files(folder) or ({"default": stated} if isinstance(stated, str) else stated)
    return settings | {"chat_templates": templates, "chat_template": templates.get("default", "")}


def _read_template_files(folder: ModelFolder) -> dict[str, str]:
    """Reads the .jinja templates by name. The hub is not listed, but asked for the names that published models use."""
    files = {"default": folder.find("chat_template.jinja")}
    if folder.is_on_the_hub:
        files |= {name: folder.find(f"{TEMPLATE_FOLDER}/{name}.jinja") for name in ("tool_use", "rag")}
    else:
        files |= {file.stem: file for file in sorted(Path(folder.name, TEMPLATE_FOLDER).expanduser().glob("*.jinja"))}
    texts = {name: paths.read_bytes(file).decode("utf-8-sig") for name, file in files.items() if file}
    return {name: re.sub(r"\r\n?", "\n", text) for name, text in texts.items()}

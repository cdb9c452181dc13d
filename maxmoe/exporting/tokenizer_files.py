"""Gives an exported folder its tokenizer."""

import logging
import shutil
from pathlib import Path
from typing import Any

from maxmoe.config import Config
from maxmoe.config.hub import ModelFolder
from maxmoe.data.tokenizers import ByteTokenizer, end_ids, find_tokenizer, has_tokenizer, load_tokenizer
from maxmoe.exporting.folder import write_json

logger = logging.getLogger(__name__)

_COPIED = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("tokenizer.model", "tiktoken.model", "vocab.json", "merges.txt"),
)
_CLASSES = {"huggingface": "PreTrainedTokenizerFast", "sentencepiece": "LlamaTokenizer"}


def write_tokenizer(config: Config, target: Path) -> dict[str, Any]:
    """Returns the special ids, for config.json."""
    kind = config.tokenizer.tokenizer_type
    ids: dict[str, Any] = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    if (
        config.hub.hf_model_path
        and not config.tokenizer.tokenizer_path
        and (kind != "byte" or not has_tokenizer(config))
    ):
        folder = ModelFolder(config.hub.hf_model_path, config.hub.hf_access_token)
        _copy(folder, target, (*_COPIED, "generation_config.json"))
        theirs, generation = folder.read_json("config.json"), folder.read_json("generation_config.json")
        ids = {key: theirs.get(key) for key in ids}
        ends, published = list(config.sampling.eos_token_ids), generation.get("eos_token_id", ids["eos_token_id"])
        if ends and ends not in (published, [published]):
            ids["eos_token_id"] = ends[0] if len(ends) == 1 else ends
            write_json(target / "generation_config.json", generation | {"eos_token_id": ends})
    elif has_tokenizer(config):
        tokenizer = load_tokenizer(config)
        ends = end_ids(config, tokenizer)
        ids |= {
            "bos_token_id": tokenizer.specials.get(tokenizer.bos),
            "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
        }
        if kind == "byte":
            write_json(target / "tokenizer.json", _byte_level())
            (target / "chat_template.jinja").write_text(tokenizer.chat_template, "utf-8")
        else:
            path, own_folder = find_tokenizer(config)
            (target / ("tokenizer.json" if kind == "huggingface" else "tokenizer.model")).write_bytes(path.read_bytes())
            _copy(own_folder, target, _COPIED)
        if kind == "tiktoken":
            logger.warning("The tiktoken file is copied as tokenizer.model. transformers needs it converted.")
        elif not (target / "tokenizer_config.json").exists():
            special = {"bos_token": tokenizer.bos or None, "eos_token": tokenizer.eos or None}
            write_json(
                target / "tokenizer_config.json",
                {"tokenizer_class": _CLASSES.get(kind, _CLASSES["huggingface"]), **special},
            )
    if config.tokenizer.chat_template:
        (target / "chat_template.jinja").write_text(config.tokenizer.chat_template, "utf-8")
    if not any((target / name).exists() for name in _COPIED):
        logger.info("The model has no tokenizer, so none is written.")
    return ids


def _copy(folder: ModelFolder | None, target: Path, names: tuple[str, ...]) -> None:
    for name in names:
        if folder and (path := folder.find(name)):
            shutil.copyfile(path, target / name)


def _byte_level() -> dict[str, Any]:
    """The byte tokenizer, as a byte-level BPE with no merges. Those spell the unprintable bytes from U+0100 on."""
    unprintable = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    vocab = {chr(256 + unprintable.index(byte) if byte in unprintable else byte): byte for byte in range(256)}
    specials, bos = ByteTokenizer().specials, ByteTokenizer.bos
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    single = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": token, "special": True, **flags} for token, number in specials.items()
        ],
        "pre_tokenizer": level,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {bos: {"id": bos, "ids": [specials[bos]], "tokens": [bos]}},
        },
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocab | specials, "merges": []},
    }

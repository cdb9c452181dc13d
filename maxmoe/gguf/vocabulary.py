"""A tokenizer as GGUF's metadata, with its chat templates and the tokens that end a text."""

import json
import logging
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gguf import TokenType

from maxmoe.config.groups.data import TokenizerSettings
from maxmoe.data.tokenization.backends import HuggingFaceTokenizer, SentencePieceTokenizer, Tokenizer
from maxmoe.data.tokenization.tokenizers import has_tokenizer, load_tokenizer, prompt_start
from maxmoe.gguf.settings import Metadata
from maxmoe.gguf.splitting import bare_tokenizer, find_rule
from maxmoe.hf.export.byte_level import as_byte_level_bpe
from maxmoe.io.errors import InputError

logger = logging.getLogger(__name__)

_SPACE = "\u2581"  # SentencePiece writes a space so.
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")


class _Vocabulary(NamedTuple):
    """Each token's text and type by its id, and the keys that say how text becomes them."""

    tokens: dict[int, tuple[str, TokenType]]
    settings: Metadata
    scores: dict[int, float] | None = None  # SentencePiece merges the pair with the highest first.


def _refusal(what: str) -> InputError:
    return InputError(f"llama.cpp would give other ids than this tokenizer, since it has no name for {what}.")


def tokenizer_settings(config: TokenizerSettings, stop_ids: list[int]) -> Metadata:
    """Gives the keys of the tokenizer, and refuses one that llama.cpp does not have."""
    if not has_tokenizer(config):
        logger.info("The model has no tokenizer, so llama.cpp will take only token ids.")
        return {"tokenizer.ggml.model": "none"}
    tokenizer = load_tokenizer(config)
    adds_bos = bool(prompt_start(config, tokenizer, "text"))
    if isinstance(tokenizer, SentencePieceTokenizer):
        vocabulary = _of_sentencepiece(tokenizer)
    elif isinstance(tokenizer, HuggingFaceTokenizer):
        vocabulary = _of_json(json.loads(tokenizer.content), adds_bos)
    else:
        vocabulary = _of_json(as_byte_level_bpe(tokenizer), adds_bos)
    ids = range(config.model.vocab_size)
    texts, types = zip(*(vocabulary.tokens.get(x, (f"[PAD{x}]", TokenType.UNUSED)) for x in ids), strict=True)
    if len(set(texts)) < len(texts):
        raise _refusal("two ids with one text")
    found = vocabulary.settings | {"tokens": list(texts), "token_type": np.array(types, np.int32)}
    if vocabulary.scores:
        found["scores"] = np.array([vocabulary.scores.get(x, -1e9) for x in ids], np.float32)
    found |= _special_ids(tokenizer, stop_ids) | {"add_bos_token": adds_bos, "add_eos_token": False}
    return {f"tokenizer.ggml.{key}": value for key, value in found.items()} | _templates(tokenizer)


def _special_ids(tokenizer: Tokenizer, stop_ids: list[int]) -> Metadata:
    """Chat templates write the ids that are named BOS and EOS, so the tokenizer's own EOS goes first."""
    eos = tokenizer.marker(tokenizer.eos, True)
    stops = list(dict.fromkeys([*eos, *stop_ids]))
    if not 0 < len(stops) <= len(_STOP_KEYS):
        raise InputError(f"A GGUF file names one to three tokens that end a text, not {stops}. Set eos_token_ids.")
    bos = tokenizer.marker(tokenizer.bos, True) or stops
    return {"bos_token_id": bos[0]} | dict(zip(_STOP_KEYS, stops, strict=False))


def _templates(tokenizer: Tokenizer) -> Metadata:
    others = {re.sub(r"\W", "_", name): text for name, text in tokenizer.chat_templates.items() if name != "default"}
    found: Metadata = {f"tokenizer.chat_template.{name}": text for name, text in others.items()}
    found |= {"tokenizer.chat_templates": list(others)} if others else {}
    return found | ({"tokenizer.chat_template": tokenizer.chat_template} if tokenizer.chat_template else {})


def _of_sentencepiece(tokenizer: SentencePieceTokenizer) -> _Vocabulary:
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto.FromString(tokenizer.content)
    normalizer = model.normalizer_spec
    if model.trainer_spec.model_type != model.trainer_spec.BPE or not model.trainer_spec.byte_fallback:
        raise _refusal("a SentencePiece model other than BPE with byte_fallback")
    if normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces:
        raise _refusal(f"a SentencePiece model that normalizes text, as {normalizer.name} or by removing spaces")
    tokens = {number: (piece.piece, TokenType(piece.type)) for number, piece in enumerate(model.pieces)}
    for text, number in tokenizer.added_tokens.items():
        tokens[number] = (text, TokenType.CONTROL if text in tokenizer.specials else TokenType.USER_DEFINED)
    scores = {number: piece.score for number, piece in enumerate(model.pieces)}
    return _Vocabulary(tokens, {"model": "llama", "add_space_prefix": normalizer.add_dummy_prefix}, scores)


def _steps(part: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """Lists the steps of a normalizer or a pre-tokenizer."""
    if part and part["type"] == "Sequence":
        for step in part.get("normalizers") or part.get("pretokenizers") or ():
            yield from _steps(step)
    elif part:
        yield part


def _of_json(content: dict[str, Any], adds_bos: bool) -> _Vocabulary:
    model = content["model"]
    if "merges" not in model or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise _refusal(f"a {model.get('type')} model that is not plain BPE")
    has_bytes = model.get("byte_fallback")
    tokens = {
        number: (text, TokenType.BYTE if has_bytes and _BYTE.fullmatch(text) else TokenType.NORMAL)
        for text, number in model["vocab"].items()
    }
    for added in content["added_tokens"]:
        if added.get("lstrip") or added.get("rstrip") or added.get("single_word"):
            raise _refusal(f"a token that depends on the spaces around it, such as {added['content']}")
        tokens[added["id"]] = (added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED)
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    if has_bytes:
        return _of_pieces(content, tokens, pairs, adds_bos)
    return _Vocabulary(tokens, _of_byte_level(content, pairs))


def _merges(pairs: list[list[str]]) -> list[str]:
    """llama.cpp needs a merge, so a tokenizer without any gets one that no two bytes can match."""
    return [" ".join(pair) for pair in pairs] or ["<none> <none>"]


def _of_byte_level(content: dict[str, Any], pairs: list[list[str]]) -> Metadata:
    normalizers = [step["type"] for step in _steps(content.get("normalizer"))]
    if set(normalizers) - {"NFC"}:
        raise _refusal(f"the normalizers {', '.join(normalizers)}")
    steps = list(_steps(content.get("pre_tokenizer")))
    if not steps or steps[-1]["type"] != "ByteLevel" or steps[-1].get("add_prefix_space"):
        raise _refusal("a pre-tokenizer that does not end with ByteLevel, or that has add_prefix_space")
    found = {"model": "gpt2", "merges": _merges(pairs), "clean_spaces": False, "normalizer.nfc": bool(normalizers)}
    if not pairs:  # Each byte is a token, wherever the text is cut.
        return found | {"pre": "gpt-2"}
    if not (rule := find_rule(steps)):
        raise _refusal(f"the pre-tokenizer {json.dumps(steps, ensure_ascii=False)[:400]}")
    model = content["model"]
    name = rule.looking_up if model.get("ignore_merges") else rule.merging
    if name != (usual := rule.merging or rule.looking_up) and _merges_reach_all(content):
        name = usual  # Older builds of llama.cpp know this one too.
    if not name:
        raise _refusal(f"ignore_merges={model.get('ignore_merges', False)} under the pre-tokenizer {usual}")
    return found | {"pre": name}


def _merges_reach_all(content: dict[str, Any]) -> bool:
    """Says whether merging the bytes of each ordinary token gives that token."""
    model = content["model"]
    texts = list(model["vocab"].keys() - {added["content"] for added in content["added_tokens"]})
    merging = bare_tokenizer(model | {"ignore_merges": False}, None)
    return all(len(encoding.ids) == 1 for encoding in merging.encode_batch(texts, add_special_tokens=False))


def _of_pieces(
    content: dict[str, Any], tokens: dict[int, tuple[str, TokenType]], pairs: list[list[str]], adds_bos: bool
) -> _Vocabulary:
    """Describes a tokenizer.json that merges characters, as SentencePiece does, and falls back on bytes."""
    prefix = "never"
    has_pieces = False
    for step in (*_steps(content.get("normalizer")), *_steps(content.get("pre_tokenizer"))):
        if step["type"] == "Metaspace" and step["replacement"] == _SPACE:
            prefix = step.get("prepend_scheme", "always" if step.get("add_prefix_space", True) else "never")
            has_pieces = True
        elif step == {"type": "Prepend", "prepend": _SPACE}:
            prefix = "to every text"
        elif step == {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}:
            has_pieces = True
        elif not (has_pieces and step["type"] == "Split" and step["pattern"] == {"String": " "}):  # No space is left.
            raise _refusal(f"the step {json.dumps(step, ensure_ascii=False)[:400]}")
    if not has_pieces or prefix == "always":
        raise _refusal("this way of marking spaces")
    if prefix == "to every text":
        known = content["model"]["vocab"]
        made = set(map("".join, pairs))
        if len(pairs) < sum(
            text[:cut] in known and text[cut:] in known for text in made for cut in range(1, len(text))
        ):
            raise _refusal("a space before each text, unless any two tokens that spell a third are merged")
        ranks = {"".join(pair): -rank for rank, pair in reversed(list(enumerate(pairs)))}
        scores = {number: float(ranks.get(text, 0)) for text, number in known.items()}
        return _Vocabulary(tokens, {"model": "llama", "add_space_prefix": True}, scores)
    if any("\n" in text and text.strip("\n") for text in map("".join, pairs)):
        raise _refusal("tokens that join a line break with other characters")
    found = {"merges": _merges(pairs), "add_space_prefix": False, "clean_spaces": False}
    if prefix == "first":
        return _Vocabulary(tokens, found | {"model": "gpt2", "pre": "domyn-small", "metaspace.prepend_scheme": "first"})
    return _Vocabulary(tokens, found | ({"model": "gemma4"} if adds_bos else {"model": "gpt2", "pre": "sarvam-moe"}))

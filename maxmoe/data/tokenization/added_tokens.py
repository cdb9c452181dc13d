"""The tokens that a tokenizer's settings add to its vocabulary, as transformers adds them when it loads a folder."""

import json
import logging
from typing import Any

logger = logging.getLogger(__name__)

# An entry of tokenizer.json's added_tokens, with `content` and its flags. It has an `id` where the settings give one.
AddedToken = dict[str, Any]

_USUAL_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def listed_tokens(settings: dict[str, Any]) -> list[AddedToken]:
    """Returns the tokens of `added_tokens_decoder`, or of the older added_tokens.json, in the order of their ids."""
    named = {token["content"] for token in _named_tokens(settings)}
    specials = named | {token["content"] for token in _extra_tokens(settings)}
    older = {number: {"content": x, "special": x in specials} for x, number in settings.get("added_tokens", {}).items()}
    listed = sorted(settings.get("added_tokens_decoder", older).items(), key=lambda item: int(item[0]))
    tokens = [_with_all_flags(token) | {"id": int(number)} for number, token in listed]
    return [token | {"special": token["special"] or token["content"] in named} for token in tokens]


def with_added_tokens(content: bytes, settings: dict[str, Any], id_limit: int) -> bytes:
    """Completes a tokenizer.json from its settings. If it has all their tokens already, `content` itself is returned.

    A token that would get an id from `id_limit` on is left out, since the model has no embedding for it.
    """
    spec = json.loads(content)
    stored = {token["content"]: token for token in spec.get("added_tokens") or []}
    vocab = spec["model"]["vocab"]
    if isinstance(vocab, list):  # A unigram model lists each piece with its score.
        vocab = {piece: number for number, (piece, _) in enumerate(vocab)}
    added = dict(stored)
    next_id = max([len(vocab), *(token["id"] + 1 for token in stored.values())])
    listed = {token["content"]: token for token in listed_tokens(settings)}
    if "added_tokens_decoder" not in settings:  # The older file has no flags, so those of tokenizer.json hold.
        listed = {text: token for text, token in listed.items() if text not in stored}
    specials = [*_named_tokens(settings), *_extra_tokens(settings)]
    unlisted = [token for token in specials if token["content"] not in stored and token["content"] not in listed]
    for token in [*listed.values(), *unlisted]:
        text = token["content"]
        number = added[text]["id"] if text in added else vocab.get(text, next_id)
        if number >= id_limit and text not in stored:
            logger.info("%s is read as plain text, since vocab_size=%d has no id for it.", text, id_limit)
            continue
        added[text] = token | {"id": number}
        next_id = max(next_id, number + 1)
    if added == stored:
        return content
    return json.dumps(spec | {"added_tokens": sorted(added.values(), key=lambda token: token["id"])}).encode()


def _named_tokens(settings: dict[str, Any]) -> list[AddedToken]:
    """Returns the tokens with a role, such as `pad_token`."""
    extra = settings.get("extra_special_tokens")
    names = dict.fromkeys([*_USUAL_NAMES, *(key for key in settings if key.endswith("_token"))])
    return _as_specials([*map(settings.get, names), *(extra.values() if isinstance(extra, dict) else ())])


def _extra_tokens(settings: dict[str, Any]) -> list[AddedToken]:
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    return _as_specials(extra if isinstance(extra, list) else [])


def _as_specials(values: list[Any]) -> list[AddedToken]:
    tokens = [{"content": x} if isinstance(x, str) else x for x in values if x and isinstance(x, str | dict)]
    return [_with_all_flags(token | {"special": True}) for token in tokens]


def _with_all_flags(token: AddedToken) -> AddedToken:
    flags = {flag: token.get(flag, False) for flag in ("single_word", "lstrip", "rstrip", "special")}
    return {"content": token["content"], **flags, "normalized": token.get("normalized", not flags["special"])}

"""Writes the byte tokenizer and tiktoken files as tokenizer.json, which transformers and vLLM both read."""

from collections.abc import Mapping
from typing import Any

from maxmoe.data.tokenization.backends import TiktokenTokenizer, Tokenizer

# A byte-level BPE spells the unprintable bytes with the characters from U+0100 on.
_UNPRINTABLE = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
_SPELLING = {byte: 256 + place for place, byte in enumerate(_UNPRINTABLE)}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def as_byte_level_bpe(tokenizer: Tokenizer) -> dict[str, Any]:
    """Gives the content of a tokenizer.json that has the same ids as a tiktoken tokenizer or the byte tokenizer."""
    ranks = {bytes([byte]): byte for byte in range(256)}
    steps = [_BYTE_LEVEL]
    if isinstance(tokenizer, TiktokenTokenizer):
        ranks = tokenizer.ranks
        steps.insert(
            0, {"type": "Split", "pattern": {"Regex": tokenizer.pattern}, "behavior": "Isolated", "invert": False}
        )
    # Readers number the added tokens in turn, so the ids between them need tokens too.
    names = {number: token for token, number in tokenizer.added_tokens.items()}
    added = {names.get(x, f"<|reserved_{x}|>"): x for x in range(len(ranks), tokenizer.vocab_size)}
    ordinary = tokenizer.added_tokens.keys() - tokenizer.specials.keys()
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    bos = tokenizer.bos
    single = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": token, "special": token not in ordinary, **flags}
            for token, number in added.items()
        ],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {bos: {"id": bos, "ids": [added[bos]], "tokens": [bos]}},
        },
        "decoder": _BYTE_LEVEL,
        "model": {
            "type": "BPE",
            "ignore_merges": True,  # tiktoken also takes a whole word that is a token as it is.
            "vocab": {_spelt(token): rank for token, rank in ranks.items()} | added,
            "merges": _merges(ranks),
        },
    }


def _spelt(token: bytes) -> str:
    return token.decode("latin-1").translate(_SPELLING)


def _merges(ranks: Mapping[bytes, int]) -> list[list[str]]:
    """Lists each cut of a token as a merge, since tiktoken joins any two that make a token, the lowest rank first."""
    return [
        [_spelt(token[:cut]), _spelt(token[cut:])]
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]

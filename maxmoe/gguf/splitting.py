"""Finds llama.cpp's name for the way in which a tokenizer cuts text into words before it merges their bytes.

A file with a wrong name loads, and gives other ids in silence. One rule has many spellings in tokenizer.json, so rules
are compared by where they cut a text that has every kind of neighbours.
"""

import functools
import json
import random
from typing import Any, NamedTuple

import tokenizers

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_BEFORE_A_WORD = r"[^\r\n\p{L}\p{N}]?"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(digits: str, marks: str = "") -> str:
    return rf"{_ENDINGS}|{_BEFORE_A_WORD}[\p{{L}}{marks}]+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "", but: str = "", after_signs: str = r"\r\n/") -> str:
    upper, lower = (rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    words = f"{_BEFORE_A_WORD}{upper}*{lower}+{ending}|{_BEFORE_A_WORD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*|{_SPACES}"


class Rule(NamedTuple):
    """One way to cut text, with its names in llama.cpp. A name also says whether a known word is still merged."""

    patterns: tuple[str, ...]  # Each cuts what those before it have left.
    merging: str = ""  # The name under which every word is merged from its bytes.
    looking_up: str = ""  # The name under which a word that is a token is taken whole.


RULES = (
    Rule((_GPT2,), "gpt-2"),
    Rule((r"\p{N}", _GPT2), "smollm"),
    Rule((_by_letters(r"\p{N}{1,3}"),), "dbrx", "llama-bpe"),
    Rule((_by_letters(r"\p{N}"),), "qwen2"),
    Rule((_by_letters(r"\p{N}", r"\p{M}"),), "qwen35"),
    Rule((_by_case(r"\p{N}"),), looking_up="tekken"),
    Rule((_by_case(r"\p{N}{1,3}", f"{_ENDINGS}?"),), "gpt-4o", "inkling2"),
    Rule((r"\p{Han}+|" + _by_case(r"\p{N}{1,3}", f"{_ENDINGS}?", r"&&[^\p{Han}]", r"\r\n"),), "kimi-k2"),
    Rule(
        (
            r"\p{N}{1,3}",
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+"
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
        ),
        "deepseek-v3",
    ),
    Rule(
        (
            r"[\r\n]",
            r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+$",
            "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
            r"\p{N}",
        ),
        "deepseek-llm",
    ),
)

_LETTERS = ("a", "the", "Z", "HTTP", "é", "É", "e\u0301", "жук", "Ω", "中文", "かな", "한", "ก\u0e34", "م")
_NUMBERS = ("7", "12", "345678901", "²", "٣")
_SIGNS = ("'s", "'T", "'re", "'LL", "'", "\u2019", "/", "_", ".", ",", "(", "$", "+=", "。", "🙂")
_BLANKS = (" ", " ", " ", "   ", "\t", "\n", "\n\n", "\r\n", "\u00a0", "\u3000")


@functools.cache
def _probe() -> str:
    """Gives the text on which rules are compared."""
    return "".join(random.Random(0).choices(_LETTERS + _NUMBERS + _SIGNS + _BLANKS, k=20_000))


def _split(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def bare_tokenizer(model: dict[str, Any], pre_tokenizer: dict[str, Any] | None) -> Any:
    """Builds a tokenizer of only these two parts."""
    content: dict[str, Any] = {"version": "1.0", "added_tokens": [], "pre_tokenizer": pre_tokenizer, "model": model}
    parsed = tokenizers.Tokenizer.from_str(json.dumps(content))
    return parsed.compile() if hasattr(parsed, "compile") else parsed


def _cuts(steps: list[dict[str, Any]]) -> list[int]:
    """Encodes each character of the probe, by one id if it starts a word and by another if it does not."""
    texts = ["unknown", *(prefix + character for character in sorted(set(_probe())) for prefix in ("", "##"))]
    model: dict[str, Any] = {"type": "WordPiece", "vocab": {text: number for number, text in enumerate(texts)}}
    model |= {"unk_token": texts[0], "continuing_subword_prefix": "##", "max_input_chars_per_word": 200}
    tokenizer = bare_tokenizer(model, {"type": "Sequence", "pretokenizers": steps} if steps else None)
    return list(tokenizer.encode(_probe(), add_special_tokens=False).ids)


def find_rule(steps: list[dict[str, Any]]) -> Rule | None:
    """Gives the rule that cuts as these steps of a `pre_tokenizer` do, of which the last is ByteLevel."""
    *others, byte_level = steps
    cuts = _cuts(others + [_split(_GPT2)] * byte_level.get("use_regex", True))
    return next((rule for rule in RULES if _cuts(list(map(_split, rule.patterns))) == cuts), None)

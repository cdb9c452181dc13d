"""Tells whether two tokenizers give the same ids, whatever the form of their files."""

from maxmoe.data.tokenization.backends import Tokenizer

_PROBE = "Don't  stop:\t1234567 naïve CAFÉS, 3.14159!\n\n   Привет, 你好世界 🙂 camelCase_name(x)  \r\n"


def first_difference(first: Tokenizer, second: Tokenizer) -> str:
    """Describes a way in which they differ, or gives empty text."""
    if type(first) is type(second) and first.checksum == second.checksum:
        return ""
    if first.vocab_size != second.vocab_size:
        return f"they have {first.vocab_size:,} and {second.vocab_size:,} tokens"
    ours, theirs = ([x.decode([number], keep_special=True) for number in range(x.vocab_size)] for x in (first, second))
    for number, texts in enumerate(zip(ours, theirs, strict=True)):
        if texts[0] != texts[1]:
            return f"the id {number} is {texts[0]!r} in one and {texts[1]!r} in the other"
    # Each token is made by some merge, and its neighbours show where words are cut.
    text = _PROBE + "".join(ours)
    is_same = first.encode_with_specials(text) == second.encode_with_specials(text)
    return "" if is_same else "they cut the same text into other tokens"

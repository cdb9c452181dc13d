"""The chat templates of published models, from the wheel of TRL that scripts/test.sh installs."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

from maxmoe.data.tokenization.backends import ByteTokenizer

_TRL = importlib.util.find_spec("trl")
PUBLISHED = {x.stem: x for x in sorted(Path(_TRL.origin).parent.glob("chat_templates/*.jinja"))} if _TRL else {}


def source(name):
    if not PUBLISHED:
        pytest.skip("TRL's wheel is not installed. scripts/test.sh installs it.")
    return PUBLISHED[name].read_text(encoding="utf-8")


def bytes_under(template):
    tokenizer = ByteTokenizer()
    tokenizer.chat_template = template
    return tokenizer


def marked(ids, is_trained):
    """Spells the byte tokenizer's ids, with each run of trained ones between « and »."""
    runs = np.split(np.asarray(ids), np.flatnonzero(np.diff(is_trained, prepend=False)))
    texts = [ByteTokenizer().decode(run.tolist(), keep_special=True) for run in runs]
    return "".join(f"«{text}»" if number % 2 else text for number, text in enumerate(texts))

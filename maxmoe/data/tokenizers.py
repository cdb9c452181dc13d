"""From text to token ids."""

import numpy as np

from maxmoe.data.passages import Passage


class ByteTokenizer:
    bos_id, eos_id, vocab_size = 256, 257, 258

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)


def tokenize(passage: Passage, tokenizer: ByteTokenizer, add_bos: bool, add_eos: bool) -> np.ndarray:
    """Every id but the first is a target. Within a document, that first is the last id of the passage before."""
    first = tokenizer.encode(passage.before)[-1:] if passage.before else [tokenizer.bos_id] * add_bos
    last = [tokenizer.eos_id] * (add_eos and passage.is_last)
    return np.concatenate([first, tokenizer.encode(passage.text), last], dtype=np.int32, casting="unsafe")

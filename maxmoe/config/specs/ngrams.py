"""The spec of Qwen4's per-layer embeddings (PLE), with the constants of their hash."""

import functools
import itertools
import math
from dataclasses import dataclass

from maxmoe.config.sections.architecture import ModelConfig

_WORD = 2**64
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
_SEEDS_APART = 10_007


def _splitmix64(state: int) -> int:
    """Gives the next output of the SplitMix64 generator."""
    mixed = (state + _GOLDEN_GAMMA) % _WORD
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ mixed >> shift) * factor % _WORD
    return mixed ^ mixed >> 31


@functools.cache
def _primes_from(first: int, count: int) -> tuple[int, ...]:
    candidates = itertools.count(max(first, 2))
    return tuple(itertools.islice((x for x in candidates if all(x % y for y in range(2, math.isqrt(x) + 1))), count))


@dataclass(frozen=True)
class NgramSpec:
    """One layer's embeddings of n-grams. Each head hashes the last few ids into a table of its own."""

    number: int  # Its place among the layers that have such embeddings.
    width: int  # That of all heads' embeddings together.
    taps: int  # The number of tokens that its convolution sees.
    end_id: int
    multipliers: tuple[int, ...]  # The hash has one for each token of the longest n-gram, the newest first.
    sizes: tuple[int, ...]  # The rows of each head's table. The heads of the shortest n-grams come first.
    rows: int  # Of all tables together, with padding.

    @classmethod
    def of_layer(cls, keys: ModelConfig, layer: int) -> "NgramSpec | None":
        if not keys.use_ple_layer or layer not in keys.ple_layer_id:
            return None
        number = sorted(set(keys.ple_layer_id)).index(layer)
        heads = (keys.ngram_size - 1) * keys.heads_per_ngram
        sizes = _primes_from(keys.ngram_vocab_size_base, (number + 1) * heads)[-heads:]
        # Each multiplier is odd, and so small that its product with any id stays below 2^63.
        bound = max((_WORD // 2 - 1) // keys.vocab_size // 2, 1)
        states = (keys.ple_seed + _SEEDS_APART * number + _GOLDEN_GAMMA * (x + 1) for x in range(keys.ngram_size))
        multipliers = tuple(2 * (_splitmix64(state) % bound) + 1 for state in states)
        width = keys.base_emb_dim if keys.ple_embed_dim == -1 else keys.ple_embed_dim
        rows = sum(sizes) + -sum(sizes) % keys.make_ngram_vocab_size_divisible_by
        return cls(number, width, keys.ple_conv_kernel_size, keys.ple_eos_token_id, multipliers, sizes, rows)

    @property
    def longest(self) -> int:
        """The number of tokens in the longest n-gram."""
        return len(self.multipliers)

    @property
    def first_rows(self) -> list[int]:
        """The row at which each head's table starts."""
        return list(itertools.accumulate(self.sizes[:-1], initial=0))

"""What a caller asks of the engine, and what it gets back."""

import math
import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from maxmoe.config.sections.host import SamplingConfig
from maxmoe.io.errors import InputError

MOST_TOP_TOKENS = 20


class Strategy(NamedTuple):
    """The settings by which a token is chosen. They mean what they do in transformers and in OpenAI's API."""

    temperature: float  # 0 is greedy.
    top_k: int  # 0 is all.
    top_p: float
    repetition_penalty: float = 1.0  # It acts on the tokens of the prompt too. The next two count only new tokens.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_p: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # Pairs of a token and what is added to its logit.

    @classmethod
    def of(cls, config: SamplingConfig) -> "Strategy":
        name = config.decode_sampling_strategy
        return cls(
            0.0 if name == "greedy" else config.decode_sampling_temperature,
            config.decode_sampling_top_k if name in ("topk", "composite") else 0,
            config.decode_sampling_nucleus_p if name in ("nucleus", "composite") else 1.0,
        )

    @property
    def changes_logits(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty or self.logit_bias)

    def check(self) -> None:
        if not 0 < self.repetition_penalty < math.inf:
            raise InputError(f"repetition_penalty={self.repetition_penalty} must be above 0.")
        if not (0 <= self.temperature < math.inf and self.top_k >= 0 and 0 < self.top_p <= 1):
            found = f"{self.temperature}, {self.top_k} and {self.top_p}"
            raise InputError(f"Expected temperature >= 0, top_k >= 0 and 0 < top_p <= 1, not {found}.")


def seed_of(words: Sequence[int], prompt: Sequence[int]) -> int:
    """Gives a request's seed. With the prompt in it, different prompts under one seed get independent noise."""
    return int(np.random.SeedSequence([*words, zlib.crc32(np.array(prompt, "<i4"))]).generate_state(1)[0])


class Scored(NamedTuple):
    """A token's log-probability, before any penalty or cut, and the likeliest tokens in its place with theirs."""

    log_prob: float
    top: list[tuple[int, float]]


@dataclass(eq=False)
class Request:
    """One text to generate. The engine fills in the fields from `ids` on, as it goes.

    The noise of each draw follows from `seed`, `stream` and the number of the token alone.
    """

    prompt: list[int]
    max_new_tokens: int
    strategy: Strategy
    seed: int = 0  # It has 32 bits.
    stream: int = 0  # Requests with one seed and different streams draw independently.
    stop_ids: Collection[int] = ()
    # After each new token these get all new ids, and any of them may end the text.
    stop_conditions: list[Callable[[list[int]], bool]] = field(default_factory=list)
    scores_prompt: bool = False  # If so, each token of the prompt but the first is scored too.
    top_count: int = 0  # The length of each `Scored.top`.
    score_temperature: float = 1.0

    ids: list[int] = field(default_factory=list)
    scores: list[Scored] = field(default_factory=list)
    prompt_scores: list[Scored] = field(default_factory=list)
    # If the engine gives routing, these are the experts of each token that the model read, as [tokens, layers, top-k].
    experts: np.ndarray | None = None
    cached_tokens: int = 0  # So many tokens of the prompt came from the cache.
    # It is empty until the text ends. "error" means that the model's logits were not finite.
    finish_reason: Literal["", "stop", "length", "cancelled", "error"] = ""

    @property
    def log_probs(self) -> list[float]:
        return [score.log_prob for score in self.scores]

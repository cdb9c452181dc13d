"""Chooses each row's next token from its logits."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.config.sections.host import SamplingConfig

NO_TOKEN = np.iinfo(np.int32).max  # It fills the unused places of a history.


class Strategy(NamedTuple):
    """The settings by which a token is chosen. They mean what they do in transformers."""

    temperature: float  # 0 is greedy.
    top_k: int  # 0 is all.
    top_p: float
    repetition_penalty: float = 1.0

    @classmethod
    def of(cls, config: SamplingConfig) -> "Strategy":
        name = config.decode_sampling_strategy
        return cls(
            0.0 if name == "greedy" else config.decode_sampling_temperature,
            config.decode_sampling_top_k if name in ("topk", "composite") else 0,
            config.decode_sampling_nucleus_p if name in ("nucleus", "composite") else 1.0,
        )


def choose(
    logits_BV: jax.Array,
    strategy: Strategy,
    seed: int,
    step: int,
    scores_at_temperature: bool = False,
    history_BL: np.ndarray | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Gives the tokens, and their log-probabilities before any penalty or cut, and by default at a temperature of 1.

    `history_BL` holds each row's earlier tokens, which the repetition penalty acts on.
    """
    kind = "greedy" if not strategy.temperature else "cut" if strategy.top_k or strategy.top_p < 1 else "whole"
    with_floats = jax.tree.map(float, strategy)  # One program then serves all values.
    return _choose(kind, scores_at_temperature, logits_BV, history_BL, with_floats, np.uint32(seed), step)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _choose(
    kind: str,
    is_tempered: bool,
    logits_BV: jax.Array,
    history_BL: jax.Array | None,
    strategy: Strategy,
    seed: jax.Array,
    step: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    scores = logits_BV if history_BL is None else _penalized(logits_BV, history_BL, strategy.repetition_penalty)
    if kind == "greedy":
        tokens = scores.argmax(axis=-1).astype(jnp.int32)
    else:
        scores = (scores - scores.max(axis=-1, keepdims=True)) / strategy.temperature
        if kind == "cut":
            scores = _best_that_reach(scores, 1.0, jnp.where(strategy.top_k > 0, strategy.top_k, jnp.inf))
            scores = _best_that_reach(scores, jax.nn.softmax(scores), strategy.top_p)
        noise = jax.random.gumbel(jax.random.fold_in(jax.random.key(seed), step), scores.shape)
        tokens = (scores + noise).argmax(axis=-1).astype(jnp.int32)
    log_probs = jax.nn.log_softmax(logits_BV / strategy.temperature if is_tempered else logits_BV)
    return tokens, jnp.take_along_axis(log_probs, tokens[:, None], axis=-1)[:, 0]


def _penalized(logits_BV: jax.Array, history_BL: jax.Array, penalty: float) -> jax.Array:
    """Lowers the logit of each token in the history by the factor `penalty`, as in CTRL (arXiv:1909.05858)."""
    rows = jnp.arange(len(logits_BV))[:, None]
    is_repeat = jnp.zeros(logits_BV.shape, bool).at[rows, history_BL].set(True, mode="drop")
    return jnp.where(is_repeat, jnp.where(logits_BV < 0, logits_BV * penalty, logits_BV / penalty), logits_BV)


def _best_that_reach(scores_BV: jax.Array, shares_BV: jax.Array | float, total: jax.Array | float) -> jax.Array:
    """Keeps the fewest of the best scores whose shares reach `total`, and their ties. The others become -inf.

    No score is above 0, so the bits of their sizes are in order. Finding the last one bit by bit is faster than a sort.
    """
    sizes_BV = jax.lax.bitcast_convert_type(jnp.abs(scores_BV), jnp.int32)

    def with_next_bit(done: jax.Array, last_B1: jax.Array) -> jax.Array:
        tried = last_B1 | (1 << 30 >> done)
        return jnp.where(jnp.where(sizes_BV < tried, shares_BV, 0).sum(-1, keepdims=True) < total, tried, last_B1)

    last_B1 = jax.lax.fori_loop(0, 31, with_next_bit, jnp.zeros_like(sizes_BV[:, :1]))
    return jnp.where(sizes_BV <= last_B1, scores_BV, -jnp.inf)

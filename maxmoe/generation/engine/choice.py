"""Chooses and scores next tokens. Each row has settings of its own, so that any requests can share a step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.generation.engine.request import MOST_TOP_TOKENS

CHOOSE = -1  # As a row's target, it says that the row's token is to be chosen.


class Rows(NamedTuple):
    """The tokens of a step whose logits are needed, and what is to be done with each. Padding comes last."""

    row_count: Any  # A vector of one number.
    places: Any  # Each row's place among the step's tokens.
    targets: Any  # The token to score, or CHOOSE.
    top_k: Any
    seeds: Any
    streams: Any
    steps: Any  # The number of tokens that the text has generated before this one.
    wants_top: Any
    temperatures: Any  # This and the rest are float32.
    top_p: Any
    min_p: Any
    score_temperatures: Any

    @classmethod
    def empty(cls, rows: int) -> "Rows":
        empty = cls(np.zeros(1, np.int32), *np.zeros((7, rows), np.int32), *np.zeros((4, rows), np.float32))
        empty.targets[:] = CHOOSE
        empty.top_p[:] = 1
        empty.score_temperatures[:] = 1
        return empty

    def part(self, first: jax.Array, count: int) -> "Rows":
        return Rows(None, *(jax.lax.dynamic_slice_in_dim(x, first, count) for x in self[1:]))


class Penalties(NamedTuple):
    """The logits that penalties and biases change, as a list. A factor acts as in CTRL (arXiv:1909.05858)."""

    entry_count: Any
    rows: Any
    ids: Any
    factors: Any
    offsets: Any

    @classmethod
    def empty(cls, entries: int) -> "Penalties":
        return cls(np.zeros(1, np.int32), *np.zeros((2, entries), np.int32), *np.zeros((2, entries), np.float32))

    def applied(self, logits_BV: jax.Array, first_row: jax.Array) -> jax.Array:
        is_used = (jnp.arange(len(self.rows)) < self.entry_count) & (self.rows >= first_row)
        rows = jnp.where(is_used, self.rows - first_row, len(logits_BV))
        old = logits_BV[rows, self.ids]
        new = jnp.where(old < 0, old * self.factors, old / self.factors) + self.offsets
        largest = jnp.finfo(jnp.float32).max / 2  # An extreme penalty must leave the scores' differences finite.
        return logits_BV.at[rows, self.ids].set(jnp.clip(new, -largest, largest), mode="drop")


class Choices(NamedTuple):
    """Each row's token and its log-probability before any penalty or cut, and where asked for, the likeliest tokens."""

    ids: Any
    log_probs: Any
    top_ids: Any
    top_log_probs: Any


def choose(logits_BV: jax.Array, rows: Rows, penalties: Penalties, at_once: int) -> Choices:
    """Gives each row's choice. It takes `at_once` rows at a time, and passes over those that are all padding."""
    size, vocab_size = logits_BV.shape
    top = min(MOST_TOP_TOKENS, vocab_size)

    def of_part(part: jax.Array, choices: Choices) -> Choices:
        first = part * at_once
        logits = jax.lax.dynamic_slice_in_dim(logits_BV, first, at_once)
        scores = jax.lax.cond(penalties.entry_count[0] > 0, penalties.applied, lambda x, _: x, logits, first)
        new = _choose_rows(logits, scores, rows.part(first, at_once), top)
        return jax.tree.map(lambda x, y: jax.lax.dynamic_update_slice_in_dim(x, y, first, 0), choices, new)

    nothing = Choices(*(jnp.zeros(shape, x) for shape in [(size,), (size, top)] for x in (jnp.int32, jnp.float32)))
    return jax.lax.fori_loop(0, -(-rows.row_count[0] // at_once), of_part, nothing)


def _choose_rows(logits_BV: jax.Array, scores_BV: jax.Array, rows: Rows, top: int) -> Choices:
    is_sampled = rows.temperatures[:, None] > 0
    scores_BV = jax.lax.cond(
        is_sampled.any(), lambda x: jnp.where(is_sampled, _with_noise(x, rows), x), lambda x: x, scores_BV
    )
    # This is the argmax, as two reductions that XLA:CPU vectorizes.
    last = scores_BV.shape[1] - 1
    chosen = jnp.where(scores_BV == scores_BV.max(axis=-1, keepdims=True), jnp.arange(last + 1), last).min(axis=-1)
    ids = jnp.where(rows.targets == CHOOSE, chosen, rows.targets)
    shifted = logits_BV - logits_BV.max(axis=-1, keepdims=True)
    log_probs = jax.nn.log_softmax(shifted / rows.score_temperatures[:, None])
    top_log_probs, top_ids = jax.lax.cond(
        rows.wants_top.any(),
        lambda: tuple(jax.lax.top_k(log_probs, top)),
        lambda: (jnp.zeros((len(ids), top)), jnp.zeros((len(ids), top), jnp.int32)),
    )
    return Choices(ids, jnp.take_along_axis(log_probs, ids[:, None], axis=-1)[:, 0], top_ids, top_log_probs)


def _with_noise(scores_BV: jax.Array, rows: Rows) -> jax.Array:
    """Gives scores whose largest is a sample of each row's strategy."""
    temperatures = jnp.where(rows.temperatures > 0, rows.temperatures, 1)[:, None]
    scores = (scores_BV - scores_BV.max(axis=-1, keepdims=True)) / temperatures

    def cut(scores: jax.Array) -> jax.Array:
        scores = _best_that_reach(scores, 1.0, jnp.where(rows.top_k > 0, rows.top_k, jnp.inf)[:, None])
        scores = _best_that_reach(
            scores, jax.nn.softmax(scores), jnp.where(rows.top_p < 1, rows.top_p, jnp.inf)[:, None]
        )
        return jnp.where(scores >= jnp.log(rows.min_p)[:, None], scores, -jnp.inf)

    is_cut = (rows.top_k > 0) | (rows.top_p < 1) | (rows.min_p > 0)
    scores = jax.lax.cond(is_cut.any(), cut, lambda scores: scores, scores)
    noise = jax.vmap(gumbel_noise, (0, 0, 0, None))(rows.seeds, rows.streams, rows.steps, scores.shape[1])
    return scores + noise


def gumbel_noise(seed: jax.Array, stream: jax.Array, step: jax.Array, size: int) -> jax.Array:
    """Gives row `stream` of `jax.random.gumbel(fold_in(key(seed), step), (rows, size))`, without the other rows."""
    zero = jnp.uint32(0)
    # XLA:CPU vectorizes this only by itself and at a round size, and is then eight times as fast.
    key = jax.lax.optimization_barrier(_threefry((zero, seed.astype(jnp.uint32)), (zero, step.astype(jnp.uint32))))
    places = jnp.arange(size + -size % 256, dtype=jnp.uint32)
    high, low = _threefry(key, (zero, stream.astype(jnp.uint32) * jnp.uint32(size) + places))
    uniform = ((high ^ low) >> 9).astype(jnp.float32) * 2.0**-23
    return jax.lax.optimization_barrier(-jnp.log(-jnp.log(jnp.maximum(uniform, jnp.finfo(jnp.float32).tiny))))[:size]


def _threefry(key: tuple[Any, Any], counter: tuple[Any, Any]) -> tuple[Any, Any]:
    """Computes Threefry-2x32 (Salmon et al., 2011). JAX's own is a loop on a CPU, which takes ten times as long."""
    words = (*key, key[0] ^ key[1] ^ jnp.uint32(0x1BD11BDA))
    first = counter[0] + words[0]
    second = counter[1] + words[1]
    for group in range(1, 6):
        for turn in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            first += second
            second = (second << turn | second >> (32 - turn)) ^ first
        first += words[group % 3]
        second += words[(group + 1) % 3] + jnp.uint32(group)
    return first, second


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

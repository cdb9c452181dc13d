"""The interface of paged attention: the new tokens of many texts attend to what a pool of pages holds of each.

Axes: T new tokens, S texts, H query heads, G key heads, N pages, P tokens of a page, W the width of a token's entry.
"""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp


class PagedTexts(NamedTuple):
    """The texts of one step, as int32 arrays. Their new tokens lie text after text, and padding comes last."""

    counts_S: jax.Array  # The number of new tokens. Texts with none come last.
    lengths_S: jax.Array  # The length of each text, with its new tokens.
    starts_S: jax.Array  # Position p of text s is in the page table[starts_S[s] + p // page size].
    table: jax.Array  # It need not list the pages that lie wholly before a text's window.


class PagedShape(NamedTuple):
    """What is fixed when a layer is compiled. An entry of the pool starts with the key, and the value lies within it.

    In grouped-query attention the value follows the key. In MLA it is the first part of the key itself.
    """

    value_start: int
    value_size: int
    window: int = 0  # A query sees this many keys, or all of them if it is 0.
    soft_cap: float = 0.0  # Scores are capped by tanh at this value, unless it is 0.


class PagedAttention(Protocol):
    """A kernel of paged attention."""

    def __call__(
        self,
        query_THK: jax.Array,
        pool_NGPW: jax.Array,
        texts: PagedTexts,
        shape: PagedShape,
        sinks_H: jax.Array | None,
    ) -> jax.Array:
        """Gives causal attention as [T, H, value size], in the queries' type, with zeros for padding.

        The queries are scaled already, and the pool holds the new tokens' entries too. Whatever else the pool holds,
        even NaN, reaches no result.
        """


def texts_of_tokens(texts: PagedTexts, tokens: int) -> tuple[jax.Array, jax.Array]:
    """Gives each new token's text and its position there. Padding has a position of -1."""
    ends_S = jnp.cumsum(texts.counts_S)
    places_T = jnp.arange(tokens)
    text_T = jnp.minimum(jnp.sum(places_T[:, None] >= ends_S, axis=1), len(ends_S) - 1)
    positions_T = (texts.lengths_S - ends_S)[text_T] + places_T
    return text_T, jnp.where(places_T < ends_S[-1], positions_T, -1)


class Softmax(NamedTuple):
    """A softmax over the pages seen so far, in float32, with a row for each query and head."""

    peak: jax.Array  # The largest score, as [..., 1].
    total: jax.Array  # The sum of exp(score - peak), as [..., 1].
    weighted: jax.Array  # The values, summed with those weights.

    def after(self, scores: jax.Array, is_seen: jax.Array, soft_cap: float) -> tuple["Softmax", jax.Array]:
        """Takes in one page's scores. It also gives their weights, with which the caller adds the page's values."""
        scores = soft_cap * jnp.tanh(scores / soft_cap) if soft_cap else scores
        peak = jnp.maximum(self.peak, jnp.where(is_seen, scores, NO_SCORE).max(axis=-1, keepdims=True))
        weights = jnp.where(is_seen, jnp.exp(scores - peak), 0.0)
        fading = jnp.exp(self.peak - peak)
        return Softmax(peak, fading * self.total + weights.sum(axis=-1, keepdims=True), fading * self.weighted), weights


# A softmax starts with this peak and a total of 1, which the first real score wipes out. A sink starts it instead.
NO_SCORE = -1e30


def first_peaks(sinks_H: jax.Array | None, heads: int) -> jax.Array:
    return jnp.full(heads, NO_SCORE, jnp.float32) if sinks_H is None else sinks_H.astype(jnp.float32)


def is_visible(key_positions: jax.Array, query_positions: jax.Array, window: int) -> jax.Array:
    is_earlier = key_positions <= query_positions
    return is_earlier & (key_positions > query_positions - window) if window else is_earlier


def first_visible(query_position: jax.Array, window: int) -> jax.Array:
    return jnp.maximum(query_position + 1 - window, 0) if window else jnp.zeros_like(query_position)


def by_key_head(x_THK: jax.Array, key_heads: int) -> jax.Array:
    """Gives [G, rows, K], in which the query heads that share a key head are neighbouring rows, token by token."""
    tokens, _, size = x_THK.shape
    return x_THK.reshape(tokens, key_heads, -1, size).swapaxes(0, 1).reshape(key_heads, -1, size)


def by_token(x_GRV: jax.Array, tokens: int) -> jax.Array:
    """Undoes `by_key_head`."""
    key_heads, _, size = x_GRV.shape
    return x_GRV.reshape(key_heads, tokens, -1, size).swapaxes(0, 1).reshape(tokens, -1, size)

"""Attention as XLA's own products around a softmax. It runs anywhere."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from maxmoe.kernels.attention.kernel import CONTEXT, Arrays, AttentionKernel, Incoming, Softmaxes
from maxmoe.kernels.attention.visibility import Visibility


def _scores(query_BHK: jax.Array, key_BSGK: jax.Array, range_B2: jax.Array, soft_cap: float) -> jax.Array:
    """Gives scores as [batch, heads, keys], with -inf outside the range."""
    batch, heads, size = query_BHK.shape
    grouped = query_BHK.reshape(batch, key_BSGK.shape[2], -1, size)
    scores = jnp.einsum("bgrk,bsgk->bgrs", grouped, key_BSGK, preferred_element_type=jnp.float32)
    if soft_cap:
        scores = soft_cap * jnp.tanh(scores / soft_cap)
    index = jnp.arange(scores.shape[-1])
    is_seen = (range_B2[:, :1] <= index) & (index < range_B2[:, 1:])
    return jnp.where(is_seen[:, None], scores.reshape(batch, heads, -1), -jnp.inf)


def _weighted(weights_BHS: jax.Array, value_BSGV: jax.Array) -> jax.Array:
    batch, heads, keys = weights_BHS.shape
    grouped = weights_BHS.astype(value_BSGV.dtype).reshape(batch, value_BSGV.shape[2], -1, keys)
    return jnp.einsum("bgrs,bsgv->bgrv", grouped, value_BSGV).reshape(batch, heads, -1)


def attend_once(
    query_BHK: jax.Array,
    key_BSGK: jax.Array,
    value_BSGV: jax.Array,
    range_B2: jax.Array,
    sinks_H: jax.Array | None,
    soft_cap: float,
) -> jax.Array:
    """Attends from one query in each row to the keys in its range."""
    scores = _scores(query_BHK, key_BSGK, range_B2, soft_cap)
    weights = jax.nn.softmax(scores, axis=-1)
    if sinks_H is not None:
        weights *= jax.nn.sigmoid(jax.nn.logsumexp(scores, axis=-1) - sinks_H)[..., None]
    return _weighted(weights, value_BSGV)


@dataclass(frozen=True)
class XlaAttention(AttentionKernel):
    """Attention in plain XLA. JAX differentiates a plain call, which makes it a reference for the others' VJP."""

    soft_cap: float
    # With a block size, only that many queries' scores exist at once, so memory is linear in length.
    query_block: int | None = None

    def describe(self) -> str:
        return f"xla, in blocks of {self.query_block} queries" if self.query_block else "dot_product"

    def __call__(
        self,
        query_BLHK: jax.Array,
        key_BSGK: jax.Array,
        value_BSGV: jax.Array,
        visibility: Visibility,
        sinks_H: jax.Array | None = None,
    ) -> jax.Array:
        def attend(query_BHK: jax.Array, range_B2: jax.Array) -> jax.Array:
            return attend_once(query_BHK, key_BSGK, value_BSGV, range_B2, sinks_H, self.soft_cap)

        return checkpoint_name(self._by_query(attend, query_BLHK, visibility.ranges()), CONTEXT)

    def forward(self, heads: Arrays, ranges: jax.Array) -> Softmaxes:
        def attend(query_BHK: jax.Array, range_B2: jax.Array) -> Softmaxes:
            scores = _scores(query_BHK, heads[1], range_B2, self.soft_cap)
            log_sums = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
            out = _weighted(jnp.exp(scores - log_sums), heads[2])
            return Softmaxes(out, log_sums, scores.max(axis=-1, keepdims=True))

        return self._by_query(attend, heads[0], ranges)

    def backward(self, heads: Arrays, ranges: jax.Array, incoming: Incoming) -> Arrays:
        def unnormalized(query: jax.Array, key: jax.Array, value: jax.Array) -> Any:
            """Gives the weighted values and the weights' sum, with the softmax's own sum held fixed."""

            def attend(query_BHK: jax.Array, range_B2: jax.Array, log_sums_BH1: jax.Array) -> Arrays:
                weights = jnp.exp(_scores(query_BHK, key, range_B2, self.soft_cap) - log_sums_BH1)
                return _weighted(weights, value), weights.sum(axis=-1, keepdims=True)

            return self._by_query(attend, query, ranges, incoming.log_sums)

        return jax.vjp(unnormalized, *heads)[1]((incoming.dout, -incoming.offsets))

    def _by_query(self, function: Callable[..., Any], *arrays: jax.Array) -> Any:
        """Maps over the arrays' second axis."""
        if self.query_block is None:
            return jax.vmap(function, in_axes=1, out_axes=1)(*arrays)
        recomputed = jax.checkpoint(lambda of_query: function(*of_query))
        results = jax.lax.map(recomputed, [x.swapaxes(0, 1) for x in arrays], batch_size=self.query_block)
        return jax.tree.map(lambda x: x.swapaxes(0, 1), results)

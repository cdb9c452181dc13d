"""Attention as XLA's own products around a softmax. It runs anywhere."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from maxmoe.kernels.attention.kernel import CONTEXT
from maxmoe.kernels.attention.visibility import Visibility


def attend_once(
    query_BHK: jax.Array,
    key_BSGK: jax.Array,
    value_BSGV: jax.Array,
    range_B2: jax.Array,
    sinks_H: jax.Array | None,
    soft_cap: float,
) -> jax.Array:
    """One query for each row, over the keys in its range."""
    batch, heads, size = query_BHK.shape
    grouped = query_BHK.reshape(batch, key_BSGK.shape[2], -1, size)
    scores = jnp.einsum("bgrk,bsgk->bgrs", grouped, key_BSGK, preferred_element_type=jnp.float32)
    if soft_cap:
        scores = soft_cap * jnp.tanh(scores / soft_cap)
    index = jnp.arange(scores.shape[-1])
    scores = jnp.where(((range_B2[:, :1] <= index) & (index < range_B2[:, 1:]))[:, None, None], scores, -jnp.inf)
    weights = jax.nn.softmax(scores, axis=-1)
    if sinks_H is not None:
        weights *= jax.nn.sigmoid(jax.nn.logsumexp(scores, axis=-1) - sinks_H.reshape(scores.shape[1:3]))[..., None]
    return jnp.einsum("bgrs,bsgv->bgrv", weights.astype(value_BSGV.dtype), value_BSGV).reshape(batch, heads, -1)


@dataclass(frozen=True)
class XlaAttention:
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

        if self.query_block is None:
            attended = jax.vmap(attend, in_axes=1, out_axes=1)(query_BLHK, visibility.ranges())
        else:
            by_query = (query_BLHK.swapaxes(0, 1), visibility.ranges().swapaxes(0, 1))
            recomputed = jax.checkpoint(lambda pair: attend(*pair))
            attended = jax.lax.map(recomputed, by_query, batch_size=self.query_block).swapaxes(0, 1)
        return checkpoint_name(attended, CONTEXT)

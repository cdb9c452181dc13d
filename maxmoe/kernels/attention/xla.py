"""Attention as XLA's own products around a softmax. It runs anywhere."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from maxmoe.kernels.attention.kernel import CONTEXT
from maxmoe.kernels.attention.visibility import Visibility


@dataclass(frozen=True)
class XlaAttention:
    soft_cap: float
    # With a block size, only that many queries' scores exist at once, so memory is linear in length.
    query_block: int | None = None

    def describe(self) -> str:
        return f"xla, in blocks of {self.query_block} queries" if self.query_block else "dot_product"

    def __call__(
        self, query_BLHK: jax.Array, key_BSGK: jax.Array, value_BSGV: jax.Array, visibility: Visibility
    ) -> jax.Array:
        def attend(query_BHK: jax.Array, range_B2: jax.Array) -> jax.Array:
            batch, heads, size = query_BHK.shape
            grouped = query_BHK.reshape(batch, key_BSGK.shape[2], -1, size)
            scores = jnp.einsum("bgrk,bsgk->bgrs", grouped, key_BSGK, preferred_element_type=jnp.float32)
            if self.soft_cap:
                scores = self.soft_cap * jnp.tanh(scores / self.soft_cap)
            index = jnp.arange(scores.shape[-1])
            visible = (range_B2[:, :1] <= index) & (index < range_B2[:, 1:])
            weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -jnp.inf), axis=-1)
            return jnp.einsum("bgrs,bsgv->bgrv", weights.astype(value_BSGV.dtype), value_BSGV).reshape(batch, heads, -1)

        if self.query_block is None:
            attended = jax.vmap(attend, in_axes=1, out_axes=1)(query_BLHK, visibility.ranges())
        else:
            by_query = (query_BLHK.swapaxes(0, 1), visibility.ranges().swapaxes(0, 1))
            recomputed = jax.checkpoint(lambda pair: attend(*pair))
            attended = jax.lax.map(recomputed, by_query, batch_size=self.query_block).swapaxes(0, 1)
        return checkpoint_name(attended, CONTEXT)

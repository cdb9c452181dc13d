"""The output projection and its cross-entropy, a few rows at a time, so that all logits never exist at once.

Each part's gradient is taken while its logits are at hand, so the backward pass recomputes nothing.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from maxmoe.kernels.gmm.backend import Backend, Product, one_group
from maxmoe.kernels.ops.activation import soft_capped
from maxmoe.kernels.passes.selection import passes_beside
from maxmoe.kernels.quant.scaled import Scaled

Arrays = tuple[jax.Array, ...]

# A part holds about this many logits, but enough rows to pay for adding to the head's gradient.
_LOGITS_IN_A_PART = 1 << 21
_FEWEST_ROWS = {"cpu": 512, "gpu": 4096, "tpu": 2048}


def count_parts(tokens: int, vocab_size: int, platform: str, at_least: int) -> int:
    """Chooses in how many parts the tokens' logits are made."""
    rows = max(_FEWEST_ROWS[platform], _LOGITS_IN_A_PART // vocab_size)
    return min(tokens, max(at_least, -(-tokens // rows)))


@dataclass(frozen=True)
class CrossEntropy:
    """The output projection and its loss, computed in `parts` runs of tokens."""

    backend: Backend
    z_loss: float
    parts: int
    soft_cap: float = 0.0  # It bounds the logits, unless it is 0.

    def __call__(
        self, hidden_TD: jax.Array, head_DV: jax.Array, targets_T: jax.Array, weights_T: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Gives the weighted sum of the tokens' losses, z-loss included, and that z-loss alone, without a gradient."""
        total, z_total = self.totals(hidden_TD, head_DV, (targets_T, weights_T))
        return total, z_total

    def totals(self, hidden_TD: jax.Array, head_DV: jax.Array, by_token: Arrays, others: Arrays = ()) -> jax.Array:
        """Adds up the sums of `of_part`, which gets its part of `by_token` and all of `others`.

        Only the first sum has a gradient, and only with respect to the hidden states and the head.
        """
        return _totals(self, hidden_TD, head_DV, by_token, others)

    def multiply(self, product: Product, first: jax.Array, second: jax.Array, dtype: DTypeLike) -> jax.Array:
        return self.backend.multiply(product, Scaled(first), Scaled(second), one_group(first), dtype)

    def logits(self, hidden: jax.Array, head: jax.Array) -> jax.Array:
        return soft_capped(self.multiply(Product.FWD, hidden, head[None], jnp.float32), self.soft_cap)

    def before_cap(self, gradient: jax.Array, logits: jax.Array) -> jax.Array:
        """Turns a gradient with respect to the logits into one with respect to the product that made them."""
        return gradient * (1 - (logits / self.soft_cap) ** 2) if self.soft_cap else gradient

    def in_parts(self, *arrays: jax.Array) -> Arrays:
        padding = -len(arrays[0]) % self.parts
        padded = (jnp.pad(array, [(0, padding)] + [(0, 0)] * (array.ndim - 1)) for array in arrays)
        return tuple(array.reshape(self.parts, -1, *array.shape[1:]) for array in padded)

    def of_part(self, head: jax.Array, hidden: jax.Array, *operands: jax.Array) -> Arrays:
        """Gives the two sums, and the first one's gradient with respect to the product with the head."""
        targets, weights = operands
        logits = self.logits(hidden, head)
        passes = passes_beside(self.backend)
        log_z, gradient = passes.softmax_gradient(logits, targets, weights, self.z_loss, hidden.dtype)
        z_total = self.z_loss * jnp.sum(weights * log_z**2)
        target_logits = jnp.take_along_axis(logits, targets[:, None], axis=-1, mode="promise_in_bounds")[:, 0]
        total = jnp.sum(weights * (log_z - target_logits)) + z_total
        return jnp.stack([total, z_total]), self.before_cap(gradient, logits).astype(hidden.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _totals(loss: CrossEntropy, hidden: jax.Array, head: jax.Array, by_token: Arrays, others: Arrays) -> jax.Array:
    return jax.lax.map(lambda part: loss.of_part(head, *part, *others)[0], loss.in_parts(hidden, *by_token)).sum(axis=0)


def _forward(
    loss: CrossEntropy, hidden: jax.Array, head: jax.Array, by_token: Arrays, others: Arrays
) -> tuple[jax.Array, Arrays]:
    def add_part(head_gradient: jax.Array, part: Arrays) -> tuple[jax.Array, Arrays]:
        rows = part[0]
        totals, gradient = loss.of_part(head, *part, *others)
        head_gradient += loss.multiply(Product.DRHS, rows, gradient, jnp.float32)[0]
        return head_gradient, (totals, loss.multiply(Product.DLHS, gradient, head[None], rows.dtype))

    parts = loss.in_parts(hidden, *by_token)
    head_gradient, by_part = jax.lax.scan(add_part, jnp.zeros(head.shape, jnp.float32), parts)
    totals, hidden_gradient = by_part
    hidden_gradient = hidden_gradient.reshape(-1, hidden.shape[1])[: len(hidden)]
    return totals.sum(axis=0), (hidden_gradient, head_gradient.astype(head.dtype))


def _backward(_: CrossEntropy, gradients: Arrays, cotangents: jax.Array) -> tuple[jax.Array | None, ...]:
    return *((cotangents[0] * gradient).astype(gradient.dtype) for gradient in gradients), None, None


_totals.defvjp(_forward, _backward)

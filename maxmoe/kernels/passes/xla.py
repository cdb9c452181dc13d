"""The passes as plain JAX, which accelerators' compilers fuse well. Other kinds follow these formulas."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from maxmoe.config.sections.architecture import MlpConfig
from maxmoe.kernels.ops.activation import activated

# For elementwise work, which is cheaper to redo in the backward pass than to keep in float32.
recomputed = functools.partial(jax.checkpoint, prevent_cse=False)


@dataclass(frozen=True)
class Passes:
    """The elementwise and row-wise work between products, in plain XLA.

    Each method computes in float32, and rounds once to the type of its first operand. A subclass must do the same.
    """

    def rms_norm(self, x: jax.Array, scale: jax.Array, epsilon: float) -> jax.Array:
        @recomputed
        def norm(x: jax.Array, scale: jax.Array) -> jax.Array:
            precise = x.astype(jnp.float32)
            normed = precise * jax.lax.rsqrt(jnp.mean(precise**2, axis=-1, keepdims=True) + epsilon)
            return (normed * scale).astype(x.dtype)

        return norm(x, scale)

    def activate(self, config: MlpConfig, inputs: Sequence[jax.Array], weight: jax.Array | float = 1.0) -> jax.Array:
        """Computes an MLP's activation, times `weight`, which has one value for each row and a last axis of 1."""
        return _activate(config, inputs, weight)

    def take_rows(self, rows: jax.Array, indices: jax.Array) -> jax.Array:
        return _take(rows, indices)

    def sum_rows(self, rows_MD: jax.Array, indices_TK: jax.Array, are_in_bounds: bool) -> jax.Array:
        """Sums the rows that each row of indices names. An index past the last row adds 0."""
        mode = "promise_in_bounds" if are_in_bounds else "fill"
        # One gather for each term fuses into the sum; a [tokens, top-k, width] array would be written out.
        terms = (_take(rows_MD, indices, mode).astype(jnp.float32) for indices in jnp.unstack(indices_TK, axis=1))
        return functools.reduce(jnp.add, terms).astype(rows_MD.dtype)

    def softmax_gradient(
        self, logits_TV: jax.Array, targets_T: jax.Array, weights_T: jax.Array, z_loss: float, dtype: DTypeLike
    ) -> tuple[jax.Array, jax.Array]:
        """Gives each row's log-sum-exp, and in `dtype` the gradient of the weighted cross-entropies and z-losses."""
        log_z = jax.nn.logsumexp(logits_TV, axis=-1)
        softmax = jnp.exp(logits_TV - log_z[:, None])
        gradient = softmax * (1 + 2 * z_loss * log_z)[:, None] - jax.nn.one_hot(targets_T, logits_TV.shape[-1])
        return log_z, (weights_T[:, None] * gradient).astype(dtype)


@functools.partial(recomputed, static_argnums=0)
def _activate(config: MlpConfig, inputs: Sequence[jax.Array], weight: jax.Array | float) -> jax.Array:
    return (activated(config, *inputs) * weight).astype(inputs[0].dtype)


def _take(values: jax.Array, indices: jax.Array, mode: str = "promise_in_bounds") -> jax.Array:
    return jnp.asarray(values).at[indices].get(mode=mode, fill_value=0, wrap_negative_indices=False)

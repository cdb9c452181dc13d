"""Each target's log-probability, a few rows at a time, so that all logits never exist at once in either pass."""

import jax
import jax.numpy as jnp

from maxmoe.kernels.gmm.backend import Product
from maxmoe.kernels.ops.cross_entropy import CrossEntropy


def target_log_probs(
    tools: CrossEntropy, hidden_TD: jax.Array, head_DV: jax.Array, targets_T: jax.Array, temperature: float = 1
) -> jax.Array:
    """Gives float32 [tokens]. Each token may get its own gradient, so the backward pass makes the logits again."""

    @jax.custom_vjp
    def log_probs(hidden: jax.Array, head: jax.Array, targets: jax.Array) -> jax.Array:
        def of_part(part: tuple[jax.Array, ...]) -> jax.Array:
            rows, part_targets = part
            of_all = jax.nn.log_softmax(tools.logits(rows, head) / temperature)
            return jnp.take_along_axis(of_all, part_targets[:, None], axis=1)

        return jax.lax.map(of_part, tools.in_parts(hidden, targets)).ravel()[: len(hidden)]

    def backward(operands: tuple[jax.Array, ...], cotangents: jax.Array) -> tuple[jax.Array, jax.Array, None]:
        hidden, head, targets = operands

        def add_part(head_gradient: jax.Array, part: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            rows, part_targets, weights = part
            logits = tools.logits(rows, head)
            errors = jax.nn.one_hot(part_targets, head.shape[1]) - jax.nn.softmax(logits / temperature)
            gradient = tools.before_cap(weights[:, None] / temperature * errors, logits).astype(rows.dtype)
            head_gradient += tools.multiply(Product.DRHS, rows, gradient, jnp.float32)[0]
            return head_gradient, tools.multiply(Product.DLHS, gradient, head[None], rows.dtype)

        zeros = jnp.zeros(head.shape, jnp.float32)
        head_gradient, by_part = jax.lax.scan(add_part, zeros, tools.in_parts(hidden, targets, cotangents))
        return jax.lax.collapse(by_part, 0, 2)[: len(hidden)], head_gradient.astype(head.dtype), None

    log_probs.defvjp(lambda *operands: (log_probs(*operands), operands), backward)
    return log_probs(hidden_TD, head_DV, targets_T)

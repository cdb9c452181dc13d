"""The loss of distillation, a few rows at a time, so that neither model's logits ever exist for a whole batch."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from maxmoe.kernels.gmm.backend import Product
from maxmoe.kernels.ops.activation import soft_capped
from maxmoe.kernels.ops.cross_entropy import Arrays, CrossEntropy


class Blend(NamedTuple):
    """How the divergence enters the loss."""

    alpha: float  # It is this share of the loss, and the cross-entropy the rest.
    temperature: float
    is_reversed: bool  # The loss then has KL(student, teacher) in place of KL(teacher, student).
    teacher_soft_cap: float


class Sums(NamedTuple):
    """Weighted sums over tokens. Only `loss` has a gradient."""

    loss: jax.Array
    cross_entropy: jax.Array  # With the z-loss.
    z_loss: jax.Array
    forward_kl: jax.Array
    reverse_kl: jax.Array


@dataclass(frozen=True, kw_only=True)
class Divergence(CrossEntropy):
    """Both models' output projections, the divergence between them (arXiv:1503.02531), and the cross-entropy."""

    blend: Blend

    def of_part(self, head: jax.Array, hidden: jax.Array, *operands: jax.Array) -> Arrays:
        targets, weights, teacher_hidden, teacher_head = operands
        alpha, temperature, is_reversed, teacher_soft_cap = self.blend
        logits = self.logits(hidden, head)
        product = self.multiply(Product.FWD, teacher_hidden, teacher_head[None], jnp.float32)
        log_teacher = jax.nn.log_softmax(_resized(soft_capped(product, teacher_soft_cap), head.shape[1]) / temperature)
        log_student = jax.nn.log_softmax(logits / temperature)
        teacher = jnp.exp(log_teacher)
        student = jnp.exp(log_student)
        log_ratios = log_student - log_teacher
        forward = -jnp.sum(teacher * log_ratios, axis=1)
        reverse = jnp.sum(student * log_ratios, axis=1)
        of_divergence = student * (log_ratios - reverse[:, None]) if is_reversed else student - teacher

        log_z = jax.nn.logsumexp(logits, axis=1)
        z_loss = self.z_loss * log_z**2
        is_target = jnp.arange(head.shape[1]) == targets[:, None]
        cross_entropy = log_z - jnp.sum(logits, axis=1, where=is_target) + z_loss
        of_cross_entropy = jnp.exp(logits - log_z[:, None]) * (1 + 2 * self.z_loss * log_z[:, None]) - is_target

        loss = alpha * temperature**2 * (reverse if is_reversed else forward) + (1 - alpha) * cross_entropy
        gradient = weights[:, None] * (alpha * temperature * of_divergence + (1 - alpha) * of_cross_entropy)
        sums = jnp.sum(weights * jnp.stack(Sums(loss, cross_entropy, z_loss, forward, reverse)), axis=1)
        return sums, self.before_cap(gradient, logits).astype(hidden.dtype)


def _resized(logits_TV: jax.Array, size: int) -> jax.Array:
    """Fits the logits of a vocabulary that is padded otherwise. An id that they lack is as unlikely as any."""
    if (missing := size - logits_TV.shape[1]) <= 0:
        return logits_TV[:, :size]
    return jnp.concatenate([logits_TV, jnp.repeat(logits_TV.min(axis=1, keepdims=True), missing, axis=1)], axis=1)

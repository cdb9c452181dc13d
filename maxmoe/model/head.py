"""The language-model head, which turns hidden states into logits. Training, sampling and prediction layers share it."""

from typing import NamedTuple

import jax
from flax import nnx

from maxmoe.config.specs.layer import NormSpec, ResidualSpec
from maxmoe.kernels.ops.cross_entropy import CrossEntropy, count_parts
from maxmoe.kernels.ops.divergence import Blend, Divergence, Sums
from maxmoe.kernels.ops.log_probs import target_log_probs
from maxmoe.model.layers import weights
from maxmoe.model.layers.basic import rms_norm, scaled
from maxmoe.model.layers.context import Context


def final_norm(width: int, norms: NormSpec, residual: ResidualSpec) -> nnx.Param | None:
    """Declares the norm before the head, unless the residual path has normed the hidden state already."""
    return None if residual.has_own_norms else weights.norm_scale(width, norms.is_zero_centered)


class Head(NamedTuple):
    """A final norm and the matrix that follows it. It refers to the model's weights, and runs inside shard_map."""

    context: Context
    norm: nnx.Param | None
    matrix: nnx.Param  # [width, vocabulary], or the embedding table if the head is tied to it.
    is_tied: bool
    logit_scale: float
    soft_cap: float  # It bounds the logits, unless it is 0.

    def operands(self, hidden: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Gives the two arrays whose product is the logits."""
        norm, matrix = weights.gathered((self.norm, self.matrix), self.context.dtype)
        if norm is None:
            normed = scaled(hidden, self.logit_scale)
        else:
            normed = rms_norm(self.context, hidden, weights.scale_of(norm) * self.logit_scale)
        return normed, matrix[...].T if self.is_tied else matrix[...]

    def logits(self, hidden_TD: jax.Array) -> jax.Array:
        """Gives float32 [tokens, vocabulary], for sampling. It has no gradient."""
        normed, matrix = self.operands(hidden_TD)
        return CrossEntropy(self.context.backends.head, 0.0, 1, self.soft_cap).logits(normed, matrix)

    def log_probs(self, hidden_BLD: jax.Array, targets_BL: jax.Array, temperature: float = 1) -> jax.Array:
        """Gives each target's log-probability in float32. It is differentiable, and never holds all logits."""
        rows, matrix, parts = self._in_parts(hidden_BLD)
        tools = CrossEntropy(self.context.backends.head, 0.0, parts, self.soft_cap)
        flat = target_log_probs(tools, rows, matrix, targets_BL.ravel(), temperature)
        return flat.reshape(targets_BL.shape)

    def cross_entropy(
        self, hidden_BLD: jax.Array, targets_BL: jax.Array, weights_BL: jax.Array, z_loss: float = 0.0
    ) -> tuple[jax.Array, jax.Array]:
        """Gives the weighted sum of the targets' losses with the z-loss included, and that of the z-loss alone."""
        rows, matrix, parts = self._in_parts(hidden_BLD)
        loss = CrossEntropy(self.context.backends.head, z_loss, parts, self.soft_cap)
        return loss(rows, matrix, targets_BL.ravel(), weights_BL.ravel())

    def divergence(
        self,
        hidden_BLD: jax.Array,
        teacher: tuple[jax.Array, jax.Array],
        targets_BL: jax.Array,
        weights_BL: jax.Array,
        blend: Blend,
    ) -> Sums:
        """Gives the weighted sums of distillation. `teacher` holds the `operands` of the teacher's head."""
        rows, matrix, parts = self._in_parts(hidden_BLD)
        z_loss = self.context.losses.z_loss_multiplier
        loss = Divergence(self.context.backends.head, z_loss, parts, self.soft_cap, blend=blend)
        by_token = targets_BL.ravel(), weights_BL.ravel(), teacher[0].reshape(len(rows), -1)
        return Sums(*loss.totals(rows, matrix, by_token, teacher[1:]))

    def _in_parts(self, hidden_BLD: jax.Array) -> tuple[jax.Array, jax.Array, int]:
        """Gives the operands with one row for each token, and the number of parts in which to make their logits."""
        normed, matrix = self.operands(hidden_BLD)
        rows = normed.reshape(-1, normed.shape[-1])
        platform = self.context.layout.target.platform
        return rows, matrix, count_parts(len(rows), matrix.shape[1], platform, self.context.losses.num_vocab_tiling)

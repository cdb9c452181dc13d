"""Multi-token prediction, as in section 2.2 of the DeepSeek-V3 report."""

import jax
import jax.numpy as jnp
from flax import nnx

from maxmoe.config.specs.model import Layer
from maxmoe.config.tables.mixers import imported
from maxmoe.model.block import Block
from maxmoe.model.head import final_norm
from maxmoe.model.layers.basic import project, rms_norm
from maxmoe.model.layers.context import Context, Sequences
from maxmoe.model.layers.residual import ResidualPath
from maxmoe.model.layers.weights import gathered, matrix, norm_scale, stacked
from maxmoe.model.schedules.schedule import StackStats, run_layers


class PredictionDepth(nnx.Module):
    """One prediction layer, which predicts a token further ahead than the depth before it.

    It shares the model's embedding and the matrix of its head, and has a final norm of its own.
    """

    def __init__(self, context: Context, layer: Layer, takes_normed_state: bool) -> None:
        spec = layer.spec
        self.context = context
        self.layer = nnx.static(layer)
        self.takes_normed_state = takes_normed_state
        self.embedding_norm = norm_scale(spec.width, spec.norms.is_zero_centered)
        self.hidden_norm = norm_scale(spec.width, spec.norms.is_zero_centered)
        self.merge = matrix(2 * spec.width, spec.width, (None, "embed"))
        self.residual: ResidualPath = imported(spec.residual.implementation)(context, spec.residual, spec.width)
        self.layers = stacked(Block(context, spec), 1)
        self.final_norm = final_norm(spec.width, spec.norms, spec.residual)

    def __call__(
        self, hidden_BLD: jax.Array, earlier_norm: nnx.Param | None, next_embedded_BLD: jax.Array, sequences: Sequences
    ) -> tuple[jax.Array, StackStats]:
        """Gives this depth's hidden state, from that of the model or the depth before, and that one's final norm."""
        stream = self.first_stream(hidden_BLD, earlier_norm, next_embedded_BLD)
        stream, stats = run_layers([self.layer], {self.layer.stack: self.layers}, stream, sequences)
        return gathered(self.residual, self.context.dtype).leave(stream), stats

    def first_stream(
        self, hidden_BLD: jax.Array, earlier_norm: nnx.Param | None, next_embedded_BLD: jax.Array
    ) -> jax.Array:
        """Gives the residual stream that this depth's layer takes."""
        context = self.context
        # So transformers and vLLM run these layers, at every depth.
        if self.takes_normed_state and earlier_norm is not None:
            hidden_BLD = rms_norm(context, hidden_BLD, gathered(earlier_norm, context.dtype))
        embedding_norm, hidden_norm, merge, residual = gathered(
            (self.embedding_norm, self.hidden_norm, self.merge, self.residual), context.dtype
        )
        # The embedding comes first, as in DeepSeek's released weights.
        halves = [rms_norm(context, next_embedded_BLD, embedding_norm), rms_norm(context, hidden_BLD, hidden_norm)]
        return residual.enter(project(context, jnp.concatenate(halves, axis=-1), merge))

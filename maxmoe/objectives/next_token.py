"""Implements the loss of pre-training and supervised fine-tuning, with multi-token prediction (MTP)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from maxmoe.data.batch import Batch
from maxmoe.io.errors import InputError
from maxmoe.model.decoder import Decoder
from maxmoe.model.layers.context import Sequences
from maxmoe.model.schedules.schedule import StackStats
from maxmoe.objectives.layer_terms import BatchSize
from maxmoe.objectives.objective import LossTerms, Objective


class Denominators(NamedTuple):
    """The counts over the global batch by which the next-token sums are divided."""

    tokens: jax.Array  # The number of targets at each depth of prediction.
    size: BatchSize


class NextToken(Objective):
    """The objective of cross-entropy on the next token. A subclass adds terms to it through `extra_losses`."""

    def prepare(self, batch: Batch) -> list[Batch]:
        """Returns a batch for each depth of prediction. Each is the one before it, moved on by a token."""
        depths = [batch]
        for _ in range(self.config.mtp.mtp_num_layers):
            last = depths[-1]
            next_segment_ids = _shifted_left(last.segment_ids)
            within_segment = jnp.where(next_segment_ids == last.segment_ids, next_segment_ids, 0)
            targets = _shifted_left(last.targets)
            loss_mask = _shifted_left(last.loss_mask)
            depths.append(Batch(last.targets, targets, last.positions, within_segment, loss_mask))
        return depths

    def denominators(self, prepared: list[Batch]) -> Denominators:
        tokens = jnp.stack([batch.in_loss.sum() for batch in prepared])
        return Denominators(tokens, BatchSize.of(self.config, *(batch.segment_ids for batch in prepared)))

    def loss(self, model: Decoder, prepared: list[Batch], denominators: Denominators) -> LossTerms:
        batch = prepared[0]
        hidden, stats = model.hidden_states(batch.inputs, batch.positions, batch.segment_ids)
        lm_loss, z_loss = self._cross_entropy(
            model, hidden, model.final_norm, batch, denominators.tokens[0], self.config.objective.z_loss_multiplier
        )
        main = LossTerms(lm_loss, {"lm_loss": lm_loss, "z_loss": z_loss}, counts={})
        return self._with_further_terms(main, model, prepared, denominators, hidden, stats)

    def _with_further_terms(
        self,
        main: LossTerms,
        model: Decoder,
        prepared: list[Batch],
        denominators: Denominators,
        hidden: jax.Array,
        stats: StackStats,
    ) -> LossTerms:
        """Adds to the loss of the main head those of a subclass, of the prediction layers and of the routers."""
        settings = self.config.objective
        batch = prepared[0]
        extra = _extra_means(self.extra_losses(model, batch, hidden), batch, denominators.tokens[0])

        mtp_loss = jnp.zeros(())
        norm = model.final_norm
        for index, module in enumerate(model.mtp):
            further = prepared[index + 1]
            tokens = denominators.tokens[index + 1]
            sequences = Sequences.of(model.context.layout, further.positions, further.segment_ids)
            hidden, of_depth = module(hidden, norm, model.embed(further.inputs), sequences)
            stats = stats | of_depth
            norm = module.final_norm
            depth_loss, _ = self._cross_entropy(model, hidden, norm, further, tokens)
            mtp_loss += settings.mtp_loss_scaling_factor / len(model.mtp) * depth_loss

        metrics = main.metrics | {"mtp_loss": mtp_loss, "total_weights": batch.in_loss.sum()}
        terms = self.with_layer_terms(main.loss + mtp_loss + sum(extra.values()), metrics, stats, denominators.size)
        if taken := sorted(extra.keys() & {"loss", *terms.metrics}):
            raise InputError(f"extra_losses: {taken[0]} is the name of one of the run's own metrics. Choose another.")
        return terms._replace(metrics=terms.metrics | extra)

    def extra_losses(self, model: Decoder, batch: Batch, hidden_BLD: jax.Array) -> dict[str, jax.Array]:
        """Returns the losses that a subclass adds, each as [rows, length] for this device's tokens.

        Each one's mean over the global batch's targets is added to the loss, and reported as learning/NAME.
        """
        return {}

    def held_out_loss(self, model: Decoder, prepared: list[Batch], denominators: Denominators) -> LossTerms:
        """Returns the plain next-token loss, without any auxiliary one."""
        batch = prepared[0]
        hidden, _ = model.hidden_states(batch.inputs, batch.positions, batch.segment_ids)
        loss, _ = self._cross_entropy(model, hidden, model.final_norm, batch, denominators.tokens[0])
        return LossTerms(loss, {"total_weights": batch.in_loss.sum()}, counts={})

    def _cross_entropy(
        self,
        model: Decoder,
        hidden: jax.Array,
        norm: nnx.Param | None,
        batch: Batch,
        tokens: jax.Array,
        z_loss: float = 0.0,
    ) -> tuple[jax.Array, jax.Array]:
        """Returns this device's share of the mean loss, z-loss included, and its share of that z-loss alone."""
        weights = batch.in_loss / jnp.maximum(tokens, 1)
        return model.lm_head._replace(norm=norm).cross_entropy(hidden, batch.targets, weights, z_loss)


def _extra_means(by_token: dict[str, jax.Array], batch: Batch, targets: jax.Array) -> dict[str, jax.Array]:
    """Returns this device's share of each loss's mean over the global batch's targets."""
    for name, loss in by_token.items():
        if jnp.shape(loss) != batch.targets.shape:
            raise InputError(
                f"extra_losses: {name} has the shape {jnp.shape(loss)}, and needs a value for each token, which is "
                f"{batch.targets.shape} here."
            )
    count = jnp.maximum(targets, 1)
    return {name: jnp.sum(loss, where=batch.in_loss, dtype=jnp.float32) / count for name, loss in by_token.items()}


def _shifted_left(rows: jax.Array) -> jax.Array:
    return jnp.pad(rows[..., 1:], [(0, 0)] * (rows.ndim - 1) + [(0, 1)])

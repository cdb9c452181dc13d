"""Implements direct preference optimization (arXiv:2305.18290), on packed pairs.

The chosen side of a row's pair p is its segment 2p - 1, and the rejected side is segment 2p.
"""

from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp

from maxmoe.data.batch import Batch
from maxmoe.model.decoder import Decoder
from maxmoe.model.schedules.schedule import StackStats
from maxmoe.objectives.frozen_model import REFERENCE, FrozenModel, Reference
from maxmoe.objectives.layer_terms import BatchSize
from maxmoe.objectives.objective import CHAT_KEYS, LossTerms, Objective


class Denominators(NamedTuple):
    """The counts over the global batch by which DPO's sums are divided."""

    pairs: jax.Array
    size: BatchSize


class Referenced(NamedTuple):
    """A micro-batch of pairs with the reference's log-probability of each target."""

    rows: Batch
    reference_log_probs: jax.Array


class Dpo(Objective):
    """The objective that makes each pair's chosen answer likelier than its rejected one, relative to the reference."""

    switch = "use_dpo"
    trains_prediction_layers = False
    progress_metrics = ("loss", "dpo_accuracy")
    loss_unit = "nats a pair"

    def generation_keys(self) -> tuple[str, ...]:
        return super().generation_keys() or CHAT_KEYS

    def denominators(self, batch: Batch) -> Denominators:
        pairs = jnp.sum(batch.segment_ids.max(axis=-1) // 2)
        return Denominators(jnp.maximum(pairs, 1), BatchSize.of(self.config, batch.segment_ids))

    def frozen_models(self, model: Decoder, trainable: Collection[str]) -> dict[str, FrozenModel]:
        return {REFERENCE: Reference(model, trainable, self.switch)}

    def consult(self, frozen: dict[str, Decoder], batch: Batch) -> Referenced:
        return Referenced(batch, _log_probs(frozen[REFERENCE], batch)[0])

    def loss(self, model: Decoder, prepared: Referenced, denominators: Denominators) -> LossTerms:
        means, _, stats = self._over_pairs(model, prepared, denominators.pairs)
        metrics = means | {"total_weights": prepared.rows.in_loss.sum()}
        return self.with_layer_terms(means["dpo_loss"], metrics, stats, denominators.size)

    def held_out_loss(self, model: Decoder, prepared: Referenced, denominators: Denominators) -> LossTerms:
        """Returns DPO's loss, weighted by pairs, so that the mean over batches is the mean over all pairs."""
        means, pairs, _ = self._over_pairs(model, prepared, denominators.pairs)
        return LossTerms(means["dpo_loss"], {"total_weights": pairs}, counts={})

    def _over_pairs(
        self, model: Decoder, prepared: Referenced, all_pairs: jax.Array
    ) -> tuple[dict[str, jax.Array], jax.Array, StackStats]:
        """Returns this device's share of each mean over pairs, the pairs that it counts, and the layers' statistics."""
        settings = self.config.dpo
        batch = prepared.rows
        axes = model.context.layout.length_axes
        log_probs, stats = _log_probs(model, batch)
        log_ratios = jnp.where(batch.in_loss, log_probs - prepared.reference_log_probs, 0)

        def by_segment(by_token_BL: jax.Array) -> jax.Array:
            """Sums each segment's values. A segment may lie on several devices."""
            segments = 2 * (self.config.batch.max_target_length // 2) + 1
            local = jax.vmap(lambda x, ids: jax.ops.segment_sum(x, ids, segments))(by_token_BL, batch.segment_ids)
            return jax.lax.psum(local, axes)

        rewards = settings.dpo_beta * by_segment(log_ratios)
        chosen = rewards[:, 1::2]
        rejected = rewards[:, 2::2]
        margins = chosen - rejected
        smoothing = settings.dpo_label_smoothing
        losses = -(1 - smoothing) * jax.nn.log_sigmoid(margins) - smoothing * jax.nn.log_sigmoid(-margins)

        is_counted = by_segment(jnp.ones_like(batch.segment_ids))[:, 1::2] > 0
        if axes:  # Every device of a row now has all its pairs, and only the first counts them.
            is_counted &= jax.lax.axis_index(axes) == 0
        by_pair = {"dpo_loss": losses, "dpo_reward_margin": margins, "dpo_accuracy": margins > 0}
        by_pair |= {"dpo_chosen_reward": chosen, "dpo_rejected_reward": rejected}
        means = {name: jnp.sum(x, where=is_counted, dtype=jnp.float32) / all_pairs for name, x in by_pair.items()}
        return means, is_counted.sum(), stats


def _log_probs(model: Decoder, batch: Batch) -> tuple[jax.Array, StackStats]:
    hidden, stats = model.hidden_states(batch.inputs, batch.positions, batch.segment_ids)
    return model.target_log_probs(hidden, batch.targets), stats

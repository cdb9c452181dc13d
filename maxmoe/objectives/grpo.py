"""Implements group relative policy optimization (arXiv:2402.03300), optionally with GSPO's ratio (2507.18071)."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from maxmoe.config.schema import Config
from maxmoe.io.errors import InputError
from maxmoe.model.decoder import Decoder
from maxmoe.objectives.frozen_model import REFERENCE, FrozenModel, Reference
from maxmoe.objectives.layer_terms import BatchSize
from maxmoe.objectives.objective import LossTerms
from maxmoe.objectives.on_rollouts import OnRollouts, once_a_row
from maxmoe.objectives.rollouts import Rollouts

# One token on which sampler, trainer or reference differ wildly must not make the loss infinite.
_LARGEST_LOG_RATIO = 20.0
# The importance weight that corrects for the sampler's rounding is truncated at this, which is also TRL's default.
_LARGEST_IMPORTANCE_WEIGHT = 3.0


class Denominators(NamedTuple):
    """The counts over the global batch by which GRPO's sums are divided."""

    completions: jax.Array
    tokens: jax.Array
    scored: dict[str, jax.Array]  # For each metric of the rewards, the completions that have such a reward.
    size: BatchSize


class Referenced(NamedTuple):
    """A micro-batch of rollouts with the reference's log-probabilities, which are None under `grpo_beta=0`."""

    rollouts: Rollouts
    reference_log_probs: jax.Array | None


class Grpo(OnRollouts):
    """The objective that samples groups of completions, and raises the probability of those with higher rewards.

    The ratio that it clips is to the trainer's own probabilities at a batch's first use. The sampler's differ from
    those by rounding, which truncated importance weights correct.
    """

    switch = "use_grpo"
    # The loss stays near 0 for any model, so the console and each evaluation show the reward in its place.
    has_held_out_loss = False
    progress_metrics = ("reward", "kl", "completion_length", "turns", "cut_share")
    loss_unit = "held out: minus the reward"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.uses_per_batch = config.rl.num_iterations
        self._temperature = config.sampling.decode_sampling_temperature

    def compiled_settings(self) -> dict[str, Any]:
        return {"GRPO's temperature": self._temperature}

    # ---- Data

    def check_batch(self, rows: int) -> None:
        if rows % (size := self.config.rl.num_generations):
            raise InputError(
                f"A batch of {rows} completions cannot be made of groups of num_generations={size}. "
                "Make per_device_batch_size x gradient_accumulation_steps x devices a multiple of that."
            )

    def for_next_use(self, batch: Rollouts, by_token: jax.Array) -> Rollouts:
        """Keeps the trainer's log-probabilities from the batch's first use, as the old ones of the ratio."""
        return batch._replace(old_log_probs=jax.device_put(by_token, batch.old_log_probs.sharding))

    # ---- Loss

    def denominators(self, batch: Rollouts) -> Denominators:
        completions = jnp.maximum(jnp.sum((batch.lengths > 0) | (batch.is_cut > 0)), 1)
        scored = {name: jnp.sum(~jnp.isnan(rewards)) for name, rewards in _rewards_by_metric(batch).items()}
        return Denominators(
            completions, jnp.maximum(batch.lengths.sum(), 1), scored, BatchSize.of(self.config, batch.rows.segment_ids)
        )

    def frozen_models(self, model: Decoder, trainable: Collection[str]) -> dict[str, FrozenModel]:
        return {REFERENCE: Reference(model, trainable, self.switch)} if self.config.rl.grpo_beta else {}

    def consult(self, frozen: dict[str, Decoder], batch: Rollouts) -> Referenced:
        """Adds the reference's log-probabilities. It routes for itself, and does not replay the sampler's experts."""
        if (reference := frozen.get(REFERENCE)) is None:
            return Referenced(batch, None)
        hidden, _ = reference.hidden_states(batch.rows.inputs, batch.rows.positions, batch.rows.segment_ids)
        return Referenced(batch, reference.target_log_probs(hidden, batch.rows.targets, self._temperature))

    def loss(self, model: Decoder, prepared: Referenced, denominators: Denominators) -> LossTerms:
        settings = self.config.rl
        batch, reference_log_probs = prepared
        rows = batch.rows
        axes = model.context.layout.length_axes
        hidden, stats = model.hidden_states(rows.inputs, rows.positions, rows.segment_ids, batch.sampled_experts)
        log_probs = jnp.where(rows.in_loss, model.target_log_probs(hidden, rows.targets, self._temperature), 0)
        lengths_B1 = jnp.maximum(batch.lengths, 1)[:, None]

        def summed(by_token: jax.Array) -> jax.Array:
            return jnp.sum(by_token, where=rows.in_loss, dtype=jnp.float32)

        def at_ratios_level(by_token: jax.Array) -> jax.Array:
            """Returns the values as they are, or under GSPO each completion's mean."""
            if settings.loss_algo == "grpo":
                return by_token
            return jax.lax.psum(by_token.sum(axis=1, where=rows.in_loss, keepdims=True), axes) / lengths_B1

        constant = jax.lax.stop_gradient(log_probs)
        is_first_use = jnp.isnan(batch.old_log_probs)
        old_log_probs = jnp.where(is_first_use, constant, batch.old_log_probs)
        gaps = jnp.where(rows.in_loss, old_log_probs - batch.sampler_log_probs, 0)
        token_weights = jnp.minimum(_bounded_exp(gaps), _LARGEST_IMPORTANCE_WEIGHT)
        importance_weights = at_ratios_level(token_weights)
        # At a first use this is 0 by construction, however the compiler rounds the two sides of a difference.
        token_log_ratios = jnp.where(is_first_use, 0, constant - old_log_probs)
        log_ratios = at_ratios_level(token_log_ratios)

        advantages_B1 = batch.advantages[:, None]
        high = settings.grpo_epsilon if settings.epsilon_high is None else settings.epsilon_high
        ratios = _bounded_exp(log_ratios)
        clipped = jnp.clip(ratios, 1 - settings.grpo_epsilon, 1 + high)
        is_clipped = jnp.broadcast_to((ratios - clipped) * advantages_B1 > 0, log_probs.shape)
        with_gradient = _bounded_exp(log_ratios + (log_probs - constant))
        losses = -importance_weights * advantages_B1 * jnp.where(is_clipped, clipped, with_gradient)

        metrics = self._of_completions(batch, axes, denominators) | {
            "total_weights": rows.in_loss.sum(),
            "sampler_logprob_gap": summed(jnp.abs(gaps)) / denominators.tokens,
            "clipped_share": summed(is_clipped) / denominators.tokens,
        }
        if reference_log_probs is not None:
            to_reference = jnp.where(rows.in_loss, reference_log_probs - log_probs, 0)
            divergences = _bounded_exp(to_reference) - jnp.minimum(to_reference, _LARGEST_LOG_RATIO) - 1
            if settings.use_bias_correction_kl:
                # This gradient has no baseline, so without the importance weight an older sampler would bias it.
                divergences *= _bounded_exp(token_log_ratios + log_probs - constant) * token_weights
            losses += settings.grpo_beta * divergences
            metrics["kl"] = summed(divergences / lengths_B1) / denominators.completions

        if settings.loss_agg_mode == "sequence-mean-token-mean":
            losses /= lengths_B1
        count = denominators.tokens if settings.loss_agg_mode == "token-mean" else denominators.completions
        loss = summed(losses) / count
        terms = self.with_layer_terms(loss, metrics | {"grpo_loss": loss}, stats, denominators.size)
        return terms._replace(by_token=old_log_probs if settings.num_iterations > 1 else None)

    def _of_completions(self, batch: Rollouts, axes: tuple[str, ...], denominators: Denominators) -> dict[str, Any]:
        """Returns this device's share of each mean over completions. That of a reward which applied to none is NaN."""
        by_row = {"completion_length": batch.lengths, "cut_share": batch.is_cut}
        by_row |= {name: jnp.nan_to_num(rewards) for name, rewards in _rewards_by_metric(batch).items()}
        counts = dict.fromkeys(by_row, denominators.completions) | denominators.scored
        return {name: once_a_row(values, axes) / counts[name] for name, values in by_row.items()}


def _rewards_by_metric(batch: Rollouts) -> dict[str, jax.Array]:
    """Returns each function's rewards and their sum, with NaN for padding and where no function applied."""
    rewards = {f"reward_{name}": jnp.where(batch.lengths > 0, x, jnp.nan) for name, x in batch.rewards.items()}
    stacked = jnp.stack(list(rewards.values()))
    return {"reward": jnp.where(jnp.isnan(stacked).all(axis=0), jnp.nan, jnp.nansum(stacked, axis=0))} | rewards


def _bounded_exp(log_ratios: jax.Array) -> jax.Array:
    return jnp.exp(jnp.minimum(log_ratios, _LARGEST_LOG_RATIO))

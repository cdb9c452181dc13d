"""Implements distillation: on the data's own tokens, and on the student's completions (arXiv:2306.13649)."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from maxmoe.config.groups.model import ARCHITECTURE_KEYS, ModelSettings
from maxmoe.config.schema import Config
from maxmoe.data.batch import Batch
from maxmoe.kernels.ops.divergence import Blend, Sums
from maxmoe.model.decoder import Decoder
from maxmoe.model.schedules.schedule import StackStats
from maxmoe.objectives.frozen_model import FrozenModel
from maxmoe.objectives.layer_terms import BatchSize
from maxmoe.objectives.next_token import Denominators, NextToken
from maxmoe.objectives.objective import LossTerms, Objective
from maxmoe.objectives.on_rollouts import OnRollouts, once_a_row
from maxmoe.objectives.rollouts import Rollouts
from maxmoe.objectives.teacher import TEACHER, FrozenTeacher, Teacher


class Taught(NamedTuple):
    """A micro-batch, with the two arrays whose product is the teacher's logits on it."""

    batch: Any
    teacher: tuple[jax.Array, jax.Array]


class _WithTeacher(Objective):
    """What both kinds of distillation share: the teacher, and the divergence from it."""

    switch = "teacher_overrides"
    counts_all_flops = False

    @functools.cached_property
    def _teacher(self) -> Teacher:
        return Teacher(self.config)

    def other_models(self) -> list[ModelSettings]:
        return [self._teacher.as_computed]

    def frozen_models(self, model: Decoder, trainable: Collection[str]) -> dict[str, FrozenModel]:
        return {TEACHER: FrozenTeacher(self._teacher, model.context.layout.mesh)}

    def checkpoint_facts(self) -> dict[str, Any]:
        return {TEACHER: self._teacher.record}

    def compiled_settings(self) -> dict[str, Any]:
        keys = self._teacher.as_computed.to_dict()
        program = (*ARCHITECTURE_KEYS, "lora_weight_qtype", "quantization", "ragged_buffer_factor", "capacity_factor")
        return {f"the teacher's {key}": keys[key] for key in program}

    def _taught(self, frozen: dict[str, Decoder], batch: Any, rows: Batch) -> Taught:
        teacher = frozen[TEACHER]
        hidden, _ = teacher.hidden_states(rows.inputs, rows.positions, rows.segment_ids)
        return Taught(batch, teacher.lm_head.operands(hidden))

    def _means(self, model: Decoder, hidden_BLD: jax.Array, taught: Taught, rows: Batch, tokens: jax.Array) -> Sums:
        """Returns this device's share of each mean over the global batch's `tokens`."""
        settings = self.config.distillation
        alpha = 1.0 if settings.distill_on_policy else settings.distill_alpha
        soft_cap = self._teacher.as_computed.spec.logit_soft_cap
        blend = Blend(alpha, settings.distill_temperature, settings.distill_on_policy, soft_cap)
        weights = rows.in_loss / jnp.maximum(tokens, 1)
        return model.lm_head.divergence(hidden_BLD, taught.teacher, rows.targets, weights, blend)


class Distillation(_WithTeacher, NextToken):
    """The objective that blends KL(teacher, student) with the next-token loss. Evaluation reports the latter."""

    progress_metrics = ("loss", "distill_kl")

    def consult(self, frozen: dict[str, Decoder], prepared: list[Batch]) -> Taught:
        return self._taught(frozen, prepared, prepared[0])

    def loss(self, model: Decoder, prepared: Any, denominators: Denominators) -> LossTerms:
        rows = prepared.batch[0]
        hidden, stats = model.hidden_states(rows.inputs, rows.positions, rows.segment_ids)
        means = self._means(model, hidden, prepared, rows, denominators.tokens[0])
        metrics = {"lm_loss": means.cross_entropy, "z_loss": means.z_loss, "distill_kl": means.forward_kl}
        main = LossTerms(means.loss, metrics, counts={})
        return self._with_further_terms(main, model, prepared.batch, denominators, hidden, stats)

    def held_out_loss(self, model: Decoder, prepared: Any, denominators: Denominators) -> LossTerms:
        return super().held_out_loss(model, prepared.batch, denominators)


class RolloutCounts(NamedTuple):
    """The counts over a global batch of rollouts by which its sums are divided."""

    completions: jax.Array
    tokens: jax.Array
    size: BatchSize


class OnPolicyDistillation(_WithTeacher, OnRollouts):
    """The objective that lowers KL(student, teacher) at each token that the student has written itself.

    The divergence is exact over the vocabulary, and no gradient passes through the sampling.
    """

    progress_metrics = ("loss", "distill_kl", "completion_length", "cut_share")

    @classmethod
    def applies_to(cls, config: Config) -> bool:
        return super().applies_to(config) and config.distillation.distill_on_policy

    def denominators(self, batch: Rollouts) -> RolloutCounts:
        completions = jnp.maximum(jnp.sum((batch.lengths > 0) | (batch.is_cut > 0)), 1)
        return RolloutCounts(completions, batch.lengths.sum(), BatchSize.of(self.config, batch.rows.segment_ids))

    def consult(self, frozen: dict[str, Decoder], batch: Rollouts) -> Taught:
        return self._taught(frozen, batch, batch.rows)

    def loss(self, model: Decoder, prepared: Taught, denominators: RolloutCounts) -> LossTerms:
        batch = prepared.batch
        means, stats = self._on_completions(model, prepared, denominators)
        axes = model.context.layout.length_axes
        metrics = {
            "distill_kl": means.forward_kl,
            "distill_reverse_kl": means.reverse_kl,
            "total_weights": batch.rows.in_loss.sum(),
            "completion_length": once_a_row(batch.lengths, axes) / denominators.completions,
            "cut_share": once_a_row(batch.is_cut, axes) / denominators.completions,
        }
        return self.with_layer_terms(means.loss, metrics, stats, denominators.size)

    def held_out_loss(self, model: Decoder, prepared: Taught, denominators: RolloutCounts) -> LossTerms:
        """Returns KL(student, teacher) on the student's completions of held-out prompts."""
        means, _ = self._on_completions(model, prepared, denominators)
        return LossTerms(means.reverse_kl, {"total_weights": prepared.batch.rows.in_loss.sum()}, counts={})

    def _on_completions(self, model: Decoder, taught: Taught, counts: RolloutCounts) -> tuple[Sums, StackStats]:
        rows = taught.batch.rows
        hidden, stats = model.hidden_states(rows.inputs, rows.positions, rows.segment_ids, taught.batch.sampled_experts)
        return self._means(model, hidden, taught, rows, counts.tokens), stats

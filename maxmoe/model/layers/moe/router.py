"""Chooses and weights each token's experts, in float32, as in DeepSeek-V3 (arXiv:2412.19437)."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.scipy.special import entr

from maxmoe.config.specs.layer import ExpertsSpec
from maxmoe.kernels.ops.precise_product import precise_product
from maxmoe.kernels.passes.xla import recomputed
from maxmoe.model.layers.context import Context
from maxmoe.model.layers.moe.by_id import declare_table
from maxmoe.model.layers.weights import SelectionBias, WeightInfo, bias, declare
from maxmoe.parallel.collectives import gather, own_part

# Every remat policy keeps what has this name. A recomputed choice could break a near tie the other way, and the
# backward pass would then pair rows with the wrong experts.
ROUTING = "routing"
_SCORE_FUNCTIONS = {
    "softmax": jax.nn.softmax,
    "sigmoid": jax.nn.sigmoid,
    # The root has no finite slope at 0.
    "sqrtsoftplus": lambda logits: jnp.sqrt(jnp.maximum(jax.nn.softplus(logits), 1e-30)),
}


class TopK(NamedTuple):
    """Each token's chosen experts and their weights, as two arrays of [batch, length, top-k]."""

    experts: jax.Array  # Padding and dropped choices have num_experts, which sorts past every group.
    weights: jax.Array


class RouterStats(NamedTuple):
    """Sums over one device's tokens. They add up across devices and micro-batches."""

    counts_E: jax.Array
    balance_loss: jax.Array  # Summed over rows, and not yet weighted.
    dropped: jax.Array  # Choices that a bounded buffer had no capacity for.
    entropy: jax.Array  # Of each token's normalized scores, in nats.
    z_loss: jax.Array  # The squared log-partition of each token's logits, not yet weighted.
    # The global balance loss is made of these two, once the counts of all devices are known.
    best_counts_E: jax.Array | None = None
    shares_E: jax.Array | None = None
    mismatched: jax.Array | None = None  # A sampler's choices that the router would not have made itself.


def count_choices(experts: jax.Array, num_experts: int, axis: tuple[int, ...]) -> jax.Array:
    return jnp.sum(experts[..., None] == jnp.arange(num_experts), axis=axis, dtype=jnp.int32)


def expert_capacity(factor: float, length: int, top_k: int, num_experts: int) -> int:
    """Counts the tokens of one row that an expert takes under `capacity_factor`."""
    return min(max(1, int(math.ceil(length * top_k / num_experts) * factor)), length)


class Router(nnx.Module):
    """Scores every expert for each token, and chooses the best ones."""

    def __init__(self, context: Context, spec: ExpertsSpec, width: int) -> None:
        self.context = context
        self.spec = spec.router
        self.expert_count = spec.count
        info = WeightInfo(("embed_router", None), mean=0, std=width**-0.5, is_precise=True, is_matrix=True)
        self.kernel = declare((width, spec.count), info)
        self.logit_bias = bias((spec.count,), (None,), spec.router.has_logit_bias)
        if spec.router.has_selection_bias:
            self.bias = declare((spec.count,), WeightInfo((None,), 0, 0, is_precise=True), SelectionBias)
        if spec.router.has_expert_scales:
            self.expert_scale = declare((spec.count,), WeightInfo((None,), mean=1, std=0, is_precise=True))
        if spec.router.table_ids:
            self.table = declare_table(spec)

    def __call__(
        self, x_BLD: jax.Array, is_token_BL: jax.Array, sampled_BLK: jax.Array | None = None, ids_BL: Any = None
    ) -> tuple[TopK, RouterStats]:
        """Gives each token's experts with their weights, and the statistics of this device's tokens.

        `sampled_BLK` holds the experts that a sampler chose. If they are replayed, this router still weights them.
        Only a router with a table needs the tokens' ids.
        """
        logits = precise_product(x_BLD, self.kernel[...])
        if self.logit_bias is not None:
            logits += self.logit_bias[...]
        scores = _SCORE_FUNCTIONS[self.spec.score_function](logits)

        experts = self._select(jax.lax.stop_gradient(scores), ids_BL)
        mismatched = None
        if sampled_BLK is not None:
            is_agreed = jnp.any(sampled_BLK[..., :, None] == experts[..., None, :], axis=-1)
            mismatched = jnp.sum(~is_agreed & is_token_BL[..., None])
            experts = sampled_BLK.astype(experts.dtype) if self.context.dispatch.routing_replay else experts
        experts = checkpoint_name(jnp.where(is_token_BL[..., None], experts, self.expert_count), ROUTING)
        weights = _pick(scores, experts)
        if self.spec.normalizes_weights:
            weights = _normalized(weights)
        weights *= self.spec.weight_scale
        if self.spec.has_expert_scales:
            weights *= _pick(self.expert_scale[...], experts)

        served = self._within_capacity(experts) if self.context.dispatch.capacity_factor > 0 else experts
        stats = RouterStats(
            counts_E=count_choices(experts, self.expert_count, axis=(0, 1, 2)),
            balance_loss=jnp.zeros(()),
            dropped=jnp.sum(served != experts),
            entropy=jnp.sum(entr(_normalized(jax.lax.stop_gradient(scores))), where=is_token_BL[..., None]),
            z_loss=self._z_loss(logits, is_token_BL),
            mismatched=mismatched,
        )
        return TopK(served, weights), self._with_balance(stats, scores, is_token_BL)

    def _z_loss(self, logits_BLE: jax.Array, is_token_BL: jax.Array) -> jax.Array:
        """Sums the router z-loss, by equation 5 of ST-MoE (arXiv:2202.08906)."""
        if not self.context.losses.router_z_loss_weight:
            return jnp.zeros(())
        return jnp.sum(jax.nn.logsumexp(logits_BLE, axis=-1) ** 2, where=is_token_BL)

    def _within_capacity(self, experts_BLK: jax.Array) -> jax.Array:
        """Drops the choices past each expert's capacity. It goes by whole rows, so the mesh makes no difference."""
        count = self.expert_count
        axes = self.context.layout.length_axes
        rows = gather(experts_BLK, ((), axes))
        capacity = expert_capacity(self.context.dispatch.capacity_factor, rows.shape[1], self.spec.top_k, count)
        arrivals_BLE = own_part(jnp.cumsum(count_choices(rows, count, axis=(2,)), axis=1), 1, axes)
        return jnp.where(_pick(arrivals_BLE, experts_BLK) <= capacity, experts_BLK, count)

    def _select(self, scores: jax.Array, ids_BL: Any) -> jax.Array:
        spec = self.spec
        if self.context.dispatch.use_random_routing:  # A hash of each score's bits is uniform, and new at every step.
            scrambled = jax.lax.bitcast_convert_type(scores, jnp.uint32) * jnp.uint32(0x9E3779B1)
            return jax.lax.top_k((scrambled >> 8).astype(jnp.float32), spec.top_k)[1]
        if spec.table_ids:
            return self.table[...].T[ids_BL].astype(jnp.int32)
        if spec.has_selection_bias:
            scores += self.bias[...]
        if spec.groups > 1:
            grouped = scores.reshape(*scores.shape[:-1], spec.groups, -1)
            group_scores = jax.lax.top_k(grouped, min(spec.scores_per_group, grouped.shape[-1]))[0].sum(axis=-1)
            best_groups = jax.lax.top_k(group_scores, spec.chosen_groups)[1]
            is_open = count_choices(best_groups, spec.groups, axis=(-2,)) > 0
            scores = jnp.where(is_open[..., None], grouped, -jnp.inf).reshape(scores.shape)
        return jax.lax.top_k(scores, spec.top_k)[1]

    def _with_balance(self, stats: RouterStats, scores_BLE: jax.Array, is_token_BL: jax.Array) -> RouterStats:
        """Adds the sums of the load-balancing loss, by equations 17 to 20 of the DeepSeek-V3 report.

        Those count each token's best scores before the selection bias and the groups.
        """
        losses = self.context.losses
        if not losses.load_balance_loss_weight:
            return stats
        is_token_BL &= not self.spec.table_ids  # No score changes that layer's load.
        best = jax.lax.top_k(jax.lax.stop_gradient(scores_BLE), self.spec.top_k)[1]
        best = jnp.where(is_token_BL[..., None], best, self.expert_count)
        counts_BE = count_choices(best, self.expert_count, axis=(1, 2))
        shares_BE = jnp.sum(_normalized(scores_BLE), axis=1, where=is_token_BL[..., None])
        if losses.load_balance_scope == "global":
            return stats._replace(best_counts_E=counts_BE.sum(axis=0), shares_E=shares_BE.sum(axis=0))
        tokens = is_token_BL.sum(axis=1, keepdims=True)
        counts_BE, tokens = jax.lax.psum((counts_BE, tokens), self.context.layout.length_axes)
        tokens = jnp.maximum(tokens, 1)
        load_BE = counts_BE * (self.expert_count / self.spec.top_k) / tokens
        return stats._replace(balance_loss=jnp.sum(load_BE * (shares_BE / tokens)))


@recomputed
def _pick(scores: jax.Array, experts: jax.Array) -> jax.Array:
    """Does what take_along_axis does, as a masked sum whose gradient is no scatter-add."""
    is_chosen = experts[..., None] == jnp.arange(scores.shape[-1])
    return jnp.sum(jnp.where(is_chosen, scores[..., None, :], 0), axis=-1)


def _normalized(scores: jax.Array) -> jax.Array:
    total = scores.sum(axis=-1, keepdims=True)
    # The gradient divides by the square of the total, which must not underflow.
    return scores / jnp.where(total > 1e-18, total, 1)


def updated_bias(bias_E: jax.Array, counts_E: jax.Array, rate: float) -> jax.Array:
    """Moves each expert's bias by `rate` towards the mean load. Integer arithmetic keeps the comparison exact."""
    mean, remainder = jnp.divmod(counts_E.sum(axis=-1, keepdims=True), counts_E.shape[-1])
    direction = jnp.where(counts_E == mean, remainder > 0, jnp.sign(mean - counts_E))
    return bias_E + rate * direction.astype(jnp.float32)

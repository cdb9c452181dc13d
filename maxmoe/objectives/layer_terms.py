"""Turns the sums that layers report into the auxiliary losses and the metrics that every objective shares."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from maxmoe.config.groups.model import Architecture
from maxmoe.config.sections.step import ObjectiveConfig
from maxmoe.model.layers.moe.router import RouterStats
from maxmoe.model.schedules.schedule import StackStats

Scalars = dict[str, jax.Array]


class BatchSize(NamedTuple):
    """The counts over the whole global batch by which the layers' sums are divided."""

    rows: jax.Array  # Those that are not all padding.
    routings: jax.Array  # Each token counts once for each MoE layer that it passes.

    @classmethod
    def of(cls, config: Architecture, segment_ids: jax.Array, *of_predictions: jax.Array) -> "BatchSize":
        """Counts a global batch. `of_predictions` has the segment ids of each multi-token prediction that is run."""
        routings = config.moe_layer_count * jnp.sum(segment_ids != 0, dtype=jnp.float32)
        for layer, further in zip(config.spec.prediction_layers, of_predictions, strict=False):
            routings += layer.spec.is_moe * jnp.sum(further != 0, dtype=jnp.float32)
        return cls(jnp.maximum(jnp.any(segment_ids != 0, axis=-1).sum(), 1), jnp.maximum(routings, 1))


def layer_terms(settings: ObjectiveConfig, top_k: int, stats: StackStats, size: BatchSize) -> tuple[Scalars, Scalars]:
    """Returns one device's share of each auxiliary loss, and of each metric that is no loss."""
    losses = {"moe_lb_loss": jnp.zeros(())}
    for name in sorted({name for stack in stats.values() for name in stack.losses}):
        by_layer = jnp.concatenate([stack.losses[name] for stack in stats.values() if name in stack.losses])
        losses[name] = by_layer.mean() / size.rows
    if not (of_stacks := [stack.router for stack in stats.values() if stack.router is not None]):
        return losses, {"moe_dropped_tokens": jnp.zeros((), jnp.int32)}

    routers: RouterStats = jax.tree.map(lambda *parts: jnp.concatenate(parts), *of_stacks)
    losses["moe_lb_loss"] = settings.load_balance_loss_weight * _balance_loss(routers, size)
    losses["router_z_loss"] = settings.router_z_loss_weight * routers.z_loss.sum() / size.routings
    metrics = {"moe_dropped_tokens": routers.dropped.sum(), "router_entropy": routers.entropy.sum() / size.routings}
    if routers.mismatched is not None:
        metrics["routing_mismatch"] = routers.mismatched.sum() / (size.routings * top_k)
    return losses, metrics


def _balance_loss(routers: RouterStats, size: BatchSize) -> jax.Array:
    """Returns this device's share of the load-balancing loss, by sequence or global.

    The global loss (arXiv:2501.11873) takes each expert's load from all devices' tokens of the micro-batch.
    It is made here, after the layers, so that neither the batch split nor a pipeline narrows what it counts.
    """
    if routers.best_counts_E is None or routers.shares_E is None:
        return routers.balance_loss.mean() / size.rows
    counts_NE = jax.lax.psum(routers.best_counts_E, jax.sharding.get_abstract_mesh().manual_axes)
    load_NE = counts_NE / jnp.maximum(counts_NE.mean(axis=1, keepdims=True), 1 / counts_NE.shape[1])
    return jnp.sum(load_NE * routers.shares_E) / size.routings

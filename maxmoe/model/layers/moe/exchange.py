"""Brings tokens to their experts' rows, and the results back. Three exchanges share `dispatch` and `combine`."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from maxmoe.config.sections.step import DispatchConfig
from maxmoe.kernels.ops.routing import Permutation, route, route_choices, sort_by_expert, unroute, unroute_if_ordered
from maxmoe.kernels.passes.xla import Passes
from maxmoe.model.layers.moe.router import ROUTING, TopK, count_choices, expert_capacity
from maxmoe.parallel.collectives import Slices, gather, ragged_all_to_all, scatter_sum
from maxmoe.parallel.layout import Layout

_AXIS = "expert"

# Where each row's result must go. Each exchange has its own record of integer arrays, which only it reads.
CombineIndices = Any


class ExpertRows(NamedTuple):
    """The work of one device's experts, sorted by expert. Rows past the last group may hold anything."""

    rows_MD: jax.Array
    weights_M: jax.Array
    sizes_G: jax.Array
    dropped: jax.Array  # Choices of this device's experts that found no row.
    # With this, `rows_MD` still holds the tokens that it sorts. Fused experts gather those, and sum their results.
    order: Permutation | None = None

    def sorted(self, passes: Passes) -> "ExpertRows":
        """Gives the work with its rows written out."""
        return self._replace(rows_MD=route(passes, self.rows_MD, self.order), order=None) if self.order else self


class Exchange(Protocol):
    """Sends tokens to their experts' rows, and brings the results back. Both methods run inside shard_map."""

    def dispatch(self, tokens_BLD: jax.Array, choices: TopK) -> tuple[ExpertRows, CombineIndices]:
        """Gives the rows of this device's experts, and the indices that `combine` needs."""

    def combine(self, results_MD: jax.Array, indices: CombineIndices) -> jax.Array:
        """Gives each token's sum, as [tokens, width]. It must be linear, so its gradient needs only the indices.

        Without indices, the results are those of fused experts, which have summed their own rows.
        """


def _kept(indices: Any) -> Any:
    return jax.tree.map(lambda x: checkpoint_name(x, ROUTING), indices)


def _ordered(tokens: jax.Array, choices: TopK, groups: int, rows: int) -> tuple[ExpertRows, Permutation]:
    """Gives the first `rows` choices in the order of their experts. Those of expert number `groups` sort last."""
    experts_TK = choices.experts.reshape(-1, choices.experts.shape[-1])
    permutation = _kept(sort_by_expert(experts_TK, rows))
    ends = jnp.cumsum(count_choices(experts_TK, groups, axis=(0, 1)))
    sizes = jnp.diff(jnp.minimum(ends, rows), prepend=0)
    weights_M = route_choices(choices.weights, permutation)
    work = ExpertRows(tokens.reshape(-1, tokens.shape[-1]), weights_M, sizes, ends[-1] - sizes.sum(), permutation)
    return work, permutation


@dataclass(frozen=True)
class Buffers:
    """The capacity, in rows, of one device's experts."""

    config: DispatchConfig
    num_experts: int
    shards: int
    context_shards: int

    @property
    def groups(self) -> int:
        return self.num_experts // self.shards

    def rows(self, batch: int, length: int, top_k: int) -> int:
        """Counts the rows for a batch of this size on each device. Without a bound, every token could come here."""
        rows = self.shards * batch * length * min(top_k, self.groups)
        if self.config.capacity_factor > 0:
            whole_row = length * self.context_shards * self.config.num_moe_token_chunks
            capacity = expert_capacity(self.config.capacity_factor, whole_row, top_k, self.num_experts)
            rows = min(rows, self.shards * batch * self.groups * capacity)
        if self.config.ragged_buffer_factor > 0:
            rows = min(rows, math.ceil(self.config.ragged_buffer_factor * batch * length * top_k))
        return rows


@dataclass(frozen=True)
class LocalExchange:
    """The exchange where every device has every expert, so that no token travels."""

    buffers: Buffers
    passes: Passes

    def dispatch(self, tokens_BLD: jax.Array, choices: TopK) -> tuple[ExpertRows, Permutation]:
        return _ordered(tokens_BLD, choices, self.buffers.groups, self.buffers.rows(*choices.experts.shape))

    def combine(self, results_MD: jax.Array, indices: Permutation | None) -> jax.Array:
        return unroute_if_ordered(self.passes, results_MD, indices)


@dataclass(frozen=True)
class AllGatherExchange:
    """The exchange in which each device gets all tokens, picks its experts' rows, and reduce-scatters the results."""

    buffers: Buffers
    passes: Passes

    def dispatch(self, tokens_BLD: jax.Array, choices: TopK) -> tuple[ExpertRows, Permutation]:
        groups = self.buffers.groups
        rows = self.buffers.rows(*choices.experts.shape)
        tokens, experts, weights = (gather(x, ((_AXIS,),)) for x in (tokens_BLD, *choices))
        experts -= jax.lax.axis_index(_AXIS) * groups
        local_experts = jnp.where((experts >= 0) & (experts < groups), experts, groups)
        return _ordered(tokens, TopK(local_experts, weights), groups, rows)

    def combine(self, results_MD: jax.Array, indices: Permutation | None) -> jax.Array:
        return scatter_sum(unroute_if_ordered(self.passes, results_MD, indices), ((_AXIS,),))


class _Trip(NamedTuple):
    """The indices of an all-to-all: the local order of rows, and the slices that travel each way."""

    permutation: Permutation
    there: Slices
    back: Slices


@dataclass(frozen=True)
class AllToAllExchange:
    """The exchange in which each row travels only to its expert's device, and lands there sorted by expert."""

    buffers: Buffers
    passes: Passes
    is_emulated: bool

    def dispatch(self, tokens_BLD: jax.Array, choices: TopK) -> tuple[ExpertRows, _Trip]:
        shards = self.buffers.shards
        groups = self.buffers.groups
        rows = self.buffers.rows(*choices.experts.shape)
        local, permutation = _ordered(tokens_BLD, choices, self.buffers.num_experts, choices.experts.size)
        local = local.sorted(self.passes)

        # Every device works out every slice, as [source, destination, the destination's expert].
        counts = _kept(jax.lax.all_gather(local.sizes_G, _AXIS))
        sources = (jnp.cumsum(counts, axis=1) - counts).reshape(shards, shards, groups)
        counts = counts.reshape(shards, shards, groups)
        totals = counts.sum(axis=0)
        targets = jnp.minimum((jnp.cumsum(totals, axis=1) - totals) + (jnp.cumsum(counts, axis=0) - counts), rows)
        sizes = jnp.minimum(counts, rows - targets)

        here = jax.lax.axis_index(_AXIS)
        sent = sizes[here].ravel()
        received = sizes[:, here].ravel()
        there = Slices(sources[here].ravel(), sent, targets[here].ravel(), received)
        back = Slices(targets[:, here].ravel(), received, sources[:, here].ravel(), sent)
        trip = _Trip(permutation, there, back)
        routed, weights = (_send(self.is_emulated, rows, x, trip) for x in (local.rows_MD, local.weights_M[:, None]))
        return ExpertRows(routed, weights[:, 0], sizes[:, here].sum(axis=0), totals[here].sum() - received.sum()), trip

    def combine(self, results_MD: jax.Array, indices: _Trip) -> jax.Array:
        return unroute(
            self.passes, _bring_back(self.is_emulated, len(results_MD), results_MD, indices), indices.permutation
        )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _send(is_emulated: bool, rows: int, local: jax.Array, trip: _Trip) -> jax.Array:
    return ragged_all_to_all(local, jax.lax.empty((rows, local.shape[1]), local.dtype), trip.there, _AXIS, is_emulated)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _bring_back(is_emulated: bool, rows: int, remote: jax.Array, trip: _Trip) -> jax.Array:
    zeros = jnp.zeros((len(trip.permutation.choice_of_row), remote.shape[1]), remote.dtype)  # For rows that never left.
    return ragged_all_to_all(remote, zeros, trip.back, _AXIS, is_emulated)


_send.defvjp(
    lambda is_emulated, rows, local, trip: (_send(is_emulated, rows, local, trip), trip),
    lambda is_emulated, rows, trip, gradient: (_bring_back(is_emulated, rows, gradient, trip), None),
)
_bring_back.defvjp(
    lambda is_emulated, rows, remote, trip: (_bring_back(is_emulated, rows, remote, trip), trip),
    lambda is_emulated, rows, trip, gradient: (_send(is_emulated, rows, gradient, trip), None),
)


def choose_exchange(config: DispatchConfig, num_experts: int, layout: Layout, passes: Passes) -> Exchange:
    """Gives the exchange that suits the mesh's expert parallelism."""
    buffers = Buffers(config, num_experts, layout.size(layout.expert_axes), layout.size(layout.context_axes))
    if not layout.expert_axes:
        return LocalExchange(buffers, passes)
    if config.use_ring_of_experts:
        return AllGatherExchange(buffers, passes)
    return AllToAllExchange(buffers, passes, is_emulated=not layout.target.has_ragged_all_to_all)

"""The one transformer block, as four stages that each pass a record to the next."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from maxmoe.config import Config
from maxmoe.layers.attention import ATTENTION_TYPES
from maxmoe.layers.basic import rms_norm
from maxmoe.layers.context import Context, Sequences
from maxmoe.layers.mlp import Mlp
from maxmoe.layers.moe.exchange import ExpertRows, choose_exchange
from maxmoe.layers.moe.experts import Experts
from maxmoe.layers.moe.router import Choices, Router, RouterStats
from maxmoe.layers.weights import norm_scale
from maxmoe.parallel.collectives import Split, gather, scatter_sum

EXCHANGE_SCOPE = "token_exchange"  # Marks its operations in profiles and compiled programs.


class Attended(NamedTuple):
    residual_BLD: jax.Array
    normed_BLD: jax.Array
    choices: Choices | None  # None in a dense block, as is all that follows from it.
    stats: RouterStats | None


class Dispatched(NamedTuple):
    residual_BLD: jax.Array
    normed_BLD: jax.Array
    work: ExpertRows | None
    way_back: Any


class Computed(NamedTuple):
    residual_BLD: jax.Array  # With the dense MLP or the shared experts added.
    results_MD: jax.Array | None
    way_back: Any


class Block(nnx.Module):
    """`attend` and `compute` are arithmetic. `dispatch` and `combine` only move tokens.

    Under tensor parallelism each half of the block gathers its peers' tokens, computes its own heads or its own
    share of the MLP for all of them, and reduce-scatters the result.
    """

    def __init__(self, context: Context, config: Config, is_moe: bool) -> None:
        self.context, self.is_moe = context, is_moe
        width, moe = config.model.base_emb_dim, config.moe
        self.attention_norm = norm_scale(width)
        self.attention = ATTENTION_TYPES[config.heads.attention_type](context, config.heads, config.rope, width)
        self.mlp_norm = norm_scale(width)
        dense_size = config.model.base_mlp_dim
        if is_moe:
            wants_balance_loss = config.objective.load_balance_loss_weight > 0
            self.router = Router(moe, config.dispatch, context.layout.length_axes, width, wants_balance_loss)
            self.exchange = choose_exchange(config.dispatch, moe.num_experts, context.layout)
            self.experts = Experts(context, config.mlp, moe.num_experts, width, config.expert_size)
            dense_size = moe.shared_experts * config.expert_size
        self.mlp = Mlp(context, config.mlp, width, dense_size) if dense_size else None

    @property
    def _tensor_split(self) -> Split:
        return ((), self.context.layout.tensor_axes)

    def attend(
        self, x_BLD: jax.Array, sequences: Sequences, attention: Callable[..., jax.Array] | None = None
    ) -> Attended:
        """A sampler passes its own way to call the attention, which keeps a cache."""
        normed = gather(rms_norm(self.context, x_BLD, self.attention_norm), self._tensor_split)
        residual = x_BLD + checkpoint_name(
            scatter_sum((attention or self.attention)(normed, sequences), self._tensor_split), "out_proj"
        )
        normed = rms_norm(self.context, residual, self.mlp_norm)
        return Attended(
            residual, normed, *(self.router(normed, sequences.is_token_BL) if self.is_moe else (None, None))
        )

    def dispatch(self, attended: Attended) -> tuple[Dispatched, RouterStats | None]:
        residual, normed, choices, stats = attended
        normed, choices = jax.tree.map(lambda x: gather(x, self._tensor_split), (normed, choices))
        if choices is None or stats is None:
            return Dispatched(residual, normed, None, None), None
        with jax.named_scope(EXCHANGE_SCOPE):
            work, way_back = self.exchange.dispatch(normed, choices)
        tensor_axes = self.context.layout.tensor_axes  # Peers along these drop the same rows.
        dropped = work.dropped * (jax.lax.axis_index(tensor_axes) == 0) if tensor_axes else work.dropped
        return Dispatched(residual, normed, work, way_back), stats._replace(dropped=stats.dropped + dropped)

    def compute(self, dispatched: Dispatched, experts: Callable[[ExpertRows], jax.Array] | None = None) -> Computed:
        """`experts` stands in for the block's own, as a sampler's fused ones do."""
        residual, normed, work, way_back = dispatched
        if self.mlp is not None:
            residual += scatter_sum(self.mlp(normed), self._tensor_split)
        return Computed(residual, None if work is None else (experts or self.experts)(work), way_back)

    def combine(self, computed: Computed) -> jax.Array:
        """It reads no weight, so any layer's block can finish any other's work."""
        residual, results, way_back = computed
        if results is None:
            return residual
        with jax.named_scope(EXCHANGE_SCOPE):
            summed = self.exchange.combine(results, way_back).reshape(len(residual), -1, residual.shape[2])
        return residual + scatter_sum(summed, self._tensor_split)

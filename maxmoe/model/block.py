"""The one transformer block, as four stages that each pass a record to the next."""

from typing import Any, NamedTuple

import jax
from flax import nnx

from maxmoe.config import Config
from maxmoe.layers.attention import ATTENTION_TYPES
from maxmoe.layers.basic import rms_norm
from maxmoe.layers.context import Context, Sequences
from maxmoe.layers.mlp import Mlp
from maxmoe.layers.moe.exchange import ExpertRows, LocalExchange
from maxmoe.layers.moe.experts import Experts
from maxmoe.layers.moe.router import Choices, Router, RouterStats
from maxmoe.layers.weights import norm_scale


class Attended(NamedTuple):
    residual_BLD: jax.Array
    normed_BLD: jax.Array
    choices: Choices | None  # None in a dense block, as is all that follows from it.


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
    """`attend` and `compute` are arithmetic. `dispatch` and `combine` only move tokens."""

    def __init__(self, context: Context, config: Config, is_moe: bool) -> None:
        self.context, self.is_moe = context, is_moe
        width, moe = config.model.base_emb_dim, config.moe
        self.attention_norm = norm_scale(width)
        self.attention = ATTENTION_TYPES[config.heads.attention_type](context, config.heads, config.rope, width)
        self.mlp_norm = norm_scale(width)
        dense_size = config.model.base_mlp_dim
        if is_moe:
            expert_size = dense_size if moe.base_moe_mlp_dim == -1 else moe.base_moe_mlp_dim
            self.router = Router(moe, width, wants_balance_loss=config.objective.load_balance_loss_weight > 0)
            self.exchange = LocalExchange(moe.num_experts)
            self.experts = Experts(context, moe.num_experts, width, expert_size)
            dense_size = moe.shared_experts * expert_size
        self.mlp = Mlp(context, width, dense_size) if dense_size else None

    def attend(self, x_BLD: jax.Array, sequences: Sequences) -> tuple[Attended, RouterStats | None]:
        residual = x_BLD + self.attention(rms_norm(self.context, x_BLD, self.attention_norm), sequences)
        normed = rms_norm(self.context, residual, self.mlp_norm)
        choices, stats = self.router(normed, sequences.segment_ids_BL != 0) if self.is_moe else (None, None)
        return Attended(residual, normed, choices), stats

    def dispatch(self, attended: Attended) -> Dispatched:
        residual, normed, choices = attended
        if choices is None:
            return Dispatched(residual, normed, None, None)
        return Dispatched(residual, normed, *self.exchange.dispatch(normed.reshape(-1, normed.shape[-1]), choices))

    def compute(self, dispatched: Dispatched) -> Computed:
        residual, normed, work, way_back = dispatched
        if self.mlp is not None:
            residual += self.mlp(normed)
        return Computed(residual, None if work is None else self.experts(work), way_back)

    def combine(self, computed: Computed) -> jax.Array:
        residual, results, way_back = computed
        if results is None:
            return residual
        return residual + self.exchange.combine(results, way_back).reshape(residual.shape)

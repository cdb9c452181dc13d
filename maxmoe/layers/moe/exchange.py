"""Brings tokens to their experts' rows, and the results back."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name

from maxmoe.kernels.routing import Permutation, route, route_choices, sort_by_expert, unroute
from maxmoe.layers.moe.router import ROUTING, Choices, count_choices


class ExpertRows(NamedTuple):
    """The work of one device's experts, sorted by expert."""

    rows_MD: jax.Array
    weights_M: jax.Array
    sizes_G: jax.Array


@dataclass(frozen=True)
class LocalExchange:
    """Every device has every expert, so no token travels."""

    num_experts: int

    def dispatch(self, tokens_TD: jax.Array, choices: Choices) -> tuple[ExpertRows, Permutation]:
        permutation = jax.tree.map(lambda x: checkpoint_name(x, ROUTING), sort_by_expert(choices.experts_TK))
        sizes = count_choices(choices.experts_TK, self.num_experts, axis=(0, 1))
        weights = route_choices(choices.weights_TK, permutation)
        return ExpertRows(route(tokens_TD, permutation), weights, sizes), permutation

    def combine(self, results_MD: jax.Array, permutation: Permutation) -> jax.Array:
        return unroute(results_MD, permutation)

"""Sorts tokens by expert and back. Each direction is the other's gradient, so both passes only gather."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from maxmoe.kernels.passes.xla import Passes


class Permutation(NamedTuple):
    """A sort of the tokens x top-k choices into rows. There may be rows for only the first of them."""

    choice_of_row: jax.Array  # [rows], an index into the flattened choices
    row_of_choice: jax.Array  # [tokens, top-k]

    @property
    def token_of_row(self) -> jax.Array:
        return jax.lax.div(self.choice_of_row, self.row_of_choice.shape[1])


def sort_by_expert(experts_TK: jax.Array, rows: int) -> Permutation:
    """Sorts the tokens' choices by expert, and gives the first `rows` of them a row each."""
    choice_of_row = jnp.argsort(experts_TK.reshape(-1), stable=True)
    return Permutation(choice_of_row[:rows], jnp.argsort(choice_of_row, stable=False).reshape(experts_TK.shape))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def route(passes: Passes, tokens_TD: jax.Array, permutation: Permutation) -> jax.Array:
    """Copies each token to the rows of its chosen experts."""
    return passes.take_rows(tokens_TD, permutation.token_of_row)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def unroute(passes: Passes, rows_MD: jax.Array, permutation: Permutation) -> jax.Array:
    """Sums each token's rows, in float32. A choice without a row adds 0."""
    return passes.sum_rows(rows_MD, permutation.row_of_choice, len(rows_MD) == permutation.row_of_choice.size)


route.defvjp(
    lambda passes, tokens, permutation: (route(passes, tokens, permutation), permutation),
    lambda passes, permutation, gradient: (unroute(passes, gradient, permutation), None),
)
unroute.defvjp(
    lambda passes, rows, permutation: (unroute(passes, rows, permutation), permutation),
    lambda passes, permutation, gradient: (route(passes, gradient, permutation), None),
)


def unroute_if_ordered(passes: Passes, rows_MD: jax.Array, order: Permutation | None) -> jax.Array:
    """Sums each token's rows, or without an order leaves them as they are."""
    return unroute(passes, rows_MD, order) if order else rows_MD


def route_choices(values_TK: jax.Array, permutation: Permutation) -> jax.Array:
    """Moves one value for each choice, such as its weight, to that choice's row."""
    one_each = permutation._replace(row_of_choice=permutation.row_of_choice.reshape(-1, 1))
    return route(Passes(), values_TK.reshape(-1), one_each)

"""Sorts tokens by expert and back. Each direction is the other's gradient, so both passes only gather."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Permutation(NamedTuple):
    """A sort of the tokens x top-k choices into rows. There may be rows for only the first of them."""

    choice_of_row: jax.Array  # [rows], an index into the flattened choices
    row_of_choice: jax.Array  # [tokens, top-k]


def sort_by_expert(experts_TK: jax.Array, rows: int) -> Permutation:
    choice_of_row = jnp.argsort(experts_TK.reshape(-1), stable=True)
    return Permutation(choice_of_row[:rows], jnp.argsort(choice_of_row, stable=False).reshape(experts_TK.shape))


def _take(values: jax.Array, indices: jax.Array, mode: str = "promise_in_bounds") -> jax.Array:
    return jnp.asarray(values).at[indices].get(mode=mode, fill_value=0, wrap_negative_indices=False)


@jax.custom_vjp
def route(tokens_TD: jax.Array, permutation: Permutation) -> jax.Array:
    """Copies each token to the rows of its chosen experts."""
    return _take(tokens_TD, jax.lax.div(permutation.choice_of_row, permutation.row_of_choice.shape[1]))


@jax.custom_vjp
def unroute(rows_MD: jax.Array, permutation: Permutation) -> jax.Array:
    """Sums each token's rows, in float32. A choice without a row adds 0."""
    mode = "promise_in_bounds" if len(rows_MD) == permutation.row_of_choice.size else "fill"
    # One gather for each choice fuses into the sum; a [tokens, top-k, width] array would be written out.
    parts = (_take(rows_MD, rows, mode).astype(jnp.float32) for rows in jnp.unstack(permutation.row_of_choice, axis=1))
    return functools.reduce(jnp.add, parts).astype(rows_MD.dtype)


route.defvjp(
    lambda tokens, permutation: (route(tokens, permutation), permutation),
    lambda permutation, gradient: (unroute(gradient, permutation), None),
)
unroute.defvjp(
    lambda rows, permutation: (unroute(rows, permutation), permutation),
    lambda permutation, gradient: (route(gradient, permutation), None),
)


def route_choices(values_TK: jax.Array, permutation: Permutation) -> jax.Array:
    """Moves one value for each choice, such as its weight, to that choice's row."""
    one_each = permutation._replace(row_of_choice=permutation.row_of_choice.reshape(-1, 1))
    return route(values_TK.reshape(-1), one_each)

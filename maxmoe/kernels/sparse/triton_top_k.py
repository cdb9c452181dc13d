"""Finds the largest scores of long rows on a GPU, without sorting them.

One block takes a row. It finds the bits of the k-th largest score two at a time, by counting the scores that reach each
candidate, and then writes out the places of those that reach the result.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from maxmoe.kernels.pallas.triton import Span, launch, load, tile_for

_LOWEST = -(2**31)
_TILE = 2048


def best_places(scores_TC: jax.Array, counts_T: jax.Array, count: int, is_interpreted: bool) -> jax.Array:
    """Lists the places of the `count` largest among each row's first `counts_T` scores, in rising order."""
    tile = tile_for(scores_TC.shape[1], _TILE)
    listed = jax.ShapeDtypeStruct((len(scores_TC), count + 1), jnp.int32)  # The last column is spare.
    kernel = launch(functools.partial(_kernel, tile), "top_k", is_interpreted, listed, listed.shape[:1], 4, 2)
    return kernel(jnp.pad(scores_TC, [(0, 0), (0, -scores_TC.shape[1] % tile)]), counts_T)[:, :count]


def _kernel(tile: int, scores: Any, counts: Any, listed: Any) -> None:
    row = pl.program_id(0)
    length = counts[row]
    wanted = listed.shape[1] - 1

    def over_tiles(function: Callable[[Any, jax.Array, jax.Array], Any], carry: Any) -> Any:
        """The function gets the places, and their scores as integers of the same order."""

        def one_tile(number: jax.Array, carry: Any) -> Any:
            span = Span(number * tile, tile, length)
            bits = jax.lax.bitcast_convert_type(load(scores, row, span), jnp.int32)
            places = number * tile + jnp.arange(tile)
            return function(carry, places, jnp.where(places < length, bits ^ (bits >> 31 & 2**31 - 1), _LOWEST))

        return jax.lax.fori_loop(0, jax.lax.div(length + tile - 1, jnp.int32(tile)), one_tile, carry)

    def count_from(*bounds: jax.Array) -> list[jax.Array]:
        def add(sums: list[jax.Array], _: jax.Array, ranks: jax.Array) -> list[jax.Array]:
            return [x + (ranks >= bound).astype(jnp.int32) for x, bound in zip(sums, bounds, strict=True)]

        return [x.sum() for x in over_tiles(add, [jnp.zeros(tile, jnp.int32)] * len(bounds))]

    def two_more_bits(turn: jax.Array, bound: jax.Array) -> jax.Array:
        step = jnp.int32(1) << 30 - 2 * turn
        reaching = count_from(bound + step, bound + 2 * step, bound + 3 * step)
        return bound + step * sum((x >= wanted).astype(jnp.int32) for x in reaching)

    bound = jax.lax.fori_loop(0, 16, two_more_bits, jnp.int32(_LOWEST))
    ties_wanted = wanted - count_from(bound + 1)[0]

    def write(before: tuple[jax.Array, jax.Array], places: jax.Array, ranks: jax.Array) -> tuple[jax.Array, jax.Array]:
        ties = ((ranks == bound) & (places < length)).astype(jnp.int32)
        is_taken = (ranks > bound) | ((ties > 0) & (before[1] + jnp.cumsum(ties) <= ties_wanted))
        taken = is_taken.astype(jnp.int32)
        columns = jnp.where(is_taken, jnp.minimum(before[0] + jnp.cumsum(taken) - 1, wanted), wanted)
        pltriton.store(listed.at[0 * columns + row, columns], places, mask=is_taken)
        return before[0] + taken.sum(), before[1] + ties.sum()

    over_tiles(write, (jnp.int32(0), jnp.int32(0)))

"""What our Triton kernels share. They are written in Pallas, and compiled by the Triton that XLA carries."""

import copy
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

SMALLEST_TILE = 16  # Of each axis of a product.


def launch(
    body: Callable[..., None],
    name: str,
    is_interpreted: bool,
    results: Any,
    grid: tuple[int, ...],
    warps: int,
    stages: int,
    in_place: int = 0,
) -> Callable[..., Any]:
    """Gives the kernel as a function of arrays, each of which its body sees whole.

    The first `in_place` results start as the first operands, which they overwrite.
    """

    def named(*arrays: Any) -> None:
        body(*arrays)

    options = pltriton.CompilerParams(num_warps=warps, num_stages=stages)
    return pl.pallas_call(
        named,
        results,
        grid=grid,
        compiler_params=options,
        interpret=is_interpreted,
        name=name,
        input_output_aliases={index: index for index in range(in_place)},
    )


def tile_for(size: int, largest: int) -> int:
    """Gives a power of two, which is all that Triton takes, and no larger than the axis needs."""
    return min(largest, max(SMALLEST_TILE, pl.next_power_of_2(size)))


class Span:
    """A run of places along one axis, of which only those before `end` exist. With no `end`, all do."""

    def __init__(self, first: Any, size: int, end: Any = None) -> None:
        self.places: Any = pl.ds(first, size)
        self.exists = None if end is None else first + jnp.arange(size) < end

    @classmethod
    def within(cls, first: Any, size: int, length: int) -> "Span":
        """Gives a tile of an axis. It needs no mask if tiles divide the axis."""
        return cls(first, size, length if length % size else None)

    @classmethod
    def of_columns(cls, start: int, count: int) -> "Span":
        """Spans these columns with a power of two of places, which is all that Triton takes."""
        size = max(SMALLEST_TILE, pl.next_power_of_2(count))
        if size == count:
            return cls(start, size)
        # Pallas refuses a constant slice that reaches past the array, even under a mask.
        return cls(0 * pl.program_id(0) + start, size, start + count)

    def through(self, indices: Any) -> "Span":
        """Gives the places that `indices` holds at these places. Without `indices`, that is this span."""
        if indices is None:
            return self
        found = copy.copy(self)
        found.places = load(indices, self)
        return found


def load(array: Any, *index: Any) -> jax.Array:
    """Loads a part of an array. Each entry of the index is a number or a Span. Places that do not exist read as 0."""
    part, mask = _part(array, index)
    return pltriton.load(part) if mask is None else pltriton.load(part, mask=mask, other=jnp.zeros((), array.dtype))


def store(array: Any, values: jax.Array, *index: Any) -> None:
    """Stores into a part of an array, indexed as for `load`. Places that do not exist are left out."""
    part, mask = _part(array, index)
    pltriton.store(part, values.astype(array.dtype), mask=mask)


def _part(array: Any, index: tuple[Any, ...]) -> tuple[Any, jax.Array | None]:
    places = [x.places if isinstance(x, Span) else x for x in index]
    if any(isinstance(x, jax.Array) and x.ndim for x in places):  # The interpreter takes no slice beside an array.
        rows, columns = (x.start + jnp.arange(x.size) if isinstance(x, pl.Slice) else x for x in places)
        places = [rows[:, None], columns[None]]
    part = array.at[tuple(places)]
    mask = None
    for axis, span in enumerate(x for x in index if isinstance(x, Span)):
        if span.exists is not None:
            along_axis = jax.lax.broadcast_in_dim(span.exists, part.shape, [axis])
            mask = along_axis if mask is None else mask & along_axis
    return part, mask


def dot(first: jax.Array, second: jax.Array, contracted: tuple[int, int] = (1, 0)) -> jax.Array:
    """Multiplies with float32 sums. Float32 operands keep all their bits, which Triton would round to TF32."""
    if first.dtype != second.dtype:  # Pallas takes no pair of E4M3 and E5M2. bfloat16 holds both exactly.
        first, second = first.astype(jnp.bfloat16), second.astype(jnp.bfloat16)
    return jax.lax.dot_general(
        first,
        second,
        (([contracted[0]], [contracted[1]]), ([], [])),
        precision="highest" if first.dtype == jnp.float32 else None,
        preferred_element_type=jnp.int32 if first.dtype == jnp.int8 else jnp.float32,
    ).astype(jnp.float32)

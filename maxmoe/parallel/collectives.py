"""Moves arrays between devices, inside shard_map."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

MeshAxes = tuple[str, ...]
# For each dimension of an array, the mesh axes that split it, major first.
Split = tuple[MeshAxes, ...]


def _stages(split: Split, axis_by_axis: bool) -> list[tuple[int, MeshAxes]]:
    if axis_by_axis:
        return [(dimension, (axis,)) for dimension, axes in enumerate(split) for axis in reversed(axes)]
    return [(dimension, axes) for dimension, axes in enumerate(split) if axes]


def fills_whole_tiles(dimension: int, rank: int, size: int) -> bool:
    """Says whether a shard of this size ends on the edge of a tile.

    A TPU lays an array's last two dimensions out in tiles. Where shards end inside a tile, its compiler turns a
    reduce-scatter into an all-reduce and dozens of permutes, unless the shards get a leading axis of their own.
    """
    return size % {rank - 1: 128, rank - 2: 32}.get(dimension, 1) == 0


def _as_matrix(shard: jax.Array) -> jax.Array:
    """Flattens a shard to two axes. With more, the compiler would all-reduce after all."""
    return shard.reshape(-1, shard.shape[-1]) if shard.ndim > 2 else shard


def gather(shard: jax.Array, split: Split, axis_by_axis: bool = False) -> jax.Array:
    """Gathers the whole array from its shards. Its gradient is `scatter_sum`."""
    for dimension, axes in _stages(split, axis_by_axis):
        if fills_whole_tiles(dimension, shard.ndim, shard.shape[dimension]):
            shard = jax.lax.all_gather(shard, axes, axis=dimension, tiled=True)
        else:
            shards = jax.lax.all_gather(_as_matrix(shard), axes).reshape(-1, *shard.shape)
            shard = jax.lax.collapse(jnp.moveaxis(shards, 0, dimension), dimension, dimension + 2)
    return shard


def scatter_sum(whole: jax.Array, split: Split, axis_by_axis: bool = False) -> jax.Array:
    """Gives this device's shard of the sum over devices."""
    for dimension, axes in reversed(_stages(split, axis_by_axis)):
        count = jax.lax.axis_size(axes)
        if fills_whole_tiles(dimension, whole.ndim, whole.shape[dimension] // count):
            whole = jax.lax.psum_scatter(whole, axes, scatter_dimension=dimension, tiled=True)
        else:
            shards = whole.reshape(*whole.shape[:dimension], count, -1, *whole.shape[dimension + 1 :])
            shards = jnp.moveaxis(shards, dimension, 0)
            whole = jax.lax.psum_scatter(jax.vmap(_as_matrix)(shards), axes).reshape(shards.shape[1:])
    return whole


def own_part(whole: jax.Array, dimension: int, axes: MeshAxes) -> jax.Array:
    """Gives this device's shard of an array that every device along `axes` holds."""
    if not axes:
        return whole
    size = whole.shape[dimension] // jax.lax.axis_size(axes)
    return jax.lax.dynamic_slice_in_dim(whole, jax.lax.axis_index(axes) * size, size, dimension)


class Slices(NamedTuple):
    """Runs of rows to exchange, an equal number for each peer in turn, as `jax.lax.ragged_all_to_all` takes them."""

    input_offsets: Any
    send_sizes: Any
    output_offsets: Any  # In the peer's output.
    receive_sizes: Any


def ragged_all_to_all(rows: jax.Array, output: jax.Array, slices: Slices, axis: str, is_emulated: bool) -> jax.Array:
    """Gives `output` with the received rows written into it. XLA:CPU lacks the operation, and emulates it."""
    if not is_emulated:
        return jax.lax.ragged_all_to_all(rows, output, *slices, axis_name=axis)
    sources, targets = (
        jax.lax.all_to_all(x, axis, 0, 0, tiled=True) for x in (slices.input_offsets, slices.output_offsets)
    )
    sources += jnp.arange(len(sources)) // (len(sources) // jax.lax.axis_size(axis)) * len(rows)
    offset = jnp.arange(len(output))[:, None] - targets
    is_inside = (offset >= 0) & (offset < slices.receive_sizes)
    received = gather(rows, ((axis,),))[jnp.sum(jnp.where(is_inside, sources + offset, 0), axis=1)]
    return jnp.where(is_inside.any(axis=1).reshape(-1, *[1] * (rows.ndim - 1)), received, output)


def vary_alike(*arrays: jax.Array) -> list[jax.Array]:
    """Marks each array as differing between devices where any does, for a shard_map that tracks that."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    every = frozenset().union(*varying)
    return [jax.lax.pcast(x, tuple(every - axes), to="varying") for x, axes in zip(arrays, varying, strict=True)]

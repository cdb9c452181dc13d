"""Which of a row's tokens each context shard attends for.

Between layers, shard i of N holds the i-th piece of the row, so under a causal mask the last has twice the mean work.
To balance that, each shard trades the second half of its piece with shard N - 1 - i. Of the row's 2N halves it then
holds numbers 2i and 2N - 1 - 2i, whose sum, and so whose work, is the same on every shard.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from maxmoe.parallel.collectives import MeshAxes


class Runs(NamedTuple):
    """Some of a row's tokens, as unbroken runs of one size, in the row's order."""

    starts: tuple[Any, ...]  # Integers, which may be traced.
    size: int

    @property
    def length(self) -> int:
        return len(self.starts) * self.size

    def take(self, x_BS: jax.Array) -> jax.Array:
        return jnp.concatenate([jax.lax.dynamic_slice_in_dim(x_BS, x, self.size, axis=1) for x in self.starts], axis=1)

    def count_before(self, places: jax.Array) -> jax.Array:
        """Counts these tokens before each place of the row, which turns a range of the row into a range of them."""
        return sum((jnp.clip(places - start, 0, self.size) for start in self.starts), jnp.int32(0))


def runs_of(shard: Any, shards: int, row_length: int, is_balanced: bool) -> Runs:
    """Gives the tokens that a shard attends for. Its number may be traced."""
    length = row_length // shards
    if not is_balanced:
        return Runs((shard * length,), length)
    size = length // 2
    apart = abs(2 * shards - 1 - 4 * shard)
    earlier = (2 * shards - 1 - apart) // 2
    return Runs((earlier * size, (earlier + apart) * size), size)


def balanced(x_BL: jax.Array, axes: MeshAxes) -> jax.Array:
    """Turns a shard's piece of each row into the two runs that it attends for."""
    kept, sent = jnp.split(x_BL, 2, axis=1)
    return jnp.concatenate(_in_row_order(kept, _traded(sent, axes), axes), axis=1)


def unbalanced(x_BL: jax.Array, axes: MeshAxes) -> jax.Array:
    """Undoes `balanced`."""
    earlier, later = jnp.split(x_BL, 2, axis=1)
    kept, borrowed = _in_row_order(earlier, later, axes)
    return jnp.concatenate([kept, _traded(borrowed, axes)], axis=1)


def _traded(x: jax.Array, axes: MeshAxes) -> jax.Array:
    shards = jax.lax.axis_size(axes)
    return jax.lax.ppermute(x, axes, [(shard, shards - 1 - shard) for shard in range(shards)])


def _in_row_order(first: jax.Array, second: jax.Array, axes: MeshAxes) -> list[jax.Array]:
    """Swaps the two on the later shards, whose own half comes after the one that they borrow."""
    is_early = 2 * jax.lax.axis_index(axes) < jax.lax.axis_size(axes)
    return [jnp.where(is_early, first, second), jnp.where(is_early, second, first)]

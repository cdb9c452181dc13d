"""Describes attention's mask, which says which keys each query sees."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from maxmoe.kernels.attention.shards import Runs, runs_of
from maxmoe.parallel.collectives import MeshAxes


class Row(NamedTuple):
    """The mask of whole rows, as ranges. Both ends of the ranges only ever rise along a row."""

    segment_ids_BS: jax.Array
    keys_seen_BS2: jax.Array  # Each query's first key, and one past its last.
    seen_by_BS2: jax.Array  # The first query that sees each key, and one past the last.


class Band(NamedTuple):
    """What is known of a tile's mask when it is compiled, whatever the segments are.

    Query i of the tile may see its key j only if 0 <= i + distance - j, and that is below the window, if there is one.
    """

    distance: int
    window: int


class Tile(NamedTuple):
    """Some of a row's queries against some of its keys. A query may see none of them."""

    row: Row
    queries: Runs
    keys: Runs
    band: Band | None = None  # None: nothing but the segments hides a key.

    def ranges(self) -> jax.Array:
        """Gives each query's first key of the tile, and one past its last, as [batch, queries, 2]."""
        return self.keys.count_before(self.queries.take(self.row.keys_seen_BS2))

    def ranges_of_keys(self) -> jax.Array:
        """Gives the first of the tile's queries that sees each key, and one past the last, as [batch, keys, 2]."""
        return self.queries.count_before(self.keys.take(self.row.seen_by_BS2))

    def sees_any(self) -> jax.Array:
        """Says whether each query sees some key of the tile, as [batch, queries, 1, 1]."""
        return jnp.diff(self.ranges())[..., None] > 0


class Visibility(NamedTuple):
    """The causal mask: a query sees the keys up to itself in its segment, which is an unbroken run of a row."""

    segment_ids_BS: jax.Array
    query_axes: MeshAxes = ()  # Under context parallelism a device has only its shard's queries.
    window: int = 0  # Unless it is 0, a query sees at most this many keys.
    is_balanced: bool = False  # A shard's queries are then two runs of the row. See shards.py.

    def row(self) -> Row:
        ids = self.segment_ids_BS
        length = self.segment_ids_BS.shape[1]
        index = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), ids.shape)
        first = jax.lax.cummax(jnp.where(ids != jnp.roll(ids, 1, axis=1), index, 0), axis=1)
        end = jax.lax.cummin(jnp.where(ids != jnp.roll(ids, -1, axis=1), index + 1, length), axis=1, reverse=True)
        if self.window:
            first = jnp.maximum(first, index + 1 - self.window)
            end = jnp.minimum(end, index + self.window)
        return Row(ids, jnp.stack([first, index + 1], axis=-1), jnp.stack([index, end], axis=-1))

    def queries(self) -> Runs:
        axes = self.query_axes
        length = self.segment_ids_BS.shape[1]
        if not axes:
            return Runs((0,), length)
        return runs_of(jax.lax.axis_index(axes), jax.lax.axis_size(axes), length, self.is_balanced)

    def ranges(self) -> jax.Array:
        """Gives each local query's first key of the row, and one past its last, as [batch, queries, 2]."""
        return self.queries().take(self.row().keys_seen_BS2)

    def ranges_of_keys(self) -> jax.Array:
        """Gives the first local query that sees each key of the row, and one past the last, as [batch, keys, 2]."""
        return self.queries().count_before(self.row().seen_by_BS2)

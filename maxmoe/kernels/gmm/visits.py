"""Shares the rows of a grouped matmul out in tiles, for the GPU kernels."""

import jax
import jax.numpy as jnp


def most_visits(rows: int, groups: int, tile: int, alignment: int) -> int:
    """Bounds the number of visits.

    Each group, and the spare rows, may start before their first row and end with a part of a tile.
    """
    return min(rows, (rows + (groups + 1) * (tile + alignment - 2)) // tile)


def plan_visits(sizes_G: jax.Array, rows: int, tile: int, alignment: int) -> tuple[jax.Array, jax.Array]:
    """Gives a table of [visits, 4], and how many of its visits are real.

    A visit is one tile of one group's rows. Its entries are the group, the tile's first row, and the group's first row
    and end. A group's tiles start where it does, rounded down to the alignment. The rows past the last group count as
    one more group, whose tiles a kernel fills with zeros.
    """
    starts, ends, aligned, tiles = _tiles_of_groups(sizes_G, rows, tile, alignment)
    tile_ends = jnp.cumsum(tiles)
    visit = jnp.arange(most_visits(rows, len(sizes_G), tile, alignment))
    group = jnp.sum(visit[:, None] >= tile_ends[:-1], axis=1)
    first_row = aligned[group] + (visit - (tile_ends - tiles)[group]) * tile
    return jnp.stack([group, first_row, starts[group], ends[group]], axis=1).astype(jnp.int32), tile_ends[-1]


def places_in_visits(sizes_G: jax.Array, rows: int, tile: int, alignment: int) -> jax.Array:
    """Gives each row's place among the rows of all visits' tiles, laid end to end."""
    starts, _, aligned, tiles = _tiles_of_groups(sizes_G, rows, tile, alignment)
    shifts = (jnp.cumsum(tiles) - tiles) * tile - aligned
    row = jnp.arange(rows)
    return row + shifts[jnp.sum(row[:, None] >= starts[1:], axis=1)]


def _tiles_of_groups(sizes_G: jax.Array, rows: int, tile: int, alignment: int) -> tuple[jax.Array, ...]:
    """Gives each group's first row, its end, the row at which its tiles start, and their number."""
    ends = jnp.append(jnp.cumsum(sizes_G), rows)
    starts = ends - jnp.diff(ends, prepend=0)
    aligned = starts - starts % alignment
    return starts, ends, aligned, jnp.where(ends > starts, (ends - aligned + tile - 1) // tile, 0)


def largest_first(sizes_G: jax.Array) -> jax.Array:
    """Gives a table of [groups, 3]: each group, its first row and its end.

    Starting with the longest evens out the work.
    """
    groups = jnp.arange(len(sizes_G))
    ends = jnp.cumsum(sizes_G)
    # Ranks by comparing all pairs, since a sort of so few numbers costs more to compile and to launch.
    is_before = (sizes_G > sizes_G[:, None]) | ((sizes_G == sizes_G[:, None]) & (groups < groups[:, None]))
    order = jnp.argmax(is_before.sum(axis=1) == groups[:, None], axis=1)
    return jnp.stack([order, (ends - sizes_G)[order], ends[order]], axis=1).astype(jnp.int32)

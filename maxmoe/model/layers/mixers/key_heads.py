"""Tensor parallelism over shards that do not divide the key heads, as where there are more shards than heads.

The weights stay split by column, so a shard projects a part of a head. Peers then pool their parts, and each keeps the
heads that its own queries use. So no weight is stored twice, and no product is repeated.
"""

import math

import jax
import jax.numpy as jnp

from maxmoe.io.errors import InputError
from maxmoe.parallel.layout import Layout


def heads_on_a_shard(key_heads: int, layout: Layout) -> int:
    return key_heads // math.gcd(key_heads, layout.size(layout.tensor_axes))


def own_heads(columns_BLC: jax.Array, key_heads: int, layout: Layout) -> jax.Array:
    """From a shard's columns of a projection, gives the key heads that it uses, as [batch, length, heads, size]."""
    shards = layout.size(layout.tensor_axes)
    count = heads_on_a_shard(key_heads, layout)
    peers = shards * count // key_heads  # So many neighbours hold `count` whole heads between them.
    if peers == 1:
        return columns_BLC.reshape(*columns_BLC.shape[:2], count, -1)
    groups = [list(range(first, first + peers)) for first in range(0, shards, peers)]
    parts = jax.lax.all_gather(columns_BLC, layout.tensor_axes, axis_index_groups=groups)
    pooled = jnp.moveaxis(parts, 0, 2).reshape(*columns_BLC.shape[:2], count, -1)
    if count == 1:
        return pooled
    place = jax.lax.axis_index(layout.tensor_axes) % peers
    return jax.lax.dynamic_slice_in_dim(jnp.repeat(pooled, peers, axis=2), place * count, count, axis=2)


def require_whole_heads(key: str, heads: int, layout: Layout) -> None:
    """Raises InputError unless the shards divide the heads that cannot be repeated, which `key` counts."""
    if heads % (devices := layout.size(layout.tensor_axes)):
        raise InputError(f"Tensor parallelism over {devices} devices must divide {key}={heads}.")

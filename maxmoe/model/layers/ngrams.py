"""Qwen4's per-layer embeddings (PLE): hashed tables of n-grams, and the gate through which a layer adds them.

The tables are larger than any layer, so they lie beside the embedding, and no device ever gathers one.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxmoe.config.specs.layer import LayerSpec
from maxmoe.config.specs.ngrams import NgramSpec
from maxmoe.kernels.passes.xla import recomputed
from maxmoe.model.layers.basic import norm_each_stream, project
from maxmoe.model.layers.context import Context, Sequences
from maxmoe.model.layers.mixers.cache import NamedCaches, TokenEntries
from maxmoe.model.layers.streams.base import precise_streams, total
from maxmoe.model.layers.weights import WeightInfo, declare, matrix, norm_scale, without_adapter
from maxmoe.parallel.collectives import gather, own_part, scatter_sum

NO_TOKEN = -1
_CACHE = "n-grams"
_SMALLEST_AGREEMENT = 1e-6


def declare_table(spec: NgramSpec) -> nnx.Param:
    """Declares the tables of all heads, one after another."""
    info = WeightInfo(("ngram_vocab", None), mean=0, std=1, rows_looked_up=len(spec.sizes))
    return declare((spec.rows, spec.width // len(spec.sizes)), info)


def recent_ids(ids_BS: jax.Array, segment_ids_BS: jax.Array, count: int) -> jax.Array:
    """Gives each token's id and those before it in its document, as [rows, length, count], with the newest first."""

    def before(x: jax.Array, distance: int) -> jax.Array:
        return jnp.pad(x, [(0, 0), (distance, 0)], constant_values=NO_TOKEN)[:, : x.shape[1]]

    ids = [jnp.where(before(segment_ids_BS, x) == segment_ids_BS, before(ids_BS, x), NO_TOKEN) for x in range(count)]
    return jnp.stack(ids, axis=-1)


def _times(ids: jax.Array, multiplier: int) -> list[jax.Array]:
    """Gives a product of 64 bits as 8 bytes, the lowest first, since JAX has only 32-bit integers by default."""
    halves = [ids.astype(jnp.uint32) & 0xFFFF, ids.astype(jnp.uint32) >> 16]
    factors = multiplier.to_bytes(8, "little")
    carry = jnp.uint32(0)
    found = []
    for place, factor in enumerate(factors):
        carry += halves[0] * factor + (halves[1] * factors[place - 2] if place > 1 else 0)
        found.append(carry & 0xFF)
        carry >>= 8
    return found


def rows_of(spec: NgramSpec, recent_BLN: jax.Array) -> jax.Array:
    """Hashes each token's n-grams, and gives each head's row of the table as [rows, length, heads]."""
    earlier = recent_BLN[..., 1:]
    has_ended = jnp.cumsum((earlier == NO_TOKEN) | (earlier == spec.end_id), axis=-1) > 0
    ids = [recent_BLN[..., 0], *jnp.unstack(jnp.where(has_ended, spec.end_id, earlier), axis=-1)]
    hashed = _times(ids[0], spec.multipliers[0])
    rows = []
    for number, sizes in enumerate(np.array(spec.sizes, np.uint32).reshape(spec.longest - 1, -1), 1):
        hashed = list(map(jnp.bitwise_xor, hashed, _times(ids[number], spec.multipliers[number])))
        digits = (digit[..., None] for byte in reversed(hashed) for digit in (byte >> 4, byte & 0xF))
        rows.append(functools.reduce(lambda rest, x, sizes=sizes: (rest * 16 + x) % sizes, digits, jnp.uint32(0)))  # type: ignore[misc]
    return jnp.concatenate(rows, axis=-1).astype(jnp.int32) + np.array(spec.first_rows, np.int32)


def look_up(table: nnx.Param, spec: NgramSpec, recent_BLN: jax.Array, dtype: str) -> jax.Array:
    """Gives the embeddings of a device's tokens. Each device that has a part of the table looks up all its peers'."""
    axes = table.info.split[0]
    shard = table[...]
    rows = gather(rows_of(spec, recent_BLN), (axes,)) - (jax.lax.axis_index(axes) * len(shard) if axes else 0)
    found = jnp.where(((rows >= 0) & (rows < len(shard)))[..., None], shard[jnp.clip(rows, 0, len(shard) - 1)], 0)
    return scatter_sum(found.astype(dtype).reshape(*rows.shape[:2], -1), (axes,))


class NgramGate(nnx.Module):
    """Adds the embeddings' value, and a convolution of it, to each stream as far as their key agrees with it."""

    def __init__(self, context: Context, spec: NgramSpec, layer: LayerSpec) -> None:
        self.context = context
        self.spec = spec
        self.streams = layer.residual.streams
        self.distances = tuple(spec.longest * tap for tap in reversed(range(spec.taps)))
        self.size = self.streams * layer.width
        self.key = without_adapter(matrix(spec.width, self.size, ("embed", None)))
        self.value = without_adapter(matrix(spec.width, layer.width, ("embed", None)))
        self.key_norm, self.query_norm, self.conv_norm = (
            norm_scale(self.size, layer.norms.is_zero_centered) for _ in range(3)
        )
        self.conv = declare((spec.taps, 1, self.size), WeightInfo((None, None, None), 0, 0.02, is_precise=True))

    def declare_cache(self) -> NamedCaches:
        return {_CACHE: TokenEntries(1, self.size, window=self.distances[0] + 1)}

    def __call__(self, stream: jax.Array, sequences: Sequences) -> jax.Array:
        context = self.context
        axes = context.layout.tensor_axes
        embedded = sequences.ngrams[self.spec.number]
        norm = functools.partial(norm_each_stream, context, streams=self.streams)
        key = norm(project(context, embedded, self.key), self.key_norm)
        gated = _gated(norm(stream, self.query_norm), key, project(context, embedded, self.value))
        normed = gather(norm(gated, self.conv_norm), ((), axes))
        recent = sequences.earlier_tokens(context.layout).recent(_CACHE, normed, self.distances)
        return _with_convolution(stream, gated, [own_part(x, 1, axes) for x in recent], self.conv[...])


@recomputed
def _gated(query: jax.Array, key: jax.Array, value_BLD: jax.Array) -> jax.Array:
    width = value_BLD.shape[-1]
    gated = []
    for products in precise_streams(query.astype(jnp.float32) * key, query.shape[-1] // width):
        agreement = products.sum(axis=-1, keepdims=True) * width**-0.5
        logit = jnp.sign(agreement) * jnp.sqrt(jnp.maximum(jnp.abs(agreement), _SMALLEST_AGREEMENT))
        gated.append(jax.nn.sigmoid(logit) * value_BLD)
    return jnp.concatenate(gated, axis=-1).astype(value_BLD.dtype)


@recomputed
def _with_convolution(stream: jax.Array, gated: jax.Array, recent: list[jax.Array], kernel: jax.Array) -> jax.Array:
    convolved = jax.nn.silu(total(x * tap for x, tap in zip(recent, kernel, strict=True)))
    return (convolved + gated + stream).astype(stream.dtype)

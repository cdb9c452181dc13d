"""What the residual paths with several streams share: how they start, and how a half's output is added."""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp

from maxmoe.kernels.passes.xla import recomputed
from maxmoe.model.layers.residual import Connection, Pending, ResidualPath


def total(terms: Iterable[jax.Array]) -> jax.Array:
    """Adds a few arrays elementwise. A compiler fuses that with what makes them, as it would not a reduction."""
    return functools.reduce(jnp.add, terms)


def precise_streams(stream: jax.Array, count: int) -> list[jax.Array]:
    """Cuts [rows, length, streams x width] into its streams, in float32."""
    return jnp.split(stream.astype(jnp.float32), count, axis=-1)


class StreamsConnection(Connection):
    """Adds a half's output to every stream, each with its own of the `gains` that `read` has left."""

    def write(self, pending: Pending, output_BLD: jax.Array) -> jax.Array:
        return _with_output(pending.stream, pending.gains * self.spec.multiplier, output_BLD)


@recomputed
def _with_output(stream: jax.Array, gains_BLN: jax.Array, output_BLD: jax.Array) -> jax.Array:
    streams = precise_streams(stream, gains_BLN.shape[-1])
    added = [x + gains_BLN[..., number, None] * output_BLD for number, x in enumerate(streams)]
    return jnp.concatenate(added, axis=-1).astype(stream.dtype)


class Streams(ResidualPath):
    """A path whose streams all start as the embedded token."""

    def enter(self, x_BLD: jax.Array) -> jax.Array:
        return jnp.tile(x_BLD, self.spec.streams)

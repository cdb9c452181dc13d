"""Manifold-constrained hyper-connections (mHC, arXiv:2512.24880), as in DeepSeek-V4.

From all its streams a token computes three things: the gates through which a half reads them, the gains with which
it writes to them, and a doubly stochastic matrix that mixes them.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxmoe.config.specs.layer import HyperConnectionsSpec
from maxmoe.kernels.ops.precise_product import precise_product
from maxmoe.kernels.passes.xla import recomputed
from maxmoe.model.layers.context import Context
from maxmoe.model.layers.residual import Pending
from maxmoe.model.layers.streams.base import Streams, StreamsConnection, precise_streams, total
from maxmoe.model.layers.weights import WeightInfo, declare


class Logits(nnx.Module):
    """Projects the normed streams to some groups of logits in float32. Each group has a learned scale."""

    def __init__(self, context: Context, inputs: int, groups: tuple[int, ...]) -> None:
        self.context = context
        self.groups = groups
        info = WeightInfo(("embed_router", None), 0, inputs**-0.5, True, is_matrix=True, resists_adapters=True)
        self.kernel = declare((inputs, sum(groups)), info)
        self.offset = declare((sum(groups),), WeightInfo((None,), 0, 0, is_precise=True))
        # With so small a scale, a new model starts near the plain residual sum.
        self.scale = declare((len(groups),), WeightInfo((None,), 0.01, 0, is_precise=True))

    def __call__(self, stream: jax.Array) -> list[jax.Array]:
        """The norm has no weight, so it can follow the product, and the streams need no normed copy."""
        products = precise_product(stream, self.kernel[...]) * _inverse_rms(stream, self.context.norm_epsilon)
        scales = self.scale[...][np.repeat(np.arange(len(self.groups)), self.groups)]
        return jnp.split(products * scales + self.offset[...], np.cumsum(self.groups[:-1], dtype=int), axis=-1)


@recomputed
def _inverse_rms(stream: jax.Array, epsilon: float) -> jax.Array:
    return jax.lax.rsqrt(jnp.mean(stream.astype(jnp.float32) ** 2, axis=-1, keepdims=True) + epsilon)


@recomputed
def _weighted_sums(stream: jax.Array, weights_NMBL: jax.Array) -> jax.Array:
    """Gives M sums of the N streams, side by side."""
    streams = precise_streams(stream, len(weights_NMBL))
    sums = (
        total(x * weight[..., None] for x, weight in zip(streams, y, strict=True)) for y in weights_NMBL.swapaxes(0, 1)
    )
    return jnp.concatenate(list(sums), axis=-1).astype(stream.dtype)


def _through_gates(stream: jax.Array, logits_BLN: jax.Array, epsilon: float) -> jax.Array:
    return _weighted_sums(stream, jnp.moveaxis(jax.nn.sigmoid(logits_BLN) + epsilon, 2, 0)[:, None])


@functools.partial(recomputed, static_argnums=1)
def _doubly_stochastic(logits_BLC: jax.Array, spec: HyperConnectionsSpec) -> jax.Array:
    """Runs the Sinkhorn-Knopp algorithm. The matrix's axes come first, so that the tokens lie along the vectors."""

    def normalized(matrix: jax.Array, axis: int) -> jax.Array:
        return matrix / (jnp.expand_dims(total(jnp.unstack(matrix, axis=axis)), axis) + spec.epsilon)

    logits = jnp.moveaxis(logits_BLC, 2, 0).reshape(spec.streams, spec.streams, *logits_BLC.shape[:2])
    first = normalized(jax.nn.softmax(logits, axis=1) + spec.epsilon, 0)
    return jax.lax.fori_loop(1, spec.iterations, lambda _, matrix: normalized(normalized(matrix, 1), 0), first)


class HyperConnection(StreamsConnection):
    """Connects one half of a layer to the streams."""

    spec: HyperConnectionsSpec

    def __init__(self, context: Context, spec: HyperConnectionsSpec, width: int) -> None:
        super().__init__(context, spec, width)
        self.logits = Logits(context, spec.streams * width, (spec.streams, spec.streams, spec.streams**2))

    def read(self, stream: jax.Array) -> tuple[jax.Array, Pending]:
        gates, gains, mixing = self.logits(stream)
        mixed = _weighted_sums(stream, _doubly_stochastic(mixing, self.spec))
        return _through_gates(stream, gates, self.spec.epsilon), Pending(mixed, 2 * jax.nn.sigmoid(gains))


class HyperConnections(Streams):
    """The path, which ends by reading the streams through one more set of gates."""

    spec: HyperConnectionsSpec
    connection = HyperConnection

    def __init__(self, context: Context, spec: HyperConnectionsSpec, width: int) -> None:
        super().__init__(context, spec, width)
        self.logits = Logits(context, spec.streams * width, (spec.streams,))

    def leave(self, stream: jax.Array) -> jax.Array:
        return _through_gates(stream, self.logits(stream)[0], self.spec.epsilon)

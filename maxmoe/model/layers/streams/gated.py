"""Qwen4's residual streams, which a half reads through a gate for each element and writes with a gain for each."""

import jax
import jax.numpy as jnp
from flax import nnx

from maxmoe.config.specs.layer import GatedStreamsSpec
from maxmoe.kernels.ops.precise_product import precise_product
from maxmoe.kernels.passes.xla import recomputed
from maxmoe.model.layers.basic import norm_each_stream, project
from maxmoe.model.layers.context import Context
from maxmoe.model.layers.residual import Pending
from maxmoe.model.layers.streams.base import Streams, StreamsConnection, precise_streams, total
from maxmoe.model.layers.weights import WeightInfo, declare, norm_scale


def _matrix(inputs: int, outputs: int, axes: tuple[str | None, str | None], is_precise: bool = False) -> nnx.Param:
    info = WeightInfo(axes, 0, inputs**-0.5, is_precise, is_matrix=True, resists_adapters=True)
    return declare((inputs, outputs), info)


class Reader(nnx.Module):
    """Norms each stream, and takes their mean through a gate of low rank."""

    def __init__(self, context: Context, spec: GatedStreamsSpec, width: int) -> None:
        self.context = context
        self.streams = spec.streams
        self.norm = norm_scale(spec.streams * width, spec.is_zero_centered)
        self.down = _matrix(spec.streams * width, spec.rank, ("embed", None))
        self.up = _matrix(spec.rank, spec.streams * width, (None, "embed"))

    def __call__(self, stream: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Gives the mean, and the normed streams."""
        count = self.streams

        @recomputed
        def gated_mean(normed: jax.Array, logits: jax.Array) -> jax.Array:
            pairs = zip(precise_streams(normed, count), precise_streams(logits, count), strict=True)
            return (total(x * jax.nn.sigmoid(logit) for x, logit in pairs) / count).astype(normed.dtype)

        normed = norm_each_stream(self.context, stream, self.norm, count)
        narrow = jax.nn.silu(project(self.context, normed, self.down).astype(jnp.float32) / count)
        return gated_mean(normed, project(self.context, narrow.astype(stream.dtype), self.up)), normed


class GatedConnection(StreamsConnection):
    """Connects one half of a layer to the streams."""

    def __init__(self, context: Context, spec: GatedStreamsSpec, width: int) -> None:
        super().__init__(context, spec, width)
        self.reader = Reader(context, spec, width)
        self.gains = _matrix(spec.streams * width, spec.streams, ("embed_router", None), is_precise=True)

    def read(self, stream: jax.Array) -> tuple[jax.Array, Pending]:
        x_BLD, normed = self.reader(stream)
        return x_BLD, Pending(stream, 2 * jax.nn.sigmoid(precise_product(normed, self.gains[...]) / self.spec.streams))


class GatedStreams(Streams):
    """The path, which ends with one more reader."""

    connection = GatedConnection

    def __init__(self, context: Context, spec: GatedStreamsSpec, width: int) -> None:
        super().__init__(context, spec, width)
        self.reader = Reader(context, spec, width)

    def leave(self, stream: jax.Array) -> jax.Array:
        return self.reader(stream)[0]

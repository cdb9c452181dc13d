"""Gemma 4's residual path, in which each layer ends by multiplying the whole stream by a learned number."""

import jax
import jax.numpy as jnp

from maxmoe.config.specs.layer import ResidualSpec
from maxmoe.model.layers.context import Context
from maxmoe.model.layers.residual import Connection, Pending, ResidualPath
from maxmoe.model.layers.weights import WeightInfo, declare


class ScalingConnection(Connection):
    """Adds a half's output to the stream, and multiplies both by its scale."""

    def __init__(self, context: Context, spec: ResidualSpec, width: int) -> None:
        super().__init__(context, spec, width)
        self.scale = declare((1,), WeightInfo((None,), mean=1, std=0, is_precise=True))

    def read(self, stream: jax.Array) -> tuple[jax.Array, Pending]:
        scale_BL1 = jnp.broadcast_to(self.scale[...], (*stream.shape[:2], 1))
        return stream, Pending((stream * scale_BL1).astype(stream.dtype), scale_BL1)

    def write(self, pending: Pending, output_BLD: jax.Array) -> jax.Array:
        return super().write(pending, (output_BLD * pending.gains).astype(output_BLD.dtype))


class ScaledByLayer(ResidualPath):
    """The plain sum, with a scale after each layer."""

    last_connection = ScalingConnection

"""Mamba-2 (arXiv:2405.21060), as in Nemotron-H and Granite 4."""

import jax
import jax.numpy as jnp

from maxmoe.config.specs.recurrent import MambaSpec
from maxmoe.kernels.passes.xla import recomputed
from maxmoe.model.layers.basic import project
from maxmoe.model.layers.context import Context
from maxmoe.model.layers.mixers.mixer import Footprint
from maxmoe.model.layers.mixers.recurrent import Gates, Recurrent, for_heads, precise_projection
from maxmoe.model.layers.weights import matrix, norm_scale, without_adapter
from maxmoe.parallel.collectives import gather, own_part
from maxmoe.parallel.layout import Layout


class Mamba2(Recurrent):
    """A state that decays over each token's time step, and takes in its value for as long.

    The result is gated by a SiLU, and then normed over all heads that share their keys.
    """

    def __init__(self, context: Context, spec: MambaSpec) -> None:
        super().__init__(context, spec)
        channels = spec.value_heads * spec.value_size
        self.time_step = for_heads(spec.width, spec.value_heads, std=spec.width**-0.5)
        self.skip = for_heads(spec.value_heads, mean=1, std=0)  # The paper's D.
        self.gate = matrix(spec.width, channels, ("embed_attn", "kv_heads"))
        self.out_norm = norm_scale(channels, axis="kv_heads")  # It is never centred on zero.
        # PEFT refuses an adapter on this matrix in some families, since Mamba's fused kernels would pass it over.
        self.out = without_adapter(self.out)

    def gates(self, x_BLD: jax.Array) -> Gates:
        steps, log_decay = self.time_steps(precise_projection(x_BLD, self.time_step[...]))
        return log_decay, steps

    def with_skip(self, read_BLHGV: jax.Array, value_BLHGV: jax.Array) -> jax.Array:
        return _plus_weighted(read_BLHGV, value_BLHGV, self.skip[...].reshape(*value_BLHGV.shape[2:4], 1))

    def gated(self, read_BLNV: jax.Array, x_BLD: jax.Array) -> jax.Array:
        axes = self.context.layout.tensor_axes

        @recomputed
        def gated_and_normed(read_BLNV: jax.Array, gate_BLC: jax.Array, scale_C: jax.Array) -> jax.Array:
            gated = read_BLNV * jax.nn.silu(gate_BLC.astype(jnp.float32)).reshape(read_BLNV.shape)
            squares_BLN = gather(jnp.mean(gated**2, axis=3), ((), (), axes))  # Peers may hold other heads of a group.
            by_group = squares_BLN.reshape(*squares_BLN.shape[:2], self.spec.key_heads, -1)
            means_BLN = jnp.broadcast_to(by_group.mean(axis=3, keepdims=True), by_group.shape).reshape(
                squares_BLN.shape
            )
            normed = gated * jax.lax.rsqrt(own_part(means_BLN, 2, axes) + self.context.norm_epsilon)[..., None]
            return (normed.reshape(gate_BLC.shape) * scale_C).astype(gate_BLC.dtype)

        return gated_and_normed(read_BLNV, project(self.context, x_BLD, self.gate), self.out_norm[...])

    def footprint(self, layout: Layout, length: int, item_bytes: int) -> Footprint:
        """What each head has read waits in float32, before its gate and after."""
        channels = self.spec.value_heads * self.spec.value_size // layout.size(layout.tensor_axes)
        return super().footprint(layout, length, item_bytes)._replace(waiting=2 * 4 * channels)


@recomputed
def _plus_weighted(read: jax.Array, value: jax.Array, weight: jax.Array) -> jax.Array:
    return read + weight * value

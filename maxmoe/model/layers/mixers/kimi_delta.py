"""Kimi's delta attention (KDA, arXiv:2510.26692)."""

import dataclasses

import jax
import jax.numpy as jnp

from maxmoe.config.specs.recurrent import KimiDeltaSpec
from maxmoe.kernels.passes.xla import recomputed
from maxmoe.model.layers.basic import project, rms_norm
from maxmoe.model.layers.context import Context
from maxmoe.model.layers.mixers.recurrent import Gates, Recurrent, for_heads, precise_projection
from maxmoe.model.layers.weights import matrix, norm_scale


class KimiDeltaAttention(Recurrent):
    """The delta rule with a decay for each element of a key. Each head's result is normed, and gated by a sigmoid.

    The decays and that gate each expand from a projection that is as narrow as one head.
    """

    def __init__(self, context: Context, spec: KimiDeltaSpec) -> None:
        super().__init__(context, spec)
        channels = spec.value_heads * spec.value_size
        self.strength = for_heads(spec.width, spec.value_heads, std=spec.width**-0.5)
        self.time_step_down = matrix(spec.width, spec.key_size, ("embed_attn", None))
        self.time_step = matrix(spec.key_size, channels, (None, "kv_heads"))
        self.gate_down = matrix(spec.width, spec.value_size, ("embed_attn", None))
        self.gate = matrix(spec.value_size, channels, (None, "kv_heads"))
        self.out_norm = norm_scale(spec.value_size)  # It is never centred on zero.

    def gates(self, x_BLD: jax.Array) -> Gates:
        unquantized = dataclasses.replace(self.context, recipe=None)  # A decay's error would compound along the row.
        time_step = project(unquantized, project(unquantized, x_BLD, self.time_step_down), self.time_step)
        return self.time_steps(time_step)[1], jax.nn.sigmoid(precise_projection(x_BLD, self.strength[...]))

    def gated(self, read_BLNV: jax.Array, x_BLD: jax.Array) -> jax.Array:
        gate = project(self.context, project(self.context, x_BLD, self.gate_down), self.gate)
        return _times_sigmoid(rms_norm(self.context, read_BLNV, self.out_norm).reshape(gate.shape), gate)


@recomputed
def _times_sigmoid(x: jax.Array, gate: jax.Array) -> jax.Array:
    return (x * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(x.dtype)

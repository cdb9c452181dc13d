"""Gated DeltaNet (arXiv:2412.06464), as in Qwen3-Next."""

import jax
import jax.numpy as jnp

from maxmoe.config.specs.recurrent import DeltaNetSpec
from maxmoe.kernels.passes.xla import recomputed
from maxmoe.model.layers.basic import project, rms_norm
from maxmoe.model.layers.context import Context
from maxmoe.model.layers.mixers.recurrent import Gates, Recurrent, for_heads, precise_projection
from maxmoe.model.layers.weights import matrix, norm_scale


class GatedDeltaNet(Recurrent):
    """The delta rule with one decay for each head. Each head's result is normed, and then gated."""

    spec: DeltaNetSpec

    def __init__(self, context: Context, spec: DeltaNetSpec) -> None:
        super().__init__(context, spec)
        self.strength = for_heads(spec.width, spec.value_heads, std=spec.width**-0.5)
        self.time_step = for_heads(spec.width, spec.value_heads, std=spec.width**-0.5)
        self.gate = matrix(spec.width, spec.value_heads * spec.value_size, ("embed_attn", "kv_heads"))
        self.out_norm = norm_scale(spec.value_size)  # It is never centred on zero.

    def gates(self, x_BLD: jax.Array) -> Gates:
        kernel = jnp.concatenate([self.strength[...], self.time_step[...]], axis=1)
        strength, time_step = jnp.split(precise_projection(x_BLD, kernel), 2, axis=-1)
        return self.time_steps(time_step)[1], jax.nn.sigmoid(strength)

    def gated(self, read_BLNV: jax.Array, x_BLD: jax.Array) -> jax.Array:
        gate = project(self.context, x_BLD, self.gate)
        activation = getattr(jax.nn, self.spec.gate_activation)

        @recomputed
        def gated(x: jax.Array, gate: jax.Array) -> jax.Array:
            return (x * activation(gate.astype(jnp.float32))).astype(x.dtype)

        return gated(rms_norm(self.context, read_BLNV, self.out_norm).reshape(gate.shape), gate)

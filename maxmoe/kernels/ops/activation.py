"""The gated activation of every MLP."""

import jax
import jax.numpy as jnp

from maxmoe.config.sections.architecture import MlpConfig


def swiglu(config: MlpConfig, gate: jax.Array, up: jax.Array) -> jax.Array:
    """Computes SwiGLU in float32. gpt-oss's clamped form is the same formula with other constants."""
    gate, up = gate.astype(jnp.float32), up.astype(jnp.float32)
    if (limit := config.mlp_activations_limit) > 0:
        gate = jnp.minimum(gate, limit)
        up = jnp.clip(up, -limit, limit)
    return gate * jax.nn.sigmoid(config.swiglu_alpha * gate) * (up + config.swiglu_up_offset)

"""The activation function of every MLP."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from maxmoe.config.sections.architecture import MlpConfig

# GELU's usual approximation by tanh is x sigmoid(alpha x + cubic x^3), with these constants.
_GELU_ALPHA = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_ALPHA


class Gating(NamedTuple):
    """The constants of gate x sigmoid(alpha gate + cubic gate^3) x (up + offset), which is every gated activation."""

    limit: float  # The gate is clamped to it from above, and up from both sides, unless it is -1.
    alpha: float
    offset: float
    cubic: float

    @classmethod
    def of(cls, config: MlpConfig) -> "Gating":
        if config.mlp_activations[0] == "gelu":
            return cls(-1, _GELU_ALPHA, 0, _GELU_CUBIC)
        return cls(config.mlp_activations_limit, config.swiglu_alpha, config.swiglu_up_offset, 0)


def activated(config: MlpConfig, *inputs: jax.Array) -> jax.Array:
    """Computes the activation in float32, from the projections that `config.projections` names."""
    if not config.is_gated:
        return jnp.square(jax.nn.relu(inputs[0].astype(jnp.float32)))
    gate, up = (x.astype(jnp.float32) for x in inputs)
    limit, alpha, offset, cubic = Gating.of(config)
    if limit > 0:
        gate = jnp.minimum(gate, limit)
        up = jnp.clip(up, -limit, limit)
    slope = alpha + cubic * gate * gate if cubic else alpha
    return gate * jax.nn.sigmoid(slope * gate) * (up + offset)


def slopes(config: MlpConfig, *inputs: jax.Array) -> list[jax.Array]:
    """Gives the activation's derivative by each of its float32 inputs, for kernels in which JAX cannot derive it."""
    if not config.is_gated:
        return [2 * jnp.maximum(inputs[0], 0)]
    gate, up = inputs
    limit, alpha, offset, cubic = Gating.of(config)
    if limit > 0:
        gate = jnp.minimum(gate, limit)
        up = jnp.clip(up, -limit, limit)
    sigmoid = jax.nn.sigmoid((alpha + cubic * gate * gate if cubic else alpha) * gate)
    steepness = alpha + 3 * cubic * gate * gate if cubic else alpha
    by_gate = sigmoid * (1 + gate * steepness * (1 - sigmoid)) * (up + offset)
    by_up = gate * sigmoid
    if limit > 0:
        return [jnp.where(gate == inputs[0], by_gate, 0), jnp.where(up == inputs[1], by_up, 0)]
    return [by_gate, by_up]


def soft_capped(logits: jax.Array, cap: float) -> jax.Array:
    """Bounds logits smoothly by a tanh. A cap of 0 leaves them alone."""
    return cap * jnp.tanh(logits / cap) if cap else logits

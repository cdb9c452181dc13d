"""The gated MLP of dense layers and shared experts."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from maxmoe.layers.basic import project, recomputed
from maxmoe.layers.context import Context
from maxmoe.layers.weights import matrix


@recomputed
def swiglu(gate: jax.Array, up: jax.Array, weight: jax.Array | float = 1.0) -> jax.Array:
    return (jax.nn.silu(gate.astype(jnp.float32)) * up * weight).astype(gate.dtype)


class Mlp(nnx.Module):
    def __init__(self, context: Context, width: int, hidden: int) -> None:
        self.context = context
        self.gate = matrix(width, hidden, ("embed", "mlp"))
        self.up = matrix(width, hidden, ("embed", "mlp"))
        self.down = matrix(hidden, width, ("mlp", "embed"))

    def __call__(self, x: jax.Array) -> jax.Array:
        gate = checkpoint_name(project(self.context, x, self.gate), "mlpwi_0")
        up = checkpoint_name(project(self.context, x, self.up), "mlpwi_1")
        return project(self.context, swiglu(gate, up), self.down)

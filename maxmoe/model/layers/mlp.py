"""The gated MLP of dense layers and shared experts."""

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from maxmoe.config.specs.layer import MlpSpec
from maxmoe.model.layers.basic import project
from maxmoe.model.layers.context import Context
from maxmoe.model.layers.weights import bias, matrix


class Mlp(nnx.Module):
    """A SwiGLU MLP. Under tensor parallelism it holds a share of the hidden units, and returns a partial sum."""

    def __init__(self, context: Context, spec: MlpSpec, width: int) -> None:
        self.context = context
        self.settings = spec.settings
        self.gate = matrix(width, spec.size, ("embed", "mlp"))
        self.up = matrix(width, spec.size, ("embed", "mlp"))
        self.down = matrix(spec.size, width, ("mlp", "embed"))
        self.gate_bias = bias((spec.size,), ("mlp",), spec.settings.mlp_bias)
        self.up_bias = bias((spec.size,), ("mlp",), spec.settings.mlp_bias)
        self.down_bias = bias((width,), ("summed",), spec.settings.mlp_bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        gate = checkpoint_name(project(self.context, x, self.gate, self.gate_bias), "mlpwi_0")
        up = checkpoint_name(project(self.context, x, self.up, self.up_bias), "mlpwi_1")
        return project(self.context, self.context.passes.activate(self.settings, gate, up), self.down, self.down_bias)

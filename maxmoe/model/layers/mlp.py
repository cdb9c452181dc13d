"""The MLP of dense layers and shared experts."""

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from maxmoe.config.specs.layer import MlpSpec
from maxmoe.model.layers.basic import project
from maxmoe.model.layers.context import Context
from maxmoe.model.layers.weights import bias, matrix

REMAT_NAMES = {"gate": "mlpwi_0", "up": "mlpwi_1"}  # Remat policies know the projections' results by these.


class Mlp(nnx.Module):
    """An MLP, with a gate or without. Under tensor parallelism it has some hidden units, and gives a partial sum."""

    def __init__(self, context: Context, spec: MlpSpec, width: int) -> None:
        self.context = context
        self.settings = spec.settings
        self.gate = matrix(width, spec.size, ("embed", "mlp")) if spec.settings.is_gated else None
        self.up = matrix(width, spec.size, ("embed", "mlp"))
        self.down = matrix(spec.size, width, ("mlp", "embed"))
        self.gate_bias = bias((spec.size,), ("mlp",), spec.settings.mlp_bias and spec.settings.is_gated)
        self.up_bias = bias((spec.size,), ("mlp",), spec.settings.mlp_bias)
        self.down_bias = bias((width,), ("summed",), spec.settings.mlp_bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        def projected(name: str) -> jax.Array:
            product = project(self.context, x, getattr(self, name), getattr(self, f"{name}_bias"))
            return checkpoint_name(product, REMAT_NAMES[name])

        hidden = self.context.passes.activate(self.settings, list(map(projected, self.settings.projections)))
        return project(self.context, hidden, self.down, self.down_bias)

"""The routed experts: three grouped matmuls around the activation."""

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from maxmoe.kernels.gmm.api import Matmul, multiply
from maxmoe.kernels.gmm.backend import Backend
from maxmoe.layers.context import Context
from maxmoe.layers.mlp import swiglu
from maxmoe.layers.moe.exchange import ExpertRows
from maxmoe.layers.weights import WeightInfo, declare, gather_split


def _expert_matrices(count: int, inputs: int, outputs: int, axes: tuple[str, str]) -> nnx.Param:
    return declare((count, inputs, outputs), WeightInfo(("exp", *axes), 0, inputs**-0.5, is_expert=True))


class Experts(nnx.Module):
    def __init__(self, context: Context, count: int, width: int, hidden: int) -> None:
        self.context = context
        self.gate = _expert_matrices(count, width, hidden, ("embed_moe", "mlp_moe"))
        self.up = _expert_matrices(count, width, hidden, ("embed_moe", "mlp_moe"))
        self.down = _expert_matrices(count, hidden, width, ("mlp_moe", "embed_moe"))

    def __call__(self, work: ExpertRows) -> jax.Array:
        def product(backend: Backend, rows: jax.Array, weight: nnx.Param) -> jax.Array:
            axis_by_axis = self.context.layout.config.moe_fsdp_use_two_stage_all_gather
            matmul = Matmul(backend, self.context.recipe, gather_split(weight), axis_by_axis)
            return multiply(matmul, rows, weight[...], work.sizes_G)

        wi, wo = self.context.backends.wi, self.context.backends.wo
        gate = checkpoint_name(product(wi, work.rows_MD, self.gate), "moe_mlpwi_0")
        up = checkpoint_name(product(wi, work.rows_MD, self.up), "moe_mlpwi_1")
        # Weighting before the down projection makes all that follows linear, so no backward pass needs its result.
        return product(wo, swiglu(gate, up, work.weights_M[:, None]), self.down)

"""Both passes of a layer's experts, with the gather of rows and the activation folded into the products.

No array of gathered tokens is ever written. The backward pass makes the activation again, beside its gradient.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name

from maxmoe.config.sections.architecture import MlpConfig
from maxmoe.kernels.gmm.backend import Product
from maxmoe.kernels.gmm.fusion import FusedOperands, Fusing
from maxmoe.kernels.ops.activation import activated, slopes
from maxmoe.kernels.ops.routing import Permutation, unroute_if_ordered
from maxmoe.kernels.passes.xla import Passes


@dataclass(frozen=True)
class _Activation:
    """The epilogue of gate and up. It gives the weighted activation, and then its inputs if those are kept."""

    mlp: MlpConfig
    dtype: Any
    keeps_inputs: bool
    sums_rows = False

    @property
    def results(self) -> int:
        return 1 + self.keeps_inputs * len(self.mlp.projections)

    def __call__(self, sums: list[jax.Array], tiles: list[jax.Array], weights: jax.Array) -> list[jax.Array]:
        inputs = [x.astype(self.dtype) for x in sums]  # The backward pass will see them rounded.
        return [activated(self.mlp, *inputs) * weights, *sums][: self.results]


@dataclass(frozen=True)
class _ActivationGradient:
    """The epilogue of down's dlhs. It gives the weighted activation, and the gradients of its inputs and weights."""

    mlp: MlpConfig
    sums_rows = True

    @property
    def results(self) -> int:
        return 1 + len(self.mlp.projections)

    def __call__(self, sums: list[jax.Array], tiles: list[jax.Array], weights: jax.Array) -> list[jax.Array]:
        (dhidden,) = sums
        hidden = activated(self.mlp, *tiles)
        return [hidden * weights, *(dhidden * weights * x for x in slopes(self.mlp, *tiles)), dhidden * hidden]


class Work(NamedTuple):
    """The arrays of the experts' forward pass. All but `weights_M` and the indices have one type."""

    inputs: jax.Array  # The rows, sorted by expert. If there is an `order`, the tokens that it sorts into rows.
    weights_M: jax.Array
    projections: list[jax.Array]  # Gate and up, or up alone.
    down: jax.Array
    sizes_G: jax.Array
    order: Permutation | None = None

    @property
    def token_of_row(self) -> jax.Array | None:
        return self.order.token_of_row if self.order else None

    def for_inputs(self, rows: jax.Array) -> jax.Array:
        """Sums each token's rows, if the inputs are tokens."""
        return unroute_if_ordered(Passes(), rows, self.order)


@dataclass(frozen=True)
class FusedMlp:
    """The experts' function. It gives a weighted result for each row of the inputs, be those rows or tokens."""

    backend: Fusing
    mlp: MlpConfig
    # The projections' names, if a remat policy keeps any of them. Otherwise only the recomputation writes them out.
    remat_names: tuple[str, ...] = ()

    def __call__(self, work: Work) -> jax.Array:
        experts = jax.custom_vjp(lambda work: self._forward(work, keeps_inputs=False)[0])
        # `optimize_remat` leaves the residuals out of a first pass, but would hide their names from the policy.
        experts.defvjp(self._forward, self._backward, optimize_remat=not self.remat_names)
        return experts(work)

    def _forward(self, work: Work, keeps_inputs: bool = True) -> tuple[jax.Array, tuple[Work, list[jax.Array]]]:
        multiply = self.backend.multiply_fused
        operands = FusedOperands([work.inputs], work.projections, (work.token_of_row, None), weights_M=work.weights_M)
        epilogue = _Activation(self.mlp, work.inputs.dtype, keeps_inputs)
        hidden, *projected = multiply(Product.FWD, operands, work.sizes_G, epilogue)
        if self.remat_names:
            projected = list(map(checkpoint_name, projected, self.remat_names))
        (results,) = multiply(Product.FWD, FusedOperands([hidden], [work.down]), work.sizes_G)
        return work.for_inputs(results), (work, projected)

    def _backward(self, residuals: tuple[Work, list[jax.Array]], dout: jax.Array) -> tuple[Work]:
        work, projected = residuals
        tokens = work.token_of_row

        def multiply(product: Product, *operands: Any) -> jax.Array:
            return self.backend.multiply_fused(product, FusedOperands(*operands), work.sizes_G)[0]

        operands = FusedOperands([dout], [work.down], (tokens, None), projected, work.weights_M)
        epilogue = _ActivationGradient(self.mlp)
        hidden, *dprojected, dweights = self.backend.multiply_fused(Product.DLHS, operands, work.sizes_G, epilogue)
        gradients = Work(
            inputs=work.for_inputs(multiply(Product.DLHS, dprojected, work.projections)),
            weights_M=dweights.astype(work.weights_M.dtype),
            projections=[multiply(Product.DRHS, [work.inputs], [x], (tokens, None)) for x in dprojected],
            down=multiply(Product.DRHS, [hidden], [dout], (None, tokens)),
            sizes_G=None,  # type: ignore[arg-type]
        )
        return (gradients,)

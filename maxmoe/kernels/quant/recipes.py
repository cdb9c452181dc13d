"""How each recipe quantizes the operands of a product's three passes. docs/kernels.md explains them.

An 8-bit product can only apply a scale that is constant along the axis that it contracts, or along a block of it.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from maxmoe.config.parsing.fields import fixed_range
from maxmoe.config.sections.step import NumericsConfig
from maxmoe.kernels.quant.scaled import BLOCK, WHOLE, Quantizer, Scaled
from maxmoe.parallel.collectives import Split

Operands = tuple[Scaled, Scaled]


@dataclass(frozen=True)
class Recipe:
    """A way to quantize a grouped matmul. Each method gives the two 8-bit operands of the product of its name."""

    weights: Quantizer
    activations: Quantizer
    gradients: Quantizer

    def forward(self, lhs_MK: jax.Array, rhs_GKN: jax.Array, rhs_split: Split, axis_by_axis: bool) -> Operands:
        raise NotImplementedError

    def dlhs(self, dout_MN: jax.Array, rhs_GKN: Scaled) -> Operands:
        raise NotImplementedError

    def drhs(self, lhs_MK: Scaled, dout_MN: jax.Array) -> Operands:
        raise NotImplementedError


class AxisRecipe(Recipe):
    """The recipe of `fp8_full`, `fp8` and `int8`. A scale for each row of activations and each column of weights.

    The backward passes contract along those very axes. They move that scale into the gradient before they quantize it,
    and so reuse the forward pass's 8-bit values as they are.
    """

    def forward(self, lhs_MK: jax.Array, rhs_GKN: jax.Array, rhs_split: Split, axis_by_axis: bool) -> Operands:
        return self.activations(lhs_MK, (1, WHOLE)), self.weights(rhs_GKN, (WHOLE, WHOLE, 1), rhs_split, axis_by_axis)

    def dlhs(self, dout_MN: jax.Array, rhs_GKN: Scaled) -> Operands:
        rhs, relative = _with_one_scale(rhs_GKN)
        return self.gradients(dout_MN * relative[0], (1, WHOLE)), rhs

    def drhs(self, lhs_MK: Scaled, dout_MN: jax.Array) -> Operands:
        lhs, relative = _with_one_scale(lhs_MK)
        return lhs, self.gradients(dout_MN * relative, (WHOLE, 1))


def _with_one_scale(operand: Scaled) -> tuple[Scaled, jax.Array]:
    """Gives the operand under its largest scale, and each scale's ratio to that, which cannot overflow a gradient."""
    scale = operand.spread_scale()
    largest = jnp.max(scale, keepdims=True)
    return Scaled(operand.values, largest), scale / largest


class BlockRecipe(Recipe):
    """The recipe of section 3.3 of the DeepSeek-V3 report.

    Activations have a scale for each 1 x 128 tile along the contracted axis, and weights for each 128 x 128 block.
    """

    def forward(self, lhs_MK: jax.Array, rhs_GKN: jax.Array, rhs_split: Split, axis_by_axis: bool) -> Operands:
        return self.activations(lhs_MK, (1, BLOCK)), self.weights(rhs_GKN, (1, BLOCK, BLOCK), rhs_split, axis_by_axis)

    def dlhs(self, dout_MN: jax.Array, rhs_GKN: Scaled) -> Operands:
        return self.gradients(dout_MN, (1, BLOCK)), rhs_GKN

    def drhs(self, lhs_MK: Scaled, dout_MN: jax.Array) -> Operands:
        return self.activations(lhs_MK.dequantized(), (BLOCK, 1)), self.gradients(dout_MN, (BLOCK, 1))


# The recipe, the type of weights and activations, and the type of gradients.
_RECIPES = {
    "fp8_full": (AxisRecipe, "float8_e4m3fn", "float8_e5m2"),
    "fp8": (AxisRecipe, "float8_e4m3fn", "float8_e4m3fn"),
    "fp8_block": (BlockRecipe, "float8_e4m3fn", "float8_e4m3fn"),
    "int8": (AxisRecipe, "int8", "int8"),
}


def choose_recipe(config: NumericsConfig) -> Recipe | None:
    """Gives the recipe that `quantization` names, if any."""
    if not config.quantization:
        return None
    recipe, forward_type, gradient_type = _RECIPES[config.quantization]
    return recipe(
        Quantizer(forward_type, fixed_range(config.weight_quantization_calibration_method)),
        Quantizer(forward_type, fixed_range(config.act_quantization_calibration_method)),
        Quantizer(gradient_type, fixed_range(config.bwd_quantization_calibration_method)),
    )

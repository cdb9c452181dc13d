"""The passes as C++ kernels. The kernels themselves are kernels/native/passes.cc."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from maxmoe.config.sections.architecture import MlpConfig
from maxmoe.config.sections.step import OptimizerConfig
from maxmoe.kernels.native.library import Library
from maxmoe.kernels.ops.activation import Gating
from maxmoe.kernels.passes.xla import Passes

Arrays = tuple[jax.Array, ...]

# A kernel's tasks each give a partial sum, which XLA adds up. This many values make a task.
_VALUES_IN_A_PART = 1 << 16


@dataclass(frozen=True)
class CpuPasses(Passes):
    """The passes in C++, with AdamW's update as one more."""

    library: Library

    def rms_norm(self, x: jax.Array, scale: jax.Array, epsilon: float) -> jax.Array:
        scale_D = jnp.broadcast_to(scale, x.shape[-1:]).astype(jnp.float32)
        return _with_gradient(self.library, "norm", (epsilon,), _as_rows(x), scale_D).reshape(x.shape)

    def activate(self, config: MlpConfig, inputs: Sequence[jax.Array], weight: jax.Array | float = 1.0) -> jax.Array:
        shape = inputs[0].shape
        name, settings = ("activation", Gating.of(config)) if config.is_gated else ("squared_relu", ())
        weights_M = jnp.broadcast_to(weight, (*shape[:-1], 1)).astype(jnp.float32).ravel()
        return _with_gradient(self.library, name, settings, *map(_as_rows, inputs), weights_M).reshape(shape)

    def take_rows(self, rows: jax.Array, indices: jax.Array) -> jax.Array:
        return self.sum_rows(rows, indices[:, None], are_in_bounds=True)

    def sum_rows(self, rows_MD: jax.Array, indices_TK: jax.Array, are_in_bounds: bool) -> jax.Array:
        result = jax.ShapeDtypeStruct((len(indices_TK), rows_MD.shape[1]), rows_MD.dtype)
        return self.library.run("sum_rows", result, rows_MD, indices_TK.astype(jnp.int32))

    def softmax_gradient(
        self, logits_TV: jax.Array, targets_T: jax.Array, weights_T: jax.Array, z_loss: float, dtype: DTypeLike
    ) -> tuple[jax.Array, jax.Array]:
        results = (jax.ShapeDtypeStruct(targets_T.shape, jnp.float32), jax.ShapeDtypeStruct(logits_TV.shape, dtype))
        operands = (logits_TV, targets_T.astype(jnp.int32), weights_T.astype(jnp.float32))
        return self.library.run("softmax_gradient", results, *operands, settings=[z_loss])

    def sum_squares(self, array: jax.Array) -> jax.Array:
        """Gives parts of the sum."""
        return self.library.run("sum_squares", _parts_of_sum(array), array)

    def adamw(self, config: OptimizerConfig, decays: bool, arrays: Sequence[jax.Array], of_step: jax.Array) -> Arrays:
        """Takes one step of AdamW, in place.

        `arrays` is a float32 parameter, its two moments and its gradient. It gives the first three anew, and then parts
        of the new parameter's sum of squares.

        `of_step` holds the gradient's factor, the learning rate, and what each moment is divided by to lose its bias.
        """
        b1 = config.adam_b1
        b2 = config.adam_b2
        settings = [b1, 1 - b1, b2, 1 - b2, config.adam_eps, config.adam_eps_root, config.adam_weight_decay * decays]
        results = [*map(_like, arrays[:3]), _parts_of_sum(arrays[0])]
        return tuple(self.library.run("adamw", results, *arrays, of_step, settings=settings, in_place=3))


def _as_rows(array: jax.Array) -> jax.Array:
    return array.reshape(-1, array.shape[-1])


def _like(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _parts_of_sum(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((-(-array.size // _VALUES_IN_A_PART),), jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _with_gradient(library: Library, name: str, settings: tuple[float, ...], *operands: jax.Array) -> jax.Array:
    """Runs a pass whose result is like its first operand, and whose backward kernel needs only the operands."""
    return library.run(f"{name}_forward", _like(operands[0]), *operands, settings=settings)


def _forward(
    library: Library, name: str, settings: tuple[float, ...], *operands: jax.Array
) -> tuple[jax.Array, Arrays]:
    return _with_gradient(library, name, settings, *operands), operands


def _backward(library: Library, name: str, settings: tuple[float, ...], operands: Arrays, dout: jax.Array) -> Arrays:
    if name != "norm":
        return library.run(f"{name}_backward", tuple(map(_like, operands)), *operands, dout, settings=settings)
    x, scale = operands
    parts = jax.ShapeDtypeStruct((min(len(x), _parts_of_sum(x).size), len(scale)), jnp.float32)
    dx, dscale = library.run("norm_backward", (_like(x), parts), x, scale, dout, settings=settings)
    return dx, dscale.sum(axis=0)


_with_gradient.defvjp(_forward, _backward)

"""Blocked attention as a C++ kernel. The kernel itself is kernels/native/attention.h."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from maxmoe.kernels.attention.kernel import CONTEXT
from maxmoe.kernels.attention.visibility import Visibility
from maxmoe.kernels.native.library import Library

Arrays = tuple[jax.Array, ...]


@dataclass(frozen=True)
class CpuAttention:
    library: Library
    soft_cap: float

    def describe(self) -> str:
        return "flash (C++)"

    def __call__(
        self,
        query_BLHK: jax.Array,
        key_BSGK: jax.Array,
        value_BSGV: jax.Array,
        visibility: Visibility,
        sinks_H: jax.Array | None = None,
    ) -> jax.Array:
        return _attend(self, query_BLHK, key_BSGK, value_BSGV, visibility.ranges(), sinks_H)

    def call(self, handler: str, shapes: list[tuple[int, ...]], *operands: jax.Array) -> Arrays:
        results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        return self.library.call(handler, results, *operands, soft_cap=np.float32(self.soft_cap))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(kernel: CpuAttention, *operands: Any) -> jax.Array:
    return _forward(kernel, *operands)[0]


def _forward(kernel: CpuAttention, *operands: Any) -> tuple[jax.Array, tuple[Any, ...]]:
    query, key, value, ranges, sinks = operands
    shapes = [(*query.shape[:3], value.shape[3]), (*query.shape[:3], 1)]
    out, log_sums = kernel.call("attention_forward", shapes, query, key, value, ranges)
    if sinks is not None:  # It only enlarges each softmax's sum, which is all that the backward kernel needs to know.
        out, log_sums = out * jax.nn.sigmoid(log_sums - sinks[:, None]), jnp.logaddexp(log_sums, sinks[:, None])
    out, log_sums = checkpoint_name(out.astype(query.dtype), CONTEXT), checkpoint_name(log_sums, CONTEXT)
    return out, (*operands, out, log_sums)


def _backward(kernel: CpuAttention, residuals: tuple[Any, ...], dout: jax.Array) -> tuple[jax.Array | None, ...]:
    *heads, ranges, sinks, out, log_sums = residuals
    offsets = jnp.sum(out.astype(jnp.float32) * dout, axis=-1, keepdims=True)
    gradients = kernel.call("attention_backward", [x.shape for x in heads], *heads, ranges, dout, log_sums, offsets)
    dsinks = None if sinks is None else -jnp.sum(jnp.exp(sinks[:, None] - log_sums) * offsets, axis=(0, 1, 3))
    return *(gradient.astype(dout.dtype) for gradient in gradients), None, dsinks


_attend.defvjp(_forward, _backward)

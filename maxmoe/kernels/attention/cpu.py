"""Blocked attention as a C++ kernel. The kernel itself is kernels/native/attention.h."""

import functools
from dataclasses import dataclass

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
        self, query_BLHK: jax.Array, key_BSGK: jax.Array, value_BSGV: jax.Array, visibility: Visibility
    ) -> jax.Array:
        return _attend(self, query_BLHK, key_BSGK, value_BSGV, visibility.ranges())

    def call(self, handler: str, shapes: list[tuple[int, ...]], *operands: jax.Array) -> Arrays:
        results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        return self.library.call(handler, results, *operands, soft_cap=np.float32(self.soft_cap))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(kernel: CpuAttention, query: jax.Array, key: jax.Array, value: jax.Array, ranges: jax.Array) -> jax.Array:
    return _forward(kernel, query, key, value, ranges)[0]


def _forward(
    kernel: CpuAttention, query: jax.Array, key: jax.Array, value: jax.Array, ranges: jax.Array
) -> tuple[jax.Array, Arrays]:
    shapes = [(*query.shape[:3], value.shape[3]), (*query.shape[:3], 1)]
    out, log_sums = kernel.call("attention_forward", shapes, query, key, value, ranges)
    out, log_sums = checkpoint_name(out.astype(query.dtype), CONTEXT), checkpoint_name(log_sums, CONTEXT)
    return out, (query, key, value, ranges, out, log_sums)


def _backward(kernel: CpuAttention, residuals: Arrays, dout: jax.Array) -> tuple[jax.Array | None, ...]:
    *heads, ranges, out, log_sums = residuals
    offsets = jnp.sum(out.astype(jnp.float32) * dout, axis=-1, keepdims=True)
    gradients = kernel.call("attention_backward", [x.shape for x in heads], *heads, ranges, dout, log_sums, offsets)
    return *(gradient.astype(dout.dtype) for gradient in gradients), None


_attend.defvjp(_forward, _backward)

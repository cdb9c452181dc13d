"""Blocked attention as a C++ kernel. The kernel itself is kernels/native/attention.h."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from maxmoe.kernels.attention.kernel import Arrays, AttentionKernel, Incoming, Softmaxes
from maxmoe.kernels.native.library import Library


@dataclass(frozen=True)
class CpuAttention(AttentionKernel):
    """Flash attention in C++, for a CPU."""

    library: Library
    soft_cap: float

    def describe(self) -> str:
        return "flash (C++)"

    def forward(self, heads: Arrays, ranges: jax.Array) -> Softmaxes:
        query, _, value = heads
        shapes = [(*query.shape[:3], size) for size in (value.shape[3], 1, 1)]
        return Softmaxes(*self._call("attention_forward", shapes, *heads, ranges))

    def backward(self, heads: Arrays, ranges: jax.Array, incoming: Incoming) -> Arrays:
        operands = (*heads, ranges, incoming.dout, incoming.log_sums, incoming.offsets)
        return tuple(self._call("attention_backward", [x.shape for x in heads], *operands))

    def _call(self, kernel: str, shapes: list[tuple[int, ...]], *operands: jax.Array) -> Arrays:
        results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        return self.library.run(kernel, results, *operands, settings=[self.soft_cap])

"""Paged attention as a C++ kernel. The kernel itself is kernels/native/paged_attention.h."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.kernels.native.library import Library
from maxmoe.kernels.paged.interface import PagedShape, PagedTexts


@dataclass(frozen=True)
class CpuPagedAttention:
    """Paged attention in which a token's bits do not depend on the other tokens of its step."""

    library: Library

    def __call__(
        self,
        query_THK: jax.Array,
        pool_NGPW: jax.Array,
        texts: PagedTexts,
        shape: PagedShape,
        sinks_H: jax.Array | None,
    ) -> jax.Array:
        attended = self.library.call(
            "paged_attention",
            jax.ShapeDtypeStruct((*query_THK.shape[:2], shape.value_size), jnp.float32),
            query_THK.astype(jnp.float32),
            pool_NGPW,
            *texts,
            jnp.zeros(0, jnp.float32) if sinks_H is None else sinks_H,
            value_start=np.int32(shape.value_start),
            window=np.int32(shape.window),
            soft_cap=np.float32(shape.soft_cap),
        )
        return attended.astype(query_THK.dtype)

"""One group that holds every row: a dense projection, as XLA's own matmul."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


@dataclass(frozen=True)
class DenseBackend:
    def describe(self) -> str:
        return "xla"

    def forward(self, lhs_MK: jax.Array, rhs_GKN: jax.Array, sizes_G: jax.Array, dtype: DTypeLike) -> jax.Array:
        return jnp.einsum("mk,kn->mn", lhs_MK, rhs_GKN[0], preferred_element_type=jnp.float32).astype(dtype)

    def dlhs(self, dout_MN: jax.Array, rhs_GKN: jax.Array, sizes_G: jax.Array, dtype: DTypeLike) -> jax.Array:
        return jnp.einsum("mn,kn->mk", dout_MN, rhs_GKN[0], preferred_element_type=jnp.float32).astype(dtype)

    def drhs(self, lhs_MK: jax.Array, dout_MN: jax.Array, sizes_G: jax.Array, dtype: DTypeLike) -> jax.Array:
        return jnp.einsum("mk,mn->kn", lhs_MK, dout_MN, preferred_element_type=jnp.float32).astype(dtype)[None]

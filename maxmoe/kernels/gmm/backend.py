"""What a back end supplies."""

from typing import Protocol

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


class Backend(Protocol):
    """Three products over rows that are sorted by group, each accumulated in float32 and returned in `dtype`.

    Rows past the last group give zeros, whatever they hold, and so does the gradient of an empty group.
    """

    def describe(self) -> str: ...

    def forward(self, lhs_MK: jax.Array, rhs_GKN: jax.Array, sizes_G: jax.Array, dtype: DTypeLike) -> jax.Array:
        """[M, N]"""

    def dlhs(self, dout_MN: jax.Array, rhs_GKN: jax.Array, sizes_G: jax.Array, dtype: DTypeLike) -> jax.Array:
        """[M, K]"""

    def drhs(self, lhs_MK: jax.Array, dout_MN: jax.Array, sizes_G: jax.Array, dtype: DTypeLike) -> jax.Array:
        """[G, K, N]"""


def one_group(rows: jax.Array) -> jax.Array:
    """The group sizes of a dense product."""
    return jnp.full(1, len(rows), jnp.int32)

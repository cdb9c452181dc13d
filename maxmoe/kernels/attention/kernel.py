"""What an attention kernel supplies."""

from typing import Protocol

import jax

from maxmoe.kernels.attention.visibility import Visibility

# Kernels give this name to what their backward pass needs from their forward pass, for remat policies to keep.
CONTEXT = "context"


class AttentionKernel(Protocol):
    def describe(self) -> str: ...

    def __call__(
        self,
        query_BLHK: jax.Array,
        key_BSGK: jax.Array,
        value_BSGV: jax.Array,
        visibility: Visibility,
        sinks_H: jax.Array | None = None,
    ) -> jax.Array:
        """[batch, length, heads, value size]. Queries come scaled. H query heads share G key heads in runs of H / G.

        A sink is one more score in each of a head's softmaxes, with a value of 0.
        """

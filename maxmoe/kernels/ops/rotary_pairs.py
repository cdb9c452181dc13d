"""Swaps the two halves of each pair of a rotary embedding, in the way that each compiler does best."""

import jax
import jax.numpy as jnp
import numpy as np


def swap_pairs(x: jax.Array, pairs_shape: tuple[int, int], pair_axis: int) -> jax.Array:
    """Swaps each pair along the last axis.

    The last axis is taken as `pairs_shape`, in which `pair_axis` has the size 2.
    """

    def by_reversing(x: jax.Array) -> jax.Array:
        """Swaps by a flip, which XLA:GPU fuses into its neighbours. A product would be two more passes over memory."""
        return jnp.flip(x.reshape(*x.shape[:-1], *pairs_shape), pair_axis).reshape(x.shape)

    def by_product(x: jax.Array) -> jax.Array:
        """Swaps by a product, which is exact too, and faster than strided slices on CPUs and TPUs."""
        partners = np.flip(np.arange(x.shape[-1]).reshape(pairs_shape), pair_axis).ravel()
        swap = np.eye(len(partners), dtype=x.dtype)[partners]
        return jnp.dot(x, swap, precision="highest" if x.dtype == jnp.float32 else None)

    is_one_token = x.ndim == 4 and x.shape[1] == 1  # In a sampler's step, a CPU takes longer to start a product.
    on_cpu = by_reversing if is_one_token else by_product
    return jax.lax.platform_dependent(x, cpu=on_cpu, cuda=by_reversing, default=by_product)

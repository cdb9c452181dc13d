"""The runner that works everywhere: it widens one chosen expert at a time, and passes the others over."""

import functools

import jax
import jax.numpy as jnp

from maxmoe.config.sections.architecture import MlpConfig
from maxmoe.kernels.gmm.xla import map_groups
from maxmoe.kernels.ops.activation import activated
from maxmoe.kernels.quant.formats import Packed, dequantize


def run_xla(
    rows_MK: Packed,
    weights_GNK: Packed,
    sizes_G: jax.Array,
    gated: MlpConfig | None = None,
    bias_GN: jax.Array | None = None,
) -> jax.Array:
    is_plain = rows_MK.format.element == weights_GNK.format.element == "bfloat16"
    rows = rows_MK.values if is_plain else dequantize(rows_MK)

    def product(group: jax.Array, tile: jax.Array) -> jax.Array:
        own, bias = jax.tree.map(
            functools.partial(jax.lax.dynamic_index_in_dim, index=group, keepdims=False), (weights_GNK, bias_GN)
        )
        matrix = own.values if is_plain else dequantize(own)
        result = jnp.einsum(
            "mk,nk->mn", tile, matrix, precision=None if is_plain else "highest", preferred_element_type=jnp.float32
        )
        result = result if bias is None else result + bias
        return activated(gated, *jnp.split(result, 2, axis=-1)) if gated else result

    columns = weights_GNK.values.shape[1] // (2 if gated else 1)
    return map_groups(product, rows, jnp.arange(len(sizes_G)), sizes_G, columns, jnp.float32)

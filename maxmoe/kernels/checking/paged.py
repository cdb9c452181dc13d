"""The trial of a kernel of paged attention."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.config.specs.mixers import AttentionShape
from maxmoe.kernels.checking.cases import noise
from maxmoe.kernels.checking.comparison import Trial
from maxmoe.kernels.paged.interface import PagedAttention, PagedShape, PagedTexts
from maxmoe.kernels.paged.selection import PAGE_SIZES
from maxmoe.kernels.paged.xla import attend_in_xla
from maxmoe.parallel.target import Target

# A step of 64 tokens: three texts that are decoding, a chunk of a prompt, a whole prompt, and padding.
_COUNTS = np.array([1, 1, 1, 37, 19, 0], np.int32)
_LENGTHS = np.array([1, 257, 700, 530, 19, 0], np.int32)
_TOKENS = 64


def paged_trial(name: str, kernel: PagedAttention, shape: AttentionShape, dtype: str, target: Target) -> Trial:
    """Tries texts whose pages lie in the pool in shuffled order."""
    page_size = PAGE_SIZES[target.platform]
    pages = -(-_LENGTHS // page_size)
    table = np.random.default_rng(0).permutation(pages.sum()).astype(np.int32)
    texts = (_COUNTS, _LENGTHS, (np.cumsum(pages) - pages).astype(np.int32), table)
    value_start = 0 if shape.has_value_in_key else shape.key_size
    paged = PagedShape(value_start, shape.value_size, shape.window, shape.soft_cap)
    width = max(shape.key_size, value_start + shape.value_size)

    def draw() -> tuple[Any, ...]:
        query = noise(1, (_TOKENS, shape.query_heads, shape.key_size), dtype, shape.key_size**-0.5)
        pool = noise(2, (len(table), shape.key_heads, page_size, width), dtype)
        sinks = noise(3, (shape.query_heads,), "float32") if shape.has_sinks else None
        return query, pool, PagedTexts(*map(jnp.asarray, texts)), sinks

    def attend(query: jax.Array, pool: jax.Array, texts: PagedTexts, sinks: Any) -> jax.Array:
        return kernel(query, pool, texts, paged, sinks)

    def reference(query: jax.Array, pool: jax.Array, texts: PagedTexts, sinks: Any) -> jax.Array:
        return attend_in_xla(query.astype(jnp.float32), pool.astype(jnp.float32), texts, paged, sinks).astype(dtype)

    pairs = int(np.sum(_COUNTS * np.minimum(_LENGTHS, shape.window or _LENGTHS)))
    sizes = f"heads of {shape.key_size} and {shape.value_size}" + f", window {shape.window}" * bool(shape.window)
    flops = 2 * pairs * shape.query_heads * (shape.key_size + shape.value_size)
    return Trial(f"{name} paged attention, {sizes}", draw, attend, reference, flops)

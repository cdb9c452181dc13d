"""Every kernel of paged attention against the formula, in a pool whose other places hold NaN."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxmoe.kernels.paged.cpu import CpuPagedAttention
from maxmoe.kernels.paged.interface import PagedShape, PagedTexts
from maxmoe.kernels.paged.selection import PagedChoice
from maxmoe.parallel.target import Target
from tests.kernels.builds import BUILDS, FASTEST, load

# Texts that are decoding, a chunk of a prompt, a whole prompt, and padding.
COUNTS = np.int32([1, 1, 21, 1, 5, 0])
LENGTHS = np.int32([1, 48, 70, 33, 5, 0])
TOKENS = 32
# The type, the heads of queries and of keys, the size of a key, whether there are sinks, and the rest of the shape.
CASES = {
    "grouped": ("bfloat16", 4, 2, 64, False, PagedShape(64, 64)),
    "latent": ("bfloat16", 8, 1, 137, False, PagedShape(0, 121)),
    "window, sinks and a cap": ("float32", 6, 2, 5, True, PagedShape(5, 18, window=19, soft_cap=2.5)),
}


@functools.cache
def case(name, page_size=16):
    """Gives the operands, and the result by the formula."""
    dtype, heads, key_heads, key_size, has_sinks, shape = CASES[name]
    generator = np.random.default_rng(0)
    width = max(key_size, shape.value_start + shape.value_size)
    queries = (generator.normal(size=(TOKENS, heads, key_size)) * key_size**-0.5).astype(jnp.dtype(dtype))
    sinks = np.float32(generator.normal(size=heads)) if has_sinks else None
    pool = np.full((24, key_heads, page_size, width), np.nan, jnp.dtype(dtype))
    free = generator.permutation(len(pool)).tolist()
    table, starts = [], []
    expected = np.zeros((TOKENS, heads, shape.value_size))
    token = 0
    for count, length in zip(COUNTS, LENGTHS, strict=True):
        entries = generator.normal(size=(length, key_heads, width)).astype(pool.dtype)
        first_page = max(length - count + 1 - shape.window, 0) // page_size if shape.window else 0
        starts.append(len(table) - first_page)
        for start in range(first_page * page_size, length, page_size):
            table.append(free.pop())
            pool[table[-1], :, : length - start] = entries[start : start + page_size].swapaxes(0, 1)
        for end in range(length - count + 1, length + 1):
            for head in range(heads):
                seen = np.float64(entries[max(end - (shape.window or end), 0) : end, head * key_heads // heads])
                scores = seen[:, :key_size] @ np.float64(queries[token, head])
                weights = np.exp(shape.soft_cap * np.tanh(scores / shape.soft_cap) if shape.soft_cap else scores)
                total = weights.sum() + (np.exp(sinks[head]) if has_sinks else 0)
                expected[token, head] = weights @ seen[:, shape.value_start :][:, : shape.value_size] / total
            token += 1
    return (queries, pool, PagedTexts(COUNTS, LENGTHS, np.int32(starts), np.int32(table)), shape, sinks), expected


def check(kernel, name, page_size=16):
    operands, expected = case(name, page_size)
    found = jax.jit(kernel, static_argnums=3)(*operands)
    assert found.dtype == operands[0].dtype
    # In bfloat16 the weights and the result are each rounded to 8 bits.
    np.testing.assert_allclose(np.float64(found), expected, atol=2e-5 if found.dtype == np.float32 else 2e-2)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("build", [pytest.param(x, marks=() if x == FASTEST else pytest.mark.slow) for x in BUILDS])
def test_each_build_of_the_cpu_kernel_follows_the_formula(build, name):
    (queries, *rest), expected = case(name)
    found = jax.jit(CpuPagedAttention(load(build)), static_argnums=3)(np.float32(queries), *rest)
    np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("kernel", ["xla", "triton", "pallas"])
def test_each_other_kernel_follows_the_formula(kernel, name):
    check(PagedChoice(Target.local()).build(kernel), name)

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxmoe.kernels.attention.cpu import CpuAttention
from maxmoe.kernels.attention.selection import choose_attention
from maxmoe.kernels.attention.visibility import Visibility
from maxmoe.kernels.attention.xla import XlaAttention
from tests.kernels.attention_formula import attention_formula, random_case
from tests.kernels.builds import BUILDS, load
from tests.support import assert_trees_close

KERNELS = {
    "dot_product": XlaAttention,
    "xla blocks": lambda soft_cap: XlaAttention(soft_cap, query_block=64),
    **{name: lambda soft_cap, name=name: CpuAttention(load(name), soft_cap) for name in BUILDS},
}


def with_gradients(kernel):
    @jax.jit
    def run(query, key, value, dout, segment_ids):
        out, pull_back = jax.vjp(lambda *heads: kernel(*heads, Visibility(segment_ids)), query, key, value)
        return out, *pull_back(dout)

    return run


@pytest.mark.parametrize(
    ("sizes", "soft_cap", "dtype"),
    [
        ((601, 4, 2, 19, 70), 0, jnp.float32),
        ((130, 3, 3, 8, 5), 1.5, jnp.float32),
        ((300, 2, 1, 33, 16), 0, jnp.bfloat16),
    ],
)
@pytest.mark.parametrize("name", KERNELS)
def test_values_and_gradients_follow_the_formula(name, sizes, soft_cap, dtype):
    case, run = random_case(*sizes, dtype), with_gradients(KERNELS[name](soft_cap))
    results = run(*case)
    assert_trees_close(results, attention_formula(*case, soft_cap), 2e-2 if dtype == jnp.bfloat16 else 1e-5)

    # Changing one document leaves its neighbours exactly as they were.
    *arrays, segment_ids = case
    changed = segment_ids == 2
    assert changed.any()
    others = run(*(np.where(changed[..., None, None], 3 * x, x).astype(dtype) for x in arrays), segment_ids)
    for before, after in zip(results, others, strict=True):
        np.testing.assert_array_equal(np.float32(before)[~changed], np.float32(after)[~changed])


@pytest.mark.parametrize("kernel", [lambda: choose_attention("autoselected", 0, "cpu"), lambda: XlaAttention(0, 64)])
def test_memory_is_linear_in_length(kernel):
    def scratch(length):
        compiled = with_gradients(kernel()).lower(*random_case(length, 2, 2, 8, 8, jnp.float32)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(2048) < 4.5 * scratch(512)


def test_nan_in_a_query_reaches_its_output():
    query, *rest = random_case(20, 1, 1, 4, 4, jnp.float32)
    query[0, 5] = np.nan
    out = with_gradients(choose_attention("flash", 0, "cpu"))(query, *rest)[0]
    assert np.isnan(out).any(axis=(2, 3)).nonzero() == ([0], [5])

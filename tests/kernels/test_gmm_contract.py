"""What every back end of the grouped matmul must do, against a dense loop in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxmoe.kernels.gmm.api import Matmul, multiply
from maxmoe.kernels.gmm.selection import choose_backend
from tests.kernels.dense_loop import dense_loop, random_operands

SIZES = {
    "skewed": [3, 61, 1, 35],
    "empty groups": [8, 0, 8, 0],
    "all in one group": [0, 0, 100, 0],
    "no rows": [0, 0, 0, 0],
}


@functools.cache
def products(backend):
    matmul = Matmul(choose_backend(backend, jax.default_backend()))

    @jax.jit
    def run(lhs, rhs, dout, sizes):
        out, pull_back = jax.vjp(lambda lhs, rhs: multiply(matmul, lhs, rhs, sizes), lhs, rhs)
        return out, *pull_back(dout)

    return run


@pytest.mark.parametrize("case", SIZES)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_three_products_with_nan_past_the_last_group(backend, dtype, case):
    sizes = np.int32(SIZES[case])
    lhs, rhs, dout = random_operands(100, 37, 45, 4, dtype)
    lhs[sizes.sum() :] = dout[sizes.sum() :] = np.nan
    results = products(backend)(lhs, rhs, dout, sizes)
    for result, expected in zip(results, dense_loop(lhs, rhs, dout, sizes), strict=True):
        assert result.dtype == dtype
        result = np.asarray(result, np.float64)
        np.testing.assert_allclose(result, expected, rtol=2**-8 if dtype == jnp.bfloat16 else 0, atol=2e-5)
        assert not result[expected == 0].any()


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_scratch_memory_does_not_grow_with_the_experts(backend):
    def scratch(groups):
        operands = random_operands(1024, 32, 32, groups, jnp.float32)
        compiled = products(backend).lower(*operands, np.zeros(groups, np.int32)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(256) <= scratch(4) + 4096

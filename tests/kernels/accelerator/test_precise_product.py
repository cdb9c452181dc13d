"""The router's product, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxmoe.kernels.ops.precise_product import by_terms, precise_product, rounded_by_terms

pytestmark = pytest.mark.accelerator

GENERATOR = np.random.default_rng(0)
ROWS = GENERATOR.normal(size=(48, 256)).astype(jnp.bfloat16)
WEIGHTS, DOUT = (GENERATOR.normal(size=shape).astype(np.float32) for shape in [(256, 24), (48, 24)])


def assert_is_product(result, first, second):
    expected = first.astype(np.float64) @ second.astype(np.float64)
    rounding, sums = (2**-8, 2e-5) if result.dtype == jnp.bfloat16 else (0, 3e-6)
    np.testing.assert_allclose(np.float64(np.asarray(result)), expected, rounding, sums * np.abs(expected).max())


def test_the_product_and_its_gradients_keep_their_precision():
    out, pull_back = jax.vjp(jax.jit(precise_product), ROWS, WEIGHTS)
    drows, dweights = pull_back(DOUT)
    assert (out.dtype, drows.dtype, dweights.dtype) == (jnp.float32, jnp.bfloat16, jnp.float32)
    for case in [(out, ROWS, WEIGHTS), (drows, DOUT, WEIGHTS.T), (dweights, ROWS.T, DOUT)]:
        assert_is_product(*case)


def test_the_forms_for_a_gpu_do_so_anywhere():
    assert_is_product(jax.jit(by_terms)(ROWS, WEIGHTS), ROWS, WEIGHTS)
    assert_is_product(jax.jit(rounded_by_terms)(DOUT, WEIGHTS.T), DOUT, WEIGHTS.T)

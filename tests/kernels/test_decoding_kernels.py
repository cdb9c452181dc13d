"""The sampler's C++ kernels in every build, at the sizes where they change from one path to another."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxmoe.kernels.quant.formats import QUANT_FORMATS, quantize
from maxmoe.kernels.runners.cpu import CpuRunner
from maxmoe.kernels.runners.fused import quantize_rows
from tests.kernels.builds import BUILDS, FASTEST, load
from tests.kernels.packed_formula import FORMULAS

EVERY_BUILD = [pytest.param(name, marks=() if name == FASTEST else pytest.mark.slow) for name in BUILDS]
# One row, a few, one whole tile, a tile and a bit, and more than the tiles hold at once.
SIZES = np.int32([1, 0, 2, 3, 16, 19, 70])


def in_16_bits(rows):
    """Rounds each 32 inputs to 15 bits below the power of two above their largest, as the AVX2 build does."""
    runs = np.float64(rows).reshape(len(rows), -1, 32)
    unit = 2.0 ** (np.frexp(np.abs(runs).max(axis=-1, keepdims=True))[1] - 15)
    return (np.rint(runs / unit) * unit).reshape(rows.shape)


@functools.cache
def product_case(format, depth, outputs, rounded=np.float64):
    generator, (of_weights, of_rows), formats = np.random.default_rng(0), FORMULAS[format], QUANT_FORMATS[format]
    matrices = np.float32(generator.normal(size=(2, outputs, depth)) * 4.0 ** generator.integers(-3, 3, (outputs, 1)))
    rows = np.float32(generator.normal(size=(SIZES.sum(), depth)) * 4.0 ** generator.integers(-3, 3, depth))
    matrices[:, 1, :32], rows[0, 32:64] = 0, 0
    kinds = np.arange(len(SIZES)) % 2
    packed = jax.jit(jax.vmap(functools.partial(quantize, format=formats.weights)))(matrices[kinds])
    left, right = rounded(of_rows(rows)), np.array([of_weights(x) for x in matrices])[np.repeat(kinds, SIZES)]
    expected, sizes = (np.einsum("mk,mnk->mn", f(left), f(right)) for f in (np.float64, np.abs))
    return jax.jit(quantize, static_argnums=1)(rows, formats.activations), packed, expected, sizes


@pytest.mark.parametrize("build", EVERY_BUILD)
@pytest.mark.parametrize(
    ("format", "depth", "outputs"),
    [
        ("bf16", 96, 531),
        ("bf16", 45, 7),
        ("w4a16", 352, 83),
        ("w4a16", 32, 7),
        ("w4a16", 320, 83),
        ("mxfp8_mxfp4", 128, 32),
    ],
)
def test_a_packed_product_is_as_exact_as_float32(build, format, depth, outputs):
    takes_shorts = build == "avx2" and format != "bf16" and depth % 64 == 0
    rows, packed, expected, sizes = product_case(format, depth, outputs, in_16_bits if takes_shorts else np.float64)
    found = jax.jit(CpuRunner(load(build)))(rows, packed, SIZES)
    assert np.all(np.abs(found - expected) <= 2e-6 * sizes)


@pytest.mark.parametrize("depth", [320, 352])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_row_that_is_not_finite_spoils_its_own_results_alone(value, depth):
    rows, packed, _, _ = product_case("w4a16", depth, 83)
    rows = jax.tree.map(lambda values: values.at[np.array([0, 7]), 5].set(value), rows)
    is_finite = np.isfinite(jax.jit(CpuRunner(load(FASTEST)))(rows, packed, SIZES))
    assert np.flatnonzero(~is_finite.all(axis=1)).tolist() == [0, 7] and not is_finite[[0, 7]].any()


@pytest.mark.parametrize("build", EVERY_BUILD)
@pytest.mark.parametrize("format", ["bf16", "w4a16", "fp8_block", "nvfp4"])
def test_a_row_has_the_same_bits_among_any_number_of_rows(build, format):
    generator = np.random.default_rng(0)
    formats = QUANT_FORMATS[format]
    matrix = jax.tree.map(lambda x: x[None], quantize(np.float32(generator.normal(size=(128, 256))), formats.weights))
    rows = np.float32(generator.normal(size=(70, 256)) * np.arange(1, 71)[:, None])

    @jax.jit
    def first_rows(count):
        live = jnp.where(jnp.arange(70)[:, None] < count, rows, 0)
        return CpuRunner(load(build))(quantize_rows(live, formats.activations), matrix, count[None])

    for count in (1, 2, 3, 4, 5, 17):
        np.testing.assert_array_equal(first_rows(count)[:count], first_rows(70)[:count])

"""What every back end of the grouped matmul must do, in every precision, against dense loops in NumPy.

With JAX_PLATFORMS=tpu or cuda, `pytest tests/kernels/accelerator` runs this on the real chip.
"""

import functools
import importlib.util
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import maxmoe
from maxmoe.config.tables.gmm_backends import BACKENDS, unsupported
from maxmoe.kernels.gmm.api import Matmul, multiply
from maxmoe.kernels.gmm.mosaic.backend import MosaicBackend
from maxmoe.kernels.gmm.selection import choose_backends
from maxmoe.kernels.quant.recipes import choose_recipe
from maxmoe.parallel.target import Target
from tests.kernels.dense_loop import dense_loop, random_operands
from tests.kernels.quantized_loop import E4M3, error_bounds, quantize, quantized_loop

pytestmark = pytest.mark.accelerator

TARGET = Target.of(jax.devices()[0])
PRECISIONS = ["float32", "bfloat16", "fp8_full", "fp8", "fp8_block", "int8"]
# No tile divides its axis, and the depth takes several steps.
M, K, N = 300, 300, 200
TILES = {
    f"wi_tile_{product}_{axis}": size
    for product in ("fwd", "dlhs", "drhs")
    for axis, size in {"batch_seq": 128, "embed_dim": 256, "mlp_dim": 128}.items()
}
# On a CPU, each generation of `mosaic_gpu` runs in Pallas's interpreter.
INTERPRETED = {"hopper": "wgmma", "blackwell": "tcgen05"}
SIZES = [[3, 161, 1, 135], [8, 0, 8, 0], [0, 0, 300, 0], [128, 0, 128, 0], [0, 0, 0, 0]]


def recipe_of(precision):
    return "" if "float" in precision else precision


def can_run(backend, precision):
    if backend in INTERPRETED:
        # To these kernels fp8 differs from fp8_full only in an operand's type, and the interpreter is slow.
        return TARGET.is_host and precision not in ("float32", "fp8") and hasattr(plgpu, "InterpretGPUParams")
    if backend == "mosaic_gpu" and (precision == "float32" or TARGET.matrix_instruction not in INTERPRETED.values()):
        return False
    if (
        backend == "tokamax"
        and TARGET.platform == "gpu"
        and (precision == "float32" or TARGET.matrix_instruction != "wgmma")
    ):
        return False  # It refuses these.
    is_installed = "tokamax" not in backend or importlib.util.find_spec("tokamax")
    return is_installed and not unsupported(backend, recipe_of(precision), TARGET.platform, TARGET.chip.name)


def cases(precisions):
    return [case for case in itertools.product([*BACKENDS, *INTERPRETED], precisions) if can_run(*case)]


def marked(cases, *first):
    """Interpreted kernels take seconds, and Mosaic's so many that their cases beside `first` are exhaustive."""
    is_slow = {*INTERPRETED, "triton", "tokamax"} if TARGET.is_host else ()

    def marks(case):
        is_exhaustive = case[0] in INTERPRETED and case not in first
        return [pytest.mark.slow] * (case[0] in is_slow) + [pytest.mark.exhaustive] * is_exhaustive

    return [pytest.param(*case, marks=marks(case)) for case in cases]


@functools.cache
def products(backend, precision, **keys):
    named = "xla" if backend in INTERPRETED else backend
    config = maxmoe.load_config(gmm_backend=named, quantization=recipe_of(precision), **TILES | keys)
    built = choose_backends(config.kernels, config.tiles, config.quantization, TARGET).wi
    if backend in INTERPRETED:
        built = MosaicBackend(INTERPRETED[backend], multiprocessors=2, is_interpreted=True)
    matmul = Matmul(built, choose_recipe(config.numerics))

    @jax.jit
    def run(lhs, rhs, dout, sizes):
        out, pull_back = jax.vjp(lambda lhs, rhs: multiply(matmul, lhs, rhs, sizes), lhs, rhs)
        return out, *pull_back(dout)

    return run


def uneven_operands(precision):
    """Rows, columns and blocks of unlike sizes, so that a misplaced scale shows."""
    generator = np.random.default_rng(1)
    return [
        (x * generator.lognormal(size=(*x.shape[:-1], 1)) * generator.lognormal(size=x.shape[-1])).astype(
            jnp.bfloat16 if precision == "bfloat16" else jnp.float32
        )
        for x in random_operands(M, K, N, 4, np.float32)
    ]


def sum_bits(backend, precision):
    """The places after the leading one that a sum keeps. Hopper's FP8 units keep 13, and float32 keeps 23."""
    is_in_float32 = (backend, precision) == ("xla", "fp8_block")  # It multiplies the dequantized operands.
    return 13 if "fp8" in precision and TARGET.platform == "gpu" and not is_in_float32 else 23


def assert_match(results, expected, precision):
    for result, wanted in zip(results, expected, strict=True):
        result = np.asarray(result, np.float64)
        assert np.isfinite(result).all()
        assert not result[~wanted.any(axis=-1)].any()  # Spare rows and empty groups are exactly 0.
        # A quotient on the edge between two 8-bit values may round either way, which moves one row or column.
        # A GPU's FP8 units keep only about 14 bits of a sum.
        share = 5e-4 if "fp8" in precision and TARGET.platform == "gpu" else 1e-5
        close = np.isclose(
            result, wanted, rtol=2**-8 if precision == "bfloat16" else 0, atol=share * np.abs(wanted).max()
        )
        assert close.mean() >= (0.99 if recipe_of(precision) else 1)
        assert np.linalg.norm(result - wanted) <= 3e-3 * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("backend", "precision"),
    marked(cases(PRECISIONS), ("hopper", "bfloat16"), ("hopper", "fp8_block"), ("blackwell", "fp8_full")),
)
def test_three_products_with_nan_past_the_last_group(backend, precision):
    for sizes in map(np.int32, SIZES[:2] if backend in INTERPRETED and recipe_of(precision) else SIZES):
        lhs, rhs, dout = uneven_operands(precision)
        lhs[sizes.sum() :] = dout[sizes.sum() :] = np.nan
        results = products(backend, precision)(lhs, rhs, dout, sizes)
        assert {result.dtype for result in results} == {lhs.dtype}
        expected = quantized_loop(recipe_of(precision), lhs, rhs, dout, sizes)
        assert_match(results, expected, precision)
        if recipe_of(precision):
            bounds = error_bounds(precision, lhs, rhs, dout, sizes, sum_bits(backend, precision))
            for result, wanted, bound in zip(results, expected, bounds, strict=True):
                assert (abs(np.float64(result) - wanted) <= bound).all()


def test_a_gradient_whose_first_rounding_was_left_out_is_refused():
    """That is what a compiler gives that deletes a cast to float8 and back."""
    lhs, rhs, dout = uneven_operands("fp8_block")
    sizes = np.int32(SIZES[0])
    wanted = quantized_loop("fp8_block", lhs, rhs, dout, sizes)[2]
    left, right = (np.multiply(*quantize(x, E4M3, (128, 1))) for x in (lhs, dout))
    wrong = dense_loop(left, rhs, right, sizes)[2]
    assert np.linalg.norm(wrong - wanted) / np.linalg.norm(wanted) == pytest.approx(0.032, abs=0.001)
    assert (abs(wrong - wanted) > error_bounds("fp8_block", lhs, rhs, dout, sizes, sum_bits=13)[2]).any()


@pytest.mark.parametrize(("backend", "precision"), marked(cases(PRECISIONS[2:]), ("hopper", "int8")))
def test_zeros_and_extremes_stay_finite_through_8_bits(backend, precision):
    lhs, rhs, dout = random_operands(M, K, N, 4, np.float32)
    lhs[0], lhs[1], lhs[2], rhs[..., 0], dout[3], dout[4] = 0, 1e-30, 1e30, 0, 0, 1e-30
    out, dlhs, drhs = map(np.asarray, products(backend, precision)(lhs, rhs, dout, np.int32(SIZES[0])))
    assert all(np.isfinite(x).all() for x in (out, dlhs, drhs))
    assert not (out[0].any() or out[:, 0].any() or dlhs[3].any())
    for row, size in ((1, 1e-30), (2, 1e30)):
        np.testing.assert_allclose(out[row] / size, rhs[0].sum(axis=0), atol=3)


# The clamp comes before any back end, so the interpreter is spared it.
@pytest.mark.parametrize(("backend", "precision"), cases(["fp8_full"])[: 2 if TARGET.platform == "cpu" else None])
def test_fixed_ranges_clamp(backend, precision):
    keys = {f"{kind}_quantization_calibration_method": "fixed,-3.5,3.5" for kind in ("weight", "act")}
    operands, sizes = uneven_operands(precision), np.int32(SIZES[0])
    assert_match(
        products(backend, precision, **keys)(*operands, sizes),
        quantized_loop(precision, *operands, sizes, 3.5),
        precision,
    )


@pytest.mark.parametrize(("backend", "precision"), cases(["float32"]))
def test_axes_smaller_than_any_tile(backend, precision, caplog):
    operands, sizes = random_operands(20, 7, 9, 4, np.float32), np.int32([8, 0, 8, 0])
    assert_match(products(backend, precision)(*operands, sizes), quantized_loop("", *operands, sizes), precision)
    assert ("wi_tile_fwd_embed_dim=256 becomes" in caplog.text) == (
        backend in ("megablox", "tokamax", "tokamax_v2") and TARGET.platform != "gpu"
    )


@pytest.mark.parametrize(
    "backend", [name for name, _ in cases(["float32"]) if TARGET.platform != "cpu" or name in ("cpu", "xla")]
)
def test_scratch_memory_does_not_grow_with_the_experts(backend):
    def scratch(groups):
        operands = random_operands(1024, 128, 128, groups, jnp.float32)
        compiled = products(backend, "float32").lower(*operands, np.zeros(groups, np.int32)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(256) <= scratch(4) + 65536

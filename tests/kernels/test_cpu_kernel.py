import os
import shlex
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import maxmoe
from maxmoe.kernels.gmm.backend import Product
from maxmoe.kernels.gmm.cpu import CpuBackend, InStack
from maxmoe.kernels.native import build as native_build
from maxmoe.kernels.native import library
from tests.kernels.builds import BUILDS, FASTEST, load
from tests.kernels.dense_loop import dense_loop, random_operands


@pytest.mark.slow
@pytest.mark.parametrize("build", BUILDS)
@settings(max_examples=12)
@given(
    sizes=st.lists(st.integers(0, 70), min_size=1, max_size=4),
    spare_rows=st.integers(1, 9),
    k=st.integers(1, 70),
    n=st.integers(1, 70),
    dtype=st.sampled_from([jnp.float32, jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int8]),
)
@example(sizes=[1101, 0, 5], spare_rows=1, k=1031, n=1043, dtype=jnp.bfloat16)  # Past every cache block.
@example(sizes=[7, 601], spare_rows=600, k=1031, n=523, dtype=jnp.float32)
def test_every_build_at_any_shape(build, sizes, spare_rows, k, n, dtype):
    backend, sizes = CpuBackend(load(build)), np.int32(sizes)
    lhs, rhs, dout = random_operands(sizes.sum() + spare_rows, k, n, len(sizes), dtype)
    lhs[-spare_rows:] = dout[-spare_rows:] = 99 if dtype == jnp.int8 else np.nan

    @jax.jit
    def run(lhs, rhs, dout):
        pairs = zip(
            Product, [(lhs, rhs), (dout, rhs), (lhs, dout)], [jnp.bfloat16, jnp.float32, jnp.float32], strict=True
        )
        return [backend.multiply_values(product, *pair, sizes, result_type) for product, pair, result_type in pairs]

    for result, expected in zip(run(lhs, rhs, dout), dense_loop(lhs, rhs, dout, sizes), strict=True):
        rounding = 2**-8 if result.dtype == jnp.bfloat16 else 0
        np.testing.assert_allclose(np.asarray(result, np.float64), expected, rtol=rounding, atol=5e-4)


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int8])
@pytest.mark.parametrize("build", BUILDS)
def test_every_8_bit_code_is_decoded_exactly(build, dtype):
    codes, one = np.arange(256, dtype=np.uint8).view(dtype).reshape(1, 1, 256), np.ones((1, 1), dtype)
    result = CpuBackend(load(build)).multiply_values(Product.FWD, one, codes, np.int32([1]), jnp.float32)
    np.testing.assert_array_equal(result, np.float32(codes[0]))


@pytest.mark.parametrize("build", BUILDS)
def test_a_layer_read_from_its_stack_is_rounded_as_a_cast_rounds_it(build):
    stack = np.random.default_rng(0).normal(size=(3, 2, 37, 70)).astype(np.float32)
    ties_and_extremes = [0x3F808000, 0x3F818000, 0x7F7FFFFF, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001]
    stack[1, 0, 0, :6] = np.uint32(ties_and_extremes).view(np.float32)
    backend, sizes = CpuBackend(load(build)), np.int32([12, 1])  # One row takes a path of its own.
    for product, width in ((Product.FWD, 37), (Product.DLHS, 70)):
        rows = np.random.default_rng(1).normal(size=(13, width)).astype(jnp.bfloat16)
        with jax.enable_x64():  # In which a loop counts in 64 bits.
            result = backend.multiply_in_stack(product, rows, InStack(stack, np.int64(1)), sizes, rows.dtype)
        expected = backend.multiply_values(product, rows, jnp.asarray(stack[1]).astype(rows.dtype), sizes, rows.dtype)
        np.testing.assert_array_equal(np.float32(result), np.float32(expected))


@pytest.mark.parametrize("build", BUILDS)
def test_results_are_rounded_to_the_nearest_even_bfloat16(build):
    values = np.uint32([0x3F808000, 0x3F818000, 0x3F808001, 0x7F7FFFFF, 0xFFFFFFFF]).view(np.float32).reshape(1, 1, -1)
    for rows in (1, 2):  # One row takes a path of its own.
        ones = np.ones((rows, 1), np.float32)
        result = CpuBackend(load(build)).multiply_values(Product.FWD, ones, values, np.int32([rows]), jnp.bfloat16)
        np.testing.assert_array_equal(np.float32(result[0]), [1, 1 + 2**-6, 1 + 2**-7, np.inf, np.nan])


@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=pytest.mark.slow)])
def test_the_public_function_inside_shard_map_sums_the_gradient_of_shared_weights(backend, monkeypatch):
    monkeypatch.setattr("maxmoe.kernels.gmm.api.base_config", lambda: maxmoe.load_config(gmm_backend=backend))
    lhs, rhs, dout = random_operands(8 * 40, 200, 300, 3, np.float32)
    sizes = np.random.default_rng(0).multinomial(40, [0.5, 0.3, 0.2], size=8).reshape(-1)
    mesh = jax.sharding.Mesh(jax.devices(), ["x"])
    sharded = jax.shard_map(
        maxmoe.grouped_matmul, mesh=mesh, in_specs=(jax.P("x"), jax.P(), jax.P("x")), out_specs=jax.P("x")
    )
    out, pull_back = jax.vjp(jax.jit(lambda lhs, rhs: sharded(lhs, rhs, sizes)), lhs, rhs)
    expected_out, dlhs, drhs = dense_loop(lhs, np.tile(rhs, (8, 1, 1)), dout, sizes)
    for result, expected in zip(
        (out, *pull_back(dout)), (expected_out, dlhs, drhs.reshape(8, *rhs.shape).sum(0)), strict=True
    ):
        np.testing.assert_allclose(result, expected, atol=2e-4)


@pytest.mark.parametrize("sizes", [[9, 2], [-1, 3]])
def test_impossible_sizes_are_refused(sizes):
    lhs, rhs, _ = random_operands(10, 4, 4, 2, np.float32)
    with pytest.raises(ValueError, match="nor sum to more than the 10 rows"):
        maxmoe.grouped_matmul(lhs, rhs, sizes)
    with pytest.raises(Exception, match="nor sum to more than the 10 rows"):
        jax.jit(maxmoe.grouped_matmul)(lhs, rhs, np.int32(sizes)).block_until_ready()


def test_float32_times_8_bits_is_refused():
    operands = np.ones((2, 2), np.float32), np.ones((1, 2, 2), np.int8), np.int32([2])
    with pytest.raises(Exception, match="unsupported element types"):
        CpuBackend(load(FASTEST)).multiply_values(Product.FWD, *operands, jnp.float32).block_until_ready()


def start_product(**environment):
    script = """
import logging, maxmoe
logging.basicConfig(level="WARNING"); logging.getLogger("maxmoe").setLevel("INFO")
print(maxmoe.grouped_matmul([[1.0, 2.0]], [[[3.0], [4.0]]], [1]))"""
    return subprocess.Popen(
        [sys.executable, "-c", script],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.slow
def test_racing_processes_compile_once_and_all_get_the_kernel(tmp_path):
    built = native_build.build(BUILDS[FASTEST])
    slow_copy = f"""sh -c 'sleep 1; for output; do :; done; cp "$0" "$output"' {shlex.quote(str(built))}"""
    environment = {"XDG_CACHE_HOME": str(tmp_path), "CXX": slow_copy}
    outputs = [process.communicate()[0] for process in [start_product(**environment) for _ in range(2)]]
    assert all("[[11.]]" in output and "slower" not in output for output in outputs), outputs
    assert sum("Compiling the CPU's training kernels" in output for output in outputs) == 1


def test_without_a_compiler_the_fallback_is_logged(tmp_path):
    output = start_product(XDG_CACHE_HOME=str(tmp_path), PATH="", CXX="").communicate()[0]
    assert "[[11.]]" in output
    assert "Using the slower xla grouped matmul" in output
    assert "no C++ compiler" in output


@pytest.fixture
def load_afresh(monkeypatch):
    """`library.load` on a CPU that claims every instruction set, where no build is really compiled."""
    monkeypatch.setattr(native_build, "supported_instruction_sets", lambda: list(native_build.INSTRUCTION_SETS))
    monkeypatch.setattr(library, "load_build", library.load_build.__wrapped__)
    monkeypatch.setattr(library, "_opened", lambda *_: None)
    return library.load.__wrapped__


def test_without_permission_for_amx_the_next_build_is_used_and_logged(load_afresh, monkeypatch, caplog):
    monkeypatch.setattr(library, "_XFEATURE_XTILEDATA", 999)  # Linux has no such feature, and so refuses.
    assert load_afresh().name == "avx512_bf16"
    assert "slower avx512_bf16 build of the CPU kernels: Linux does not let this process use AMX" in caplog.text


def test_with_a_compiler_that_lacks_amx_the_next_build_is_used_and_logged(load_afresh, monkeypatch, caplog):
    def old_compiler(flags, _):
        if "-mamx-tile" in flags:
            raise native_build.BuildError("g++ failed: unrecognized command-line option '-mamx-tile'")

    monkeypatch.setattr(library, "_ask_for_amx", lambda: None)
    monkeypatch.setattr(library, "_opened", old_compiler)
    assert load_afresh().name == "avx512_bf16"
    assert "slower avx512_bf16 build of the CPU kernels: g++ failed: unrecognized" in caplog.text


@pytest.mark.parametrize(("limit", "build"), [("AVX2", "avx2"), ("avx512_vnni", "avx512"), ("AVX", "portable")])
def test_xlas_limit_on_instructions_limits_the_build(load_afresh, monkeypatch, limit, build):
    monkeypatch.setenv("XLA_FLAGS", f"--xla_cpu_max_isa={limit}")
    assert load_afresh().name == build

"""XLA's passes and those of every build, against formulas in NumPy's float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import maxmoe
from maxmoe.kernels.passes.cpu import CpuPasses
from maxmoe.kernels.passes.xla import Passes
from tests.kernels.builds import BUILDS, load

CLAMPED = {"mlp_activations_limit": 1.5, "swiglu_alpha": 1.702, "swiglu_up_offset": 1.0}
# The first has a ragged end in each row. The second has several tasks, and results that bypass the cache.
CASES = [((7, 37), jnp.float32), pytest.param((2100, 512), jnp.bfloat16, marks=pytest.mark.slow)]


@pytest.fixture(params=["xla", *BUILDS])
def passes(request):
    return Passes() if request.param == "xla" else CpuPasses(load(request.param))


def normal(count, shape, dtype):
    return np.random.default_rng(0).normal(size=(count, *shape)).astype(dtype)


def with_gradients(function, dout, *operands):
    @jax.jit
    def run(dout, *operands):
        out, pull_back = jax.vjp(function, *operands)
        return out, *pull_back(dout)

    return run(dout, *operands)


def assert_close(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        rounding = 2**-8 if result.dtype == jnp.bfloat16 else 1e-6
        np.testing.assert_allclose(np.float64(result), wanted, rtol=rounding, atol=3e-6 * np.abs(wanted).max())


@pytest.mark.parametrize(("shape", "dtype"), CASES)
def test_the_norm_and_its_gradients(passes, shape, dtype):
    (x, dout), scale = normal(2, shape, dtype), np.linspace(-1, 2, shape[1], dtype=np.float32)
    x[1] = 0
    results = with_gradients(lambda x, scale: passes.rms_norm(x[None], scale, 0.01)[0], dout, x, scale)

    x, dout = np.float64(x), np.float64(dout)
    size = np.sqrt((x**2).mean(axis=1, keepdims=True) + 0.01)
    dx = dout * scale / size - x * (dout * scale * x).mean(axis=1, keepdims=True) / size**3
    assert_close(results, (x / size * scale, dx, (dout * x / size).sum(axis=0)))


@pytest.mark.parametrize(("shape", "dtype"), CASES)
@pytest.mark.parametrize("keys", [{}, CLAMPED, {"mlp_activations": "[gelu,linear]"}], ids=["plain", "clamped", "gelu"])
def test_the_activation_and_its_gradients(passes, keys, shape, dtype):
    config, (gate, up, dout) = maxmoe.load_config(**keys).mlp, normal(3, shape, dtype)
    gate[0, :4], up[0, :4] = [1.5, -100, 20, 0], [1, 1, -1.5, 1.5]
    weight = np.linspace(0, 2, len(gate), dtype=np.float32)[:, None]
    results = with_gradients(lambda *x: passes.activate(config, x[:2], x[2]), dout, gate, up, weight)

    def formula(gate, up):
        if "mlp_activations" in keys:
            return gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) * up
        limit = keys.get("mlp_activations_limit", np.inf)
        gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
        return gate / (1 + np.exp(-config.swiglu_alpha * gate)) * (up + config.swiglu_up_offset)

    gate, up, dout, step = np.float64(gate), np.float64(up), np.float64(dout), 1e-7
    by_gate = (formula(gate + step, up) - formula(gate - step, up)) / (2 * step)
    by_up = (formula(gate, up + step) - formula(gate, up - step)) / (2 * step)
    dweight = (dout * formula(gate, up)).sum(axis=1, keepdims=True)
    assert_close(results, (formula(gate, up) * weight, dout * weight * by_gate, dout * weight * by_up, dweight))


@pytest.mark.parametrize(("shape", "dtype"), CASES)
def test_the_squared_relu_and_its_gradients(passes, shape, dtype):
    config, (up, dout) = maxmoe.load_config(mlp_activations="[relu2]").mlp, normal(2, shape, dtype)
    weight = np.linspace(0, 2, len(up), dtype=np.float32)[:, None]
    results = with_gradients(lambda up, weight: passes.activate(config, [up], weight), dout, up, weight)
    positive, dout = np.maximum(np.float64(up), 0), np.float64(dout)
    dweight = (dout * positive**2).sum(axis=1, keepdims=True)
    assert_close(results, (positive**2 * weight, 2 * positive * weight * dout, dweight))


@pytest.mark.parametrize(("shape", "dtype"), CASES)
def test_rows_are_taken_exactly_and_one_past_the_last_adds_nothing(passes, shape, dtype):
    (rows,), count = normal(1, shape, dtype), shape[0]
    indices = np.random.default_rng(1).integers(count + 2, size=(count + 3, 3), dtype=np.int32)
    np.testing.assert_array_equal(passes.take_rows(rows, indices[:, 0] % count), rows[indices[:, 0] % count])
    summed = jax.jit(passes.sum_rows, static_argnums=2)(rows, indices, False)
    assert_close([summed], [np.pad(np.float64(rows), [(0, 2), (0, 0)])[indices].sum(axis=1)])


@pytest.mark.parametrize(("shape", "dtype"), CASES)
def test_the_gradient_of_the_softmax(passes, shape, dtype):
    logits = 4 * normal(1, shape, np.float32)[0]
    logits[0] -= 30  # Below the zeros that pad a ragged end.
    targets = np.linspace(0, shape[1] - 1, shape[0]).astype(np.int32)
    weights = np.linspace(2, 0, shape[0], dtype=np.float32)
    results = jax.jit(passes.softmax_gradient, static_argnums=(3, 4))(logits, targets, weights, 0.01, dtype)

    log_z = np.log(np.exp(np.float64(logits)).sum(axis=1, keepdims=True))
    gradient = np.exp(logits - log_z) * (1 + 0.02 * log_z) - np.eye(shape[1])[targets]
    assert_close(results, (log_z[:, 0], weights[:, None] * gradient))


def test_nan_stays_in_its_row(passes):
    x, config = normal(1, (3, 20), jnp.bfloat16)[0], maxmoe.load_config(**CLAMPED).mlp
    x[1, 19] = np.nan

    @jax.jit
    def run(x):
        ones = jnp.ones_like(x)
        of_softmax = passes.softmax_gradient(x.astype(jnp.float32), jnp.arange(3), jnp.ones(3), 0.0, x.dtype)[1]
        of_activation = passes.activate(config, [x, ones]), passes.activate(config, [ones, x])
        return passes.rms_norm(x, jnp.ones(20), 1e-6), *of_activation, of_softmax

    for result in run(x):
        assert np.isnan(result).any(axis=1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("shape", "dtype", "decays"), [((3, 7), jnp.float32, False), ((2, 3, 25013), jnp.bfloat16, True)]
)
@pytest.mark.parametrize("build", BUILDS)
def test_adamw_follows_its_paper(build, shape, dtype, decays):
    keys = {"adam_b1": 0.8, "adam_b2": 0.999, "adam_eps": 1e-2, "adam_eps_root": 1e-3, "adam_weight_decay": 0.3}
    parameter, mu, root, gradient = normal(4, shape, np.float32)
    arrays, of_step = (parameter, mu, root**2, gradient.astype(dtype)), np.float32([0.5, 0.1, 1 - 0.8**3, 1 - 0.999**3])
    passes = CpuPasses(load(build))
    assert_close([passes.sum_squares(arrays[3]).sum()], [(np.float64(arrays[3]) ** 2).sum()])
    *results, squares = passes.adamw(maxmoe.load_config(**keys).optimizer, decays, arrays, of_step)

    parameter, mu, nu, gradient = map(np.float64, arrays)
    mu, nu = 0.8 * mu + 0.2 * (0.5 * gradient), 0.999 * nu + 0.001 * (0.5 * gradient) ** 2
    direction = mu / (1 - 0.8**3) / (np.sqrt(nu / (1 - 0.999**3) + 1e-3) + 1e-2)
    parameter -= 0.1 * (direction + 0.3 * decays * parameter)
    assert_close([*results, squares.sum()], [parameter, mu, nu, (parameter**2).sum()])

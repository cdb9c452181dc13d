"""The experts with the gather and the activation folded into their products, against a loop in NumPy.

With JAX_PLATFORMS=cuda this runs on the real card.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import maxmoe
from maxmoe.kernels.gmm.fused_experts import FusedMlp, Work
from maxmoe.kernels.gmm.mosaic.backend import MosaicBackend
from maxmoe.kernels.gmm.triton import TritonBackend
from maxmoe.kernels.ops.routing import sort_by_expert
from maxmoe.parallel.target import Target

TARGET = Target.of(jax.devices()[0])
pytestmark = [pytest.mark.accelerator, pytest.mark.slow, pytest.mark.skipif(TARGET.platform == "tpu", reason="GPU")]

# No tile divides its axis, the depth takes several steps, and the hidden size several tiles.
TOKENS, TOP_K, WIDTH, HIDDEN_SIZE, EXPERTS = 101, 3, 136, 264, 4


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


ACTIVATIONS = {
    "swiglu": ({}, lambda gate, up: gate * sigmoid(gate) * up),
    "clamped": (
        {"mlp_activations_limit": 1.3, "swiglu_alpha": 1.702, "swiglu_up_offset": 1.0},
        lambda gate, up: np.minimum(gate, 1.3) * sigmoid(1.702 * np.minimum(gate, 1.3)) * (up.clip(-1.3, 1.3) + 1),
    ),
    "gelu": (
        {"mlp_activations": ["gelu", "linear"]},
        lambda gate, up: gate * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) / 2 * up,
    ),
    "squared_relu": ({"mlp_activations": ["relu2"]}, lambda up: np.maximum(up, 0) ** 2),
}


def backend_of(name):
    if name == "triton":
        return TritonBackend(has_fp8=False, is_interpreted=TARGET.is_host)
    if not TARGET.is_host and TARGET.matrix_instruction != name:
        pytest.skip("It is for another generation of card.")
    if TARGET.is_host and not hasattr(plgpu, "InterpretGPUParams"):
        pytest.skip("This JAX has no interpreter for it.")
    return MosaicBackend(name, 2 if TARGET.is_host else TARGET.multiprocessors, is_interpreted=TARGET.is_host)


def loop(formula, rows, weights, projections, down, sizes, dout):
    """Gives the rows' results, and the gradients of the first four. Slopes are central differences in float64."""
    results, drows, dweights = np.zeros(rows.shape), np.zeros(rows.shape), np.zeros(len(rows))
    dprojections, ddown = np.zeros(np.shape(projections)), np.zeros(down.shape)
    for expert, own in enumerate(np.split(np.arange(sizes.sum()), np.cumsum(sizes)[:-1])):
        x, weight = np.float64(rows[own]), np.float64(weights[own, None])
        inputs = np.float64(np.asarray(x @ np.float64(projections)[:, expert], rows.dtype))
        hidden = formula(*inputs)
        results[own] = (hidden * weight) @ np.float64(down[expert])
        ddown[expert] = (hidden * weight).T @ np.float64(dout[own])
        dhidden = np.float64(dout[own]) @ np.float64(down[expert]).T
        dweights[own] = (dhidden * hidden).sum(axis=1)
        for index, step in enumerate(1e-6 * np.eye(len(inputs))[..., None, None]):
            dinput = dhidden * weight * (formula(*inputs + step) - formula(*inputs - step)) / 2e-6
            drows[own] += dinput @ np.float64(projections[index][expert]).T
            dprojections[index, expert] = x.T @ dinput
    return results, drows, dweights, *dprojections, ddown


def case(*values, is_exhaustive=False):
    return pytest.param(*values, marks=[pytest.mark.exhaustive] * (is_exhaustive and TARGET.is_host))


@pytest.mark.parametrize(
    ("backend", "activation", "dtype", "gathers"),
    [
        case("triton", "swiglu", "bfloat16", True),
        case("triton", "gelu", "float32", False),
        case("triton", "clamped", "float32", True),
        case("triton", "squared_relu", "float32", True),
        case("wgmma", "swiglu", "bfloat16", True),
        case("wgmma", "squared_relu", "bfloat16", False, is_exhaustive=True),
        case("tcgen05", "clamped", "bfloat16", True, is_exhaustive=True),
    ],
)
def test_both_passes_with_an_empty_expert_and_spare_rows(backend, activation, dtype, gathers):
    keys, formula = ACTIVATIONS[activation]
    mlp = maxmoe.load_config(**keys).mlp
    generator = np.random.default_rng(0)

    def normal(*shape, deviation=1.0):
        return (generator.normal(size=shape) * deviation).astype(jnp.dtype(dtype))

    # Expert 1 gets no row. The choices of expert number EXPERTS are another device's, and some of them get no row.
    choices = generator.choice(EXPERTS + 1, (TOKENS, TOP_K), p=[0.03, 0, 0.6, 0.25, 0.12])
    sizes = np.bincount(choices.ravel())[:EXPERTS].astype(np.int32)
    order = sort_by_expert(jnp.asarray(choices), rows=TOKENS * TOP_K - 9)
    token_of_row = np.asarray(order.token_of_row)
    weights = generator.uniform(0.2, 2, len(token_of_row)).astype(np.float32)
    tokens, dout = normal(TOKENS, WIDTH), normal(TOKENS, WIDTH)
    projections = [normal(EXPERTS, WIDTH, HIDDEN_SIZE, deviation=WIDTH**-0.5) for _ in mlp.projections]
    down = normal(EXPERTS, HIDDEN_SIZE, WIDTH)
    rows, drows = tokens[token_of_row], dout[token_of_row]
    rows[sizes.sum() :] = drows[sizes.sum() :] = weights[sizes.sum() :] = np.nan
    expected = list(loop(formula, rows, weights, projections, down, sizes, drows))
    if gathers:
        expected[:2] = [(token_of_row == np.arange(TOKENS)[:, None]) @ x for x in expected[:2]]
    experts = FusedMlp(backend_of(backend), mlp, remat_names=mlp.projections)

    @jax.jit
    def both_passes(dout, *arrays):
        out, pull_back = jax.vjp(lambda *x: experts(Work(*x, sizes, order if gathers else None)), *arrays)
        return jax.tree.leaves((out, pull_back(dout)))

    results = both_passes(*((dout, tokens) if gathers else (drows, rows)), weights, projections, down)
    for result, wanted in zip(results, expected, strict=True):
        error = np.linalg.norm(np.float64(result) - wanted, axis=-1)
        # Each of up to three roundings to bfloat16 costs 0.2%. An exact 0 must stay one.
        assert (error <= (1e-2 if dtype == "bfloat16" else 1e-5) * np.linalg.norm(wanted, axis=-1)).all()

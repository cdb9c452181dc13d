"""Each kernel of the recurrent mixers, against the recurrence in NumPy's float64."""

import functools

import jax
import numpy as np
import pytest
from jax._src import tpu_info
from jax.experimental.pallas import tpu as pltpu

from maxmoe.kernels.native import library
from maxmoe.kernels.recurrence.cpu import CpuRecurrence
from maxmoe.kernels.recurrence.interface import Tokens
from maxmoe.kernels.recurrence.triton import TritonRecurrence
from maxmoe.kernels.recurrence.xla import XlaRecurrence
from tests.kernels.builds import BUILDS, load

ROWS, HEADS, GROUP, KEY, VALUE = 2, 2, 2, 19, 35
# Whether each is the delta rule, and the decays of one of its heads.
KINDS = {"gated_delta_net": (True, 1), "kda": (True, KEY), "mamba2": (False, 1)}
KERNELS = ["cpu", *(pytest.param(name, marks=pytest.mark.slow) for name in ("xla", "triton"))]


def recurrence(kind, tokens, starts, state):
    outputs = []
    for place in range(starts.shape[1]):
        query, key, value, log_decay, strength = (x[:, place] for x in tokens)
        state = state * np.exp(log_decay)[..., None] * ~starts[:, place, None, None, None, None]
        error = value - np.einsum("bhk,bhgkv->bhgv", key, state) if KINDS[kind][0] else value
        state = state + np.einsum("bhk,bhgv->bhgkv", key, strength[..., None] * error)
        outputs.append(np.einsum("bhk,bhgkv->bhgv", query, state))
    return np.stack(outputs, axis=1), state


def case(kind, length, decay, repeats_one_key=False):
    """Documents start on the first and the last token of a chunk, and twice within one."""
    generator = np.random.default_rng(0)
    heads = (ROWS, length, HEADS)
    query, key = generator.normal(size=(2, *heads, KEY))
    key = np.broadcast_to(key[:, :1], key.shape) if repeats_one_key else key
    log_decay = -decay * generator.random((*heads, GROUP, KINDS[kind][1])) ** 4
    strength = generator.uniform(0.95 * repeats_one_key, 1, (*heads, GROUP))
    value = generator.normal(size=(*heads, GROUP, VALUE))
    starts = np.isin(np.arange(length), [63, 64, 70, 72, 128]) & np.array([[True], [False]])
    tokens = Tokens(query / KEY**0.5, key / np.linalg.norm(key, axis=-1, keepdims=True), value, log_decay, strength)
    return tokens, starts, generator.normal(size=(ROWS, HEADS, GROUP, KEY, VALUE))


def kernel_of(name, kind, operand_type="float32"):
    corrects = KINDS[kind][0]
    if name == "triton":
        return TritonRecurrence(corrects, operand_type, is_interpreted=True)
    return CpuRecurrence(corrects, library.load()) if name == "cpu" else XlaRecurrence(corrects, operand_type)


@functools.partial(jax.jit, static_argnums=0)
def both_passes(kernel, tokens, starts, state, weights):
    results, pull_back = jax.vjp(lambda tokens, state: kernel(tokens, starts, state), tokens, state)
    return results, pull_back(weights)


def weights_for(tokens, state):
    generator = np.random.default_rng(1)
    return tuple(generator.normal(size=x.shape) for x in (tokens.value_BLHGV, state))


def assert_follows_the_recurrence(kernel, kind, tokens, starts, state):
    weights = weights_for(tokens, state)
    results, gradients = both_passes(kernel, tokens, starts, state, weights)
    for found, wanted in zip(results, recurrence(kind, tokens, starts, state), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4)

    def loss(which, change):
        *moved, first_state = (x + change if number == which else x for number, x in enumerate([*tokens, state]))
        return sum(np.sum(x * w) for x, w in zip(recurrence(kind, moved, starts, first_state), weights, strict=True))

    generator = np.random.default_rng(2)
    for which, gradient in enumerate(jax.tree.leaves(gradients)):
        direction = generator.normal(size=gradient.shape)
        slope = (loss(which, 1e-6 * direction) - loss(which, -1e-6 * direction)) / 2e-6
        assert np.sum(gradient * direction) == pytest.approx(slope, abs=2e-4 * float(np.linalg.norm(gradient)) + 1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", KERNELS)
def test_outputs_and_gradients_are_those_of_the_recurrence(name, kind):
    for options in [{"decay": 0.1}, {"decay": 3}, {"decay": 500}, {"decay": 0.01, "repeats_one_key": True}]:
        assert_follows_the_recurrence(kernel_of(name, kind), kind, *case(kind, 150, **options))


@pytest.mark.slow
@pytest.mark.parametrize("build", list(BUILDS)[1:])
def test_so_are_those_of_every_other_build(build):
    for kind, (corrects, _) in KINDS.items():
        assert_follows_the_recurrence(CpuRecurrence(corrects, load(build)), kind, *case(kind, 80, decay=1))


@pytest.mark.slow
def test_tokamaxs_kernel_follows_the_recurrence_in_the_interpreter(monkeypatch):
    pytest.importorskip("tokamax")
    from maxmoe.kernels.recurrence.tokamax import TokamaxRecurrence

    as_tpu7x = functools.partial(pltpu.get_tpu_info_for_chip, pltpu.ChipVersion.TPU_7X, 1)
    monkeypatch.setitem(tpu_info.registry, "cpu", as_tpu7x)
    for decay in (0.1, 500):
        kind = "gated_delta_net"
        assert_follows_the_recurrence(TokamaxRecurrence(True, "float32"), kind, *case(kind, 100, decay))


@pytest.mark.parametrize("kind", KINDS)
def test_both_passes_of_xlas_form_lower_for_a_tpu(kind):
    tokens, starts, state = case(kind, 150, decay=1)
    traced = both_passes.trace(kernel_of("xla", kind, "bfloat16"), tokens, starts, state, weights_for(tokens, state))
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "stablehlo.while" in text and "custom_call" not in text


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", KERNELS)
def test_one_document_changes_no_bit_of_another(name, kind):
    tokens, starts, state = case(kind, 150, decay=3)
    is_changed = (np.arange(150) >= 64) & (np.arange(150) < 70)
    changed = Tokens(*(np.where(is_changed.reshape(-1, *[1] * (x.ndim - 2)), 0.5 * x, x) for x in tokens))
    before, after = (
        both_passes(kernel_of(name, kind), x, starts, state, weights_for(x, state))[0][0][0] for x in (tokens, changed)
    )
    np.testing.assert_array_equal(np.any(before != after, axis=(1, 2, 3)), is_changed)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["cpu", "xla"])
def test_a_step_is_one_token_of_the_recurrence(name, kind):
    tokens, starts, state = case(kind, 1, decay=1)
    results = jax.jit(kernel_of(name, kind).step)(tokens, state)
    for found, wanted in zip(results, recurrence(kind, tokens, starts, state), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_operands_in_bfloat16_stay_near_float32_in_both_passes(kind):
    tokens, starts, state = case(kind, 150, decay=0.1)
    found, wanted = (
        jax.tree.leaves(both_passes(kernel, tokens, starts, state, weights_for(tokens, state)))
        for kernel in (kernel_of("xla", kind, "bfloat16"), kernel_of("cpu", kind))
    )
    assert max(np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in zip(found, wanted, strict=True)) < 0.01


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["cpu", "xla", "triton"])
def test_the_backward_pass_keeps_no_more_than_a_state_for_each_chunk_beside_arrays_like_its_inputs(name, kind):
    tokens, starts, state = case(kind, 512, decay=1)
    kernel = kernel_of(name, kind)
    kept = jax.eval_shape(lambda *given: jax.vjp(lambda x, y: kernel(x, starts, y), *given)[1], tokens, state)
    padded_state = ROWS * HEADS * GROUP * 32 * 64
    assert sum(x.size for x in jax.tree.leaves(kept)) <= 2 * sum(x.size for x in tokens) + 512 // 32 * padded_state

"""The chunked delta rule, against its recurrence in NumPy's float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxmoe.kernels.ops import delta_rule
from maxmoe.kernels.ops.delta_rule import Tokens

ROWS, HEADS, GROUP, KEY, VALUE = 2, 2, 2, 5, 3


def recurrence(tokens, starts, state):
    outputs = []
    for place in range(starts.shape[1]):
        query, key, value, log_decay, strength = (x[:, place] for x in tokens)
        state = state * np.exp(log_decay)[..., None, None] * ~starts[:, place, None, None, None, None]
        correction = strength[..., None] * (value - np.einsum("bhk,bhgkv->bhgv", key, state))
        state = state + np.einsum("bhk,bhgv->bhgkv", key, correction)
        outputs.append(np.einsum("bhk,bhgkv->bhgv", query, state))
    return np.stack(outputs, axis=1), state


def case(length, decay, repeats_one_key=False):
    """Documents start on the first and the last token of a chunk, and twice within one."""
    generator, heads = np.random.default_rng(0), (ROWS, length, HEADS)
    query, key = generator.normal(size=(2, *heads, KEY))
    key = np.broadcast_to(key[:, :1], key.shape) if repeats_one_key else key
    log_decay = -decay * generator.random((*heads, GROUP)) ** 4
    strength = generator.uniform(0.95 * repeats_one_key, 1, (*heads, GROUP))
    value = generator.normal(size=(*heads, GROUP, VALUE))
    starts = np.isin(np.arange(length), [63, 64, 70, 72, 128]) & np.array([[True], [False]])
    tokens = Tokens(query, key / np.linalg.norm(key, axis=-1, keepdims=True), value, log_decay, strength)
    return tokens, starts, generator.normal(size=(ROWS, HEADS, GROUP, KEY, VALUE))


@jax.jit
def in_chunks(tokens, starts, state):
    return delta_rule.in_chunks(tokens, starts, state, jnp.float32)


@jax.jit
def gradients(tokens, starts, state, weights):
    return jax.vjp(lambda tokens, state: in_chunks(tokens, starts, state), tokens, state)[1](weights)


@pytest.mark.parametrize(
    "options", [{"decay": 0.1}, {"decay": 3}, {"decay": 500}, {"decay": 0.01, "repeats_one_key": True}], ids=str
)
def test_outputs_and_gradients_are_those_of_the_recurrence(options):
    tokens, starts, state = case(150, **options)
    expected = recurrence(tokens, starts, state)
    for found, wanted in zip(in_chunks(tokens, starts, state), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4)

    generator = np.random.default_rng(1)
    weights = tuple(generator.normal(size=x.shape) for x in expected)
    inputs = [*tokens, state]

    def loss(which, change):
        *moved, first_state = (x + change if number == which else x for number, x in enumerate(inputs))
        return sum(np.sum(x * w) for x, w in zip(recurrence(moved, starts, first_state), weights, strict=True))

    for which, gradient in enumerate(jax.tree.leaves(gradients(tokens, starts, state, weights))):
        direction = generator.normal(size=gradient.shape)
        slope = (loss(which, 1e-6 * direction) - loss(which, -1e-6 * direction)) / 2e-6
        assert np.sum(gradient * direction) == pytest.approx(slope, abs=2e-4 * float(np.linalg.norm(gradient)) + 1e-6)


def test_one_document_changes_no_bit_of_another():
    tokens, starts, state = case(150, decay=3)
    is_changed = (np.arange(150) >= 64) & (np.arange(150) < 70)
    changed = Tokens(*(np.where(is_changed.reshape(-1, *[1] * (x.ndim - 2)), 0.5 * x, x) for x in tokens))
    before, after = (in_chunks(x, starts, state)[0][0] for x in (tokens, changed))
    np.testing.assert_array_equal(np.any(before != after, axis=(1, 2, 3)), is_changed)


def test_a_step_is_one_token_of_the_recurrence():
    tokens, starts, state = case(1, decay=1)
    for found, wanted in zip(delta_rule.one_step(tokens, state), recurrence(tokens, starts, state), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_operands_in_bfloat16_stay_near_it():
    tokens, starts, state = case(150, decay=0.1)
    found = jax.jit(lambda *given: delta_rule.in_chunks(*given, jnp.bfloat16))(tokens, starts, state)[0]
    wanted = recurrence(tokens, starts, state)[0]
    assert np.linalg.norm(found - wanted) < 0.01 * np.linalg.norm(wanted)

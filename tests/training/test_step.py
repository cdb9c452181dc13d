import functools

import jax
import numpy as np
import pytest

import maxmoe
from maxmoe.training.optimizer import learning_rate
from maxmoe.training.state import create_state
from tests import reference
from tests.support import (
    ALL_LOSSES,
    assert_trees_close,
    gradient_function,
    packed_batch,
    random_weights,
    shaped,
    small_steps,
)

KEYS = ALL_LOSSES | {
    "learning_rate": 0.01,
    "warmup_steps_fraction": 0,
    "learning_rate_final_fraction": 1,
    "gradient_clipping_threshold": 0.5,
    "adam_eps": 1e-3,
    "adamw_mask": "norm,^embedding",
}


@functools.cache
def two_steps(**overrides):
    """The state and metrics after each."""
    steps = small_steps(**KEYS | overrides)
    state, step = create_state(steps.state, random_weights(steps), None), steps.lower_train().compile()
    results = []
    for _ in range(2):
        state, metrics = step(state, shaped(steps, packed_batch()))
        results.append(jax.tree.map(np.array, (state, metrics)))
    return results


def test_clipping_adamw_and_the_bias_follow_their_formulas():
    steps, gradients_of = gradient_function(**ALL_LOSSES)
    weights, first, second = random_weights(steps), {}, {}
    for count, (state, metrics) in enumerate(two_steps(), 1):
        tally, gradients = gradients_of(weights, packed_batch())
        norm = np.sqrt(sum(np.sum(gradient**2) for gradient in gradients.values()))
        assert metrics["learning/raw_grad_norm"] == pytest.approx(norm, rel=1e-5)
        assert norm > 0.5
        for name, gradient in gradients.items():
            first[name] = 0.9 * first.get(name, 0) + 0.1 * gradient * 0.5 / norm
            second[name] = 0.95 * second.get(name, 0) + 0.05 * (gradient * 0.5 / norm) ** 2
            change = first[name] / (1 - 0.9**count) / (np.sqrt(second[name] / (1 - 0.95**count)) + 1e-3)
            decay = 0 if "norm" in name or name == "embedding" else 0.1
            weights[name] = np.float32(weights[name] - 0.01 * (change + decay * weights[name]))
        for stack, counts in tally.counts.items():
            name = f"{stack}/router/bias"
            weights[name] += np.float32(1e-3 * np.sign(counts.mean(axis=1, keepdims=True) - counts))
            np.testing.assert_array_equal(state.weights[name], weights[name])
        assert_trees_close(state.weights, weights)
    assert not any("bias" in name for name in state.checkpoint_groups()["optimizer"])


def test_four_micro_batches_of_two_equal_one_batch_of_eight():
    # The rows have unequal token counts, and the second micro-batch is all padding.
    assert_trees_close(two_steps(gradient_accumulation_steps=4, per_device_batch_size=2), two_steps(), tolerance=1e-4)


def test_bfloat16_everywhere_stays_near_float32_and_keeps_the_bias_in_float32():
    state, metrics = two_steps(dtype="bfloat16", grad_dtype="bfloat16", mu_dtype="bfloat16")[-1]
    moments = state.checkpoint_groups()["optimizer"]
    assert (moments["mu/head"].dtype.name, moments["nu/head"].dtype.name) == ("bfloat16", "float32")
    for name in ("learning/loss", "learning/raw_grad_norm"):
        assert metrics[name] == pytest.approx(two_steps()[-1][1][name], rel=0.05)

    steps = small_steps(weight_dtype="bfloat16", grad_dtype="bfloat16")
    after, _ = jax.eval_shape(steps.train_step, steps.state, steps.batch)
    assert [name for name, array in after.weights.items() if array.dtype == np.float32] == ["moe_layers/router/bias"]
    assert jax.eval_shape(steps.gradients, steps.state.weights, steps.batch)[1]["head"].dtype.name == "bfloat16"


def test_evaluation_is_the_plain_next_token_loss():
    steps = small_steps(**ALL_LOSSES)
    weights, batch = random_weights(steps), packed_batch()
    expected, _ = reference.losses(steps.config, weights, batch)
    loss, tokens = jax.jit(steps.eval_step)(weights, shaped(steps, batch))
    assert (loss, tokens) == (
        pytest.approx(expected["lm_loss"] - expected["z_loss"], rel=1e-5),
        (batch.segment_ids > 0).sum(),
    )


def test_the_step_reuses_the_buffers_of_its_state():
    steps = small_steps(**KEYS)
    state_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(steps.state))
    assert steps.lower_train().compile().memory_analysis().alias_size_in_bytes == state_bytes


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, {0: 0, 5: 0.5, 10: 1, 55: 0.55, 100: 0.1, 101: 0}),
        ({"lr_schedule_type": "wsd", "wsd_decay_steps_fraction": 0.21}, {5: 0.5, 50: 1, 80: 1, 85: 0.775, 100: 0.1}),
        (
            {"lr_schedule_type": "wsd", "wsd_decay_steps_fraction": 0.31, "wsd_decay_style": "cosine"},
            {70: 1, 80: 0.775},
        ),
        ({"warmup_steps_fraction": 0, "learning_rate_schedule_steps": 1}, {0: 1, 1: 0}),
    ],
)
def test_schedules(keys, expected):
    schedule = maxmoe.load_config(learning_rate=1, **keys).schedule
    assert {step: float(learning_rate(schedule, 101, np.int32(step))) for step in expected} == pytest.approx(
        expected, abs=1e-6
    )


@pytest.mark.parametrize("backend", ["megablox", "tokamax"])
def test_interpreted_tpu_kernels_train_as_the_cpu_kernel_does(backend):
    if backend == "tokamax":
        pytest.importorskip("tokamax")
    keys = {"mtp_num_layers": 0, "base_num_decoder_layers": 1, "first_num_dense_layers": 0, "remat_policy": "full"}
    assert_trees_close(two_steps(gmm_backend=backend, **keys), two_steps(gmm_backend="cpu", **keys), tolerance=1e-4)


def test_offloaded_moments_live_on_the_host_and_change_nothing():
    moments = small_steps(optimizer_memory_host_offload=True).state.checkpoint_groups()["optimizer"]
    assert moments["nu/head"].sharding.memory_kind == "pinned_host"
    assert_trees_close(two_steps(optimizer_memory_host_offload=True), two_steps())

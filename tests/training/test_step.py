import functools
import re

import jax
import numpy as np
import pytest

import maxmoe
from maxmoe.io.errors import InputError
from maxmoe.model.layers.weights import values
from maxmoe.training.optim import spikes
from maxmoe.training.optim.optimizer import Optimizer
from maxmoe.training.optim.schedule import learning_rate
from maxmoe.training.state import new_state
from maxmoe.training.step import Steps
from tests import reference
from tests.support import (
    ALL_LOSSES,
    assert_trees_close,
    family_config,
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
ONE_LAYER = {"mtp_num_layers": 0, "base_num_decoder_layers": 1, "first_num_dense_layers": 0, "remat_policy": "full"}
ONE_LAYER |= {"attention_type": "global", "head_dim": 4}


@functools.cache
def two_steps(**overrides):
    """The state and metrics after each."""
    steps = small_steps(**KEYS | overrides)
    state, step = new_state(steps.state, random_weights(steps), steps.initial_moments), steps.lower_train().compile()
    results = []
    for _ in range(2):
        state, metrics = step(state, shaped(steps, packed_batch()))
        results.append(jax.tree.map(np.array, (state, metrics)))
    return results


def test_clipping_adamw_and_the_bias_follow_their_formulas():
    steps, gradients_of = gradient_function(**ALL_LOSSES)
    weights, first, second = random_weights(steps), {}, {}
    for count, (state, metrics) in enumerate(two_steps(), 1):
        terms, gradients = gradients_of(weights, packed_batch())
        norm = np.sqrt(sum(np.sum(gradient**2) for gradient in gradients.values()))
        assert metrics["learning/raw_grad_norm"] == pytest.approx(norm, rel=1e-5)
        assert norm > 0.5
        for name, gradient in gradients.items():
            first[name] = 0.9 * first.get(name, 0) + 0.1 * gradient * 0.5 / norm
            second[name] = 0.95 * second.get(name, 0) + 0.05 * (gradient * 0.5 / norm) ** 2
            change = first[name] / (1 - 0.9**count) / (np.sqrt(second[name] / (1 - 0.95**count)) + 1e-3)
            decay = 0 if "norm" in name or name == "embedding" else 0.1
            weights[name] = np.float32(weights[name] - 0.01 * (change + decay * weights[name]))
        for stack, counts in terms.counts.items():
            name = f"{stack}/router/bias"
            weights[name] += np.float32(1e-3 * np.sign(counts.mean(axis=1, keepdims=True) - counts))
            np.testing.assert_array_equal(state.weights[name], weights[name])
        assert_trees_close(state.weights, weights)
    assert not any("bias" in name for name in state.checkpoint_groups()["optimizer"])


def test_four_micro_batches_of_two_equal_one_batch_of_eight():
    # The rows have unequal token counts, and the second micro-batch is all padding.
    assert_trees_close(two_steps(gradient_accumulation_steps=4, per_device_batch_size=2), two_steps(), tolerance=1e-4)


@pytest.mark.slow
def test_bfloat16_everywhere_stays_near_float32_and_keeps_the_bias_in_float32():
    state, metrics = two_steps(dtype="bfloat16", grad_dtype="bfloat16", mu_dtype="bfloat16", **ONE_LAYER)[-1]
    moments = state.checkpoint_groups()["optimizer"]
    assert (moments["mu/head"].dtype.name, moments["nu/head"].dtype.name) == ("bfloat16", "float32")
    for name in ("learning/loss", "learning/raw_grad_norm"):
        assert metrics[name] == pytest.approx(two_steps(**ONE_LAYER)[-1][1][name], rel=0.05)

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


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["megablox", "tokamax"])
def test_interpreted_tpu_kernels_train_as_the_cpu_kernel_does(backend):
    if backend == "tokamax":
        pytest.importorskip("tokamax")
    assert_trees_close(two_steps(gmm_backend=backend, **ONE_LAYER), two_steps(**ONE_LAYER), tolerance=1e-4)


def test_offloaded_moments_live_on_the_host_and_change_nothing():
    moments = small_steps(optimizer_memory_host_offload=True).state.checkpoint_groups()["optimizer"]
    assert moments["nu/head"].sharding.memory_kind == "pinned_host"
    assert_trees_close(two_steps(optimizer_memory_host_offload=True, **ONE_LAYER), two_steps(**ONE_LAYER))


def test_muon_makes_each_experts_update_orthogonal_by_itself():
    config, generator = maxmoe.load_config(opt_type="muon", adam_weight_decay=0), np.random.default_rng(0)
    sizes = np.float32([1, 1e-2, 1e2])[:, None, None]
    gradients = {"experts": sizes * np.float32(generator.normal(size=(2, 3, 8, 4))), "head": np.float32([[3, -2]] * 2)}
    muon, zeros = (
        Optimizer(config.optimizer, dict.fromkeys(gradients, True), list(gradients)),
        jax.tree.map(np.zeros_like, gradients),
    )
    updates, _ = jax.jit(muon.update)(zeros, gradients, muon.initial_moments(zeros), 1.0, 0)
    for at in np.ndindex(2, 3):
        x = gradients["experts"][at].T / np.linalg.norm(gradients["experts"][at])
        for _ in range(5):
            x = 3.4445 * x + (-4.7750 * x @ x.T + 2.0315 * (x @ x.T) @ (x @ x.T)) @ x
        np.testing.assert_allclose(-updates["experts"][at], x.T, atol=1e-4)
    np.testing.assert_allclose(updates["head"], [[-1, 1]] * 2, rtol=1e-4)  # Adam's first step.


@pytest.mark.slow
def test_upcycled_experts_diverge_under_muon_and_a_step_that_is_not_finite_changes_nothing():
    config = family_config(
        "llama",
        upcycle=True,
        opt_type="muon",
        skip_step_on_spikes=True,
        max_target_length=16,
        **KEYS | {"mtp_num_layers": 0},
    )
    model, batch = maxmoe.load_model(config), packed_batch(vocab_size=37)
    steps = Steps(config, model.context.layout.mesh)
    step, state = steps.lower_train().compile(), new_state(steps.state, values(model), steps.initial_moments)
    assert not np.ptp(np.array(state.weights["moe_layers/experts/up"]), axis=1).any()
    state, metrics = step(state, shaped(steps, batch))
    assert np.ptp(np.array(state.weights["moe_layers/experts/up"]), axis=1).min() > 1e-5
    assert not metrics["learning/step_skipped"]

    state.weights["final_norm"] = state.weights["final_norm"].at[0].set(np.inf)
    before = jax.tree.map(np.array, state)
    state, metrics = step(state, shaped(steps, batch))
    assert (metrics["learning/step_skipped"], state.step) == (1, 2)
    np.testing.assert_equal(jax.tree.leaves(jax.device_get(state[1:])), jax.tree.leaves(before[1:]))


def test_a_spike_is_skipped_once_half_a_window_is_known():
    config, recent = (
        maxmoe.load_config(skip_step_on_spikes=True, skip_step_interval=8).optimizer,
        np.full((2, 8), np.nan),
    )
    judge, skipped = jax.jit(functools.partial(spikes.judge, config)), []
    for figures in ([5, 1], [4, 1.2], [5, 3], [4, 1], [5, 1], [4, 9], [np.nan, 1], [30, 1], [4, 1]):
        is_skipped, recent = judge(recent, np.float32(figures))
        skipped.append(int(is_skipped))
    assert skipped == [0, 0, 0, 0, 0, 1, 1, 1, 0]


def test_targets_that_are_only_context_enter_no_loss():
    steps, function = gradient_function(**ALL_LOSSES)
    weights, batch = random_weights(steps), packed_batch()
    is_early = batch.positions < 2
    halves = [batch._replace(loss_mask=batch.loss_mask * mask) for mask in (is_early, ~is_early)]
    sums = [function(weights, x)[0].metrics["lm_loss"] * x.in_loss.sum() for x in (*halves, batch)]
    assert sums[0] + sums[1] == pytest.approx(sums[2], rel=1e-5)
    np.testing.assert_equal(function(weights, halves[0])[0].counts, function(weights, batch)[0].counts)


def test_sgd_follows_the_clipped_gradient_and_keeps_no_moments():
    steps, gradients_of = gradient_function(**ALL_LOSSES | ONE_LAYER)
    weights, (state, metrics) = random_weights(steps), two_steps(opt_type="sgd", **ONE_LAYER)[0]
    gradients = gradients_of(weights, packed_batch())[1]
    rate = 0.01 * 0.5 / metrics["learning/raw_grad_norm"]
    moves = {name: (weights[name] - state.weights[name]) / rate for name in gradients}
    assert_trees_close(moves, gradients, tolerance=0.02)
    assert not state.checkpoint_groups()["optimizer"]


@pytest.mark.slow
def test_frozen_weights_keep_their_bits_and_get_no_moments_and_no_product():
    keys = ONE_LAYER | {"trainable_parameters_mask": "attention/,^head", "gradient_clipping_threshold": 0}
    steps, (state, _) = small_steps(**KEYS | keys), two_steps(**keys)[0]
    before, unfrozen = random_weights(steps), two_steps(**keys | {"trainable_parameters_mask": ""})[0][0]
    trained = {name for name in before if "attention/" in name or name == "head"}
    assert {name for name in before if (state.weights[name] != before[name]).any()} == trained
    assert_trees_close(*({name: x.weights[name] for name in trained} for x in (state, unfrozen)))
    assert set(state.checkpoint_groups()["optimizer"]) == {
        "count",
        *(f"{x}/{y}" for x in ("mu", "nu") for y in trained),
    }

    def expert_gradients(steps):
        return len(re.findall(r"= \w+\[8,(?:16,8|8,16)\]\S* custom-call", steps.lower_train().compile().as_text()))

    assert (
        expert_gradients(steps),
        expert_gradients(small_steps(**KEYS | keys | {"trainable_parameters_mask": ""})),
    ) == (0, 3)
    with pytest.raises(InputError, match="leaves no parameter to train"):
        small_steps(trainable_parameters_mask="router/bias")


@pytest.mark.parametrize(
    "keys",
    [
        {"trainable_parameters_mask": "embedding,nrom"},
        {"trainable_parameters_mask": "nrom", "enable_lora": True, "lora_rank": 2},
        {"adamw_mask": "embedding,nrom"},
    ],
)
def test_a_pattern_that_matches_nothing_is_refused_beside_others_too(keys):
    with pytest.raises(InputError, match="nrom matches no parameter"):
        small_steps(**keys)

"""Dead experts and the warning of collapse, from counts that are made up."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maxmoe.training.reporting.router_health import RouterHealth
from tests.support import learning_figures, small_config
from tests.training import runs

MOE = small_config(num_experts_per_tok=2, n_routing_groups=-1).moe  # It has 8 experts.


def health_of(period=10, first_step=0, idle_experts=()):
    return RouterHealth(MOE, [1, 2], period, range(first_step, 25), idle_experts)


@given(st.integers(0, 999), st.integers(1, 6), st.integers(0, 11))
def test_dead_experts_are_those_with_no_token_in_the_last_period_even_across_a_restart(seed, period, restart):
    counts = np.random.default_rng(seed).binomial(1, 0.3, size=(12, 2, 8))
    health = health_of(period)
    for step in range(12):
        health = health_of(period, step, health.record()) if step == restart else health
        assert health.add_step(step, counts[step]) == np.sum(counts[max(step + 1 - period, 0) : step + 1].sum(0) == 0)


@pytest.mark.parametrize(
    ("load", "first_step", "warning"),
    [
        (
            [200, 200, 200, 200, 9, 0, 0, 0],
            0,
            "1 of 2 MoE layers. In layer 2, 4 of 8 experts got less than 10% of an even share in steps 0 to 9.",
        ),
        ([400, 400, 0, 0, 0, 0, 0, 0], 20, "6 of 8 experts got less than 10% of an even share in steps 20 to 24."),
        ([200, 200, 200, 180, 20, 0, 0, 0], 0, None),
    ],
)
def test_one_warning_names_the_layer_and_the_keys_that_help(load, first_step, warning, caplog):
    health = health_of()
    for step in range(25):
        health.add_step(step, np.array([[100] * 8, load if step >= first_step else [100] * 8]))
    assert len(caplog.messages) == bool(warning)
    for message in caplog.messages:
        assert warning in message and "load_balance_loss_weight" in message and "routed_bias_update_rate" in message


def test_a_few_tokens_are_no_sign_of_collapse(caplog):
    health = health_of(period=1)
    for step in range(25):
        health.add_step(step, np.roll([[4, 4, 0, 0, 0, 0, 0, 0]] * 2, 2 * step, axis=1))
    assert caplog.messages == []


@pytest.mark.slow
def test_a_resumed_run_counts_the_same_dead_experts(tmp_path):
    runs.write_data(tmp_path)
    keys = {"num_experts": 64, "num_experts_per_tok": 1, "log_period": 3, "eval_interval": -1}
    keys |= {"base_num_decoder_layers": 1}
    resumed = keys | {"run_name": "resumed", "metrics_file": "resumed.jsonl"}
    assert runs.train(**keys) == runs.train(**resumed, steps=4) == runs.train(**resumed) == 0
    dead = [
        [line["learning/moe_dead_experts"] for line in learning_figures(x)]
        for x in ("out/metrics.jsonl", "resumed.jsonl")
    ]
    assert dead[0] == dead[1] and dead[0][0] > dead[0][2] > 0

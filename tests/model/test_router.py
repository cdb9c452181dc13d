import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maxmoe.kernels.ops.routing import route, sort_by_expert, unroute
from maxmoe.kernels.passes.xla import Passes
from maxmoe.model.layers import weights
from maxmoe.model.layers.moe.router import updated_bias
from tests.support import small_steps


def choices(logits, bias, **overrides):
    """Routes one token whose router logits are given."""
    router = small_steps(norm_topk_prob=False, routed_scaling_factor=1, **overrides).model.moe_layers.router
    router = weights.with_values(router, {"kernel": np.float32([logits]), "bias": np.float32(bias)})
    (experts, chosen_weights), _ = jax.jit(router)(np.ones((1, 1, 1), np.float32), np.ones((1, 1), bool))
    return dict(zip(experts[0, 0].tolist(), chosen_weights[0, 0].tolist(), strict=True))


def test_the_bias_picks_experts_and_never_weights_them():
    assert choices([3, 2, 0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 9, 0, 0]) == pytest.approx(
        {5: 0.5, 0: 1 / (1 + np.exp(-3))}
    )


def test_excluded_groups_stay_out_under_a_negative_bias():
    assert set(choices([0, 0, 0, 0, 0, 0, 2, 1], [-5] * 8, n_routing_groups=4, topk_routing_group=1)) == {6, 7}


@pytest.mark.parametrize(("count", "expected"), [(1, {0, 1}), (2, {2, 3})])
def test_a_group_scores_as_its_best_experts(count, expected):
    groups = {"n_routing_groups": 4, "topk_routing_group": 1, "routing_group_top_k": count}
    assert set(choices([9, -9, 1, 1, -9, -9, -9, -9], [0] * 8, **groups)) == expected


def test_random_routing_is_even_whatever_the_router_prefers():
    router = small_steps(use_random_routing=True).model.moe_layers.router
    router = weights.with_values(router, {"kernel": np.float32([range(1, 9)]) / 8, "bias": np.zeros(8, np.float32)})
    tokens = np.random.default_rng(0).uniform(1, 2, (1, 4000, 1)).astype(np.float32)
    np.testing.assert_allclose(jax.jit(router)(tokens, np.ones((1, 4000), bool))[1].counts_E, 1000, rtol=0.1)


@given(st.lists(st.integers(0, 2**28 - 1) | st.integers(0, 3), min_size=8, max_size=8))
def test_the_bias_moves_by_exactly_the_rate(counts):
    expected = [np.sign(sum(counts) - 8 * count) * np.float32(1e-3) for count in counts]
    np.testing.assert_array_equal(updated_bias(np.zeros(8, np.float32), np.int32(counts), 1e-3), np.float32(expected))


@given(st.integers(0, 2**32 - 1))
def test_route_and_unroute_are_each_others_gradient(seed):
    generator = np.random.default_rng(seed)
    experts = generator.integers(5, size=(7, 3))
    tokens, rows = generator.normal(size=(7, 4)).astype(np.float32), generator.normal(size=(21, 4)).astype(np.float32)
    matrix = np.eye(7)[[token for expert in range(5) for token in range(7) for e in experts[token] if e == expert]]
    permutation = sort_by_expert(experts, 21)

    routed, route_gradient = jax.vjp(lambda x: route(Passes(), x, permutation), tokens)
    summed, unroute_gradient = jax.vjp(lambda x: unroute(Passes(), x, permutation), rows)
    for result in (routed, unroute_gradient(tokens)[0]):
        np.testing.assert_array_equal(result, matrix @ tokens)
    for result in (summed, route_gradient(rows)[0]):
        np.testing.assert_allclose(result, matrix.T @ rows, atol=1e-6)

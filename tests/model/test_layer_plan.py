"""The plan of layers, and the walk that loops over its periods."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maxmoe.config.defaults import base_config, preset_config
from maxmoe.config.specs.model import periods
from maxmoe.kernels.attention.kernel import AttentionKernel
from maxmoe.kernels.ops.cross_entropy import CrossEntropy
from maxmoe.kernels.ops.log_probs import target_log_probs
from maxmoe.model.layers import weights
from maxmoe.model.sources.source import Overlay, read_part, whole
from tests.support import assert_trees_close, small_steps


def shape_of(config):
    return [(len(period.layers), period.repeats) for period in periods(config.spec.layers)]


def test_the_published_models_are_one_or_two_loops():
    assert shape_of(preset_config("deepseek3-671b")) == [(1, 3), (1, 58)]
    assert shape_of(preset_config("gpt-oss-120b")) == [(2, 18)]
    assert shape_of(preset_config("granite-4.0-h-tiny")) == [(10, 4)]
    assert [layer.spec.window for layer in preset_config("gpt-oss-120b").spec.layers[:3]] == [128, 0, 128]
    assert shape_of(base_config().replace(base_num_decoder_layers=50, mixer_pattern="mla,mla,mla,global")) == [
        (4, 12),
        (1, 2),
    ]


@given(
    layers=st.integers(1, 40),
    dense=st.integers(0, 5),
    windows=st.lists(st.booleans(), min_size=1, max_size=5),
    mixers=st.lists(st.sampled_from(["global", "mla"]), max_size=4),
)
def test_periods_visit_each_layer_once_in_order_at_its_own_place(layers, dense, windows, mixers):
    keys = {"base_num_decoder_layers": layers, "first_num_dense_layers": dense, "num_experts": 2}
    plan = (
        base_config().replace(**keys, sliding_window_size=4, sliding_window_pattern=windows, mixer_pattern=mixers).spec
    )
    visited = [
        (layer.spec, layer.stack, layer.place + repeat * sum(other.stack == layer.stack for other in period.layers))
        for period in periods(plan.layers)
        for repeat in range(period.repeats)
        for layer in period.layers
    ]
    assert visited == [layer[1:] for layer in plan.layers]
    assert all([layer.place for layer in own] == list(range(len(own))) for own in plan.stacks.values())


def test_a_window_is_fixed_when_its_layer_is_compiled():
    steps = small_steps(base_num_decoder_layers=7, sliding_window_size=3, sliding_window_pattern="true,false")
    windows = []

    def noting(self, query, key, value, visibility, sinks):
        windows.append(visibility.window)
        return query[..., : value.shape[-1]]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AttentionKernel, "__call__", noting)
        jax.eval_shape(steps.eval_step, steps.state.weights, steps.batch)
    assert windows == [3, 0, 3]  # The dense layer, and one period for the six after it.


@pytest.mark.parametrize("keys", [{}, {"shard_exp_on_fsdp": True}, {"ici_expert_parallelism": 2}])
def test_the_experts_biases_are_sharded_with_their_experts(keys):
    model = small_steps(mlp_bias=True, cpu_devices=8, **keys).model
    for name in ("gate_bias", "up_bias", "down_bias"):
        bias = weights.values(model)[f"moe_layers/experts/{name}"]
        assert bias.sharding.shard_shape(bias.shape)[1] == 1


def test_log_probabilities_and_their_gradients_follow_the_formula_without_all_logits():
    generator, backend = np.random.default_rng(0), small_steps().model.context.backends.head
    hidden, head, cotangents = (np.float32(generator.normal(size=shape)) for shape in ((11, 6), (6, 37), 11))
    targets = generator.integers(37, size=11)

    def function(hidden, head):
        found, pull_back = jax.vjp(lambda *x: target_log_probs(CrossEntropy(backend, 0, 3), *x, targets), hidden, head)
        return found, pull_back(cotangents)

    softmax = np.exp(hidden @ head) / np.exp(hidden @ head).sum(axis=1, keepdims=True)
    errors = cotangents[:, None] * (np.eye(37)[targets] - softmax)
    assert_trees_close(
        jax.jit(function)(hidden, head), (np.log(softmax[range(11), targets]), (errors @ head.T, hidden.T @ errors))
    )
    program = str(jax.make_jaxpr(function)(hidden, head))
    assert "f32[4,37]" in program and not any(f"{rows},37]" in program for rows in ("[11", "[12", "[3,4"))


def test_a_source_can_overlay_another_or_be_merged_into_it():
    class Filled(float):
        def read(self, name, index, out):
            out[...] = self

    for adds, expected in ((False, [1, 0.25]), (True, [1, 1.25])):
        source = Overlay(Filled(1), Filled(0.25), {"b"}, adds)
        assert [read_part(source, name, whole((2,)), np.float32)[0] for name in "ab"] == expected

"""QK-Clip against the Kimi K2 report's formulas."""

import functools

import jax
import numpy as np
import pytest

from maxmoe.io.errors import InputError
from maxmoe.training.optim.qk_clip import QkClip
from maxmoe.training.state import new_state
from tests import reference
from tests.reference_mixers import grouped_heads, latent_heads
from tests.support import assert_trees_close, gradient_function, packed_batch, random_weights, shaped, small_steps

DENSE = {"num_experts": 1, "base_num_decoder_layers": 2, "use_qk_clip": True}
GROUPED = DENSE | {"attention_type": "global", "head_dim": 4, "base_num_kv_heads": 2, "base_num_decoder_layers": 1}
MUON = {"opt_type": "muon", "learning_rate": 0.01, "warmup_steps_fraction": 0}


def logits_by_formula(config, weights, monkeypatch):
    """Gives each stack's largest logits as [layers, heads], over the pairs of tokens that attend."""
    outs = {name.removesuffix("/attention/out"): x for name, x in weights.items() if name.endswith("/attention/out")}
    largest = {stack: np.zeros((len(x), config.base_num_query_heads)) for stack, x in outs.items()}
    plain, heads = reference.attention, latent_heads if config.q_lora_rank else grouped_heads

    def watched(config, w, x):
        stack, layer = next((x, i) for x in outs for i, out in enumerate(outs[x]) if np.array_equal(out, w["out"]))
        found = [np.tril(query @ key.T).max() / np.sqrt(key.shape[1]) for query, key, _ in heads(config, w, x)]
        largest[stack][layer] = np.maximum(largest[stack][layer], found)
        return plain(config, w, x)

    with monkeypatch.context() as patch:
        patch.setattr(reference, "attention", watched)
        reference.losses(config, weights, packed_batch())
    return largest


def one_step(**keys):
    steps = small_steps(**keys)
    state = new_state(steps.state, random_weights(steps), steps.initial_moments)
    state, metrics = steps.lower_train().compile()(state, shaped(steps, packed_batch()))
    return jax.tree.map(np.array, (state.weights, metrics))


@pytest.mark.slow
def test_a_step_of_muon_with_mla_follows_the_report(monkeypatch):
    keys = DENSE | MUON | {"mtp_num_layers": 1}
    steps = small_steps(**keys)
    largest = logits_by_formula(steps.config, random_weights(steps), monkeypatch)
    every = np.concatenate([x.ravel() for x in largest.values()])
    threshold = float(np.median(every))

    expected, _ = one_step(**keys | {"use_qk_clip": False})
    for stack, by_head in largest.items():
        for (layer, head), logit in np.ndenumerate(by_head):
            factor = min(1, threshold / logit)
            query, kv_up = (np.hsplit(expected[f"{stack}/attention/{x}"][layer], 4)[head] for x in ("query", "kv_up"))
            query[:, :6] *= np.sqrt(factor)
            query[:, 6:] *= factor
            kv_up[:, :6] *= np.sqrt(factor)
    weights, metrics = one_step(**keys, qk_clip_threshold=threshold)
    assert_trees_close(weights, expected)
    assert metrics["learning/max_logits"] == pytest.approx(every.max(), rel=1e-5)
    assert metrics["learning/qk_clipped_heads"] == len(every) // 2


def logits_of(keys, weights):
    return gradient_function(**keys)[1](weights, packed_batch())[0].max_logits


def test_grouped_query_logits_follow_the_formula_and_only_the_queries_are_scaled(monkeypatch):
    steps = small_steps(**GROUPED)
    weights = random_weights(steps)
    largest = logits_by_formula(steps.config.replace(q_lora_rank=0), weights, monkeypatch)
    assert_trees_close(logits_of(GROUPED, weights), largest)

    threshold, name = float(np.median(largest["dense_layers"])), "dense_layers/attention/query"
    factors = np.repeat(np.minimum(1, threshold / largest["dense_layers"][0]), 4)
    found, _ = QkClip(threshold, steps.model, weights)(weights, largest)
    assert_trees_close(found, weights | {name: weights[name] * factors}, tolerance=1e-6)


def test_padding_has_no_say():
    steps, function = gradient_function(**GROUPED)
    weights, batch = random_weights(steps), packed_batch()
    nothing_but_padding = batch._replace(segment_ids=0 * batch.segment_ids)
    assert not function(weights, nothing_but_padding)[0].max_logits["dense_layers"].any()


@pytest.mark.parametrize(
    ("keys", "is_by_head"),
    [
        ({"base_num_kv_heads": 4, "attention_bias": True, "attention_sink": True}, True),
        ({"use_qk_norm": True, "qk_norm_across_heads": True, "attention_bias": True}, True),
        ({"use_qk_norm": True, "zero_centered_norms": True}, False),
    ],
)
def test_the_clipped_weights_give_the_threshold_on_the_same_batch(keys, is_by_head):
    steps = small_steps(**GROUPED | keys)
    weights = random_weights(steps)
    before = logits_of(GROUPED | keys, weights)
    logits, threshold = before["dense_layers"], float(np.median(before["dense_layers"]))
    clipped, _ = QkClip(threshold, steps.model, weights)(weights, before)
    expected = np.minimum(logits, threshold) if is_by_head else logits * threshold / logits.max()
    assert_trees_close(logits_of(GROUPED | keys, clipped), {"dense_layers": expected})

    untouched, _ = QkClip(1e4, steps.model, weights)(weights, before)
    np.testing.assert_equal(jax.device_get(untouched), weights)


@functools.cache
def after_a_step(**layout):
    model = GROUPED | {"num_experts": 4, "first_num_dense_layers": 0, "base_num_decoder_layers": 2}
    weights, metrics = one_step(**model | layout, opt_type="sgd", qk_clip_threshold=4)
    assert 0 < metrics["learning/qk_clipped_heads"] < 8
    return weights["moe_layers/attention/query"], metrics["learning/max_logits"], metrics["learning/qk_clipped_heads"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"ici_tensor_parallelism": 4, "ici_context_parallelism": 2, "context_parallel_strategy": "ring"}
        | {"gradient_accumulation_steps": 2, "use_batch_split_schedule": True, "batch_split_factor": 2},
        {"ici_pipeline_parallelism": 2, "ici_context_parallelism": 2, "per_device_batch_size": 1},
    ],
)
def test_it_is_the_same_on_any_mesh_and_under_accumulation(layout):
    assert_trees_close(after_a_step(**{"cpu_devices": 8, "per_device_batch_size": 0.5} | layout), after_a_step())


def test_it_needs_no_memory_for_all_pairs_of_tokens():
    steps = small_steps(**GROUPED, max_target_length=1000)
    assert "1000,1000" not in str(jax.make_jaxpr(steps.gradients)(steps.state.weights, steps.batch))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"trainable_parameters_mask": "mlp"}, "scales dense_layers/attention/query, which .* freezes"),
        ({"enable_lora": True, "lora_rank": 2}, "which LoRA freezes"),
        ({"attn_logits_soft_cap": 30}, "the cap bounds the logits already"),
        ({"use_tokamax_splash": True, "use_max_logit_estimate": 30}, "never finds the largest logit"),
        ({"attention_type": "gated_delta_net"}, "this model has none"),
    ],
)
def test_what_it_cannot_clip_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        small_steps(**GROUPED | keys)

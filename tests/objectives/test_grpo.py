"""GRPO's loss against the papers' formulas, with the experts of a sampler replayed."""

import functools

import jax
import numpy as np
import pytest

from maxmoe.data import packing
from maxmoe.data.records.documents import with_context_marked
from maxmoe.objectives.rollouts import Rollouts
from tests import reference
from tests.objectives import helpers
from tests.support import assert_trees_close, small_steps

TEMPERATURE, LOW, HIGH, BETA = 0.7, 0.1, 0.15, 0.3
GRPO = {"use_grpo": True, "reward_functions_path": "unread.py", "reward_functions": "f,g", "grpo_beta": BETA}
GRPO |= {"decode_sampling_temperature": TEMPERATURE, "grpo_epsilon": LOW, "epsilon_high": HIGH, "num_iterations": 2}
GRPO |= helpers.ONE_LAYER | {"base_num_decoder_layers": 2}

_generator = np.random.default_rng(0)
SIZES = [(3, 5), (3, 1), (1, 9), (1, 4), (6, 10), (6, 2)]  # Of the prompt and the completion. Two rows are padding.
IDS = [_generator.integers(264, size=sum(sizes)) for sizes in SIZES]
EXPERTS = _generator.permuted(np.tile(np.arange(8), (8, 16, 2, 1)), axis=-1)[..., :2]  # No router would choose these.
ADVANTAGES = np.array([1.2, -1.2, -0.5, 0.5, 0.9, -0.3, 0, 0])
REWARDS = {"f": np.r_[1:7, 0, 0], "g": np.r_[[-1] * 6, 0, 0]}
NOISE = _generator.normal(0, 0.2, (6, 16)) + np.array([0.3, -0.3, 0.3, -0.3, 0, 0])[:, None]
NOISE[5] = 0
GAPS = _generator.normal(0, 0.8, (8, 16))  # The old log-probabilities less the sampler's. Some weights are truncated.


def completion_log_probs(config, weights, replays):
    """Gives each completion's log-probabilities, and the share of the replayed experts that the router did not want."""
    own_choice, found, unwanted = reference.choose, [], []
    for row, (ids, (_, new)) in enumerate(zip(IDS, SIZES, strict=True)):
        sampled = iter(EXPERTS[row, : len(ids) - 1].swapaxes(0, 1).reshape(-1, 2))

        def choose(config, scores, bias, _, sampled=sampled):
            experts, own = next(sampled), own_choice(config, scores, bias)
            unwanted.extend(expert not in own[0] for expert in experts)
            return (experts, config.routed_scaling_factor * scores[experts] / scores[experts].sum()) if replays else own

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(reference, "choose", choose)
            found.append(helpers.log_probs(config, weights, ids, TEMPERATURE)[-new:])
    return found, np.mean(unwanted)


@functools.cache
def before_the_update(replays=True):
    steps = small_steps(**GRPO)
    own = completion_log_probs(steps.config, helpers.policy_and_reference(steps)[0], replays)[0]
    return [x + noise[: len(x)] for x, noise in zip(own, NOISE, strict=True)]


@functools.cache
def results(**keys):
    steps = small_steps(**GRPO | keys)
    runs = [[with_context_marked(ids, np.arange(len(ids)) >= old)] for ids, (old, _) in zip(IDS, SIZES, strict=True)]
    rows, old_log_probs = packing.pack([*runs, [], []], 16), np.zeros((8, 16))
    old_log_probs[rows.in_loss] = np.concatenate(before_the_update(steps.config.routing_replay))
    old_log_probs[5] = np.nan  # This row is as at its first use.
    sampler_log_probs = np.zeros((8, 16))
    sampler_log_probs[rows.in_loss] = np.concatenate(
        [
            old - gaps[: len(old)]
            for old, gaps in zip(before_the_update(steps.config.routing_replay), GAPS, strict=False)
        ]
    )
    lengths, is_cut = rows.in_loss.sum(axis=1), np.arange(8) == 4
    batch = Rollouts(rows, sampler_log_probs, old_log_probs, EXPERTS, ADVANTAGES, REWARDS, lengths, is_cut)
    policy, start = helpers.policy_and_reference(steps)
    frozen = dict.fromkeys(steps.state.frozen_models, start)
    terms, gradients = jax.device_get(jax.jit(steps.gradients)(policy, helpers.shaped_like(steps, batch), frozen))
    return terms._replace(by_token=terms.by_token.reshape(8, 16)), gradients


@pytest.mark.parametrize(
    "keys",
    [
        {},
        pytest.param({"loss_algo": "gspo-token"}, marks=pytest.mark.slow),
        pytest.param({"loss_agg_mode": "token-mean", "routing_replay": False}, marks=pytest.mark.slow),
        pytest.param({"loss_agg_mode": "sequence-mean", "grpo_beta": 0}, marks=pytest.mark.slow),
        pytest.param({"use_bias_correction_kl": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_loss_and_its_gradients_follow_the_formula(keys):
    steps = small_steps(**GRPO | keys)
    config, (policy, start) = steps.config, helpers.policy_and_reference(steps)
    of_reference = completion_log_probs(config, start, replays=False)[0]
    before = before_the_update(config.routing_replay)
    gaps = [row[: len(old)] for row, old in zip(GAPS, before, strict=False)]

    def formula(weights):
        own, unwanted = completion_log_probs(config, weights, config.routing_replay)
        losses, divergences, clipped = [], [], []
        for new, old, gap, of_start, advantage in zip(own, before, gaps, of_reference, ADVANTAGES, strict=False):
            # GSPO's own objective has one ratio for a completion. Its form by token must have the same gradient.
            ratio = np.exp(new - old) if config.loss_algo == "grpo" else np.full(len(new), np.exp(np.mean(new - old)))
            gain = np.minimum(ratio * advantage, np.clip(ratio, 1 - LOW, 1 + HIGH) * advantage)
            divergences.append(np.exp(of_start - new) - (of_start - new) - 1)
            if config.use_bias_correction_kl:
                divergences[-1] *= np.exp(new - old) * np.minimum(np.exp(gap), 3)
            weight = np.minimum(np.exp(gap), 3) if config.loss_algo == "grpo" else np.minimum(np.exp(gap), 3).mean()
            losses.append(config.grpo_beta * divergences[-1] - weight * gain)
            clipped.extend(gain < ratio * advantage)
        loss = {
            "token-mean": np.concatenate(losses).mean(),
            "sequence-mean": np.mean([x.sum() for x in losses]),
            "sequence-mean-token-mean": np.mean([x.mean() for x in losses]),
        }[config.loss_agg_mode]
        gap = np.abs(np.concatenate(gaps)).mean()
        found = {"grpo_loss": loss, "clipped_share": np.mean(clipped), "sampler_logprob_gap": gap}
        kl = {"kl": np.mean([x.mean() for x in divergences])} if config.grpo_beta else {}
        return found | kl | {"routing_mismatch": unwanted}

    (terms, gradients), expected = results(**keys), formula(policy)
    expected |= {"reward": 2.5, "reward_f": 3.5, "completion_length": 31 / 6, "cut_share": 1 / 6, "total_weights": 31}
    assert 0.1 < expected["clipped_share"] < 0.9 and terms.loss == terms.metrics["grpo_loss"]
    assert {name: terms.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert ("kl" in terms.metrics) == bool(steps.state.frozen_models) == bool(config.grpo_beta)
    np.testing.assert_allclose(terms.by_token[terms.by_token != 0], np.concatenate(before), atol=1e-4)
    helpers.assert_gradients_follow(lambda weights: formula(weights)["grpo_loss"], policy, gradients)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [helpers.SPREAD, helpers.SPLIT, helpers.PIPELINE], ids=["mesh", "split", "pipeline"])
def test_any_layout_gives_one_devices_numbers(layout):
    assert_trees_close(results(loss_algo="gspo-token", **layout), results(loss_algo="gspo-token"), 2e-4)

"""GRPO and DPO against what TRL's own trainers compute. scripts/fixtures/trl_losses.py made the fixture."""

import jax
import numpy as np
import pytest

from maxmoe.data import packing
from maxmoe.data.records.documents import CONTEXT_BIT, SEGMENT_BIT, with_context_marked
from maxmoe.objectives.rollouts import Rollouts
from maxmoe.parallel.mesh import build_mesh
from maxmoe.parallel.process import runtime
from maxmoe.rl.episode import Episode
from maxmoe.rl.rewards import advantages
from maxmoe.training.step import Steps
from tests.objectives import helpers
from tests.support import FIXTURES, family_config, stored_weights

TRL = dict(np.load(FIXTURES / "trl_losses.npz"))
GRPO = {"use_grpo": True, "reward_functions_path": "unread.py", "reward_functions": "f,g", "routing_replay": False}
GRPO |= {"decode_sampling_temperature": 0.7, "grpo_beta": 0.3, "grpo_epsilon": 0.05, "epsilon_high": 0.08}


def step_function(**keys):
    config = family_config("qwen3_moe", max_target_length=16, load_balance_loss_weight=0, **keys)
    steps = Steps(config, build_mesh(config.mesh, runtime.devices(config.run)))
    policy, compiled = stored_weights(config), jax.jit(steps.gradients)
    frozen = {"reference": {name: 0.9 * policy[name] for name in steps.state.frozen_models["reference"]}}
    return lambda batch: jax.device_get(compiled(policy, helpers.shaped_like(steps, batch), frozen))


def assert_as_in_trl(case, terms, gradients):
    assert terms.loss == pytest.approx(TRL[f"{case}/loss"], abs=1e-5)
    ranked = np.sort(np.concatenate([np.ravel(x) for x in gradients.values()]))
    for found, name in ((ranked[::16], "ranked"), (gradients["embedding"], "embedding")):
        expected = TRL[f"{case}/{name}"]
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(expected).max(), err_msg=name)


def rollouts(use):
    """In the use "episodes", some tokens of each completion stand for a tool's output."""
    is_written = TRL["grpo/completion_mask"].astype(bool)
    is_sampled = is_written & TRL["grpo/tool_mask"].astype(bool) if use == "episodes" else is_written
    lengths = is_sampled.sum(axis=1)
    runs = [
        [with_context_marked(ids[: 3 + length], np.r_[[False] * 3, in_loss[:length]])]
        for ids, in_loss, length in zip(TRL["grpo/ids"], is_sampled, is_written.sum(axis=1), strict=True)
    ]
    rows = packing.pack(runs, 16)
    of_sampler, old = np.zeros((8, 16)), np.full((8, 16), np.nan)
    of_sampler[rows.in_loss] = TRL["grpo/sampling_per_token_logps"][is_sampled]
    if use != "first":
        old[rows.in_loss] = TRL["grpo/old_per_token_logps"][is_sampled]
    rewards = dict(zip("fg", TRL["grpo/rewards"].T, strict=True))
    return Rollouts(
        rows, of_sampler, old, np.zeros((8, 16, 1, 2)), TRL["grpo/advantages"], rewards, lengths, lengths == 8
    )


def test_advantages_leave_out_what_no_function_scored():
    found = advantages(np.reshape([Episode(None, rewards=list(x)).reward for x in TRL["grpo/rewards"]], (2, 4)))
    np.testing.assert_allclose(found.ravel(), TRL["grpo/advantages"], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["grpo", "gspo-token"])
@pytest.mark.parametrize("aggregation", ["sequence-mean-token-mean", "token-mean", "sequence-mean"])
def test_grpo_has_trls_loss_and_gradients_with_a_sampler_that_rounds(algorithm, aggregation):
    step = step_function(**GRPO, per_device_batch_size=8, loss_algo=algorithm, loss_agg_mode=aggregation)
    assert len(set(rollouts("first").lengths)) > 2  # Otherwise the aggregations would not differ.
    for use in ("first", "episodes", "later"):
        case = f"{algorithm}/{aggregation}/{use}"
        terms, gradients = step(rollouts(use))
        assert_as_in_trl(case, terms, gradients)
        assert TRL[f"{case}/truncated"] > 0 and (terms.metrics["clipped_share"] > 0) == (use != "first")
        assert terms.metrics["sampler_logprob_gap"] == pytest.approx(TRL[f"{case}/gap"], rel=1e-5)
        if algorithm == "grpo":  # Under GSPO, TRL counts completions and not tokens.
            assert terms.metrics["clipped_share"] == pytest.approx(TRL[f"{case}/clipped"])
    assert terms.metrics["reward"] == pytest.approx(TRL["grpo/mean_reward"])
    assert terms.metrics["reward_f"] == pytest.approx(np.nanmean(TRL["grpo/rewards"][:, 0]))


@pytest.mark.slow
def test_dpo_has_trls_loss_and_gradients():
    fields = (TRL[f"dpo/{name}"] for name in ("input_ids", "completion_mask", "attention_mask"))
    sides = [
        with_context_marked(ids[kept > 0], in_loss[kept > 0] > 0) for ids, in_loss, kept in zip(*fields, strict=True)
    ]
    for rejected in sides[3:]:
        rejected[0] |= CONTEXT_BIT | SEGMENT_BIT
    rows = packing.pack([[np.concatenate(pair)] for pair in zip(sides[:3], sides[3:], strict=True)], 16)
    terms, gradients = step_function(use_dpo=True, dpo_beta=0.7, per_device_batch_size=3)(rows)
    assert_as_in_trl("dpo", terms, gradients)
    assert terms.metrics["dpo_reward_margin"] == pytest.approx(TRL["dpo/margin"], rel=1e-4)

"""GRPO on episodes: its batches, taking turns and running ahead, on one host and on several."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import maxmoe
from maxmoe.commands import cli
from maxmoe.commands.plan import plan
from maxmoe.model.layers import weights
from maxmoe.objectives.objective import Present
from maxmoe.rl.policy import Policy
from tests.objectives import helpers
from tests.rl import runs
from tests.rl.runs import episodes, metric, numbers, train, train_on_hosts
from tests.rl.scripted import order_of
from tests.support import learning_figures, random_weights, small_steps, sweep


@pytest.fixture(autouse=True)
def files():
    runs.write_files()


def small_run(**keys):
    steps = small_steps(**runs.KEYS | keys, chat_template=runs.TEMPLATE)
    arrays = random_weights(steps)
    return steps, arrays, weights.with_values(steps.model, jax.device_put(arrays))


def assert_routing_is_the_models(model, ids, experts):
    expected, _ = model.routing(np.r_[ids, np.zeros(64, int)][None, :64])
    np.testing.assert_array_equal(np.sort(experts), np.sort(np.moveaxis(expected[:, 0, : len(experts)], 0, 1)))


@pytest.mark.slow
def test_a_batch_of_episodes_has_the_formulas_loss_and_gradient():
    keys = {"decode_sampling_temperature": 0.7, "grpo_beta": 0, "loss_agg_mode": "token-mean", "scale_rewards": "batch"}
    steps, arrays, model = small_run(**keys)
    objective = steps.objective
    objective.present = lambda: Present(0, 1, model)
    source = objective.open_source(objective.open_dataset(8, True), steps.batch, None)
    batch = source.take()
    played = source.metrics["episodes"]
    assert len({x["turns"] for x in played}) > 1

    def log_probs(arrays):
        return [
            helpers.log_probs(steps.config, arrays, np.array(x["ids"]), 0.7)[np.bool(x["loss_mask"][1:])]
            for x in played
        ]

    before = log_probs(arrays)
    for row, episode in enumerate(played):
        np.testing.assert_allclose(episode["log_probs"], before[row], atol=1e-4)
        assert_routing_is_the_models(model, episode["ids"], batch.sampled_experts[0, row, : len(episode["ids"]) - 1])
    rewards = np.reshape([x["reward"] for x in played], (2, 4))
    advantages = ((rewards - rewards.mean(1, keepdims=True)) / (rewards.std(ddof=1) + 1e-4)).ravel()

    def loss(arrays):
        pairs = zip(log_probs(arrays), before, advantages, strict=True)
        return -np.concatenate([np.exp(new - old) * advantage for new, old, advantage in pairs]).mean()

    terms, gradients = jax.device_get(jax.jit(steps.gradients)(arrays, batch))
    assert terms.loss == pytest.approx(loss(arrays), abs=1e-4)
    assert terms.metrics["total_weights"] == sum(map(len, before)) and terms.metrics["routing_mismatch"] == 0
    helpers.assert_gradients_follow(loss, arrays, gradients)


@pytest.mark.slow
def test_each_token_keeps_the_probability_and_the_experts_under_which_it_was_drawn():
    steps, old, model = small_run(max_new_tokens=20, max_target_length=64)
    new = helpers.policy_and_reference(steps)[0]
    policy = Policy(steps.config)
    policy.rows = 8
    policy.follow(model, 0)
    number = policy.start(order_of(["a"], number=1))
    engine = policy._actor._engine
    while not any(len(text.request.ids) == 5 for text in engine.scheduler.shards[0].running):
        policy._actor.advance()
    updated = weights.with_values(steps.model, jax.device_put(new))
    policy.follow(updated, 1)
    ((episode,),) = policy.finish(number).groups

    is_sampled = episode.is_sampled[1:]
    under_old, under_new = (helpers.log_probs(steps.config, x, np.array(episode.ids))[is_sampled] for x in (old, new))
    np.testing.assert_allclose(episode.log_probs, np.r_[under_old[:5], under_new[5:]], atol=1e-4)
    assert np.abs(under_old - under_new)[:5].max() > 1e-2 and (episode.first_step, len(episode.turns)) == (0, 2)
    read_before = len(episode.prompt.ids) + 4
    assert_routing_is_the_models(model, episode.ids, episode.experts[:read_before])
    assert len(episode.experts) == len(episode.ids) - 1
    policy.close()


@pytest.mark.slow
def test_the_next_turn_reads_the_earlier_ones_from_the_cache(monkeypatch):
    steps, _, model = small_run(max_new_tokens=20, max_target_length=64)
    policy = Policy(steps.config)
    policy.rows = 8
    policy.follow(model, 0)
    requests = []
    add = policy._actor._engine.add
    monkeypatch.setattr(policy._actor._engine, "add", lambda request: (requests.append(request), add(request)))
    policy.finish(policy.start(order_of(["a"], number=1)))
    assert [request.cached_tokens for request in requests] == [0, 32]
    policy.close()


@pytest.mark.slow
def test_a_broken_environment_saves_and_the_run_resumes_to_the_same_rollouts(capsys):
    keys = {"steps": 6, "enable_data_shuffling": False}
    assert train("whole", **keys) == 0
    assert "completion_length: " in (output := capsys.readouterr().out) and ", turns: " in output
    Path("break at 7").touch()
    assert train("parts", **keys) == 2 and Path("runs/parts/checkpoints/3").exists()
    assert "The environment Game's step" in capsys.readouterr().err
    Path("break at 7").unlink()
    assert train("parts", **keys) == 0
    assert episodes("parts") == episodes("whole") and learning_figures("parts.jsonl") == learning_figures("whole.jsonl")

    by_step = [episodes("whole")[8 * step : 8 * step + 8] for step in range(6)]
    assert metric("whole", "learning/turns") == [1.5, 2, 2.5, 1.5, 2, 2.5]
    assert metric("whole", "learning/total_weights") == [sum(sum(x["loss_mask"]) for x in step) for step in by_step]
    assert metric("whole", "learning/reward") == pytest.approx(
        [np.mean([x["reward"] for x in step]) for step in by_step]
    )
    assert (
        metric("whole", "learning/staleness") == [0] * 6 and max(metric("whole", "learning/sampler_logprob_gap")) < 1e-5
    )


@pytest.mark.slow
def test_episodes_that_reach_max_turns_are_counted_as_cut():
    assert train("a", steps=3, max_turns=2, enable_data_shuffling=False) == 0
    assert metric("a", "learning/cut_share") == [0, 0.5, 0.5] and metric("a", "learning/turns") == [1.5, 1.5, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "staleness"),
    [
        pytest.param({"off_policy_steps": 2}, 2, marks=pytest.mark.exhaustive),
        (
            {
                "off_policy_steps": 1,
                "cpu_devices": 3,
                "sampler_devices_fraction": 0.667,
                "rollout_expert_parallelism": 2,
            },
            1,
        ),
        pytest.param({"off_policy_steps": 1, "num_iterations": 2}, 1, marks=pytest.mark.exhaustive),
    ],
    ids=["shared", "own devices", "two uses"],
)
def test_running_ahead_is_bounded_and_trains_each_prompt_once_a_pass_across_a_restart(keys, staleness):
    uses = keys.get("num_iterations", 1)
    for steps in (3, 16 * uses):
        assert train("a", **keys, steps=steps, num_epoch=2, eval_interval=5) == 0
    trained = numbers("a")
    assert sorted(trained[:16]) == sorted(trained[16:]) == list(range(16))
    assert train("in_turns", steps=16, num_epoch=2) == 0
    assert trained == numbers("in_turns")  # Long episodes keep their place among short ones.
    assert max(metric("a", "learning/staleness")) == staleness and len(metric("a", "learning/staleness")) == 16 * uses
    assert max(metric("a", "learning/sampler_logprob_gap")) > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("ahead", [0, 1])
def test_groups_with_equal_rewards_give_way_to_the_next_prompts(ahead):
    keys = {"max_replaced_groups": 1, "enable_data_shuffling": False, "off_policy_steps": ahead}
    for steps in (2, 6):
        assert train("a", **keys, steps=steps) == 0
    assert numbers("a") == [number for number in range(16) if number % 4 != 1]
    assert metric("a", "rollouts/replaced_groups") == [1, 0, 1, 1, 0, 1]
    with_the_flat_group = (8 * metric("a", "learning/reward")[0] + 4 * 2 * 0.5) / 12
    assert metric("a", "rollouts/reward_before_replacing")[0] == pytest.approx(with_the_flat_group)


@pytest.mark.slow
def test_a_run_whose_rewards_always_hang_saves_and_stops(capsys):
    Path("slow.py").write_text("import time\ndef slow(completions, **kwargs): time.sleep(1000)")
    keys = {"reward_functions_path": "slow.py", "reward_functions": "slow", "reward_worker_timeout_seconds": 0.3}
    assert train("a", **keys, steps=5) == 1 and Path("runs/a/checkpoints/2").exists()
    assert "The reward function slow has timed out" in capsys.readouterr().err
    assert metric("a", "rollouts/reward_timeouts") == [8, 8] and metric("a", "learning/reward") == [None, None]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_hosts_that_share_their_devices_play_the_episodes_of_one():
    keys = {"steps": 3, "adam_eps": 1e-3, "eval_interval": 3}
    assert train("alone", **keys) == 0
    codes, outputs = train_on_hosts(2, "two", **keys, per_device_batch_size=4)
    assert codes == [0, 0], outputs
    for split in ("train", "eval"):
        assert [x["ids"] for x in episodes("two", split)] == [x["ids"] for x in episodes("alone", split)]


@pytest.mark.slow
@pytest.mark.parametrize("ahead", sweep([0, 1], 1))
def test_a_run_with_a_host_that_only_samples_survives_a_kill(ahead):
    keys = {"steps": 8, "eval_interval": 8, "checkpoint_period": 2, "enable_data_shuffling": False}
    apart = keys | {"sampler_devices_fraction": 0.5, "off_policy_steps": ahead}
    Path("kill at 11").touch()
    codes, outputs = train_on_hosts(2, "a", **apart)
    assert codes[1] == -9 and Path("runs/a/checkpoints/2").exists(), outputs
    Path("kill at 11").unlink()
    codes, outputs = train_on_hosts(2, "a", **apart)
    assert codes == [0, 0] and "Resuming at step" in outputs[0], outputs
    assert numbers("a") == list(range(16)) and max(metric("a", "learning/staleness")) == ahead
    if not ahead:
        assert train("alone", **keys) == 0
        assert episodes("a") == episodes("alone") and episodes("a", "eval") == episodes("alone", "eval")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_hosts_train_and_two_sample_and_all_end_alike_on_a_broken_environment():
    keys = {"sampler_devices_fraction": 0.5, "per_device_batch_size": 4, "rollout_tensor_parallelism": 2}
    Path("break at 5").touch()
    codes, outputs = train_on_hosts(4, "a", **keys, steps=4, enable_data_shuffling=False)
    assert codes == [2] * 4 and "The environment Game's step" in outputs[0], outputs
    assert Path("runs/a/checkpoints/2").exists() and max(metric("a", "learning/sampler_logprob_gap")) < 1e-5


def test_show_data_prints_a_prompt_as_its_episode_starts(capsys):
    assert cli.run(["train", "calculator.yml", "show_data=1", "enable_data_shuffling=false"]) == 0
    assert capsys.readouterr().out.split("\n")[-2][1::2] == "+>"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sampler_devices_fraction": 0.5}, "each a whole number of the job's devices, of which there are 1"),
        ({"environment": "Gmae"}, "has no class Gmae. Did you mean Game?"),
        ({"tools": "add"}, "name the Python file that defines it"),
        ({"tools": "Game", "tools_path": "game.py"}, "none of the known formats of tool calls"),
        ({"max_replaced_groups": 1, "steps": -1, "learning_rate_schedule_steps": -1}, "give steps a number"),
        ({"cpu_devices": 2, "rollout_data_parallelism": 3}, "rollout_data_parallelism=3 must equal the sampler's 2"),
    ],
)
def test_what_cannot_be_played_is_refused(keys, message, capsys):
    assert train("a", **keys) == 2
    assert message in capsys.readouterr().err


def test_an_environment_without_grpo_is_refused(capsys):
    assert cli.run(["train", "smoke.yml", "environment_path=game.py", "environment=Game"]) == 2
    assert "has no effect with use_grpo=False" in capsys.readouterr().err


def test_plan_counts_each_role_on_its_own_devices():
    def report(**keys):
        config = maxmoe.load_config("recipes/qwen3-30b-grpo-h100-16.yml", report_file="plan.json", **keys)
        assert plan(config) == 0
        return json.loads(Path("plan.json").read_text())

    apart = report()
    together = report(sampler_devices_fraction=1, compile_topology_num_slices=1, off_policy_steps=0)
    assert apart["fits"] and apart["hbm_bytes_by_part"]["sampler's weights"] == 0
    assert apart["hbm_bytes_by_part"]["weights"] == together["hbm_bytes_by_part"]["weights"]
    assert apart["sampler_hbm_bytes_by_part"]["weights"] == together["hbm_bytes_by_part"]["sampler's weights"]
    assert not report(rollout_expert_parallelism=1, dtype="float32", per_device_batch_size=1)["fits"]
    assert report(dtype="float32", per_device_batch_size=1)["fits"]

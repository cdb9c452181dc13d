"""Sampling for GRPO, and whole runs of it."""

import functools
import json
import re
import shutil
import socket
import typing
from pathlib import Path

import jax
import numpy as np
import pytest

import maxmoe
from maxmoe.commands import cli
from maxmoe.config.parsing.fields import ExpertFormat
from maxmoe.data.encoding.prompts import Prompt
from maxmoe.data.tokenization.tokenizers import load_tokenizer
from maxmoe.generation.engine.request import Strategy
from maxmoe.model.layers import weights
from maxmoe.objectives.objective import Present
from maxmoe.parallel.process import runtime
from maxmoe.parallel.roles import Roles
from maxmoe.rl.policy import Policy
from maxmoe.rl.reward_arguments import TrainerState
from maxmoe.rl.rounds import Order
from tests.objectives import helpers
from tests.support import (
    FAMILIES,
    FIXTURES,
    SMALL,
    arguments,
    family_config,
    learning_figures,
    random_weights,
    saved_arrays,
    small_steps,
    start_command,
    sweep,
)

PROMPTS = [np.array(ids) for ids in ([5, 6, 7], [9], [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12])]
STRATEGY = Strategy(0.7, 0, 1.0)


def sample_groups(config, model, prompts, size, strategy):
    keys = {"use_grpo": True, "reward_functions": "exact_match", "reward_functions_path": ""}
    policy = Policy(config.with_values(**keys), Roles([], runtime.devices(config.run)))
    policy.rows = size * len(prompts)
    policy.follow(model, 0)
    records = [Prompt(ids, "", {"answer": ""}) for ids in prompts]
    groups = policy.finish(policy.start(Order(records, size, strategy, [1], 0, [], TrainerState(0, 1, 0, 1)))).groups
    return [episode for group in groups for episode in group]


def assert_routing_is_the_models(model, episode):
    experts, _ = model.routing(np.r_[episode.ids[:-1], np.zeros(16, int)][None, :16])
    expected = np.moveaxis(experts[:, 0, : len(episode.ids) - 1], 0, 1)
    np.testing.assert_array_equal(np.sort(episode.experts), np.sort(expected))


@pytest.mark.slow
@pytest.mark.parametrize(
    "mesh", [{}, {"cpu_devices": 8, "ici_tensor_parallelism": 2, "ici_expert_parallelism": 2}], ids=["alone", "mesh"]
)
def test_a_group_has_its_prompts_scores_experts_and_endings(mesh):
    ends = list(range(0, 264, 6))
    keys = helpers.ONE_LAYER | {"base_num_decoder_layers": 2, "num_generations": 5, "max_new_tokens": 6}
    steps = small_steps(**keys, eos_token_ids=ends)
    arrays = random_weights(steps)
    model = weights.with_values(steps.model, jax.device_put(arrays))
    episodes = sample_groups(steps.config.replace(**mesh), model, PROMPTS, 5, STRATEGY)
    assert len({tuple(x.ids) for x in episodes}) == 15

    for prompt, episode in zip(np.repeat(np.array(PROMPTS, object), 5), episodes, strict=True):
        new = episode.ids[len(prompt) :]
        expected = helpers.log_probs(steps.config, arrays, np.r_[prompt, new], temperature=0.7)[-len(new) :]
        np.testing.assert_allclose(episode.log_probs, expected, atol=1e-4)
        assert_routing_is_the_models(model, episode)
        assert episode.is_cut == (new[-1] not in ends) and not np.isin(new[:-1], ends).any()
        assert not episode.is_cut or len(new) == min(6, 16 - len(prompt))
    assert {x.is_cut for x in episodes} == {True, False}


KEYS = SMALL | helpers.ONE_LAYER | {"use_grpo": True, "num_generations": 4, "max_new_tokens": 4}
KEYS |= {"reward_functions_path": "rewards.py", "reward_functions": "varied", "learning_rate": 0.01}
KEYS |= {"learning_rate_schedule_steps": 8, "warmup_steps_fraction": 0, "enable_report": False}
KEYS |= {"dataset_type": "grain", "grain_train_files": "prompts.jsonl", "grain_eval_files": "held_out.jsonl"}
REWARDS = """
import json, os

def varied(prompts, completions, number):
    if os.path.exists("broken") and 7 in number:
        raise ValueError("no judge")
    with open(os.environ.get("SEEN", "seen.jsonl"), "a") as file:
        print(json.dumps([prompts, completions, number]), file=file)
    return [sum(text.encode()) % 7 - 3.1 for text in completions]
"""


@pytest.fixture(autouse=True)
def files():
    Path("rewards.py").write_text(REWARDS)
    records = [json.dumps({"prompt": "x" * (number * 7 % 10), "number": number}) + "\n" for number in range(17)]
    Path("prompts.jsonl").write_text("".join(records))
    Path("held_out.jsonl").write_text("".join(records[:3]))


def words(name, **keys):
    return ["base.yml", *arguments(KEYS | keys), f"run_name={name}", f"metrics_file={name}.jsonl"]


def train(name, **keys):
    return cli.run(["train", *words(name, **keys)])


def seen(name="seen.jsonl"):
    calls = [json.loads(line) for line in Path(name).read_text().splitlines()]
    Path(name).unlink()
    return calls


@pytest.mark.slow
def test_a_run_resumes_to_the_same_rollouts_also_within_a_batchs_iterations(capsys):
    keys = {"num_iterations": 2, "eval_interval": 8, "decode_sampling_temperature": 0.6}
    assert train("whole", steps=8, **keys) == 0
    output = capsys.readouterr().out
    assert "taken as weighted" not in output
    line = r"step: 0, seconds: \S+, total_weights: \d+, reward: \S+, kl: 0.000, completion_length: \S+, turns"
    assert re.search(line, output)
    rollouts, whole = seen(), learning_figures("whole.jsonl")
    for steps in (3, 4):
        assert train("parts", steps=steps, **keys | {"eval_interval": -1}) == 0
    assert train("parts", steps=8, **keys) == 0
    assert seen() == rollouts and learning_figures("parts.jsonl") == whole
    assert "batch" in saved_arrays("runs/parts/checkpoints/3") and "batch" not in saved_arrays(
        "runs/parts/checkpoints/4"
    )

    # Fresh rollouts come from the weights of their step, at the ratio's temperature, and are then used once more.
    gaps = [line["learning/sampler_logprob_gap"] for line in whole[:8]]
    clipped = [line["learning/clipped_share"] for line in whole[:8]]
    assert max(gaps) < 1e-5 and max(clipped[::2]) == 0 < max(clipped[1::2])
    assert whole[0]["learning/kl"] < 1e-9 < whole[2]["learning/kl"]
    held_out = [sum(text.encode()) % 7 - 3.1 for _, texts, _ in rollouts[4:] for text in texts]
    assert (whole[-1]["eval/avg_loss"], whole[-1]["eval/total_weights"]) == pytest.approx((-np.mean(held_out), 12))

    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    shown = EventAccumulator("runs/whole/tensorboard").Reload().Tensors("rollouts/completions/text_summary")[0]
    assert f"Reward {sum(rollouts[0][1][0].encode()) % 7 - 3.1:.4g}" in shown.tensor_proto.string_val[0].decode()


@pytest.mark.slow
def test_a_failing_reward_saves_and_the_run_goes_on_to_the_end_of_its_prompts(capsys):
    keys = {"steps": -1, "learning_rate_schedule_steps": -1, "enable_data_shuffling": False}
    Path("broken").touch()
    assert train("a", **keys) == 2
    assert "The reward function varied" in capsys.readouterr().err and Path("runs/a/checkpoints/3").exists()
    Path("broken").unlink()
    assert train("a", **keys) == 0
    assert [number for *_, numbers in seen() for number in numbers[::4]] == list(range(17))
    assert len(learning_figures("a.jsonl")) == 9


@pytest.mark.slow
def test_other_reward_functions_end_an_unfinished_batch(capsys):
    Path("rewards.py").write_text(f"{REWARDS}\nrenamed = varied")
    keys = {"num_iterations": 2, "enable_data_shuffling": False}
    assert train("a", steps=1, **keys) == 0
    assert train("a", steps=2, **keys, reward_functions="renamed", decode_sampling_strategy="greedy") == 0
    output = capsys.readouterr().out
    assert "the next batch is taken" in output and output.count("greedy is taken as weighted") == 1
    assert [numbers[::4] for *_, numbers in seen()] == [[0, 1], [2, 3]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"moe_quant": "w4a16"},
        pytest.param(
            {"moe_quant": "fp8_per_tensor", "loss_algo": "gspo-token", **helpers.SPREAD}, marks=pytest.mark.exhaustive
        ),
    ],
    ids=["alone", "mesh"],
)
def test_rounding_is_never_clipped_and_an_update_is(keys):
    """The bounds leave no room at all. The first step has a rate of 0, so the second finds the model as it was."""
    keys = keys | {"base_emb_dim": 32, "base_moe_mlp_dim": 32, "dtype": "bfloat16", "grpo_epsilon": 0, "grpo_beta": 0}
    assert train("a", **keys, steps=6, num_iterations=3, warmup_steps_fraction=0.25, enable_checkpointing=False) == 0
    lines = learning_figures("a.jsonl")
    assert [line["learning/clipped_share"] > 0 for line in lines] == [False, False, True, False, True, True]
    gaps = [line["learning/sampler_logprob_gap"] for line in lines]
    assert min(gaps) > 1e-3 and gaps == [gaps[0]] * 3 + [gaps[3]] * 3


# The clipping bounds leave no room at all. The widths are those that every format can pack.
ROUNDING = KEYS | {"dtype": "bfloat16", "grpo_epsilon": 0, "grpo_beta": 0, "shared_experts": 0}
ROUNDING |= {"base_emb_dim": 128, "base_moe_mlp_dim": 128, "head_dim": 32}


@functools.cache
def loss_function(algorithm):
    """A sampler's format is no part of the step, so each loss compiles once."""
    steps = small_steps(**ROUNDING, loss_algo=algorithm)
    return jax.jit(lambda arrays, batch: steps.gradients(arrays, batch)[0].metrics)


@pytest.mark.slow
@pytest.mark.parametrize("sampler_format", sweep(typing.get_args(ExpertFormat), "", "nvfp4"))
def test_a_first_iteration_clips_no_token_with_any_sampler_format_and_either_loss(sampler_format):
    steps = small_steps(**ROUNDING, moe_quant=sampler_format, dense_quant=sampler_format, moe_runner="xla")
    arrays = jax.device_put(random_weights(steps))
    objective = steps.objective
    objective.present = lambda: Present(0, 1, weights.with_values(steps.model, arrays))
    batch = objective.open_source(objective.open_dataset(8, True), steps.batch, None).take()
    for algorithm in ("grpo", "gspo-token"):
        metrics = loss_function(algorithm)(arrays, batch)
        assert metrics["clipped_share"] == 0 < metrics["sampler_logprob_gap"]
        # A ratio to the sampler's probabilities would have clipped this batch.
        to_sampler = batch._replace(old_log_probs=batch.sampler_log_probs)
        assert loss_function(algorithm)(arrays, to_sampler)["clipped_share"] > 0


@pytest.mark.slow
def test_an_unfinished_batch_of_format_2_is_used_with_the_losses_of_then():
    shutil.copytree(FIXTURES / "format_2_runs", ".", dirs_exist_ok=True)
    assert cli.run(["train", "grpo.yml", "steps=6", "learning_rate_schedule_steps=9"]) == 0
    found, expected = learning_figures("grpo.metrics.jsonl"), learning_figures("grpo.expected.jsonl")
    for name in ("loss", "clipped_share", "reward", "raw_grad_norm"):
        assert [x[f"learning/{name}"] for x in found] == pytest.approx(
            [x[f"learning/{name}"] for x in expected[:6]], rel=1e-4
        )


FOR_TRL = """
import json, os, signal, time

async def reads_messages(prompts, completions, completion_ids, solution, trainer_state, log_metric, **kwargs):
    texts = [completion[0]["content"] for completion in completions]
    with open("seen.jsonl", "a") as file:
        print(json.dumps([prompts[0], texts, completion_ids, solution[0], trainer_state[:3]]), file=file)
    log_metric("texts", len(texts))
    return [x and len(text) for x, text in zip(solution, texts)]

def hangs(trainer_state, completions, **kwargs):
    if os.path.exists("broken") and trainer_state.global_step == 1:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1000)
    return [None] * len(completions)
"""


@pytest.mark.slow
def test_functions_for_trl_score_a_run_which_saves_on_a_signal_while_one_hangs():
    Path("rewards.py").write_text(FOR_TRL)
    records = [{"prompt": [{"role": "user", "content": "Hi"}]} | more for more in ({}, {"solution": 1})]
    Path("prompts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    keys = {
        "reward_functions": "hangs,reads_messages",
        "enable_data_shuffling": False,
        "steps": 2,
        "max_new_tokens": 12,
    }
    keys |= {"max_target_length": 40, "num_generations": 64, "per_device_batch_size": 64}
    Path("broken").touch()
    assert train("a", **keys) == 143 and Path("runs/a/checkpoints/1").exists()
    Path("broken").unlink()
    assert train("a", **keys) == 0

    calls, lines = seen(), learning_figures("a.jsonl")
    assert [(x[0], *x[3:]) for x in calls] == [
        (records[0]["prompt"], None, [0, 2, 0]),
        (records[0]["prompt"], 1, [1, 2, 0.5]),
    ]
    pairs = [pair for call in calls for pair in zip(call[1], call[2], strict=True)]
    assert any(256 in ids for _, ids in pairs) and any(257 in ids for _, ids in pairs)
    assert all(text.count("<s>") == ids.count(256) and "</s>" not in text for text, ids in pairs)
    assert [line["learning/reward"] for line in lines] == [None, pytest.approx(np.mean([len(x) for x in calls[1][1]]))]
    assert [(line["learning/reward_hangs"], line["rollouts/texts"]) for line in lines] == [(None, 64)] * 2


@pytest.mark.slow
def test_a_rare_column_is_found_and_one_that_no_record_has_is_refused(capsys, monkeypatch):
    monkeypatch.setattr("maxmoe.data.prompt_dataset._RECORDS_IN_ROUND", 2)
    Path("prompts.jsonl").write_text('{"prompt": "a"}\n' * 7 + '{"prompt": "a", "numbers": 1}\n')
    assert train("a") == 2
    assert "varied takes number, and no record of prompts.jsonl" in (error := capsys.readouterr().err)
    assert "Did you mean numbers?" in error


def test_a_batch_must_hold_whole_groups(capsys):
    assert train("a", num_generations=3) == 2
    assert "cannot be made of groups of num_generations=3" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"enable_lora": True, "lora_rank": 2}], ids=["full", "lora"])
def test_nothing_compiles_after_the_first_steps(keys):
    compiles, by_step = [], []

    def note(event, *_, **__):
        compiles.extend([event] * event.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        config = maxmoe.load_config(**KEYS | keys, steps=9, enable_checkpointing=False)
        maxmoe.fit(config, on_step=lambda _, metrics: by_step.append((len(compiles), metrics)))
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert 0 < by_step[0][0] == by_step[-1][0]
    assert max(metrics["learning/sampler_logprob_gap"] for _, metrics in by_step) < 1e-5 < by_step[-1][1]["learning/kl"]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_replay_narrows_the_gap_to_a_quantized_sampler_also_under_fp8():
    keys = {"base_emb_dim": 32, "base_moe_mlp_dim": 32, "base_num_decoder_layers": 3, "moe_quant": "w4a16"}
    keys |= {"quantization": "fp8_full", "dtype": "bfloat16", "steps": 1, "per_device_batch_size": 64, "grpo_beta": 0}
    assert train("on", **keys) == train("off", routing_replay=False, **keys) == 0
    (on,), (off,) = learning_figures("on.jsonl"), learning_figures("off.jsonl")
    assert on["learning/routing_mismatch"] > 0.01
    assert on["learning/sampler_logprob_gap"] < 0.9 * off["learning/sampler_logprob_gap"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", sweep([name for name in FAMILIES if family_config(name).moe_layer_count], "nemotron_h")
)
def test_each_familys_trainer_replays_its_samplers_experts(family, monkeypatch):
    # These tiny models have no tokenizer, and the prompts are ids.
    monkeypatch.setattr("maxmoe.rl.policy.load_tokenizer", lambda _: load_tokenizer(maxmoe.load_config()))
    config = family_config(family, use_grpo=True, reward_functions_path="unread.py", reward_functions="f")
    config = config.replace(max_target_length=16, max_new_tokens=3)
    model = maxmoe.load_model(config)
    completion = sample_groups(config, model, PROMPTS[:1], 2, Strategy(1.0, 0, 1.0))[1]
    ids, layout = np.array([completion.ids]), model.context.layout

    def replayed(arrays, experts):
        local, places = weights.with_values(model, arrays), np.arange(ids.size - 1)[None]
        hidden, stats = local.hidden_states(ids[:, :-1], places, np.ones_like(places), experts)
        mismatched = sum(stack.router.mismatched.sum() for stack in stats.values() if stack.router)
        return local.target_log_probs(hidden, ids[:, 1:])[0, 2:], mismatched

    run = jax.jit(layout.per_device(replayed, jax.P(), jax.P()))
    scores, mismatched = run(weights.values(model), completion.experts[None])
    np.testing.assert_allclose(scores, completion.log_probs, atol=1e-4)
    other_scores, others = run(weights.values(model), (completion.experts[None] + 1) % config.num_experts)
    assert mismatched == 0 < others and np.abs(other_scores - scores).max() > 1e-4


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_processes_share_the_scoring_and_give_one_processs_numbers():
    keys = {"steps": 3, "num_iterations": 2, "adam_eps": 1e-3, "enable_tensorboard": False}
    assert train("alone", **keys) == 0
    alone = seen()
    for steps in (1, 3):
        with socket.create_server(("127.0.0.1", 0)) as free:
            cluster = {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{free.getsockname()[1]}", "JAX_NUM_PROCESSES": "2"}
        own = words("two", **keys | {"steps": steps}, per_device_batch_size=4, ici_expert_parallelism=2)
        hosts = [
            start_command("train", *own, environment=cluster | {"JAX_PROCESS_ID": str(x), "SEEN": f"seen{x}.jsonl"})
            for x in range(2)
        ]
        outputs = [host.communicate(timeout=300) for host in hosts]
        assert [host.returncode for host in hosts] == [0, 0], outputs
    for number in range(2):
        assert seen(f"seen{number}.jsonl") == [[x[4 * number : 4 * number + 4] for x in call] for call in alone]
    expected = [pytest.approx(line, rel=1e-2, abs=1e-5) for line in learning_figures("alone.jsonl")]
    assert learning_figures("two.jsonl") == expected

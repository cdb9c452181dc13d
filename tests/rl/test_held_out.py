"""Held-out reward and pass@k, the best checkpoint and stopping early."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import maxmoe
from maxmoe.checkpoint.storage.ranking import Ranking
from maxmoe.checkpoint.storage.store import chosen_step
from maxmoe.commands import cli
from maxmoe.data.prompt_dataset import PromptDataset
from maxmoe.io.errors import InputError
from maxmoe.rl.held_out import pass_at
from tests.objectives import helpers
from tests.rl import runs
from tests.rl.runs import episodes, metric
from tests.support import SMALL, arguments


@given(st.lists(st.booleans(), min_size=1, max_size=7), st.integers(1, 7))
def test_pass_at_k_is_the_share_of_all_choices_of_k_with_a_pass(passes, k):
    k = min(k, len(passes))
    assert pass_at(k, len(passes), sum(passes)) == pytest.approx(
        np.mean([*map(any, itertools.combinations(passes, k))])
    )


QUESTION = {"role": "user", "content": "Q"}
ANSWER = {"role": "assistant", "content": "A"}


@pytest.mark.parametrize(
    ("keys", "record"),
    [
        ({"use_sft": True}, {"messages": [QUESTION, ANSWER], "prompt": "unused"}),
        ({"use_sft": True}, {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}),
        ({"use_sft": True}, {"prompt": "Q", "completion": "A"}),
        ({"use_sft": True}, {"instruction": "Q", "output": "A"}),
        ({"use_sft": True, "eval_data_columns": "ask,say"}, {"ask": "Q", "say": "A"}),
        ({"use_sft": True}, {"messages": [QUESTION, ANSWER | {"content": "So it is A."}], "answer": "A"}),
        ({"use_dpo": True}, {"prompt": [QUESTION], "chosen": [ANSWER], "rejected": "B"}),
        ({}, {"messages": [QUESTION, ANSWER]}),
        ({"use_chat_template": True}, {"question": "Q", "answer": "A"}),
    ],
)
def test_a_held_out_record_is_asked_without_its_answer(keys, record):
    Path("held_out.jsonl").write_text(json.dumps(record))
    config = maxmoe.load_config(dataset_type="grain", grain_eval_files="held_out.jsonl", eval_interval=1, **keys)
    (((prompt,), _),) = PromptDataset(config, 1, is_training=False).prompts(None, 1)
    assert (prompt.text, prompt.columns["answer"]) == ("<s>user: Q\nassistant: ", "A")


def evaluate(*words):
    assert cli.run(["evaluate", *words, "report_file=report.json"]) == 0
    return json.loads(Path("report.json").read_text())


@pytest.mark.slow
def test_training_and_evaluate_give_the_reward_and_pass_at_k_of_the_same_episodes():
    runs.write_files()
    assert runs.train("a", steps=2, eval_interval=2, pass_threshold=0.9) == 0
    rewards = np.reshape([x["reward"] for x in episodes("a", "eval")], (3, 4))
    passes = rewards >= 0.9
    assert 0 < passes.mean() < passes.any(axis=1).mean()
    expected = {"reward": rewards.mean(), "pass@1": passes.mean(), "pass@4": passes.any(axis=1).mean(), "turns": 2}
    assert {name: metric("a", f"eval/{name}")[0] for name in expected} == pytest.approx(expected)
    assert metric("a", "eval/avg_loss") == pytest.approx([-rewards.mean()])

    answers = evaluate("runs/a/config.yml")["answers"]
    assert {name: answers[name] for name in expected} == pytest.approx(expected)
    assert len(evaluate("runs/a/config.yml", "num_generations_eval=1")["answers"]["episodes"]) == 3
    Path("text.jsonl").write_text('{"text": "Some words."}')
    report = evaluate("runs/a/config.yml", "grain_eval_files=text.jsonl")
    assert report["tokens"] == 12 and "answers" not in report


SFT = (
    SMALL | helpers.ONE_LAYER | {"use_sft": True, "chat_template": runs.TEMPLATE, "max_new_tokens": 3, "run_name": "a"}
)
SFT |= {"dataset_type": "grain", "grain_train_files": "chats.jsonl", "grain_eval_files": "held_out.jsonl"}
SFT |= {"learning_rate": 0.03, "num_epoch": 10000, "metrics_file": "a.jsonl", "enable_report": False}
SFT |= {"learning_rate_schedule_steps": 60}


def tune(**keys):
    def write(name, pairs):
        Path(name).write_text("".join(json.dumps({"prompt": x, "completion": y}) + "\n" for x, y in pairs))

    write("chats.jsonl", ["ax", "by"] * 8)
    write("held_out.jsonl", ["ax", "ax", "by", "bz"])
    return cli.run(["train", "base.yml", *arguments(SFT | keys)])


def saved():
    return sorted(int(path.name) for path in Path("runs/a/checkpoints").iterdir())


@pytest.mark.slow
def test_sft_scores_exact_match_keeps_its_best_checkpoint_and_stops_early(capsys):
    keys = {"reward_functions": "exact_match", "eval_interval": 5, "metric_for_best_model": "eval_reward"}
    keys |= {"early_stopping_patience": 4, "checkpoint_period": 3, "max_num_checkpoints_to_keep": 1, "steps": 60}
    assert tune(**keys | {"steps": 10}) == tune(**keys) == 0
    rewards = metric("a", "eval/reward")
    best = 5 * (rewards.index(0.75) + 1)
    assert rewards[0] < max(rewards) == 0.75 and saved() == [best, best + 20]
    assert "Stopped early: eval/reward has not improved in the last 4 evaluations" in capsys.readouterr().out
    assert tune(**keys) == 0 and saved() == [best, best + 20]

    report = evaluate("runs/a/config.yml", "checkpoint_step=best")
    assert report["answers"]["reward"] == 0.75
    assert report["loss"] == pytest.approx(metric("a", "eval/avg_loss")[best // 5 - 1], rel=1e-4)
    assert cli.run(["export", "runs/a/config.yml", "checkpoint_step=best", "export_path=best"]) == 0
    assert f"checkpoints/{best}" in capsys.readouterr().out

    Path("prompts.jsonl").write_text('{"prompt": "a", "answer": "x"}\n{"prompt": "b", "answer": "x"}')
    assert evaluate("runs/a/config.yml", "eval_prompts_file=prompts.jsonl")["answers"]["reward"] == 0.5


@pytest.mark.slow
def test_a_loss_is_best_where_it_is_lowest_unless_greater_is_better():
    assert tune(steps=60, eval_interval=4, early_stopping_patience=2) == 0
    losses = metric("a", "eval/avg_loss")
    assert np.argmin(losses) == len(losses) - 3 > 0
    assert chosen_step(maxmoe.load_config("runs/a/config.yml", checkpoint_step="best")).name == str(4 * len(losses) - 8)
    keys = {"metric_for_best_model": "loss", "greater_is_better": True, "run_name": "b", "metrics_file": "b.jsonl"}
    assert tune(steps=12, eval_interval=4, **keys) == 0
    assert chosen_step(maxmoe.load_config("runs/b/config.yml", checkpoint_step="best")).name == "4"


def test_the_best_step_is_one_whose_checkpoint_was_finished():
    config = maxmoe.load_config(run_name="a", checkpoint_step="best")
    with pytest.raises(InputError, match="has kept no best checkpoint"):
        chosen_step(config)
    Ranking("eval/reward", True, {2: 0.1, 4: 0.5, 6: float("nan"), 8: 0.5, 10: 0.9}).write("runs/a")
    for step in (2, 4, 6, 8):
        Path(f"runs/a/checkpoints/{step}").mkdir(parents=True)
    assert chosen_step(config).name == "4"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"eval_interval": 1, "metric_for_best_model": "reward"}, "metrics, which are: loss. Name reward_functions"),
        ({"early_stopping_patience": 1}, "Set eval_interval"),
        ({"reward_functions": "exact_match"}, "has no effect with eval_interval=-1"),
        ({"checkpoint_step": "worst"}, "checkpoint_step=worst"),
    ],
)
def test_what_cannot_be_ranked_is_refused(keys, message, capsys):
    assert tune(**keys) == 2
    assert message in capsys.readouterr().err

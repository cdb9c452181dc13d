"""DPO's loss against the paper's formula, and whole runs."""

import functools
import shutil

import jax
import numpy as np
import pytest

from maxmoe.commands import cli
from maxmoe.data import packing
from maxmoe.data.records.documents import CONTEXT_BIT, SEGMENT_BIT, with_context_marked
from tests.objectives import helpers
from tests.support import SMALL, arguments, assert_trees_close, learning_figures, saved_arrays, small_steps

DPO = {"use_dpo": True, "dpo_beta": 0.7, "dpo_label_smoothing": 0.2, "max_target_length": 32}
_generator = np.random.default_rng(0)
# Each is a prompt, a chosen answer and a rejected one.
PAIRS = [[_generator.integers(264, size=_generator.integers(1, 5)) for _ in range(3)] for _ in range(9)]
PAIRS_BY_ROW = [[0, 1], [2], [], [], [3, 4], [5], [6, 7], [8]]


def packed():
    def document(prompt, *answers):
        chosen, rejected = (
            with_context_marked(np.r_[prompt, answer], np.arange(len(prompt) + len(answer)) >= len(prompt))
            for answer in answers
        )
        rejected[0] |= CONTEXT_BIT | SEGMENT_BIT
        return np.concatenate([chosen, rejected])

    return packing.pack([[document(*PAIRS[number]) for number in row] for row in PAIRS_BY_ROW], 32)


@functools.cache
def results(**keys):
    steps = small_steps(**DPO | keys)
    policy, start = helpers.policy_and_reference(steps)
    return jax.device_get(jax.jit(steps.gradients)(policy, helpers.shaped_like(steps, packed()), {"reference": start}))


def test_the_loss_and_its_gradients_follow_the_formula():
    steps = small_steps(**DPO, **helpers.ONE_LAYER)
    policy, start = helpers.policy_and_reference(steps)

    def answer_sums(weights):
        """Each side runs alone, and only its answer's tokens count."""
        return np.array(
            [
                [helpers.log_probs(steps.config, weights, np.r_[prompt, x])[-len(x) :].sum() for x in answers]
                for prompt, *answers in PAIRS
            ]
        )

    def formula(weights, of_reference=answer_sums(start)):  # noqa: B008
        chosen, rejected = 0.7 * (answer_sums(weights) - of_reference).T
        margins = chosen - rejected
        return {
            "dpo_loss": np.mean(0.8 * np.logaddexp(0, -margins) + 0.2 * np.logaddexp(0, margins)),
            "dpo_reward_margin": margins.mean(),
            "dpo_accuracy": np.mean(margins > 0),
            "dpo_chosen_reward": chosen.mean(),
            "dpo_rejected_reward": rejected.mean(),
        }

    (terms, gradients), expected = results(**helpers.ONE_LAYER), formula(policy)
    assert 0 < expected["dpo_accuracy"] < 1 and terms.loss == terms.metrics["dpo_loss"]
    assert {name: terms.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    helpers.assert_gradients_follow(lambda weights: formula(weights)["dpo_loss"], policy, gradients)


@pytest.mark.slow
def test_a_mesh_under_accumulation_gives_one_devices_numbers():
    assert_trees_close(results(**helpers.ONE_LAYER, **helpers.SPREAD), results(**helpers.ONE_LAYER), 2e-4)


KEYS = SMALL | helpers.ONE_LAYER | {"use_dpo": True, "max_target_length": 48, "learning_rate": 0.01}
KEYS |= {"learning_rate_schedule_steps": 6, "eval_interval": 3, "enable_report": False}


def train(name, **keys):
    return cli.run(["train", "base.yml", *arguments(KEYS | keys), f"run_name={name}", f"metrics_file={name}.jsonl"])


@pytest.mark.slow
def test_a_run_starts_at_ln_2_and_keeps_its_reference_when_its_origin_is_gone(capsys):
    assert train("base", steps=2, use_dpo=False, eval_interval=-1, dataset_type="synthetic") == 0
    origin = {"load_parameters_path": "runs/base/checkpoints/2"}
    base = saved_arrays(origin["load_parameters_path"])["weights"]
    assert train("whole", steps=6, **origin) == train("halves", steps=3, **origin) == 0
    shutil.rmtree("runs/base")
    assert train("halves", steps=6, **origin) == 0
    whole = learning_figures("whole.jsonl")
    assert learning_figures("halves.jsonl") == whole
    assert whole[0]["learning/loss"] == pytest.approx(np.log(2), abs=1e-6) and whole[-1]["eval/avg_loss"] < 0.69
    assert whole[-1]["eval/total_weights"] == 48  # Each held-out pair counts once.
    jax.tree.map(np.testing.assert_array_equal, saved_arrays("runs/halves/checkpoints/6")["reference"], base)

    assert train("rewound", steps=6, load_full_state_path="runs/halves/checkpoints/3") == 0
    assert learning_figures("rewound.jsonl") == whole[4:]
    assert "Reference: the one that" in capsys.readouterr().out


@pytest.mark.slow
def test_under_lora_the_reference_is_the_adapter_that_the_run_started_from():
    lora = {"enable_lora": True, "lora_rank": 2, "eval_interval": -1}
    assert train("first", steps=3, **lora) == 0
    assert train("second", steps=2, lora_restore_path="runs/first/checkpoints/3", **lora) == 0
    first, second = saved_arrays("runs/first/checkpoints/3"), saved_arrays("runs/second/checkpoints/2")
    assert learning_figures("first.jsonl")[-1]["learning/dpo_reward_margin"] != 0
    assert learning_figures("second.jsonl")[0]["learning/loss"] == pytest.approx(np.log(2), abs=1e-6)
    jax.tree.map(np.testing.assert_array_equal, second["reference"], first["weights"])
    assert all("lora" in jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(second["reference"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [{"dtype": "bfloat16", "remat_policy": "full", "quantization": "fp8_full"}, helpers.PIPELINE],
    ids=["fp8", "pipeline"],
)
def test_it_starts_at_ln_2_and_leaves_prediction_layers_alone(keys):
    assert train("a", steps=3, base_num_decoder_layers=3, mtp_num_layers=1, eval_interval=-1, **keys) == 0
    first, *_, last = learning_figures("a.jsonl")
    assert first["learning/loss"] == pytest.approx(np.log(2), abs=1e-6) and last["learning/dpo_reward_margin"] != 0
    saved = saved_arrays("runs/a/checkpoints/3")
    jax.tree.map(np.testing.assert_array_equal, saved["weights"]["mtp"], saved["reference"]["mtp"])

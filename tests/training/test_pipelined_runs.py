"""Whole runs with a pipeline, and checkpoints that move between pipelines and none."""

from pathlib import Path

import numpy as np
import pytest

from maxmoe.checkpoint.storage import writer
from maxmoe.commands import cli
from tests.support import SMALL, arguments, assert_trees_close, learning_figures, saved_arrays

KEYS = SMALL | {
    "base_num_decoder_layers": 5,
    "first_num_dense_layers": 0,
    "attention_type": "global",
    "head_dim": 4,
    "shared_experts": 0,
    "load_balance_loss_weight": 0.3,
    "routed_bias_update_rate": 0.01,
    "opt_type": "muon",
    "use_qk_clip": True,
    "qk_clip_threshold": 2,
    "adam_eps": 1e-3,
    "learning_rate": 0.01,
    "learning_rate_schedule_steps": 20,
    "per_device_batch_size": 12,
    "dataset_type": "grain",
    "grain_train_files": "train.txt",
    "grain_eval_files": "eval.txt",
    "num_epoch": 100,
    "eval_interval": 2,
    "checkpoint_period": 2,
    "enable_tensorboard": False,
    "enable_report": False,
}
# Neither number of stages divides the 5 layers, and three stages divide no other axis of a weight either.
THREE_STAGES = {"ici_pipeline_parallelism": 3, "cpu_devices": 3, "per_device_batch_size": 4}
TWO_STAGES = {"dcn_pipeline_parallelism": 2, "dcn_data_parallelism": 1, "ici_data_parallelism": 2}
TWO_STAGES |= {"cpu_devices": 4, "per_device_batch_size": 3, "pipeline_parallel_layers": 4, "num_pipeline_repeats": 1}


def train(run_name, **keys):
    words = arguments(KEYS | keys | {"run_name": run_name, "metrics_file": f"{run_name}.jsonl"})
    assert cli.run(["train", "base.yml", *words]) == 0


@pytest.fixture(autouse=True)
def with_data(in_empty_folder):
    Path("train.txt").write_text("".join(f"{i} cubed is {i**3}\n" for i in range(70)))
    Path("eval.txt").write_text("99 cubed is 970299\n" * 9)


@pytest.mark.slow
def test_a_run_moves_between_pipelines_and_none_with_one_devices_numbers(capsys, monkeypatch):
    train("alone", steps=6)
    train("moved", steps=2, **THREE_STAGES)
    assert (
        "3 stages x 2 repeats x 1 layers, in 3 micro-batches. The bubble is 25.0% of a step" in capsys.readouterr().out
    )
    with monkeypatch.context() as patched:
        patched.setattr(writer, "_GB", 1)  # So the arrays cross to the host one at a time.
        train("moved", steps=4, **TWO_STAGES)
    assert "Training waits for each save" in capsys.readouterr().out
    train("moved", steps=6)

    assert learning_figures("moved.jsonl") == [pytest.approx(x, rel=2e-4) for x in learning_figures("alone.jsonl")]
    assert learning_figures("moved.jsonl")[0]["learning/qk_clipped_heads"] > 0
    for step in (2, 4, 6):
        moved, alone = (saved_arrays(f"runs/{name}/checkpoints/{step}") for name in ("moved", "alone"))
        assert_trees_close(moved, alone, tolerance=1e-3)
        biases = (arrays["weights"]["moe_layers"]["router"]["bias"] for arrays in (moved, alone))
        np.testing.assert_array_equal(*biases)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_dpo_with_adapters_keeps_its_reference_from_one_pipeline_to_the_next():
    keys = {"use_dpo": True, "enable_lora": True, "lora_rank": 2, "dataset_type": "builtin", "max_target_length": 48}
    keys |= {"grain_train_files": "", "grain_eval_files": "", "opt_type": "adamw", "use_qk_clip": False}
    keys |= {"eval_interval": -1}
    train("alone", steps=4, **keys)
    train("moved", steps=2, **keys | THREE_STAGES)
    train("moved", steps=4, **keys | TWO_STAGES)
    moved, alone = learning_figures("moved.jsonl"), learning_figures("alone.jsonl")
    assert moved[0]["learning/loss"] != moved[-1]["learning/loss"]
    for line in (*moved[:2], *alone[:2]):  # The model is still its reference, so only rounding decides a margin's sign.
        assert abs(line["learning/dpo_reward_margin"]) < 1e-6
        del line["learning/dpo_accuracy"]
    assert moved == [pytest.approx(line, rel=1e-3, abs=1e-5) for line in alone]
    assert_trees_close(*(saved_arrays(f"runs/{name}/checkpoints/4") for name in ("moved", "alone")), tolerance=1e-3)

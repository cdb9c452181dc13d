"""Every feature must work with every other: random mixtures of them train as one plain device does.

`MIXTURES=100 scripts/test.sh --all tests/test_mixtures.py` draws more of them. A seed always gives the same mixture.
"""

import json
import os
import random
from pathlib import Path

import jax
import numpy as np
import pytest

import maxmoe
from maxmoe.checkpoint.weights import weight_shapes
from maxmoe.model.sources.seeded import Seeded
from maxmoe.model.sources.source import read_part, whole
from tests.support import FAMILIES, family_config, saved_arrays

ROWS, STEPS = 8, 2
DATA = {"dataset_type": "grain", "grain_train_files": "records.jsonl", "num_epoch": 9}
OBJECTIVES = {
    "text": DATA,
    "sft": DATA | {"use_sft": True},
    "dpo": DATA | {"use_dpo": True, "dpo_beta": 0.02},
    "grpo": DATA | {"use_grpo": True, "reward_functions_path": "rewards.py", "reward_functions": "checksum"},
}
# At this temperature the noise decides each token, so that rounding cannot change a rollout. It shrinks the gradients
# as much, and the learning rate makes up for that.
HOT = {"max_new_tokens": 6, "decode_sampling_temperature": 1000, "learning_rate": 100}
# Each has its keys, and how far the updates may differ. Near a tie, rounding sends a token to another expert.
PRECISIONS = {
    "float32": ({"dtype": "float32"}, 1e-3),
    "bfloat16": ({"dtype": "bfloat16"}, 0.2),
    "fp8_full": ({"dtype": "bfloat16", "quantization": "fp8_full"}, 0.4),
}
REMATS = {
    "none": {"remat_policy": "none"},
    "full": {"remat_policy": "full"},
    "unrolled": {"remat_policy": "minimal", "scan_layers": False},
    "offload": {"remat_policy": "custom", "decoder_layer_input": "offload"},
}
AXES = ["data", "fsdp", "expert", "tensor", "context", "pipeline"]
PLAIN = {"cpu_devices": 1, "per_device_batch_size": ROWS, "remat_policy": "none", "attention": "dot_product"}


def draw(seed):
    """Gives the names of a mixture. The objective goes by the seed, so that even a few seeds have each one."""
    choose = random.Random(seed)
    return {
        "family": choose.choice(FAMILIES),
        "objective": list(OBJECTIVES)[seed % len(OBJECTIVES)],
        "weights": choose.choice(["all", "lora"]),
        "precision": choose.choice(["float32", *PRECISIONS]),
        "remat": choose.choice(list(REMATS)),
        "mesh": choose.sample(AXES, choose.randint(2, 3)),
        "extras": [name for name in ("accumulation", "ring") if choose.random() < 0.4],
    }


def architecture(family):
    """Gives the keys of a family's tiny model, with room for the byte tokenizer and without its weights."""
    config = family_config(family)
    keys = {key: value for key, value in config.to_dict().items() if not key.endswith("_data_columns")}
    return keys | {"hf_model_path": "", "vocab_size": 264}, bool(config.moe_layer_count)


def spread(mixture, has_experts):
    axes = {axis if has_experts or axis != "expert" else "fsdp_transpose" for axis in mixture["mesh"]}
    keys = {"ici_fsdp_parallelism": 1} | {f"ici_{axis}_parallelism": 2 for axis in axes}
    devices, micro_batches = 2 ** len(axes), 2 if "accumulation" in mixture["extras"] else 1
    if "ring" in mixture["extras"] and "context" in axes:
        keys["context_parallel_strategy"] = "ring"
    batch = {"per_device_batch_size": ROWS / devices, "gradient_accumulation_steps": micro_batches}
    return keys | batch | REMATS[mixture["remat"]] | {"cpu_devices": devices}, micro_batches * ROWS


def write_data():
    choose = random.Random(0)

    def words():
        return "".join(choose.choices("abcdefgh ", k=choose.randint(2, 8))) + "."

    records = [{name: words() for name in ("text", "prompt", "completion", "chosen", "rejected")} for _ in range(64)]
    Path("records.jsonl").write_text("\n".join(map(json.dumps, records)))
    Path("rewards.py").write_text(
        "def checksum(prompts, completions):\n    return [sum(text.encode()) % 7 for text in completions]\n"
    )


def train(name, keys):
    """Gives each step's loss, and how far each weight has moved. Under plain descent that is its raw gradients' sum."""
    config, losses = maxmoe.load_config(**keys | {"run_name": name}), []
    start = {name: read_part(Seeded(config), name, whole(x), np.float32) for name, x in weight_shapes(config).items()}
    maxmoe.fit(config, on_step=lambda _, line: losses.append(line["learning/loss"]))
    saved = jax.tree.leaves_with_path(saved_arrays(f"runs/{name}/checkpoints/{STEPS}")["weights"])
    end = {jax.tree_util.keystr(path, simple=True, separator="/"): weight for path, weight in saved}
    return losses, {name: weight - start[name] for name, weight in end.items()}


MIXTURES = [draw(seed) for seed in range(int(os.environ.get("MIXTURES", 8)))]


def named(mixture):
    return "-".join(x if isinstance(x, str) else "+".join(x) for x in mixture.values() if x)


@pytest.mark.slow
@pytest.mark.parametrize("mixture", MIXTURES, ids=named)
def test_a_random_mixture_trains_as_one_plain_device_does(mixture):
    write_data()
    (keys, has_experts), (precision, tolerance) = architecture(mixture["family"]), PRECISIONS[mixture["precision"]]
    keys |= {"steps": STEPS, "max_target_length": 48, "enable_report": False, "opt_type": "sgd", "learning_rate": 0.1}
    keys |= (
        {"warmup_steps_fraction": 0, "gradient_clipping_threshold": 0} | OBJECTIVES[mixture["objective"]] | precision
    )
    keys |= {"enable_lora": True, "lora_rank": 2} if mixture["weights"] == "lora" else {}
    if mixture["objective"] == "grpo":
        keys |= HOT
    elif has_experts:
        keys |= {"load_balance_loss_weight": 0.01, "router_z_loss_weight": 0.001}
    layout, rows = spread(mixture, has_experts)

    losses, moved = train("mixed", keys | layout)
    plain_losses, plain_moved = train("plain", keys | PLAIN | {"per_device_batch_size": rows})

    def size(*arrays):
        return np.linalg.norm(np.concatenate([np.ravel(x) for x in arrays]))

    total = size(*plain_moved.values())
    assert total > 1e-4 and moved.keys() == plain_moved.keys()
    # A weight that moves little is judged by a share of the whole update, since rounding can swamp its own.
    errors = {name: size(moved[name] - x) / max(size(x), tolerance * total) for name, x in plain_moved.items()}
    assert losses == pytest.approx(plain_losses, rel=tolerance / 20, abs=tolerance / 100)
    assert {name: error for name, error in errors.items() if not error < tolerance} == {}

"""Every feature must work with every other: random mixtures of them train as the reference's formulas say.

Each mixture is trained twice. On one plain device in float32, every trained weight's gradient must give the slope of
the NumPy reference's loss. On the mixture's mesh and in its precision, each such weight must then move in the same way.
In 8 bits, one plain device in that precision is the link between the two.

`MIXTURES=100 scripts/test.sh --all tests/test_mixtures.py` draws more of them. A seed always gives the same mixture.
"""

import json
import os
import random
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
from flax import nnx

import maxmoe
from maxmoe.model.layers import weights
from maxmoe.model.sources.adapters import weight_shapes
from maxmoe.model.sources.seeded import Seeded
from maxmoe.model.sources.source import read_part, whole
from maxmoe.objectives import choose_objective
from tests import reference
from tests.support import FAMILIES, assert_slopes_agree, family_config, saved_arrays, sweep

ROWS = 8
STEPS = 2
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
PLAIN = {"run_name": "plain", "cpu_devices": 1, "dtype": "float32", "remat_policy": "none", "attention": "dot_product"}


def draw(seed, families):
    """Gives the names of a mixture. The objective goes by the seed, so that even a few seeds have each one."""
    choose = random.Random(seed)
    return {
        "family": choose.choice(families),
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
    return keys | {"hf_model_path": "", "tokenizer_type": "byte", "vocab_size": 264}, bool(config.moe_layer_count)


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


class Run(NamedTuple):
    """What a run did: each step's metrics and batch, and the trained weights before the first step and after each."""

    metrics: list[dict]
    batches: list
    weights: list[dict[str, np.ndarray]]

    @property
    def losses(self):
        return [line["learning/loss"] for line in self.metrics]

    @property
    def moved(self):
        """How far each trained weight has moved. Under plain descent that is a weighted sum of its raw gradients."""
        return {name: weight - self.weights[0][name] for name, weight in self.weights[-1].items()}


def train(config):
    run = Run([], [], [])

    class Watched(type(choose_objective(config))):
        def open_source(self, *arguments, **options):
            source = super().open_source(*arguments, **options)
            take = source.take

            def take_and_keep():
                batch = take()
                run.batches.append(jax.tree.map(lambda x: np.array(x).reshape(-1, *x.shape[2:]), batch))
                return batch

            source.take = take_and_keep
            return source

    model = maxmoe.fit(config, Watched, on_step=lambda _, line: run.metrics.append(line))
    parameters = weights.named_weights(model, nnx.Param)
    trained = [name for name in parameters if "_lora_" in name or not (config.enable_lora or "/indexer/" in name)]
    run.weights.append({name: x for name, x in first_weights(config).items() if name in trained})
    for step in range(1, STEPS + 1):
        saved = jax.tree.leaves_with_path(saved_arrays(f"{config.directory}/checkpoints/{step}")["weights"])
        by_name = {jax.tree_util.keystr(path, simple=True, separator="/"): weight for path, weight in saved}
        run.weights.append({name: by_name[name] for name in trained})
    return run


def first_weights(config):
    source = Seeded(config)
    return {name: read_part(source, name, whole(shape), np.float32) for name, shape in weight_shapes(config).items()}


def assert_the_last_step_follows_the_reference(config, run):
    """By the last step each adapter's B has left 0, so that its A has a gradient too."""
    start = first_weights(config)
    before = start | run.weights[-2]
    batch = run.batches[STEPS - 1]
    if config.use_dpo:
        loss = reference.dpo_loss(config, start, batch)
    elif config.use_grpo:
        loss = reference.grpo_loss(config, start, before, batch.rows, batch.advantages)
    else:

        def loss(arrays):
            return reference.losses(config, arrays, batch)[0]["loss"]

    assert run.losses[-1] == pytest.approx(loss(before), rel=1e-5, abs=1e-6)
    rate = run.metrics[-1]["learning/current_learning_rate"]
    gradients = {name: (before[name].astype(np.float64) - after) / rate for name, after in run.weights[-1].items()}
    # Each new weight was rounded to float32, by at most half of its spacing.
    rounding = {name: np.linalg.norm(np.spacing(after)) / 2 / rate for name, after in run.weights[-1].items()}
    assert_slopes_agree(loss, before, gradients, noise=rounding)


def flat(arrays):
    return np.concatenate([x.ravel() for x in arrays.values()])


def cosine(first, second):
    """It is NaN if either is 0."""
    return np.vdot(first, second) / np.linalg.norm(first) / np.linalg.norm(second)


def assert_moved_alike(moved, expected, tolerance):
    """Rounding can swamp a weight that moves little, so it may err by a share of the update, but not in direction."""
    assert moved.keys() == expected.keys()
    least = tolerance * np.linalg.norm(flat(expected))
    errors = {name: np.linalg.norm(moved[name] - x) / max(np.linalg.norm(x), least) for name, x in expected.items()}
    assert {name: error for name, error in errors.items() if not error < tolerance} == {}
    assert [name for name, x in expected.items() if not cosine(moved[name], x) > 1 - tolerance] == []


COUNT = int(os.environ.get("MIXTURES", 8))
SPARSE = [name for name in FAMILIES if family_config(name).use_indexer]
MIXTURES = [draw(seed, [name for name in FAMILIES if name not in SPARSE]) for seed in range(COUNT)]
MIXTURES += [draw(seed, SPARSE) for seed in range(COUNT // 4)]


def named(mixture):
    return "-".join(x if isinstance(x, str) else "+".join(x) for x in mixture.values() if x)


@pytest.mark.slow
@pytest.mark.parametrize("mixture", sweep(MIXTURES, *MIXTURES[:2]), ids=named)
def test_every_weight_of_a_random_mixture_trains_as_the_reference_says(mixture):
    write_data()
    keys, has_experts = architecture(mixture["family"])
    precision, tolerance = PRECISIONS[mixture["precision"]]
    keys |= {"steps": STEPS, "max_target_length": 48, "enable_report": False, "opt_type": "sgd", "learning_rate": 0.1}
    keys |= {"warmup_steps_fraction": 0, "gradient_clipping_threshold": 0, "checkpoint_period": 1}
    keys |= {"learning_rate_final_fraction": 1} | OBJECTIVES[mixture["objective"]]
    keys |= {"enable_lora": True, "lora_rank": 2} if mixture["weights"] == "lora" else {}
    if mixture["objective"] == "grpo":
        keys |= HOT
    elif has_experts:
        keys |= {"load_balance_loss_weight": 0.01, "router_z_loss_weight": 0.001}
    layout, rows = spread(mixture, has_experts)

    plain_config = maxmoe.load_config(**keys | PLAIN | {"per_device_batch_size": rows})
    plain = train(plain_config)
    assert_the_last_step_follows_the_reference(plain_config, plain)

    if "quantization" in precision:
        # Rounding to 8 bits moves a tiny model's gradient by half its size, which would hide a fault of the mesh.
        exact = plain
        plain = train(plain_config.replace(run_name="quantized", **precision))
        assert cosine(flat(plain.moved), flat(exact.moved)) > 0.7

    mixed = train(maxmoe.load_config(**keys | layout | precision | {"run_name": "mixed"}))
    assert mixed.losses == pytest.approx(plain.losses, rel=tolerance / 20, abs=tolerance / 100)
    assert_moved_alike(mixed.moved, plain.moved, tolerance)

"""Small configs, weights and batches that tests share."""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import maxmoe
from maxmoe.checkpoint.weights import find_weights
from maxmoe.data.batch import Batch
from maxmoe.model.layers.weights import named_weights
from maxmoe.model.sources.adapters import weight_shapes
from maxmoe.model.sources.source import read_part, whole
from maxmoe.parallel.mesh import build_mesh
from maxmoe.parallel.process import runtime
from maxmoe.training.state import new_state
from maxmoe.training.step import Steps
from tests import reference

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests/fixtures"

SMALL = {
    "base_emb_dim": 16,
    "base_mlp_dim": 24,
    "base_moe_mlp_dim": 8,
    "base_num_decoder_layers": 3,
    "base_num_query_heads": 4,
    "base_num_kv_heads": 4,
    "q_lora_rank": 8,
    "kv_lora_rank": 8,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 7,
    "num_experts": 8,
    "vocab_size": 264,
    "max_target_length": 16,
    "per_device_batch_size": 8,
    "dtype": "float32",
    "remat_policy": "none",
    "cpu_devices": 1,
    "jax_cache_dir": "",
}
# For tests that only need some run. Tracing and compiling take time for each weight.
FEWEST_WEIGHTS = {"base_num_decoder_layers": 1, "num_experts": 1, "attention_type": "global", "head_dim": 4}
ALL_LOSSES = {"mtp_num_layers": 1, "load_balance_loss_weight": 0.3, "z_loss_multiplier": 0.01}
ALL_LOSSES |= {"router_z_loss_weight": 0.02}


def sweep(cases, *first):
    """Gives the cases of a slow test. Those beside `first`, which together reach all of its code, are exhaustive."""
    assert all(case in cases for case in first)
    return [pytest.param(case, marks=() if case in first else pytest.mark.exhaustive) for case in cases]


def small_config(**overrides):
    return maxmoe.load_config("base.yml", **SMALL | overrides)


def small_steps(**overrides):
    config = small_config(**overrides)
    return Steps(config, build_mesh(config.mesh, runtime.devices(config.run)))


def random_weights(steps):
    """Unlike initial weights, with norms and biases that matter."""
    generator = np.random.default_rng(0)
    drawn = {
        name: generator.normal(1 if "norm" in name else 0, 0.3, declared.shape).astype(np.float32)
        for name, declared in sorted(steps.state.weights.items())
    }
    return drawn | fixed_tables(steps.model)


def fixed_tables(model):
    """The tables of routing by token id, which cannot be random numbers."""
    tables = {name: weight for name, weight in named_weights(model).items() if weight.info.start}
    return {name: np.full(weight.shape, weight.info.start(), np.float32) for name, weight in tables.items()}


def packed_batch(rows=8, length=16, vocab_size=264):
    """Rows with several documents and unequal padding. Rows 2 and 3 are all padding, and id 0 is among the targets."""
    generator = np.random.default_rng(1)
    inputs, targets, positions, segment_ids = np.zeros((4, rows, length), np.int32)
    for row in set(range(rows)) - {2, 3}:
        ends = np.sort(generator.choice(np.arange(1, length + 1), size=3, replace=False))
        for segment, (start, end) in enumerate(zip([0, *ends], ends, strict=False), 1):
            tokens = generator.integers(vocab_size, size=end - start + 1)
            tokens[-1] = 0
            inputs[row, start:end], targets[row, start:end] = tokens[:-1], tokens[1:]
            positions[row, start:end], segment_ids[row, start:end] = np.arange(end - start), segment
    return Batch(inputs, targets, positions, segment_ids, loss_mask=np.sign(segment_ids))


def shaped(steps, batch):
    return Batch(*(array.reshape(steps.batch.inputs.shape) for array in batch))


def metrics_of_fp8_steps(**overrides):
    """Trains random weights in FP8 for 20 steps on one batch, and gives each step's metrics."""
    keys = {"quantization": "fp8_full", "dtype": "bfloat16", "learning_rate": 0.03, "warmup_steps_fraction": 0}
    steps = small_steps(**overrides | keys)
    shardings = {name: declared.sharding for name, declared in steps.state.weights.items()}
    state = new_state(steps.state, jax.device_put(random_weights(steps), shardings), steps.initial_moments)
    step = jax.jit(steps.train_step)
    lines = []
    for _ in range(20):
        state, metrics = step(state, shaped(steps, packed_batch()))
        lines.append(metrics)
    return lines


@functools.cache
def gradient_function(**overrides):
    steps = small_steps(**overrides)
    compiled = jax.jit(steps.gradients)
    return steps, lambda weights, batch: jax.device_get(compiled(weights, shaped(steps, batch)))


def gradients(**overrides):
    """The loss terms and raw gradients of `random_weights` on `packed_batch`."""
    steps, function = gradient_function(**overrides)
    return function(random_weights(steps), packed_batch())


def assert_follows_the_reference(**overrides):
    """The loss is the NumPy reference's, and so is its slope along a random direction of each trained weight."""
    steps = small_steps(**overrides)
    arrays = random_weights(steps)
    batch = packed_batch()
    terms, gradients = jax.device_get(jax.jit(steps.gradients)(arrays, shaped(steps, batch)))

    def loss(arrays):
        """An indexer's loss also depends on the model's other weights, but must give them no gradient."""
        parts = reference.losses(steps.config, arrays, batch)[0]
        return parts["loss"] - parts.get("indexer_loss", 0)

    def indexer_loss(arrays):
        return reference.losses(steps.config, arrays, batch)[0].get("indexer_loss", 0)

    np.testing.assert_allclose(terms.loss, loss(arrays) + indexer_loss(arrays), rtol=1e-5)
    assert_slopes_agree(loss, arrays, {name: x for name, x in gradients.items() if "/indexer/" not in name})
    if of_indexers := {name: x for name, x in gradients.items() if "/indexer/" in name}:
        assert_slopes_agree(indexer_loss, arrays, of_indexers)
    return gradients


def assert_slopes_agree(loss, arrays, gradients, tolerance=1e-3, noise=None):
    """Each gradient is far from 0, and gives the slope of `loss`, a function of all weights in float64.

    The direction is the gradient's own, which shows a wrong scale, plus a random one, which shows any missing part.
    `noise` may give, for each weight, the norm of a rounding error that its gradient is known to have.
    """
    arrays = {name: np.asarray(array, np.float64) for name, array in arrays.items()}
    here = loss(arrays)
    generator = np.random.default_rng(2)  # With the weights' own seed, each direction would only scale its weight.
    wrong = {}
    for name, gradient in gradients.items():
        size = np.linalg.norm(gradient)
        rounding = noise[name] if noise else 0
        assert size > max(10 * rounding, 1e-9), f"{name} gets no gradient"
        direction = gradient / size + generator.normal(size=gradient.shape) / 2
        for step in (1e-6, -1e-6):  # A token may change its experts on one side, and then the other side counts.
            slope = (loss(arrays | {name: arrays[name] + step * direction}) - here) / step
            error = abs(slope - np.vdot(gradient, direction))
            if error < tolerance * size + 2 * rounding:
                break
        else:
            wrong[name] = error / size
    assert wrong == {}, "These gradients differ from the reference's, by these shares of their size"


def assert_samples_as_it_scores(config, model, from_files=False):
    """The sampler's cached passes give the log-probabilities of the model's pass over whole rows."""
    prompts = [[256, *b"3 squ"], [256, 49]]
    texts, scores = maxmoe.Sampler(config, model=None if from_files else model).generate(prompts, 5, logprobs=True)
    for prompt, text, score in zip(prompts, texts, scores, strict=True):
        log_probs = jax.nn.log_softmax(model.logits([(prompt + text + [0] * 16)[:16]])[0, len(prompt) - 1 :])
        np.testing.assert_allclose(score, log_probs[np.arange(len(text)), np.array(text)], atol=1e-4)


def assert_trees_close(actual, expected, tolerance=2e-5):
    """Each leaf within `tolerance` of its own largest magnitude."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, got), wanted in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
        bound = tolerance * np.abs(wanted).max(initial=0)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=bound, equal_nan=False, err_msg=jax.tree_util.keystr(path))


@functools.cache
def words_in_code(folder):
    """Gives the names and the words of text in a Python file or a folder, without comments and docstrings."""
    found = set()
    for path in [ROOT / folder] if folder.endswith(".py") else (ROOT / folder).rglob("*.py"):
        code = re.sub(r'(?:^|(?<=:\n))\s*""".*?"""|(?:^| ) ?# [^\n]*', "", path.read_text(), flags=re.DOTALL)
        found |= set(re.findall(r"\w+", code))
    return found


def arguments(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def start_command(name, *words, environment=None):
    """A maxmoe command in a process of its own, as a user would start it."""
    inherited = {key: value for key, value in os.environ.items() if key != "JAX_NUM_CPU_DEVICES"}
    return subprocess.Popen(
        [sys.executable, "-m", f"maxmoe.{name}", *words],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=inherited | (environment or {}),
    )


def run_command(name, *words, environment=None):
    process = start_command(name, *words, environment=environment)
    output, errors = process.communicate(timeout=300)
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def read_metrics(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def learning_figures(path):
    """Gives each line's metrics but the timings. A list's numbers get a name each, as pytest.approx needs it."""
    return [
        {
            f"{key}/{number}" if isinstance(value, list) else key: item
            for key, value in line.items()
            if "perf/" not in key
            for number, item in enumerate(value if isinstance(value, list) else [value])
        }
        for line in read_metrics(path)
    ]


def saved_arrays(path):
    """A checkpoint's arrays, read by Orbax alone."""
    reader, folder = ocp.PyTreeCheckpointer(), Path(path).absolute() / "arrays"
    tree = reader.metadata(folder).item_metadata.tree
    return reader.restore(folder, restore_args=jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree))


FAMILIES = sorted(path.name for path in (FIXTURES / "families").iterdir())


def family_config(name, **overrides):
    """A tiny model that transformers made, or one in a folder."""
    keys = {"hf_model_path": FIXTURES / "families" / name, "dtype": "float32", "cpu_devices": 1, "jax_cache_dir": ""}
    return maxmoe.load_config(**keys | {"remat_policy": "none"} | overrides)


def from_transformers(name):
    return np.load(FIXTURES / "families" / name / "expected.npz")


def stored_weights(config):
    """The weights that a config names, read without devices."""
    source = find_weights(config)
    return {name: read_part(source, name, whole(shape), np.float32) for name, shape in weight_shapes(config).items()}

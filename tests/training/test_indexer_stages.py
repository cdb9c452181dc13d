"""A dense model gets indexers: by a warm-up in which only they learn, and then by sparse training."""

import jax
import numpy as np
import pytest

import maxmoe
from maxmoe.checkpoint.weights import load_at_start
from maxmoe.commands import cli
from maxmoe.io.errors import InputError
from tests.support import (
    FEWEST_WEIGHTS,
    SMALL,
    arguments,
    family_config,
    from_transformers,
    read_metrics,
    saved_arrays,
    small_config,
)

INDEXER = {"use_indexer": True, "indexer_topk": 4, "indexer_n_heads": 4, "indexer_head_dim": 8}


def arrays_of(run, step):
    found = jax.tree.leaves_with_path(saved_arrays(f"runs/{run}/checkpoints/{step}"))
    return {jax.tree_util.keystr(path, simple=True, separator="/"): array for path, array in found}


@pytest.mark.slow
def test_the_two_stages_go_on_from_a_dense_run():
    def stage(name, earlier, step, **keys):
        keys |= {"run_name": name, "load_full_state_path": f"runs/{earlier}/checkpoints/{step}"}
        return cli.run(["train", f"runs/{earlier}/config.yml", *arguments(keys)])

    keys = SMALL | FEWEST_WEIGHTS | {"run_name": "dense", "steps": 40, "learning_rate_schedule_steps": 200}
    keys |= {"learning_rate": 0.02, "metrics_file": "dense.jsonl", "enable_report": False}
    assert cli.run(["train", "base.yml", *arguments(keys)]) == 0
    assert stage("unsaid", "dense", 40, steps=80, **INDEXER) == 2
    assert stage("warm", "dense", 40, steps=80, indexer_sparse_training=False, **INDEXER) == 0
    assert stage("sparse", "warm", 80, steps=82, indexer_sparse_training=True) == 0

    dense, warm, sparse = arrays_of("dense", 40), arrays_of("warm", 80), arrays_of("sparse", 82)
    kept = [name for name in dense if "count" not in name]
    np.testing.assert_equal([warm[name] for name in kept], [dense[name] for name in kept])
    assert [name for name in warm if np.array_equal(warm[name], sparse[name])] == []
    losses = [line["learning/indexer_loss"] for line in read_metrics("runs/warm/dense.jsonl")]
    assert np.mean(losses[-5:]) < 0.7 * losses[0]


def test_a_folder_gets_new_indexers_that_change_nothing_while_attention_is_dense():
    config = family_config("llama", **INDEXER, indexer_sparse_training=False)
    model = maxmoe.load_model(config)
    expected = from_transformers("llama")
    np.testing.assert_allclose(model.logits(expected["tokens"]), expected["logits"], atol=2e-5)
    with pytest.raises(InputError, match="Warm them up first"):
        load_at_start(model, family_config("llama", **INDEXER))


@pytest.mark.parametrize(
    ("name", "keys", "expected"),
    [
        ("", INDEXER, (1, True)),
        ("", INDEXER | {"indexer_loss_scaling_factor": 0.5}, (0.5, False)),
        ("deepseek_v32", {}, (0, False)),
        ("deepseek_v32", {"indexer_sparse_training": True}, (1, True)),
        ("deepseek_v32", {"indexer_sparse_training": False}, (1, False)),
    ],
)
def test_new_indexers_learn_by_default_and_published_ones_stay(name, keys, expected):
    config = family_config(name, **keys) if name else small_config(**keys)
    assert (config.indexer_loss_scaling_factor, config.indexer_sparse_training) == expected

"""`prune`: its scores against REAP's formula, its choice, and the model that it writes."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import maxmoe
from maxmoe.commands import cli
from maxmoe.pruning.pruned import _renumbered
from maxmoe.pruning.scores import Scores, best_experts
from tests import reference
from tests.support import FAMILIES, FIXTURES, arguments, family_config, stored_weights, sweep

ROWS = np.random.default_rng(0).integers(1, 37, size=(8, 13))
KEYS = {"dtype": "float32", "cpu_devices": 1, "jax_cache_dir": "", "max_target_length": 12, "per_device_batch_size": 3}
KEYS |= {"dataset_type": "grain", "grain_train_files": "train.jsonl", "grain_eval_files": "held.jsonl"}
KEYS |= {"tokenize_train_data": False, "tokenize_eval_data": False, "export_path": "out", "export_format": "float32"}


def prune(family, **keys):
    for name, rows in {"train.jsonl": ROWS[:5], "held.jsonl": ROWS[5:]}.items():
        Path(name).write_text("".join(json.dumps({"text": row.tolist()}) + "\n" for row in rows))
    keys = KEYS | {"hf_model_path": FIXTURES / "families" / family, "report_file": "report.json"} | keys
    return cli.run(["prune", "base.yml", *arguments(keys)])


def held_out_loss(config):
    arrays = stored_weights(config)
    logits = np.array([next(reference.logits_by_depth(config, arrays, row[:-1], {})) for row in ROWS[5:]])
    log_probs = logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))
    return -np.take_along_axis(log_probs, ROWS[5:, 1:, None], axis=-1).mean()


def test_scores_are_reaps_and_the_best_of_each_group_stay(monkeypatch, capsys):
    assert prune("deepseek_v3", prune_to_experts=4, n_routing_groups=2, topk_routing_group=2) == 0
    report = json.loads(Path("report.json").read_text())
    config = family_config("deepseek_v3", n_routing_groups=2, topk_routing_group=2)
    arrays = stored_weights(config)
    inputs = []
    feed_forward = reference.feed_forward
    monkeypatch.setattr(reference, "feed_forward", lambda *x: inputs.append(x) or feed_forward(*x))
    for row in ROWS[:5]:
        next(reference.logits_by_depth(config, arrays, row[:-1], {}))
    layer = {name.removeprefix("moe_layers/"): array[0] for name, array in arrays.items()}
    x = reference.input_norm(config, layer, "mlp_norm", np.concatenate([call[2] for call in inputs[1::2]]))
    scores = 1 / (1 + np.exp(-x @ layer["router/kernel"]))
    is_chosen = np.argsort(np.argsort(-scores - layer["router/bias"]), axis=1) < config.num_experts_per_tok
    gates = scores * is_chosen
    gates = config.routed_scaling_factor * gates / (gates.sum(axis=1, keepdims=True) if config.norm_topk_prob else 1)
    gate, up = (np.einsum("td,edf->tef", x, layer[f"experts/{part}"]) for part in ("gate", "up"))
    norms = np.linalg.norm(np.einsum("tef,efd->ted", gate / (1 + np.exp(-gate)) * up, layer["experts/down"]), axis=-1)
    expected = (gates * norms).sum(axis=0) / np.maximum(is_chosen.sum(axis=0), 1)
    assert report["tokens"] == [is_chosen.sum(axis=0).tolist()]
    np.testing.assert_allclose(report["scores"], [expected], rtol=1e-4)
    kept = sorted([*np.argsort(expected[:4])[2:], *4 + np.argsort(expected[4:])[2:]])
    assert report["kept"] == [kept]

    pruned = family_config(Path("out").absolute())
    found = stored_weights(pruned)
    np.testing.assert_array_equal(found["moe_layers/experts/down"][0], layer["experts/down"][kept])
    np.testing.assert_array_equal(found["moe_layers/router/bias"][0], layer["router/bias"][kept])
    losses = [report["loss_before"], report["loss_after"]]
    assert losses == pytest.approx([held_out_loss(config), held_out_loss(pruned)], rel=1e-5)
    assert f"Held-out loss: {losses[0]:.4f} with 8 experts" in capsys.readouterr().out
    assert Path("report.pruning.png").read_bytes().startswith(b"\x89PNG")


WITH_EXPERTS = [name for name in FAMILIES if name not in ("llama", "mistral", "qwen2", "qwen3")]


@pytest.mark.slow
@pytest.mark.parametrize("family", sweep(WITH_EXPERTS, "gemma4_text"))
def test_each_familys_pruned_folder_has_the_loss_that_was_reported(family):
    config = family_config(family)
    count = config.num_experts - max(config.n_routing_groups, 1)
    keys = {"n_routing_groups": -1, "topk_routing_group": -1} if count < 2 * config.n_routing_groups else {}
    assert prune(family, prune_to_experts=count, enable_report=False, **keys) == 0
    report = json.loads(Path("report.json").read_text())
    pruned = family_config(Path("out").absolute())
    loss = -float(maxmoe.load_model(pruned).token_logprobs(ROWS[5:]).mean())
    assert (
        pruned.num_experts == count and report["loss_after"] == pytest.approx(loss, rel=1e-4) != report["loss_before"]
    )


def test_prune_tokens_limits_the_data_and_without_held_out_files_the_report_says_so(capsys):
    assert prune("mixtral", prune_to_experts=3, prune_tokens=30, grain_eval_files="", enable_report=False) == 0
    report = json.loads(Path("report.json").read_text())
    assert sum(report["tokens"][0]) == 3 * 12 * family_config("mixtral").num_experts_per_tok
    assert not report["is_held_out"] and "none is held out" in capsys.readouterr().out


def test_an_expert_that_no_token_chose_goes_before_one_that_adds_nothing():
    scores = Scores(np.array([[0.0, 0.0, 2.0, 1.0]]), np.array([[0, 5, 1, 90]]))
    assert best_experts(scores, 3, groups=1).tolist() == [[1, 2, 3]]


@given(st.integers(2, 6), st.integers(0, 2**16))
def test_a_table_of_experts_by_id_keeps_what_it_can_and_never_repeats_an_expert(count, seed):
    generator = np.random.default_rng(seed)
    table = np.array([generator.permutation(7)[:2] for _ in range(50)]).T
    kept = np.sort(generator.permutation(7)[:count])
    found = kept[_renumbered(table, kept, 7)]
    assert np.all(found[0] != found[1]) and np.all((found == table) | ~np.isin(table, kept))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "prune needs prune_to_experts"),
        ({"prune_to_experts": 9}, "more than there are"),
        ({"prune_to_experts": 1}, "as many as a token uses"),
        ({"prune_to_experts": 5, "n_routing_groups": 2, "topk_routing_group": 2}, "the same number"),
        ({"prune_to_experts": 4, "n_routing_groups": 4, "topk_routing_group": 3}, "2 experts in each group"),
        ({"prune_to_experts": 4, "n_routing_groups": -1, "export_format": "gguf"}, "llama.cpp runs"),
    ],
)
def test_impossible_sizes_are_refused_before_any_scoring(keys, message, capsys):
    assert prune("deepseek_v3", **keys) == 2
    output, errors = capsys.readouterr()
    assert message in errors and "Scoring" not in output

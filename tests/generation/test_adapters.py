"""In bfloat16, an early update of an adapter is far smaller than the rounding of the product that it is added to.

Rounded once, the sum still moves by the right amount on average. So each test regresses the change of many outputs on
the change that the float32 model shows: the slope is 1 if the update is kept, and near 0 if it is rounded away.
"""

import functools
import json
from pathlib import Path

import jax
import numpy as np
import pytest

import maxmoe
from maxmoe.data.batch import Batch
from maxmoe.evaluation.packing import Rows
from maxmoe.evaluation.scoring import Scorer
from maxmoe.generation.engine.request import Request, Strategy
from maxmoe.model.layers import weights
from tests.support import SMALL

KEYS = SMALL | {"base_num_decoder_layers": 1, "first_num_dense_layers": 0, "enable_lora": True, "lora_rank": 8}
KEYS |= {"base_emb_dim": 32, "base_moe_mlp_dim": 32, "vocab_size": 160, "max_target_length": 16, "shared_experts": 0}
KEYS |= {"num_experts": 2, "num_experts_per_tok": 2, "n_routing_groups": -1, "topk_routing_group": -1}  # No near ties.
TOKENS = np.random.default_rng(0).integers(160, size=(1024, 16), dtype=np.int32)
MATRICES = ["attention/out", "attention/kv_up", "experts/up", "experts/down"]


def updated(model, matrix, size=5e-4):
    def update(name, weight):
        if not name.endswith(f"{matrix}_lora_b"):
            return weight
        signs = np.random.default_rng(1).choice(np.float32([-size, size]), weight.shape)
        return weight.replace(jax.device_put(signs, weight.get_raw_value().sharding))

    return weights.map_weights(update, model)


@functools.cache
def trainer():
    return maxmoe.load_model(maxmoe.load_config(**KEYS | {"dtype": "bfloat16"}))


@functools.cache
def exact_change(matrix):
    same_values = {name: x.astype(np.float32) for name, x in weights.values(trainer()).items()}
    model = weights.with_values(maxmoe.load_model(maxmoe.load_config(**KEYS)), same_values)
    return np.asarray(
        jax.nn.log_softmax(updated(model, matrix).logits(TOKENS)) - jax.nn.log_softmax(model.logits(TOKENS))
    )


def slopes(log_probs):
    """`log_probs` gives NaN for tokens that it leaves out. With one token a place, a slope's standard error is 0.1."""
    before = np.asarray(log_probs(trainer()))

    def slope(matrix):
        found, exact = np.asarray(log_probs(updated(trainer(), matrix))) - before, exact_change(matrix)
        found, exact = found[:, 3:], exact[:, 3:]  # Rows share their first tokens, and so those tokens' rounding.
        return float(np.nansum(found * exact) / np.sum(exact**2, where=~np.isnan(found)))

    return {matrix: slope(matrix) for matrix in MATRICES}


KEPT = dict.fromkeys(MATRICES, pytest.approx(1, abs=0.2))


@pytest.mark.slow
def test_the_trainer_keeps_a_small_update():
    found = slopes(lambda model: jax.nn.log_softmax(model.logits(TOKENS)))
    assert found == KEPT


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [{"moe_runner": "cpu"}, {"moe_runner": "xla", "cpu_devices": 2, "ici_tensor_parallelism": 2}]
)
def test_the_sampler_keeps_a_small_update(keys):
    sampler = maxmoe.Sampler(maxmoe.load_config(**KEYS | keys | {"dtype": "bfloat16"}), model=trainer())

    def log_probs(model):
        sampler.sync_weights(model, only_trained=True)
        requests = [Request(row, 0, Strategy(0, 0, 1), scores_prompt=True, top_count=20) for row in TOKENS.tolist()]
        list(sampler.engine().run(requests))
        top = np.array([[score.top for score in request.prompt_scores] for request in requests])
        found = np.full((*TOKENS.shape, 160), np.nan)
        np.put_along_axis(found[:, :-1], top[..., 0].astype(int), top[..., 1], 2)
        return found

    assert slopes(log_probs) == KEPT


@pytest.mark.slow
def test_evaluation_keeps_a_small_update():
    scorer = Scorer(maxmoe.load_config(**KEYS | {"dtype": "bfloat16"}), model=trainer())
    ones = np.ones_like(TOKENS)

    def log_probs(model):
        scorer.sync_weights(model, only_trained=True)
        found = np.full((*TOKENS.shape, 160), np.nan)
        for targets in ((TOKENS + shift) % 160 for shift in range(1, 9)):
            rows = Rows.of_batch(Batch(TOKENS, targets, np.cumsum(ones, axis=1) - 1, ones, ones), scorer.model.shards)
            np.put_along_axis(found, targets[..., None], scorer.score(rows, 16).log_probs.reshape(*ones.shape, 1), 2)
        return found

    assert slopes(log_probs) == KEPT


@pytest.mark.slow
def test_in_grpo_the_samplers_gap_stays_where_it_started():
    """The prompts end alike and few tokens are drawn, so that all steps push the same way, as on a real task."""
    Path("rewards.py").write_text("def odd(completion_ids):\n    return [ids[0] % 2 for ids in completion_ids]\n")
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": f"{x} is"}) + "\n" for x in "abcdefghijklmnop"))
    keys = KEYS | {"dtype": "bfloat16", "base_emb_dim": 128, "base_moe_mlp_dim": 128, "vocab_size": 264}
    keys |= {"use_grpo": True, "reward_functions_path": "rewards.py", "reward_functions": "odd", "grpo_beta": 0}
    keys |= {"dataset_type": "grain", "grain_train_files": "prompts.jsonl", "num_epoch": 10, "steps": 10}
    keys |= {"num_generations": 8, "per_device_batch_size": 128, "max_new_tokens": 1, "moe_runner": "cpu"}
    keys |= {"decode_sampling_strategy": "topk", "decode_sampling_top_k": 6, "learning_rate": 1e-4}
    config = maxmoe.load_config(**keys, warmup_steps_fraction=0, enable_checkpointing=False, enable_report=False)
    gaps = []
    maxmoe.fit(config, on_step=lambda _, metrics: gaps.append(metrics["learning/sampler_logprob_gap"]))
    assert len(gaps) == 10 and 0 < max(gaps) < 1.5 * gaps[0]


@pytest.mark.slow
@pytest.mark.parametrize(("qtype", "runner"), [("nvfp4", "cpu"), ("fp8_block", "xla")])
def test_experts_that_were_packed_for_tuning_take_their_inputs_unrounded(qtype, runner):
    config = maxmoe.load_config(**KEYS, lora_weight_qtype=qtype, moe_runner=runner, eos_token_ids=[200])
    model = updated(maxmoe.load_model(config), "experts/down", size=0.1)
    (new,), (scores,) = maxmoe.Sampler(config, model=model).generate(TOKENS[:1, :4], 4, logprobs=True)
    log_probs = jax.nn.log_softmax(model.logits([[*TOKENS[0, :4], *new]]))[0]
    np.testing.assert_allclose(scores, log_probs[np.arange(3, 7), np.array(new)], atol=2e-5)

"""Sparse attention, residual streams and n-gram embeddings, together with the trainer's other features."""

import jax
import numpy as np
import pytest

import maxmoe
from maxmoe.config.specs.ngrams import NgramSpec
from maxmoe.evaluation.packing import Continuation
from maxmoe.evaluation.scoring import Scorer
from maxmoe.io.errors import InputError
from maxmoe.model.layers.ngrams import recent_ids, rows_of
from tests import reference_sparse
from tests.support import (
    assert_follows_the_reference,
    family_config,
    from_transformers,
    metrics_of_fp8_steps,
    small_config,
    small_steps,
    sweep,
)

# With few heads, the ReLUs of an indexer would give some keys the same score of 0.
INDEXER = {"use_indexer": True, "indexer_n_heads": 20, "indexer_head_dim": 6, "indexer_topk": 4}
INDEXER |= {"base_num_decoder_layers": 2, "first_num_dense_layers": 0}
GLM = INDEXER | {"use_index_share": True, "index_share_pattern": "FS"}
V4 = INDEXER | {"attention_type": "compressed", "base_num_kv_heads": 1, "head_dim": 6, "sliding_window_size": 3}
V4 |= {"compress_ratios": "[2,5]", "sparse_compress_ratio": 2, "indexer_topk": 2, "o_groups": 2, "o_lora_rank": 3}
V4 |= {"mhc_expansion_rate": 2, "sinkhorn_iterations": 3, "first_num_hash_layers": 1, "load_balance_loss_weight": 0.3}
QWEN = INDEXER | {"attention_type": "global", "base_num_kv_heads": 2, "head_dim": 4, "index_select_block_size": 2}
QWEN |= {"hc_count": 2, "hc_lowrank": 3, "use_ple_layer": True, "heads_per_ngram": 2, "ngram_vocab_size_base": 20}
QWEN |= {"ple_conv_kernel_size": 3}
SPARSE_TRAINING = {"indexer_loss_scaling_factor": 0.7, "indexer_sparse_training": True}
WARM_UP = SPARSE_TRAINING | {"indexer_sparse_training": False}

TWO_DEVICES = {"cpu_devices": 2, "per_device_batch_size": 4}
BATCH_SPLIT = TWO_DEVICES | {"use_batch_split_schedule": True, "batch_split_factor": 2, "remat_policy": "full"}
SPLIT_ROWS = {"cpu_devices": 8, "per_device_batch_size": 1, "ici_context_parallelism": 4, "ici_tensor_parallelism": 2}
PIPELINE = TWO_DEVICES | {"ici_pipeline_parallelism": 2, "num_moe_token_chunks": 2, "remat_policy": "full"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        pytest.param(GLM | BATCH_SPLIT, id="a shared indexer under the batch split"),
        pytest.param(
            V4 | BATCH_SPLIT | {"mtp_num_layers": 1},
            id="mHC under the batch split, with a prediction layer",
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(QWEN | SPLIT_ROWS | {"mtp_num_layers": 1}, id="Qwen4 on split rows, with a prediction layer"),
    ],
)
def test_in_sparse_training_each_loss_reaches_only_its_own_weights(keys):
    assert_follows_the_reference(**keys | SPARSE_TRAINING)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", sweep([GLM, V4 | SPLIT_ROWS, QWEN], GLM), ids=["GLM", "DeepSeek-V4 on split rows", "Qwen4"]
)
def test_in_the_warm_up_attention_is_dense_and_only_the_indexers_get_gradients(keys):
    gradients = assert_follows_the_reference(**keys | WARM_UP)
    assert {"/indexer/" in name for name in gradients} == {True}


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("model", [GLM | {"mhc_expansion_rate": 2, "use_qk_clip": True}, QWEN], ids=["GLM", "Qwen4"])
def test_they_learn_in_fp8_as_a_pipeline_in_pieces(model):
    lines = metrics_of_fp8_steps(**model | SPARSE_TRAINING | PIPELINE)
    assert lines[-1]["learning/lm_loss"] < lines[0]["learning/lm_loss"] - 0.5
    assert 0 < lines[-1]["learning/indexer_loss"] < lines[0]["learning/indexer_loss"]


@pytest.mark.parametrize("stage", [SPARSE_TRAINING, WARM_UP], ids=["sparse", "warm-up"])
@pytest.mark.parametrize("model", [GLM, V4 | {"compress_ratios": "[2]"}], ids=["GLM", "DeepSeek-V4"])
def test_no_array_of_a_step_grows_with_the_square_of_the_length(model, stage):
    def largest(jaxpr):
        own = [x.aval.size for equation in jaxpr.eqns for x in equation.outvars if hasattr(x.aval, "size")]
        return max([0, *own, *map(largest, jax.extend.core.subjaxprs(jaxpr))])

    steps = small_steps(**model | stage, max_target_length=2**16, per_device_batch_size=1)
    assert largest(jax.make_jaxpr(steps.gradients)(steps.state.weights, steps.batch).jaxpr) <= 2**16 * 264


@pytest.mark.slow
@pytest.mark.parametrize("name", ["glm_moe_dsa", "qwen4_moe_text"])
def test_texts_that_share_their_start_are_scored_as_in_transformers(name):
    tokens, logits = (from_transformers(name)[key][0] for key in ("tokens", "logits"))
    expected = np.asarray(jax.nn.log_softmax(logits))[np.arange(13), tokens[1:]]
    texts = [Continuation([*tokens[:9].tolist(), 1], 1), Continuation(tokens.tolist(), 5)]
    assert Scorer(family_config(name)).score_continuations(texts)[1][0] == pytest.approx(expected[-5:].sum(), abs=1e-4)


@pytest.mark.parametrize("vocab_size", [7, 248_320, 2**26])
def test_the_hash_of_ngrams_is_that_of_64_bit_integers(vocab_size):
    tokens = np.random.default_rng(0).integers(vocab_size, size=200)
    keys = {"use_ple_layer": True, "vocab_size": vocab_size, "ngram_size": 5, "heads_per_ngram": 2}
    config = small_config(**keys, ple_eos_token_id=int(tokens[9]), ple_seed=3, ngram_vocab_size_base=2**27)
    spec = NgramSpec.of_layer(config.model, 1)
    assert spec.end_id == tokens[9] and spec != NgramSpec.of_layer(config.replace(ple_seed=4).model, 1)
    found = jax.jit(lambda ids: rows_of(spec, recent_ids(ids, np.ones(ids.shape), 5)))(tokens[None])
    np.testing.assert_array_equal(found[0], reference_sparse.ngram_rows(spec, tokens))


def test_a_new_table_gives_each_token_different_experts_and_each_expert_an_even_share():
    config = small_config(
        num_experts=20, num_experts_per_tok=6, n_routing_groups=-1, first_num_hash_layers=2, vocab_size=4000
    )
    table = np.asarray(maxmoe.load_model(config).moe_layers.router.table[0], int)
    assert {len(set(experts)) for experts in table.T} == {6}
    assert set(np.bincount(table.ravel())) == {4000 * 6 // 20}


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        (GLM | {"sliding_window_size": 4}, "no layer can have an indexer"),
        (GLM | {"attn_logits_soft_cap": 5}, "no soft cap"),
        (GLM | {"index_share_pattern": "SF"}, "with F first"),
        (GLM | WARM_UP | {"enable_lora": True, "lora_rank": 2}, "nothing else learns"),
        (V4 | {"hc_count": 2}, "a residual path of its own"),
        (V4 | {"o_lora_rank": 0}, "set both"),
        (V4 | {"gated_attention": True}, "no such part"),
        (QWEN | {"ple_embed_dim": 7}, "must divide the width"),
        (QWEN | {"ple_layer_id": [2]}, "no such layer"),
    ],
)
def test_impossible_keys_are_refused(keys, reason):
    with pytest.raises(InputError, match=reason):
        small_config(**keys)

import numpy as np
import pytest

import maxmoe
from maxmoe.model.layers import rope, weights
from tests import reference
from tests.support import ALL_LOSSES, assert_slopes_agree, gradient_function, packed_batch, random_weights, small_config

YARN = {"rope_type": "yarn", "rope_max_timescale": 50, "original_max_position_embeddings": 32, "beta_fast": 4}
MODELS = {
    "deepseek": ALL_LOSSES,
    "mla without a query rank, groups, yarn, two depths": {
        **ALL_LOSSES,
        **YARN,
        "q_lora_rank": 0,
        "qk_rope_head_dim": 8,
        "mscale": 0.7,
        "n_routing_groups": 4,
        "topk_routing_group": 2,
        "num_experts_per_tok": 3,
        "mtp_num_layers": 2,
        "mtp_norm_main_hidden_state": False,
        "first_num_dense_layers": 0,
        "base_num_decoder_layers": 1,
        "num_vocab_tiling": 3,
        "load_balance_scope": "global",
    },
    "grouped queries, softmax scores, no shared expert": {
        **YARN,
        "rope_truncate": False,
        "rope_attention_scaling": True,
        "rope_interleave": False,
        "attention_type": "global",
        "base_num_kv_heads": 2,
        "head_dim": 6,
        "routed_score_func": "softmax",
        "routed_bias": False,
        "norm_topk_prob": False,
        "shared_experts": 0,
        "first_num_dense_layers": 0,
        "load_balance_loss_weight": 0.3,
        "gmm_backend": "xla",
        "attention": "dot_product",
        "use_iota_embed": True,
    },
    "dense": {"num_experts": 1, "attention_type": "global", "head_dim": 4, "attn_logits_soft_cap": 0.5},
}


@pytest.mark.parametrize("name", MODELS)
def test_losses_counts_and_gradients_follow_the_formulas(name):
    steps, function = gradient_function(**MODELS[name])
    arrays, batch = random_weights(steps), packed_batch()
    terms, gradients = function(arrays, batch)

    expected, counts = reference.losses(steps.config, arrays, batch)
    assert {key: (terms.metrics | {"loss": terms.loss})[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    found = {(stack, layer): list(row) for stack, rows in terms.counts.items() for layer, row in enumerate(rows)}
    assert found == {layer: list(row) for layer, row in counts.items()}

    assert_slopes_agree(lambda moved: reference.losses(steps.config, moved, batch)[0]["loss"], arrays, gradients)


def test_padding_reaches_no_loss_statistic_or_gradient():
    steps, function = gradient_function(**ALL_LOSSES)
    batch = packed_batch()
    noisy = batch._replace(
        **{name: np.where(batch.segment_ids, getattr(batch, name), 77) for name in ("inputs", "targets", "positions")}
    )
    np.testing.assert_equal(function(random_weights(steps), noisy), function(random_weights(steps), batch))


def test_logits_of_any_batch_on_a_mesh_follow_the_formulas():
    config = small_config(cpu_devices=4)
    model = maxmoe.load_model(config)
    tokens = np.random.default_rng(0).integers(264, size=(3, 5))
    arrays = {name: np.asarray(value, np.float64) for name, value in weights.values(model).items()}
    logits = model.logits(tokens.tolist())
    assert logits.dtype == np.float32
    np.testing.assert_allclose(
        logits, [next(reference.logits_by_depth(config, arrays, row, {})) for row in tokens], atol=2e-5
    )
    with pytest.raises(ValueError, match="from 0 to 263"):
        model.logits([[264]])


def test_yarn_does_not_depend_on_the_training_length():
    short, long = (maxmoe.load_config(model_name="deepseek3-671b", max_target_length=n).rope for n in (128, 65536))
    np.testing.assert_array_equal(rope.frequencies(short, 64), rope.frequencies(long, 64))
    assert short.latent_score_scale == long.latent_score_scale == pytest.approx(1.8738, abs=1e-4)

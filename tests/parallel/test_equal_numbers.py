"""Every kind of parallelism, and the batch-split schedule, must give one device's numbers."""

import jax
import numpy as np
import pytest

from tests import reference
from tests.support import ALL_LOSSES, assert_trees_close, gradient_function, gradients, packed_batch, random_weights

EIGHT = {"cpu_devices": 8, "per_device_batch_size": 1}
SPLIT = {"use_batch_split_schedule": True, "batch_split_factor": 2}
OFFLOAD = {"remat_policy": "custom", "decoder_layer_input": "offload", "moe_mlpwi_0": "offload"}
LAYOUTS = {
    "slices x data x fsdp": {"dcn_data_parallelism": 2, "ici_data_parallelism": 2},
    "2-D fsdp": {"ici_fsdp_transpose_parallelism": 2, "ici_expert_parallelism": 2, "use_2d_fsdp_sharding": True},
    "all-to-all x two-stage fsdp": {
        "ici_expert_parallelism": 2,
        "ici_fsdp_transpose_parallelism": 2,
        "shard_exp_on_fsdp": True,
        "moe_fsdp_use_two_stage_all_gather": True,
        **OFFLOAD,
    },
    "tensor x context x all-gather, split 2": {
        "ici_tensor_parallelism": 2,
        "ici_context_parallelism": 2,
        "ici_expert_parallelism": 2,
        "use_ring_of_experts": True,
        **SPLIT,
    },
    "all-to-all, split 4": {
        "ici_expert_parallelism": 2,
        "cpu_devices": 2,
        "per_device_batch_size": 4,
        "remat_policy": "full",
        **SPLIT,
        "batch_split_factor": 4,
    },
}


@pytest.fixture(autouse=True)
def fresh_buffers_hold_nan(monkeypatch):
    """On a CPU they would read as 0, and hide a row that should never have been read."""
    monkeypatch.setattr(jax.lax, "empty", lambda shape, dtype: jax.numpy.full(shape, np.nan, dtype))


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * ("split" in x)) for x in LAYOUTS])
def test_loss_counts_and_every_gradient_equal_one_devices(name):
    # Each kind of layer takes as long again to compile, so only the layout that splits the most has them all.
    model = ALL_LOSSES if "context" in name else ALL_LOSSES | {"mtp_num_layers": 0, "first_num_dense_layers": 0}
    assert_trees_close(gradients(**model, **EIGHT | LAYOUTS[name]), gradients(**model))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_biases_sinks_windows_and_a_tied_head_do_too():
    family = {"model_name": "gpt-oss-20b", "base_num_decoder_layers": 2, "base_num_kv_heads": 2, "head_dim": 4}
    family |= {"sliding_window_size": 3, "logits_via_embedding": True, "use_qk_norm": True, "shared_experts": 1}
    mesh = {"ici_tensor_parallelism": 2, "ici_context_parallelism": 2, "ici_expert_parallelism": 2, **SPLIT}
    assert_trees_close(
        gradients(**family, **EIGHT, **mesh), gradients(**family, gmm_backend="xla", attention="dot_product")
    )


ONE_LAYER = {"base_num_decoder_layers": 1, "first_num_dense_layers": 0, "attention_type": "global", "head_dim": 4}
FOUR_SHARDS = {**ONE_LAYER, "cpu_devices": 4, "per_device_batch_size": 2, "ici_expert_parallelism": 4}


def with_all_tokens_on_one_shard(**keys):
    """Every token chooses experts 2 and 3, which share a device."""
    steps, function = gradient_function(**keys)
    weights = random_weights(steps)
    weights["moe_layers/router/bias"][:, 2:4] = 10
    return steps, weights, function(weights, packed_batch())


@pytest.mark.parametrize("ring", [False, True])
def test_with_every_token_on_one_shard_the_default_drops_nothing(ring):
    terms, found = with_all_tokens_on_one_shard(**FOUR_SHARDS, use_ring_of_experts=ring)[2]
    assert terms.metrics["moe_dropped_tokens"] == 0
    assert_trees_close((terms, found), with_all_tokens_on_one_shard(**ONE_LAYER)[2])


@pytest.mark.parametrize("ring", [False, True])
def test_a_bounded_buffer_counts_what_it_drops_and_that_adds_nothing(ring):
    # The buffer holds exactly the rows of expert 2, so all of expert 3's are dropped.
    tokens = np.count_nonzero(packed_batch().segment_ids)
    keys = {"use_ring_of_experts": ring, "ragged_buffer_factor": tokens / 64}
    _, weights, (terms, found) = with_all_tokens_on_one_shard(**FOUR_SHARDS, **keys)
    assert terms.metrics["moe_dropped_tokens"] == tokens

    weights["moe_layers/experts/down"][:, 3] = 0
    without_expert_3, expected = gradient_function(**ONE_LAYER)[1](weights, packed_batch())
    expected["moe_layers/experts/down"] = expected["moe_layers/experts/down"] * (np.arange(8) != 3)[:, None, None]
    assert_trees_close((terms.loss, found), (without_expert_3.loss, expected))


def test_capacity_factor_serves_each_rows_first_tokens_on_any_mesh():
    mesh = {"ici_expert_parallelism": 2, "ici_context_parallelism": 2, "ici_tensor_parallelism": 2}
    steps, weights, (terms, _) = with_all_tokens_on_one_shard(**ONE_LAYER, **EIGHT, **mesh, capacity_factor=1.5)
    batch, capacity = packed_batch(), 6  # 16 tokens x 2 choices / 8 experts x 1.5
    assert (
        terms.metrics["moe_dropped_tokens"]
        == 2 * np.maximum(np.count_nonzero(batch.segment_ids, axis=1) - capacity, 0).sum()
        > 0
    )

    # With one layer, a served token has the whole model's loss, and any other that of a model without experts.
    def summed_loss(weights, length):
        cut = batch._replace(segment_ids=batch.segment_ids * (np.arange(16) < length))
        return reference.losses(steps.config, weights, cut)[0]["loss"] * np.count_nonzero(cut.segment_ids)

    silent = weights | {"moe_layers/experts/down": 0 * weights["moe_layers/experts/down"]}
    expected = summed_loss(weights, capacity) + summed_loss(silent, 16) - summed_loss(silent, capacity)
    assert terms.loss * np.count_nonzero(batch.segment_ids) == pytest.approx(expected, rel=1e-5)

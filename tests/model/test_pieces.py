"""An expert layer that works through a row in pieces."""

import re

import jax
import numpy as np
import pytest

from maxmoe.io.errors import InputError
from tests.support import assert_trees_close, gradients, small_steps

ONE_LAYER = {"base_num_decoder_layers": 1, "first_num_dense_layers": 0, "attention_type": "global", "head_dim": 4}
MESH = {f"ici_{axis}_parallelism": 2 for axis in ("context", "tensor", "expert")}
MESH |= {"cpu_devices": 8, "per_device_batch_size": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ({"load_balance_loss_weight": 0.3, "gated_shared_expert": True}, MESH | {"remat_policy": "full"}),
        ({"capacity_factor": 1.0}, {"cpu_devices": 2, "per_device_batch_size": 4}),
        ({"capacity_factor": 1.0}, {"remat_policy": "custom", "moe_mlpwi_0": "offload"}),
    ],
)
def test_pieces_that_do_not_divide_the_row_change_no_value(model, layout):
    expected = gradients(**ONE_LAYER, **model)
    assert_trees_close(gradients(**ONE_LAYER, **model, **layout, num_moe_token_chunks=3), expected)
    assert (expected[0].metrics["moe_dropped_tokens"] > 0) == ("capacity_factor" in model)


@pytest.mark.slow
def test_the_pieces_gradients_are_added_in_float32():
    def gradient(pieces):
        found = gradients(**ONE_LAYER, dtype="bfloat16", num_moe_token_chunks=pieces)[1]
        return np.float64(found["moe_layers/mlp/down"])

    assert np.linalg.norm(gradient(16) - gradient(1)) < 0.0035 * np.linalg.norm(gradient(1))


def traced(**keys):
    steps = small_steps(**ONE_LAYER | {"remat_policy": "full", "num_moe_token_chunks": 4} | keys)
    return steps, jax.jit(steps.gradients).trace(steps.state.weights, steps.batch)


@pytest.mark.slow
def test_both_passes_hold_one_pieces_rows():
    def scratch(pieces):
        sizes = {"base_moe_mlp_dim": 512, "max_target_length": 256, "shared_experts": 0}
        return traced(**sizes, num_moe_token_chunks=pieces)[1].lower().compile().memory_analysis().temp_size_in_bytes

    assert scratch(8) < 0.25 * scratch(1)


@pytest.mark.parametrize(("keys", "products"), [({}, 11), ({"remat_policy": "custom", "moe_mlpwi_1": "device"}, 10)])
def test_pieces_recompute_no_more_than_a_whole_layer(keys, products):
    program = str(traced(**keys, shared_experts=0)[1].jaxpr)
    assert len(re.findall(r":f32\[(?:64,\d+|8,\d+,\d+)\] = ffi_call.*\n.*grouped_matmul", program)) == products


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"use_batch_split_schedule": True, "batch_split_factor": 2}, "Choose one"),
        ({"num_moe_token_chunks": 17}, "more pieces than a row has tokens"),
    ],
)
def test_pieces_that_cannot_be_had_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        traced(**keys)

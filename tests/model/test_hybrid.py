"""A model of one's own that has every setting of the newer families at once, with the trainer's other features."""

import jax
import pytest

import maxmoe
from maxmoe.io.errors import InputError
from maxmoe.model.declaring import declare_shapes
from maxmoe.model.layers import weights
from maxmoe.parallel.target import HOST
from maxmoe.planning.layouts import Planner
from maxmoe.planning.size import measure
from maxmoe.training.state import new_state
from maxmoe.training.summary import log_summary
from tests.support import assert_trees_close, gradients, packed_batch, random_weights, shaped, small_config, small_steps

HYBRID = {
    "attention_type": "global",
    "mixer_pattern": "[gated_delta_net,global]",
    "base_num_decoder_layers": 2,
    "first_num_dense_layers": 0,
    "head_dim": 8,
    "gdn_num_key_heads": 2,
    "gdn_num_value_heads": 4,
    "gdn_key_head_dim": 4,
    "gdn_value_head_dim": 6,
    "gdn_conv_kernel_dim": 3,
    "embedding_multiplier": 2,
    "residual_multiplier": 0.5,
    "logits_scaling": 3,
    "attention_multiplier": 0.3,
    "zero_centered_norms": True,
    "use_qk_norm": True,
    "qk_norm_across_heads": True,
    "clip_qkv": 2,
    "partial_rotary_factor": 0.5,
    "gated_attention": True,
    "shared_expert_mlp_dim": 10,
    "gated_shared_expert": True,
}


@pytest.mark.slow
def test_fsdp_remat_and_the_batch_split_change_no_gradient():
    schedule = {"use_batch_split_schedule": True, "batch_split_factor": 2, "remat_policy": "minimal"}
    split = gradients(**HYBRID, **schedule, cpu_devices=2, per_device_batch_size=4)
    assert_trees_close(split[1], gradients(**HYBRID)[1], tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_it_learns_in_fp8_with_muon():
    keys = {"quantization": "fp8_full", "dtype": "bfloat16", "opt_type": "muon", "gmm_backend": "xla"}
    steps = small_steps(**HYBRID, **keys, learning_rate=0.03, warmup_steps_fraction=0)
    arrays = jax.device_put(random_weights(steps))
    state = new_state(steps.state, arrays, steps.initial_moments)
    step, losses = jax.jit(steps.train_step), []
    for _ in range(20):
        state, metrics = step(state, shaped(steps, packed_batch()))
        losses.append(metrics["learning/loss"])
    assert losses[-1] < losses[0] - 1


def test_norms_that_are_centred_on_zero_start_there_and_the_delta_nets_own_does_not():
    declared = weights.named_weights(declare_shapes(small_config(**HYBRID)))
    starts = {name: weight.info.mean for name, weight in declared.items() if name.endswith("norm")}
    assert starts.pop("gated_delta_net_moe_layers/attention/out_norm") == 1
    assert set(starts.values()) == {0}


def test_the_summary_says_what_computes_the_delta_net(caplog):
    caplog.set_level("INFO", "maxmoe")
    steps = small_steps(**HYBRID)
    log_summary(steps.config, steps, measure(steps.model, steps.config.max_target_length))
    assert "with C++ recurrence and flash (C++) attention, in float32" in caplog.text


def test_dense_layers_may_lie_anywhere():
    config = small_config(base_num_decoder_layers=5, mlp_only_layers=[2, 4])
    assert [layer.spec.is_moe for layer in config.spec.layers] == [False, True, False, True, False]
    assert config.moe_layer_count == 2


def test_plan_finds_the_cost_of_linear_attention_the_same_for_one_long_row():
    def costs(rows, length):
        config = small_config(**HYBRID | {"mixer_pattern": "[gated_delta_net]"}).replace(
            per_device_batch_size=rows, max_target_length=length
        )
        planner = Planner(config, HOST, 1, 1)
        return planner.size.flops_per_token, planner.estimate(config.mesh).hbm_bytes

    assert costs(1, 4096) == costs(8, 512)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"gdn_num_value_heads": 3}, "gdn_num_key_heads=2.*must be a multiple"),
        ({"partial_rotary_factor": 0.4}, "their product is 3"),
        ({"mlp_only_layers": [2]}, "no such layer"),
        (
            {"cpu_devices": 4, "ici_tensor_parallelism": 4, "gdn_num_value_heads": 6},
            "must divide gdn_num_value_heads=6",
        ),
        ({"cpu_devices": 8, "ici_context_parallelism": 8, "gdn_conv_kernel_dim": 4}, "fewer tokens than the convol"),
    ],
)
def test_what_cannot_be_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        maxmoe.load_model(small_config(**HYBRID | keys))

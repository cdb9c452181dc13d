"""The mechanisms of Gemma 4, Nemotron-H and Kimi Linear, together with the trainer's other features."""

import pytest

import maxmoe
from tests.support import (
    assert_follows_the_reference,
    assert_samples_as_it_scores,
    metrics_of_fp8_steps,
    small_config,
)

COMMON = {"attention_type": "global", "head_dim": 4, "first_num_dense_layers": 0}
GEMMA = COMMON | {"base_num_decoder_layers": 2, "sliding_window_size": 3, "sliding_window_pattern": "[true,false]"}
GEMMA |= {"global_head_dim": 6, "global_num_kv_heads": 1, "share_kv_projections": True, "use_value_norm": True}
GEMMA |= dict.fromkeys(["use_post_attn_norm", "use_post_ffw_norm", "use_layer_scale", "separate_expert_norms"], True)
GEMMA |= {"mlp_activations": "[gelu,linear]", "routed_expert_scale": True, "final_logits_soft_cap": 2}
NEMOTRON = COMMON | {"base_num_decoder_layers": 4, "mixer_pattern": "[mamba2,no_mixer,kda,no_mixer]"}
NEMOTRON |= {"mlp_after_mixer": False, "mlp_activations": "[relu2]", "moe_expert_input_dim": 6}
NEMOTRON |= {"mamba_num_heads": 4, "mamba_num_groups": 1, "mamba_head_dim": 3, "mamba_state_dim": 6}
NEMOTRON |= {"kda_num_heads": 2, "kda_head_dim": 5}
MODELS = pytest.mark.parametrize("model", [GEMMA, NEMOTRON], ids=["gemma", "nemotron and kimi"])
TWO_DEVICES = {"cpu_devices": 2, "per_device_batch_size": 4}
SCHEDULES = {
    "batch split": TWO_DEVICES
    | {"use_batch_split_schedule": True, "batch_split_factor": 2, "enable_lora": True, "lora_rank": 2},
    "pipeline in pieces": TWO_DEVICES
    | {"ici_pipeline_parallelism": 2, "num_moe_token_chunks": 2, "remat_policy": "full"},
}


@pytest.mark.slow
@MODELS
def test_every_gradient_follows_the_formulas_under_the_batch_split(model):
    assert_follows_the_reference(**model, **SCHEDULES["batch split"])


@pytest.mark.slow
@pytest.mark.exhaustive
@MODELS
def test_they_learn_in_fp8_as_a_pipeline_in_pieces(model):
    lines = metrics_of_fp8_steps(**model, **SCHEDULES["pipeline in pieces"])
    losses = [float(metrics["learning/loss"]) for metrics in lines]
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.slow
@MODELS
def test_the_engine_runs_them_on_its_own_kernels(model):
    config = small_config(**model)
    assert_samples_as_it_scores(config, maxmoe.load_model(config))

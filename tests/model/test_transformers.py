"""Against transformers' DeepSeek-V3. scripts/fixtures/deepseek_v3.py remakes the fixture."""

import jax
import numpy as np
import pytest

from maxmoe.data.batch import Batch
from maxmoe.model.layers import weights
from maxmoe.parallel.mesh import build_mesh
from maxmoe.parallel.process import runtime
from maxmoe.training.step import Steps
from tests.support import FIXTURES, assert_trees_close, family_config, gradient_function, shaped, stored_weights

SIZES = {
    "vocab_size": 37,
    "base_emb_dim": 20,
    "base_mlp_dim": 28,
    "base_moe_mlp_dim": 6,
    "base_num_query_heads": 3,
    "base_num_kv_heads": 3,
    "q_lora_rank": 10,
    "kv_lora_rank": 7,
    "qk_nope_head_dim": 5,
    "qk_rope_head_dim": 8,
    "v_head_dim": 9,
    "num_experts": 12,
    "shared_experts": 2,
    "num_experts_per_tok": 3,
    "n_routing_groups": 4,
    "topk_routing_group": 2,
    "rope_type": "yarn",
    "rope_max_timescale": 100,
    "rope_factor": 8,
    "original_max_position_embeddings": 64,
    "beta_fast": 4,
    "per_device_batch_size": 2,
    "max_target_length": 13,
}
COMMON = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "attention/query_down": "self_attn.q_a_proj",
    "attention/query_norm": "self_attn.q_a_layernorm",
    "attention/query": "self_attn.q_b_proj",
    "attention/kv_down": "self_attn.kv_a_proj_with_mqa",
    "attention/kv_norm": "self_attn.kv_a_layernorm",
    "attention/kv_up": "self_attn.kv_b_proj",
    "attention/out": "self_attn.o_proj",
}


def translate(fixture, group):
    def layers(indices, name):
        return np.stack([fixture[f"{group}.model.layers.{index}.{name}"] for index in indices])

    tree = {
        "embedding": fixture[f"{group}.model.embed_tokens.weight"],
        "final_norm": fixture[f"{group}.model.norm.weight"],
        "head": fixture[f"{group}.lm_head.weight"].T,
    }
    for stack, indices, mlp in (("dense_layers", [0], "mlp"), ("moe_layers", [1, 2], "mlp.shared_experts")):
        names = COMMON | {f"mlp/{part}": f"{mlp}.{part}_proj" for part in ("gate", "up", "down")}
        for ours, theirs in names.items():
            tree[f"{stack}/{ours}"] = np.moveaxis(layers(indices, f"{theirs}.weight"), 1, -1)
    tree["moe_layers/router/kernel"] = layers([1, 2], "mlp.gate.weight").mT
    tree["moe_layers/experts/down"] = layers([1, 2], "mlp.experts.down_proj").mT
    gate_up = layers([1, 2], "mlp.experts.gate_up_proj").mT
    tree["moe_layers/experts/gate"], tree["moe_layers/experts/up"] = np.split(gate_up, 2, axis=-1)
    if group == "weights":
        tree["moe_layers/router/bias"] = layers([1, 2], "mlp.gate.e_score_correction_bias")
    return tree


def test_logits_loss_and_every_gradient_match():
    fixture = np.load(FIXTURES / "deepseek_v3.npz")
    tokens, arrays = fixture["tokens"], translate(fixture, "weights")
    steps, function = gradient_function(**SIZES)
    np.testing.assert_allclose(weights.with_values(steps.model, arrays).logits(tokens), fixture["logits"], atol=2e-5)

    positions = np.tile(np.arange(13), (2, 1))
    terms, gradients = function(arrays, Batch(tokens[:, :-1], tokens[:, 1:], positions, *[np.ones_like(positions)] * 2))
    assert terms.loss == pytest.approx(fixture["loss"], rel=1e-6)
    assert_trees_close(gradients, translate(fixture, "gradients"))


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"mtp_norm_main_hidden_state": False}], ids=["by default", "turned off"])
def test_imported_prediction_layers_get_the_hidden_state_that_transformers_gives_them(keys):
    """scripts/fixtures/mtp.py remakes this fixture, with transformers' own module for those layers."""
    expected = np.load(FIXTURES / "mtp/expected.npz")
    config = family_config(FIXTURES / "mtp", **keys, per_device_batch_size=2, max_target_length=13)
    steps = Steps(config, build_mesh(config.mesh, runtime.devices(config.run)))
    tokens, positions = expected["tokens"], np.tile(np.arange(13), (2, 1))
    ones = np.ones_like(positions)
    batch = Batch(tokens[:, :-1], tokens[:, 1:], positions, ones, ones)
    terms, _ = jax.jit(steps.gradients)(stored_weights(config), shaped(steps, batch))
    error = abs(terms.metrics["mtp_loss"] / config.mtp_loss_scaling_factor - expected["losses"].mean())
    assert error > 1e-3 if keys else error < 1e-5

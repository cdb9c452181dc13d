"""Against checkpoints and logits that scripts/fixtures/maxtext_checkpoints.py made by running MaxText."""

import numpy as np
import pytest

import maxmoe
from maxmoe.checkpoint.weights import find_weights
from maxmoe.io.errors import InputError
from maxmoe.model.sources.source import read_part
from tests.support import FIXTURES, stored_weights

COMMON = {"vocab_size": 37, "base_emb_dim": 12, "base_moe_mlp_dim": 6, "base_num_decoder_layers": 3, "num_experts": 4}
COMMON |= {
    "num_experts_per_tok": 2,
    "base_num_query_heads": 4,
    "dtype": "float32",
    "cpu_devices": 1,
    "remat_policy": "none",
}
DEEPSEEK = {"base_mlp_dim": 14, "q_lora_rank": 10, "kv_lora_rank": 7, "qk_nope_head_dim": 5, "qk_rope_head_dim": 8}
DEEPSEEK |= {"v_head_dim": 9, "rope_type": "yarn"}
QWEN = {"model_name": "qwen3-30b-a3b", "base_num_kv_heads": 2, "head_dim": 8}


def config_of(name, folder="items", **keys):
    own = QWEN if name.startswith("qwen") else DEEPSEEK | {"mtp_num_layers": int("mtp" in name)}
    return maxmoe.load_config(**COMMON | own | keys, load_parameters_path=FIXTURES / "maxtext" / name / folder)


@pytest.mark.parametrize("name", ["deepseek", "deepseek_unscanned", "qwen3", "qwen3_unscanned"])
def test_logits_match(name):
    expected = np.load(FIXTURES / "maxtext" / name / "logits.npz")
    np.testing.assert_allclose(
        maxmoe.load_model(config_of(name)).logits(expected["tokens"]), expected["logits"], atol=1e-4
    )


def test_a_slice_may_cut_through_heads_and_the_prediction_layer_loads():
    config = config_of("deepseek_mtp", folder="")
    arrays, source = stored_weights(config), find_weights(config)
    assert arrays["mtp/0/layers/router/bias"].any()
    for name, index in (("out", np.s_[1:2, 4:22, 2:5]), ("query", np.s_[0:2, 3:7, 14:30])):
        name = f"moe_layers/attention/{name}"
        np.testing.assert_array_equal(read_part(source, name, index, np.float32), arrays[name][index])


def test_another_model_is_refused_by_tensor():
    with pytest.raises(InputError, match=r"wi_0 is \[4, 3, 12, 6\] there and \[4, 3, 12, 8\] in the model"):
        find_weights(config_of("qwen3", base_moe_mlp_dim=8))


def test_a_family_that_scales_its_queries_otherwise_is_refused():
    with pytest.raises(InputError, match="only those of DeepSeek and Qwen3"):
        find_weights(config_of("qwen3", use_qk_norm=False))

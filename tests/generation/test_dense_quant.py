import jax
import numpy as np
import pytest

import maxmoe
from maxmoe.io.errors import InputError
from maxmoe.model.layers import weights
from tests.kernels.packed_formula import FORMULAS
from tests.support import small_config

SIZES = {"base_emb_dim": 64, "base_mlp_dim": 64, "base_moe_mlp_dim": 64, "base_num_decoder_layers": 2}
LATENT = SIZES | {"first_num_dense_layers": 1, "q_lora_rank": 32, "v_head_dim": 16}
GROUPED = SIZES | {
    "base_num_decoder_layers": 1,
    "first_num_dense_layers": 0,
    "attention_type": "global",
    "head_dim": 16,
}
PACKED = ["head", "attention/query", "attention/key", "attention/value", "attention/out", "attention/query_down"]
PACKED += ["attention/kv_down", "mlp/gate", "mlp/up", "mlp/down"]


def rounded(name, array):
    """Leaves of a matrix what MXFP4 holds, by the formula in NumPy."""
    if not name.endswith(tuple(PACKED)):
        return array
    matrices = np.asarray(array).reshape(-1, *array.shape[-2:])
    return np.float32([FORMULAS["w4a16"][0](x.T).T for x in matrices]).reshape(array.shape)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "own"),
    [
        (LATENT, {"moe_runner": "cpu", "cpu_devices": 2, "ici_tensor_parallelism": 2}),
        (GROUPED | {"enable_lora": True, "lora_rank": 2}, {"moe_runner": "xla"}),
        pytest.param(GROUPED, {"moe_runner": "triton"}, marks=pytest.mark.exhaustive),
        pytest.param(GROUPED, {"moe_runner": "pallas", "moe_quant": "bf16"}, marks=pytest.mark.exhaustive),
    ],
)
def test_the_sampler_follows_a_model_whose_dense_matrices_were_rounded(keys, own):
    model, generator = maxmoe.load_model(small_config(**keys)), np.random.default_rng(0)
    arrays = weights.values(model)
    arrays |= {name: np.float32(generator.normal(0, 0.1, x.shape)) for name, x in arrays.items() if "lora_b" in name}
    model = weights.with_values(model, jax.device_put(arrays))
    sampler = maxmoe.Sampler(small_config(**keys | own, dense_quant="w4a16"), model=model)
    (new,), (scores,) = sampler.generate([[5, 9, 2]], 8, logprobs=True)

    reference = weights.with_values(model, jax.device_put({name: rounded(name, x) for name, x in arrays.items()}))
    gap, unrounded_gap = (
        np.median(np.abs(x.token_logprobs([[5, 9, 2, *new]])[0, 2:] - np.array(scores))) for x in (reference, model)
    )
    assert gap < 0.015 and unrounded_gap > 5 * gap  # What is left is the rounding of activations to bfloat16.


def test_a_matrix_that_the_blocks_do_not_divide_is_refused():
    with pytest.raises(InputError, match=r"multiple of 32, and \w+/attention/out has 28 on each device"):
        maxmoe.Sampler(small_config(**LATENT | {"v_head_dim": 7}, dense_quant="w4a16"))

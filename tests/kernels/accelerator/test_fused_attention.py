"""The accelerators' attention kernels: in Pallas's interpreter on a CPU, and as they are on their own chip."""

import jax
import jax.numpy as jnp
import pytest

import maxmoe
from maxmoe.kernels.attention.splash import SplashAttention
from tests.kernels.attention_formula import assert_follows_the_formula

pytestmark = pytest.mark.accelerator

PLATFORM = jax.default_backend()
DTYPE = jnp.float32 if PLATFORM == "cpu" else jnp.bfloat16
SIZES = (250, 4, 2, 192, 128)  # MLA's head sizes, shared key heads, and a length that no block divides.


@pytest.mark.skipif(PLATFORM == "gpu", reason="a TPU kernel")
@pytest.mark.parametrize(
    ("keys", "soft_cap"),
    [
        ({"sa_block_q": 128, "sa_block_kv_dkv": 128}, 0),
        ({"sa_use_fused_bwd_kernel": True, "sa_k_layout": "SEQ_MINOR"}, 1.5),
        ({"use_tokamax_splash": True, "sa_block_kv": 128, "use_max_logit_estimate": 2}, 1.5),
    ],
)
def test_splash(keys, soft_cap):
    if "use_tokamax_splash" in keys:
        pytest.importorskip("tokamax")
    kernel = SplashAttention(maxmoe.load_config(**keys).splash, soft_cap, interpret=PLATFORM == "cpu")
    assert_follows_the_formula(kernel, SIZES, soft_cap, DTYPE, window=40 if soft_cap else 0)


@pytest.mark.skipif(PLATFORM == "tpu", reason="a GPU kernel")
def test_gpu_flash():
    pytest.importorskip("tokamax")
    from maxmoe.kernels.attention.gpu import GpuAttention

    # On a CPU only our call is checked, against tokamax's own reference.
    kernel = GpuAttention(1.5) if PLATFORM == "gpu" else GpuAttention(1.5, implementations=("xla",))
    assert_follows_the_formula(kernel, SIZES, 1.5, DTYPE)

"""The accelerators' attention kernels: in Pallas's interpreter on a CPU, and as they are on their own chip."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import maxmoe
from maxmoe.kernels.attention.gpu import Block
from maxmoe.kernels.attention.hopper import HopperAttention
from maxmoe.kernels.attention.splash import SplashAttention
from maxmoe.kernels.attention.triton import TritonAttention
from maxmoe.kernels.attention.visibility import Visibility
from maxmoe.parallel.hardware import CHIPS
from maxmoe.parallel.target import Target
from tests.kernels.attention_formula import assert_follows_the_formula
from tests.support import sweep

pytestmark = pytest.mark.accelerator

TARGET = Target.local()
PLATFORM = TARGET.platform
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


# Sizes, a soft cap, and a window, which comes with sinks. The last two have blocks that need no mask, and skipped ones.
GPU_CASES = [((250, 2, 1, 192, 128), 1.5, 0), ((380, 1, 1, 128, 128), 0, 0), ((380, 1, 1, 48, 32), 0, 100)]
ON_A_CARD = [
    (SIZES, 1.5, 40),
    ((1100, 8, 2, 64, 64), 0, 128),
    ((700, 2, 2, 192, 128), 0, 0),
    ((300, 2, 1, 256, 256), 0, 0),
]


@pytest.mark.slow
@pytest.mark.skipif(not TARGET.is_host and TARGET.matrix_instruction != "wgmma", reason="a kernel for Hopper")
@pytest.mark.skipif(not hasattr(plgpu, "InterpretGPUParams"), reason="this JAX cannot interpret Mosaic GPU")
@pytest.mark.parametrize("case", sweep(GPU_CASES, GPU_CASES[0]) + ON_A_CARD * (not TARGET.is_host))
def test_hopper(case):
    sizes, soft_cap, window = case
    assert_follows_the_formula(HopperAttention(soft_cap, TARGET.is_host), sizes, soft_cap, jnp.bfloat16, window)


@pytest.mark.slow
@pytest.mark.skipif(PLATFORM == "tpu", reason="a GPU kernel")
@pytest.mark.parametrize("dtype", ["float32"] if TARGET.is_host else ["float32", "bfloat16"])
@pytest.mark.parametrize(("sizes", "soft_cap", "window"), GPU_CASES + ON_A_CARD * (not TARGET.is_host))
def test_triton(sizes, soft_cap, window, dtype):
    kernel = TritonAttention(soft_cap, CHIPS["l4"].shared_memory_bytes, TARGET.is_host)
    assert_follows_the_formula(kernel, sizes, soft_cap, dtype, window)


@pytest.mark.parametrize("window", [0, 200])
def test_gpu_kernels_visit_only_blocks_in_which_something_is_seen(window):
    ids = np.repeat([1, 2, 3, 0], [300, 500, 100, 124])[None]
    sees = np.tril(ids == ids.T)
    sees = np.triu(sees, 1 - window) if window else sees
    is_seen = sees.reshape(8, 128, 8, 128).any(axis=(1, 3))
    ranges = TritonAttention(0, 0).ranges(Visibility(jnp.asarray(ids), (), window))
    for own_ranges, wanted in zip(ranges, (is_seen, is_seen.T), strict=True):
        for number in range(8):
            block = Block.of(jnp.int32(number), np.zeros((1, 1024, 1, 1)), own_ranges, 128, 128, last_is_longest=False)
            assert list(block.first_met // 128 + np.arange(block.steps)) == list(np.flatnonzero(wanted[number]))

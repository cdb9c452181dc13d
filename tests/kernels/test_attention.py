import jax.numpy as jnp
import numpy as np
import pytest

import maxmoe
from maxmoe.kernels.attention.cpu import CpuAttention
from maxmoe.kernels.attention.selection import AttentionKernels
from maxmoe.kernels.attention.xla import XlaAttention
from maxmoe.parallel.hardware import CHIPS
from maxmoe.parallel.target import Target
from tests.kernels.attention_formula import assert_follows_the_formula, host_attention, random_case, with_gradients
from tests.kernels.builds import BUILDS, load

KERNELS = {
    "dot_product": XlaAttention,
    "xla blocks": lambda soft_cap: XlaAttention(soft_cap, query_block=64),
    **{name: lambda soft_cap, name=name: CpuAttention(load(name), soft_cap) for name in BUILDS},
}


@pytest.mark.parametrize(
    ("sizes", "soft_cap", "dtype"),
    [
        ((601, 4, 2, 19, 70), 0, jnp.float32),
        ((130, 3, 3, 8, 5), 1.5, jnp.float32),
        ((300, 2, 1, 33, 16), 0, jnp.bfloat16),
    ],
)
@pytest.mark.parametrize("name", KERNELS)
def test_values_and_gradients_follow_the_formula(name, sizes, soft_cap, dtype):
    assert_follows_the_formula(KERNELS[name](soft_cap), sizes, soft_cap, dtype, window=40 if soft_cap else 0)


@pytest.mark.parametrize("kernel", [host_attention, lambda: XlaAttention(0, 64)])
def test_memory_is_linear_in_length(kernel):
    def scratch(length):
        compiled = with_gradients(kernel()).lower(*random_case(length, 2, 2, 8, 8, jnp.float32)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(2048) < 4.5 * scratch(512)


def test_each_mixer_gets_a_kernel_that_takes_its_own_heads():
    config = maxmoe.load_config(mixer_pattern="global,mla", head_dim=128, v_head_dim=512, dtype="bfloat16")
    kernels = AttentionKernels(Target.of_chip(CHIPS["h100-80gb"]), config.kernels, config.splash, config.dtype)
    chosen = {shape.value_size: kernels.choice(shape).usable()[0] for shape in config.spec.attention_shapes}
    assert chosen == {128: "mosaic_gpu", 512: "triton"}


def test_nan_in_a_query_reaches_its_output():
    query, *rest = random_case(20, 1, 1, 4, 4, jnp.float32)
    query[0, 5] = np.nan
    out = with_gradients(host_attention())(query, *rest)[0]
    assert np.isnan(out).any(axis=(2, 3)).nonzero() == ([0], [5])

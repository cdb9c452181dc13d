import re

import jax
import numpy as np
import pytest

from maxmoe.kernels.quant.scaled import BLOCK, WHOLE, Quantizer
from tests.kernels.quantized_loop import E4M3, quantize
from tests.support import gradients, small_steps


@pytest.mark.parametrize("sharing", [(1, BLOCK, BLOCK), (WHOLE, WHOLE, 1)])
def test_shards_quantize_as_the_whole_does_and_travel_in_8_bits(sharing):
    # Shards of 96 and 100 straddle the blocks of 128.
    weights = np.random.default_rng(0).lognormal(size=(2, 192, 200)).astype(np.float32)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2, 2)), ("a", "b", "c"))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=jax.P("a", "b", "c"), out_specs=jax.P(), check_vma=False)
    def gathered(shard):
        return Quantizer("float8_e4m3fn")(shard, sharing, (("a",), ("b",), ("c",))).dequantized()

    assert np.isclose(gathered(weights), np.multiply(*quantize(weights, E4M3, sharing)), rtol=1e-6).mean() > 0.9999
    assert len(re.findall(r"f8_e4m3fn\[[\d,]+\] = all_gather", str(jax.make_jaxpr(gathered)(weights)))) == 3


def test_experts_and_projections_are_8_bit_and_the_router_and_logits_are_not():
    steps = small_steps(quantization="fp8_full", first_num_dense_layers=0, num_experts=5, dtype="bfloat16")
    text = jax.jit(steps.gradients).lower(steps.state.weights, steps.batch).as_text()
    products = [
        line.split(" : ")[-1] for line in text.splitlines() if "dot_general" in line or "maxmoe_grouped" in line
    ]
    eight_bit = [line for line in products if line.count("xf8E") == 2]
    assert len(eight_bit) == 3 * (3 + 3 + 5)  # Three passes of routed and shared experts, and of MLA's projections.
    router, logits = ([line for line in products if f"x{size}x" in line] for size in (5, 264))
    assert len(router) == len(logits) == 3
    assert "f8E" not in "".join(router + logits)


def test_residuals_are_kept_in_8_bits():
    steps = small_steps(quantization="fp8_full", first_num_dense_layers=0, dtype="bfloat16", num_experts=5)
    program = str(jax.make_jaxpr(steps.gradients)(steps.state.weights, steps.batch))
    for stacked in ("3,256,16", "3,5,16,8"):  # The routed rows of three layers, and their experts' weights.
        assert f"u8[{stacked}]" in program
        assert f"bf16[{stacked}]" not in program


@pytest.mark.slow
def test_a_quantized_model_on_a_mixed_mesh_stays_near_float32():
    keys = {"base_num_decoder_layers": 1, "first_num_dense_layers": 0, "num_experts_per_tok": 8}
    mesh = {"cpu_devices": 4, "per_device_batch_size": 2, "ici_expert_parallelism": 2}
    split = {"use_batch_split_schedule": True, "batch_split_factor": 2}
    (exact, expected), (tally, found) = gradients(**keys), gradients(**keys, **mesh, **split, quantization="fp8_full")
    assert 0 < abs(tally.loss - exact.loss) < 0.01 * exact.loss
    found, expected = (np.concatenate([x.ravel() for x in tree.values()]) for tree in (found, expected))
    assert np.linalg.norm(found - expected) < 0.2 * np.linalg.norm(expected)

"""The CPU's one pass for clipping and AdamW, on a mesh, against Optax."""

import jax
import numpy as np
import pytest

from maxmoe.training.optim.fused_adamw import _say_it_is_slower, fused_adamw
from maxmoe.training.optim.optimizer import Optimizer
from tests.support import small_steps


@pytest.mark.slow
def test_shards_and_copies_give_the_update_and_the_norms_of_whole_arrays():
    steps = small_steps(cpu_devices=8, ici_data_parallelism=2, ici_expert_parallelism=2, adam_weight_decay=0.3)
    decays = {"embedding": True, "final_norm": False, "moe_layers/experts/up": True, "moe_layers/router/kernel": True}
    generator = np.random.default_rng(0)
    params, gradients = (
        {name: generator.normal(size=steps.state.weights[name].shape).astype(np.float32) for name in decays}
        for _ in range(2)
    )
    fused = fused_adamw(steps.config.optimizer, "", steps.model, decays)
    plain = Optimizer(steps.config.optimizer, decays, [])
    moments = jax.jit(plain.update)(params, params, plain.initial_moments(params), 0.1, 0)[1]

    def norm(arrays):
        return np.sqrt(sum((np.float64(array) ** 2).sum() for array in arrays.values()))

    *results, param_norm = jax.jit(fused.update)(params, gradients, 0.5, moments, 0.1)
    expected = jax.jit(plain.update)(params, {name: 0.5 * x for name, x in gradients.items()}, moments, 0.1, 1)
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-6), tuple(results), expected)
    np.testing.assert_allclose(param_norm, norm(expected[0]), rtol=1e-5)
    np.testing.assert_allclose(jax.jit(fused.global_norm)(gradients), norm(gradients), rtol=1e-5)


def test_bfloat16_moments_take_the_slower_path_and_say_so(caplog):
    _say_it_is_slower.cache_clear()
    with caplog.at_level("INFO", logger="maxmoe"):
        small_steps(mu_dtype="bfloat16")
    assert "AdamW runs as XLA's slower passes" in caplog.text

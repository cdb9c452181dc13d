"""A model whose experts are fused, as on a GPU. Triton's interpreter stands in for the card."""

import logging

import jax
import pytest

from maxmoe.model.layers.moe import experts
from tests.support import assert_trees_close, gradients, small_steps, sweep

pytestmark = pytest.mark.slow

MODEL = {"first_num_dense_layers": 0, "mtp_num_layers": 0}
FOUR = {"cpu_devices": 4, "per_device_batch_size": 2}
LAYOUTS = {
    "tensor x all-gather, split": {
        "ici_tensor_parallelism": 2,
        "ici_expert_parallelism": 2,
        "use_ring_of_experts": True,
        "use_batch_split_schedule": True,
        "batch_split_factor": 2,
        "remat_policy": "full",
    },
    "fsdp x all-to-all": {"ici_expert_parallelism": 2, "remat_policy": "minimal"},
    "2-D fsdp, in pieces": {"ici_fsdp_transpose_parallelism": 2, "num_moe_token_chunks": 2, "remat_policy": "full"},
}


@pytest.mark.parametrize("name", sweep(list(LAYOUTS), "fsdp x all-to-all"))
def test_the_loss_and_every_gradient_equal_the_unfused_ones(name):
    assert_trees_close(gradients(**MODEL, **FOUR | LAYOUTS[name], gmm_backend="triton"), gradients(**MODEL))


def kernels(**keys):
    """Gives the number of results of each grouped matmul in the program of both passes."""

    def within(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "pallas_call":
                yield len(equation.outvars)
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from within(inner)

    steps = small_steps(**MODEL, gmm_backend="triton", **keys)
    return sorted(within(jax.make_jaxpr(steps.gradients)(steps.state.weights, steps.batch).jaxpr))


def test_only_a_pass_that_needs_gate_and_up_writes_them():
    """Gate and up give the activation alone, or three arrays. The activation's gradient gives four."""
    assert kernels(remat_policy="none") == kernels(remat_policy="minimal") == [1] * 5 + [3, 4]
    assert kernels(remat_policy="full") == [1] * 6 + [3, 4]
    assert kernels(remat_policy="full", fuse_experts=False) == [1] * 11


def test_experts_that_cannot_be_fused_say_why(caplog):
    experts._log_unfused.cache_clear()
    with caplog.at_level(logging.INFO):
        assert set(kernels(remat_policy="none", mlp_bias=True)) == {1}
    assert caplog.text.count("not fused into the products of experts that have biases") == 1

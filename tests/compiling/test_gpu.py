"""With no GPU, its kernels can be lowered to Mosaic GPU's IR but not compiled. tokamax is told that it has an H100."""

import jax
import pytest
from jax.extend import backend

import maxmoe
from maxmoe.parallel.target import Target
from maxmoe.training.step import Steps

pytest.importorskip("tokamax")


class H100:
    platform, device_kind, compute_capability, core_count = "gpu", "NVIDIA H100 80GB HBM3", "9.0", 132
    shared_memory_per_block_optin = 227 * 1024


def test_a_train_step_lowers_with_fused_kernels(monkeypatch):
    """In FP8, whose operands reach the same kernels as bfloat16's."""
    monkeypatch.setattr(backend, "get_default_device", H100)
    monkeypatch.setattr(Target, "of", lambda _: Target(H100.platform, H100.device_kind))
    config = maxmoe.load_config(
        base_num_decoder_layers=1,
        first_num_dense_layers=0,
        remat_policy="none",
        base_emb_dim=256,
        quantization="fp8_full",
    )
    steps = Steps(config, jax.sharding.Mesh(jax.devices()[:1], ["fsdp"]))
    assert steps.model.context.backends.wi.describe() == "tokamax (GPU)"
    traced = jax.jit(steps.train_step).trace(steps.state, steps.batch)
    assert str(traced.jaxpr).count("ragged_dot_general") == 0
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu") >= 6

"""Every family against the tiny model that scripts/fixtures/families.py made of it with transformers.

Loading is in tests/hf/test_hf_model.py and export in tests/hf/test_export.py, for the same families.
"""

import jax
import numpy as np
import pytest

import maxmoe
from maxmoe.data.batch import Batch
from maxmoe.hf import families
from maxmoe.parallel.mesh import build_mesh
from maxmoe.parallel.process import runtime
from maxmoe.training.step import Steps
from tests.support import FAMILIES, FIXTURES, family_config, from_transformers, shaped, stored_weights, sweep

OF_EACH_MIXER = ("deepseek_v4", "gemma4_text", "glm_moe_dsa", "kimi_linear", "nemotron_h", "qwen4_moe_text")


def test_every_family_has_a_fixture():
    assert set(families.FAMILIES) <= set(FAMILIES)


def packed(rows, length):
    fields = np.zeros((5, len(rows), length), np.int32)
    for row, documents in enumerate(rows):
        start = 0
        for segment, tokens in enumerate(documents, 1):
            size = len(tokens) - 1
            fields[:, row, start : start + size] = np.broadcast_arrays(tokens[:-1], tokens[1:], range(size), segment, 1)
            start += size
    return Batch(*fields)


@pytest.mark.slow
@pytest.mark.parametrize("name", sweep(FAMILIES, *OF_EACH_MIXER, "gpt_oss", "olmoe"))
def test_packed_documents_on_a_mesh_have_the_gradients_that_transformers_finds_for_each_alone(name):
    third_axis = "ici_expert_parallelism" if family_config(name).moe_layer_count else "ici_fsdp_parallelism"
    mesh = {"cpu_devices": 8, "ici_tensor_parallelism": 2, "ici_context_parallelism": 2, third_axis: 2}
    config = family_config(name, **mesh, per_device_batch_size=0.25, max_target_length=28)
    steps = Steps(config, build_mesh(config.mesh, runtime.devices(config.run)))
    first, second = from_transformers(name)["tokens"]
    batch = packed([[first, second], [second[:6], first[:12]]], length=28)
    terms, gradients = jax.jit(steps.gradients)(stored_weights(config), shaped(steps, batch))

    expected = np.load(FIXTURES / "families" / name / "gradients.npz")
    assert terms.loss == pytest.approx(expected["loss"], rel=1e-5)
    # Sorted, the gradients can be compared without knowing where the family keeps each weight.
    ranked = np.sort(np.concatenate([np.ravel(x) for x in jax.device_get(gradients).values()]))
    np.testing.assert_allclose(ranked[::4], expected["every_fourth"], rtol=1e-3, atol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", sweep(FAMILIES, *OF_EACH_MIXER[:-1]))
def test_unlike_prompts_continue_as_in_transformers_under_tensor_parallelism(name):
    expected = from_transformers(name)
    prompts = [expected["tokens"][0, :3].tolist(), expected["tokens"][1, :9].tolist()]
    sampler = maxmoe.Sampler(family_config(name, cpu_devices=2, ici_tensor_parallelism=2, moe_runner="xla"))
    assert sampler.generate(prompts, max_new_tokens=12) == [expected[x].tolist() for x in ("greedy_3", "greedy_9")]

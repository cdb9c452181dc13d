"""`lora_dropout` against its formula, and where it must be off or must repeat."""

import dataclasses

import jax
import numpy as np
import pytest

from maxmoe.checkpoint.weights import load_arrays
from maxmoe.model.layers import weights
from maxmoe.model.layers.basic import project
from maxmoe.model.layers.tuned import Adapted
from maxmoe.model.lora.dropout import with_lora_dropout
from maxmoe.training.state import new_state
from tests.support import assert_trees_close, packed_batch, shaped, small_steps
from tests.tuning.helpers import LORA
from tests.tuning.test_lora import ONE_LAYER, SIZES, random_source

RATE = 0.25


def loaded(**keys):
    steps = small_steps(**LORA | {"lora_dropout": RATE} | keys)
    return steps, load_arrays(steps.model, random_source(steps.config)), shaped(steps, packed_batch())


def test_only_the_adapter_sees_dropped_inputs_and_each_use_has_a_mask_of_its_own():
    steps, arrays, _ = loaded(**SIZES | {"first_num_dense_layers": 0})
    model = weights.with_values(steps.model, arrays)

    def adapter(step=0, micro_batch=0, layer=0, name="gate"):
        stack = getattr(with_lora_dropout(model, RATE, step, micro_batch).moe_layers.mlp, name)
        return jax.tree.map(lambda x: x[layer], stack)

    rows = np.random.default_rng(0).normal(size=(200, 32)).astype(np.float32)
    first = adapter()
    assert isinstance(first, Adapted)
    mask = np.asarray(first.after_dropout(rows)) != 0
    assert mask.mean() == pytest.approx(1 - RATE, abs=0.02)
    matrix, a, b = (np.asarray(x[...]) for x in (first.unadapted, first.lora_a, first.lora_b))
    expected = rows @ matrix + 1.5 * (rows * mask / (1 - RATE)) @ a @ b
    np.testing.assert_allclose(project(model.context, rows, first), expected, atol=1e-5)
    np.testing.assert_array_equal(dataclasses.replace(first, dropout=None).after_dropout(rows), rows)

    np.testing.assert_array_equal(adapter().after_dropout(rows) != 0, mask)
    for other in (adapter(step=1), adapter(micro_batch=1), adapter(layer=1), adapter(name="up")):
        agreement = np.mean((other.after_dropout(rows) != 0) == mask)
        assert agreement == pytest.approx(RATE**2 + (1 - RATE) ** 2, abs=0.03)


@pytest.mark.slow
def test_a_step_repeats_its_masks_under_remat_and_evaluation_has_none():
    keys = ONE_LAYER | {"lora_module_path": "experts|attention/out"}
    steps, arrays, batch = loaded(**keys)
    gradients = jax.jit(steps.gradients)
    at_3, at_4 = (gradients(arrays, batch, None, step) for step in (3, 4))
    assert abs(at_3[0].loss - at_4[0].loss) > 1e-4
    recomputing = loaded(**keys, remat_policy="full")[0]
    assert_trees_close(jax.jit(recomputing.gradients)(arrays, batch, None, 3)[1], at_3[1])
    assert "random_bits" not in str(jax.make_jaxpr(steps.eval_step)(arrays, batch))
    # The masks come from the state's step, which is all that a resumed run has.
    state = new_state(steps.state, arrays, steps.initial_moments)._replace(step=np.int32(3))
    loss = jax.jit(lambda state: steps.train_step(state, batch)[1]["learning/loss"])(state)
    assert loss == pytest.approx(float(at_3[0].loss), abs=1e-6)


def test_the_reference_drops_nothing(monkeypatch):
    steps = small_steps(**ONE_LAYER | LORA, lora_dropout=RATE, lora_module_path="attention/out", use_dpo=True)
    seen = []
    consult = steps.objective.consult
    monkeypatch.setattr(steps.objective, "consult", lambda *given: seen.extend(given[0].values()) or consult(*given))
    jax.eval_shape(steps.gradients, steps.state.weights, steps.batch, steps.state.frozen_models)
    assert [model.moe_layers.attention.out.dropout for model in seen] == [None]


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"cpu_devices": 8, "ici_tensor_parallelism": 2, "ici_expert_parallelism": 2, "per_device_batch_size": 0.5}
        | {"gradient_accumulation_steps": 2, "num_moe_token_chunks": 2, "lora_weight_qtype": "w4a16"},
        {"cpu_devices": 2, "ici_pipeline_parallelism": 2, "per_device_batch_size": 4, "first_num_dense_layers": 0},
        {"cpu_devices": 2, "use_batch_split_schedule": True, "batch_split_factor": 2, "per_device_batch_size": 4},
    ],
    ids=["a mesh with pieces", "a pipeline", "the batch split"],
)
def test_every_schedule_drops(keys):
    steps = small_steps(**SIZES | LORA | keys, lora_dropout=RATE, lora_module_path="experts")
    assert "name=_bernoulli" in str(jax.make_jaxpr(steps.train_step)(steps.state, steps.batch))

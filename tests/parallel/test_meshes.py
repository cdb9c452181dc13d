import jax
import numpy as np
import pytest

import maxmoe
from maxmoe.io.errors import InputError
from maxmoe.model.layers import weights
from maxmoe.parallel.mesh import build_mesh
from maxmoe.planning.compiling.program import count_collectives
from tests.support import small_config, small_steps

ON_EIGHT = {"cpu_devices": 8, "per_device_batch_size": 1}


def test_initial_weights_are_made_in_shards_and_do_not_depend_on_the_mesh():
    whole, split = (weights.values(maxmoe.load_model(small_config(cpu_devices=count))) for count in (1, 4))
    np.testing.assert_equal(jax.device_get(split), jax.device_get(whole))
    assert split["moe_layers/experts/gate"].addressable_shards[0].data.shape == (2, 8, 4, 8)


def test_drawing_the_first_weights_moves_nothing_between_devices():
    model = small_steps(**ON_EIGHT, ici_expert_parallelism=2, vocab_size=40_000).model  # Small weights, and large.
    shardings = {name: declared.sharding for name, declared in weights.values(model).items()}
    draw = jax.jit(lambda key: weights.initial_values(model, key), out_shardings=shardings)
    assert count_collectives(draw.lower(jax.random.key(0)).compile().as_text()) == {}


def test_moments_are_stored_as_their_parameters_are():
    groups = small_steps(**ON_EIGHT).state.checkpoint_groups()
    assert groups["optimizer"]["nu/head"].sharding == groups["weights"]["head"].sharding
    assert groups["weights"]["head"].sharding.spec == jax.P("fsdp", None)


def test_minus_one_takes_the_devices_that_are_left_and_slices_are_outermost():
    mesh = build_mesh(small_config(dcn_fsdp_parallelism=2, ici_data_parallelism=2).mesh, jax.devices())
    assert [[device.id for device in row] for row in mesh.devices.squeeze()] == [[0, 1, 4, 5], [2, 3, 6, 7]]


def test_data_sharding_places_the_input():
    steps = small_steps(**ON_EIGHT, ici_data_parallelism=2, data_sharding="[[data]]")
    assert steps.batch.inputs.sharding.is_equivalent_to(jax.NamedSharding(steps.mesh, jax.P(None, "data", None)), 3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"ici_data_parallelism": 3}, "8. That fails with ici_data_parallelism=3, ici_fsdp_parallelism=-1"),
        ({"dcn_data_parallelism": 3}, "dcn_data_parallelism=3"),
        ({"per_device_batch_size": 0.5}, "gives 4 rows, which the mesh cannot split 8 ways"),
        ({"logical_axis_rules": "[[activation_batch, data]]"}, "fsdp would all repeat the same work"),
        ({"ici_tensor_parallelism": 8}, "must divide base_num_query_heads=4"),
        ({"ici_expert_parallelism": 8, "num_experts": 12}, "splits the axis exp 8 ways. That must divide its size, 12"),
        ({"ici_context_parallelism": 8, "max_target_length": 12}, "must divide max_target_length=12"),
        ({"shard_exp_on_fsdp": True, "num_experts": 4}, "stores 4 experts over 8 devices"),
        ({"use_batch_split_schedule": True, "batch_split_factor": 2}, "batch_split_factor cannot split 16 ways"),
    ],
)
def test_a_mesh_that_cannot_be_had_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        small_steps(**ON_EIGHT | overrides)


def test_a_large_replicated_weight_is_reported(caplog):
    small_steps(**ON_EIGHT, vocab_size=500_000)
    assert "replicated" not in caplog.text
    small_steps(**ON_EIGHT, vocab_size=500_000, logical_axis_rules="[[embed_vocab, []]]")
    assert "embedding [500000, 16] along fsdp" in caplog.text

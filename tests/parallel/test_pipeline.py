"""A pipeline must give one device's numbers, and send nothing but activations between its stages."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

import maxmoe
from maxmoe.checkpoint.weights import load_arrays
from maxmoe.model.pipeline.slots import EMPTY, slots_of
from maxmoe.model.pipeline.stacks import staged_values
from maxmoe.model.sources.seeded import Seeded
from maxmoe.model.sources.source import Overlay
from maxmoe.planning.compiling.program import along_axis, array_bytes
from tests.support import (
    ALL_LOSSES,
    FEWEST_WEIGHTS,
    assert_trees_close,
    family_config,
    gradient_function,
    gradients,
    packed_batch,
    random_weights,
    shaped,
    small_config,
    small_steps,
    stored_weights,
    sweep,
)
from tests.tuning.helpers import RandomAdapters

PLAIN = {"attention_type": "global", "head_dim": 4, "first_num_dense_layers": 0, "shared_experts": 0}
PLAIN |= {"load_balance_loss_weight": 0.3, "router_z_loss_weight": 0.01}
DEEPSEEK = {"base_num_decoder_layers": 61, "first_num_dense_layers": 3, **ALL_LOSSES}
DENSE_FIRST = PLAIN | {"base_num_decoder_layers": 6, "first_num_dense_layers": 1, "load_balance_scope": "global"}
HYBRID = PLAIN | {"base_num_decoder_layers": 5, "mixer_pattern": "gated_delta_net,global", "gdn_key_head_dim": 4}
HYBRID |= {"gdn_num_key_heads": 2, "gdn_num_value_heads": 4, "gdn_value_head_dim": 4}
GPT_OSS = {"model_name": "gpt-oss-20b", "base_num_decoder_layers": 3, "head_dim": 4, "sliding_window_size": 3}
OFFLOAD = {"remat_policy": "custom", "decoder_layer_input": "offload", "moe_mlpwi_0": "offload"}


def on_mesh(rows=8, **sizes):
    devices = int(np.prod(list(sizes.values())))
    keys = {f"ici_{axis}_parallelism": size for axis, size in sizes.items()}
    return keys | {"cpu_devices": devices, "per_device_batch_size": rows / devices, "remat_policy": "full"}


CASES = {
    "3 dense and 58 MoE layers with MTP on 8 stages, in pieces": (
        DEEPSEEK,
        on_mesh(pipeline=8) | {"num_moe_token_chunks": 2},
    ),
    "all 61 on 4 stages x expert, in 3 repeats": (
        DEEPSEEK,
        on_mesh(pipeline=4, expert=2) | {"pipeline_parallel_layers": 61, "num_pipeline_repeats": 3},
    ),
    "dense layers inside, with the batch split and offloading": (
        DENSE_FIRST,
        on_mesh(pipeline=2, expert=2)
        | OFFLOAD
        | {"num_layers_per_pipeline_stage": 3, "use_batch_split_schedule": True, "batch_split_factor": 2},
    ),
    "a part of a stack x fsdp gathered once x tensor": (
        DENSE_FIRST,
        on_mesh(pipeline=2, fsdp=2, tensor=2)
        | {"pipeline_parallel_layers": 2, "num_pipeline_microbatches": 4, "pipeline_fsdp_ag_once": True},
    ),
    "a hybrid x context, with an empty chunk and accumulation": (
        HYBRID,
        on_mesh(rows=4, pipeline=2, context=2) | {"num_pipeline_repeats": 3, "gradient_accumulation_steps": 2},
    ),
    "windows, sinks and biases x data x fsdp": (
        GPT_OSS,
        on_mesh(pipeline=2, data=2, fsdp=2) | {"remat_policy": "none"},
    ),
}


@pytest.fixture(autouse=True)
def fresh_buffers_hold_nan(monkeypatch):
    """An idle stage leaves its experts' whole buffer unwritten, and on a CPU that would read as 0."""
    monkeypatch.setattr(jax.lax, "empty", lambda shape, dtype: jax.numpy.full(shape, np.nan, dtype))


def in_order(layout, arrays):
    """Takes the layers out of their slots, and checks that the empty ones hold zeros."""
    ordered = jax.device_get(arrays)
    for name, array in ordered.items():
        if slots := slots_of(layout.pipeline, name):
            assert not array[np.array(slots) == EMPTY].any(), name
            ordered[name] = array[[slots.index(place) for place in range(max(slots) + 1)]]
    return ordered


def pipelined_gradients(model, layout):
    steps, function = gradient_function(**model | layout)
    weights = random_weights(small_steps(**model))
    terms, found = function(
        {name: staged_values(steps.layout.pipeline, name, x) for name, x in weights.items()}, packed_batch()
    )
    return terms, in_order(steps.layout, found)


@pytest.mark.slow
@pytest.mark.parametrize("name", sweep(CASES, *(name for name in CASES if "61" not in name and "58" not in name)))
def test_metrics_counts_and_every_gradient_equal_one_devices(name):
    model, layout = CASES[name]
    assert_trees_close(pipelined_gradients(model, layout), gradients(**model), tolerance=1e-4)


@pytest.mark.slow
def test_fp8_takes_its_scales_from_each_micro_batch_as_accumulation_does():
    model = PLAIN | {"quantization": "fp8_full", "gmm_backend": "xla"}
    accumulated = gradients(**model, per_device_batch_size=4, gradient_accumulation_steps=2)
    assert_trees_close(pipelined_gradients(model, on_mesh(pipeline=2)), accumulated, tolerance=1e-4)


@pytest.mark.slow
def test_the_gradients_of_many_micro_batches_are_not_rounded_away():
    """With 512 equal rows the gradient is that of one. A sum in bfloat16 would stop growing about half way."""
    keys = FEWEST_WEIGHTS | {"first_num_dense_layers": 0, "weight_dtype": "bfloat16", "max_target_length": 4}
    keys |= on_mesh(rows=512, pipeline=2) | {"num_pipeline_microbatches": 512}
    steps, function = gradient_function(**keys)
    weights = {name: x.astype("bfloat16") for name, x in random_weights(steps).items()}
    rows = jax.tree.map(lambda x: np.tile(x[:1], (512, 1)), packed_batch(length=4))
    at_once = gradient_function(**keys | {"num_pipeline_microbatches": 2})[1]
    assert_trees_close(function(weights, rows), at_once(weights, rows), tolerance=1e-2)


@pytest.mark.slow
def test_adapters_over_packed_experts_get_one_devices_gradients():
    def loaded_gradients(**layout):
        tuned = {"enable_lora": True, "lora_rank": 2, "lora_weight_qtype": "nvfp4", "base_moe_mlp_dim": 16}
        steps = small_steps(**PLAIN | tuned | layout)
        adapters = RandomAdapters(steps.config)
        arrays = load_arrays(steps.model, Overlay(Seeded(steps.config), adapters, adapters.shapes))
        terms, found = jax.jit(steps.gradients)(arrays, shaped(steps, packed_batch()))
        return terms, in_order(steps.layout, found)

    layout = on_mesh(pipeline=2, fsdp=2) | {"pipeline_fsdp_ag_once": True}
    assert_trees_close(loaded_gradients(**layout), loaded_gradients(), tolerance=1e-4)


def crossing_stages(text, mesh):
    """Gives each collective of a compiled program that joins devices of different stages, with its arrays' bytes."""
    lines = re.findall(r" = (.*?) ([a-z][a-z-]*)\(%", along_axis(text, mesh, "stage"))
    return sorted((kind, size) for result, kind in lines for size in array_bytes(result))


@pytest.mark.slow
def test_no_weight_gradient_or_moment_of_a_pipelined_layer_crosses_stages():
    """So what crosses in a whole step stays the same when every matrix of those layers gets another size."""

    def crossing(**sizes):
        steps = small_steps(**PLAIN | on_mesh(pipeline=2, fsdp=2, expert=2) | sizes)
        return crossing_stages(steps.lower_train().compile().as_text(), steps.mesh)

    found = crossing()
    assert found == crossing(head_dim=6, base_moe_mlp_dim=20)
    one_row = 16 * 16 * 4
    assert [size for kind, size in found if kind == "collective-permute"] == [one_row] * 2  # One for each direction.
    # The largest that is summed is a device's share of the embedding's gradient, or of the head's.
    assert max(size for kind, size in found if kind == "all-reduce") == 264 * 16 * 4 // 4


@pytest.mark.slow
def test_a_seeded_model_answers_syncs_a_sampler_and_is_saved_as_without_a_pipeline():
    keys = DENSE_FIRST | {"pipeline_parallel_layers": 4, "num_pipeline_microbatches": 6}
    plain = maxmoe.load_model(small_config(**DENSE_FIRST))
    pipelined = maxmoe.load_model(small_config(**keys | on_mesh(rows=12, pipeline=3, fsdp=2)))
    tokens = packed_batch().inputs[4:7]
    assert_trees_close(
        (pipelined.logits(tokens), pipelined.routing(tokens)), (plain.logits(tokens), plain.routing(tokens))
    )

    sampler = maxmoe.Sampler(small_config(**DENSE_FIRST))
    expected = jax.device_get(sampler.model.weights.arrays)
    sampler.sync_weights(pipelined)
    assert_trees_close(sampler.model.weights.arrays, expected)

    for folder, model in {"plain": plain, "pipelined": pipelined}.items():
        maxmoe.save_model(model, small_config(**DENSE_FIRST), folder)
    assert_trees_close(*(stored_weights(family_config(Path(name).absolute())) for name in ("pipelined", "plain")))

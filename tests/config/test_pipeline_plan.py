"""How layers are shared out among stages, and what MaxText's pipeline keys mean."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import maxmoe
from maxmoe.config.pipeline_plan import plan_pipeline
from maxmoe.io.errors import InputError
from maxmoe.model.pipeline.slots import EMPTY, slots_by_stack
from tests.support import small_steps

DEEPSEEK = maxmoe.load_config(model_name="deepseek3-671b")
HYBRID = maxmoe.load_config(model_name="qwen3-next-80b-a3b")


@given(
    st.sampled_from([DEEPSEEK, HYBRID]),
    st.integers(4, 30),
    st.integers(2, 8),
    st.sampled_from([-1, 1, 2, 3, 7]),
    st.integers(1, 3),
    st.data(),
)
def test_every_micro_batch_meets_every_layer_once_and_in_order(model, layers, stages, repeats, multiple, data):
    keys = {"num_pipeline_repeats": repeats, "num_pipeline_microbatches": stages * multiple}
    keys["pipeline_parallel_layers"] = data.draw(st.just(-1) | st.integers(1, layers))
    config = model.replace(base_num_decoder_layers=layers, **keys)
    plan = plan_pipeline(config, stages)

    # An inbox holds, for each micro-batch, its number and the layers that it has met.
    inboxes = [[(number, plan.outside) for number in range(plan.micro_batches)] for _ in range(stages)]
    for together in plan.passes:
        places = [plan.micro_batch_at(together.tick, stage) for stage in range(stages)]
        held = [inbox[place] for inbox, place in zip(inboxes, places, strict=True)]
        for stage, layer in enumerate(together.layers):
            number, met = held[stage]
            assert layer is None or layer.spec == together.spec
            inboxes[(stage + together.ends_tick) % stages][places[stage]] = number, (*met, layer) if layer else met
    assert inboxes[0] == [(number, config.spec.layers) for number in range(plan.micro_batches)]

    by_stack = slots_by_stack(plan)
    assert {stack: len(slots) for stack, slots in by_stack.items()} == plan.stack_lengths
    for stack, slots in by_stack.items():
        assert sorted(set(slots) - {EMPTY}) == list(range(len(slots) - slots.count(EMPTY)))
        assert max(slots) + 1 == len(config.spec.stacks[stack]) and len(slots) % stages == 0
    for index, chunk in enumerate(plan.chunks):  # Each layer is stored by the stage that runs it.
        assert all(by_stack[x.stack].index(x.place) * stages // len(by_stack[x.stack]) == index % stages for x in chunk)


@pytest.mark.parametrize(
    ("stages", "keys", "pipelined", "repeats", "depth"),
    [
        (4, {}, 58, 15, 1),
        (8, {"num_pipeline_repeats": 3}, 58, 3, 3),
        (8, {"pipeline_parallel_layers": 56, "num_layers_per_pipeline_stage": 1}, 56, 7, 1),
        (2, {"num_layers_per_pipeline_stage": 29, "num_pipeline_repeats": 1}, 58, 1, 29),
        (61, {"num_layers_per_pipeline_stage": 1}, 61, 1, 1),
    ],
)
def test_deepseek_is_shared_out_as_the_keys_say(stages, keys, pipelined, repeats, depth):
    plan = plan_pipeline(DEEPSEEK.replace(**keys), stages)
    assert (len(plan.layers), plan.repeats, plan.depth, plan.micro_batches) == (pipelined, repeats, depth, stages)


def test_the_bubble_and_the_waits_are_counted():
    plan = plan_pipeline(DEEPSEEK.replace(num_pipeline_microbatches=16), 8)
    assert plan.bubble == 7 / 135 and plan.idle_share == pytest.approx(1 - 58 * 16 / (8 * 135))
    assert plan.describe().endswith("The bubble is 5.2% of a step, and 14.1% with the waits for uneven stages")


def test_by_default_a_hybrid_goes_round_by_whole_periods_and_leaves_no_slot_empty():
    plan = plan_pipeline(HYBRID, 4)
    assert (plan.repeats, plan.depth) == (3, 4) and plan.idle_share == pytest.approx(plan.bubble)
    assert not any(EMPTY in slots for slots in slots_by_stack(plan).values())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_pipeline_microbatches": 3}, "num_pipeline_microbatches=3 must be a multiple of the 2 stages"),
        ({"num_pipeline_microbatches": 6}, "the mesh and num_pipeline_microbatches cannot split 6 ways"),
        ({"pipeline_parallel_layers": 4}, "more than the model's 3 layers"),
        ({"num_layers_per_pipeline_stage": 2}, "does not give the 2 pipelined layers"),
        ({"num_layers_per_pipeline_stage": 1, "num_pipeline_repeats": 2}, "with 2 repeats"),
    ],
)
def test_keys_that_cannot_be_met_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        small_steps(ici_pipeline_parallelism=2, cpu_devices=2, **keys)

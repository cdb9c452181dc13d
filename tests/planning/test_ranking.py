"""The estimate of a step's time, and the search that ranks layouts by it."""

import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxmoe.commands.plan import planner_for
from maxmoe.planning.layouts import Verdict
from maxmoe.planning.search import ranked
from maxmoe.planning.traffic import bytes_by_axis
from scripts.benchmarks.compiling import ACROSS, NODE
from tests.planning.test_memory import MIXTRAL, estimate
from tests.planning.test_plan import plan

PIPELINE = f"{MIXTRAL} compile_topology_num_slices=4 dcn_data_parallelism=1 dcn_pipeline_parallelism=4"


def fastest(words, count=1):
    return list(itertools.islice(ranked(planner_for(estimate(words).config)), count))


def test_compute_is_the_models_flops_and_one_more_forward_pass():
    own = estimate(f"{MIXTRAL} per_device_batch_size=16")
    flops = planner_for(own.config).size.flops_per_token * 16 * 4096
    assert own.time.compute == pytest.approx(flops * 4 / 3 / 989e12, rel=0.01)
    assert (own.time.bubble, own.time.traffic) == (0, pytest.approx(0, abs=1e-3))


def test_the_bubble_is_the_share_of_ticks_that_fill_and_drain_the_pipeline():
    only_layers = f"{PIPELINE} vocab_size=256 dcn_gigabits_per_second=10000 per_device_batch_size=8"
    time = estimate(f"{only_layers} num_pipeline_repeats=1 num_pipeline_microbatches=8").time
    assert time.bubble / time.seconds == pytest.approx(3 / (8 + 3), rel=0.01)


def test_only_activations_and_the_tables_gradients_cross_stages():
    traffic = bytes_by_axis(estimate(f"{PIPELINE} per_device_batch_size=1").shapes)
    row, ticks, tables = 4096 * 4096 * 2, 8 * 4 + 3, 2 * 32000 * 4096 / 8 * 4
    assert traffic["stage"] == pytest.approx(2 * ticks * row + 4 * 3 * row + 2 * tables * 3 / 4, rel=1e-3)


def test_without_balancing_the_last_context_shard_sets_the_pace():
    words = f"{MIXTRAL} ici_context_parallelism=8 max_target_length=8388608 per_device_batch_size=0.125"
    balanced, plain = (estimate(f"{words} context_parallel_load_balance={x}").time for x in ("true", "false"))
    assert plain.compute / balanced.compute == pytest.approx(15 / 8, rel=0.01)


def test_a_slow_network_gets_a_pipeline_and_a_fast_one_does_not():
    words = f"{MIXTRAL} compile_topology_num_slices=4 per_device_batch_size=2 {ACROSS}"
    (slow,), (fast,) = (fastest(f"{words} dcn_gigabits_per_second={rate}") for rate in (10, 3200))
    assert (slow.shapes.dcn["stage"], fast.layout.pipeline) == (4, None)


def test_a_slower_network_gets_fewer_repeats():
    words = f"{MIXTRAL} compile_topology_num_slices=4 per_device_batch_size=2 {ACROSS}"
    slow, fast = (
        next(x for x in fastest(f"{words} dcn_gigabits_per_second={rate}", 200) if x.shapes.dcn["stage"] == 4)
        for rate in (10, 3200)
    )
    assert slow.layout.pipeline.repeats < fast.layout.pipeline.repeats == 8


def test_the_pod_recipes_own_layout_ties_for_the_first_place():
    words = "recipes/deepseek3-671b-bf16-tpu7x-512.yml"
    assert estimate(words).layout.describe_axes() in [x.layout.describe_axes() for x in fastest(words, 2)]


def test_a_row_too_long_for_one_device_is_split_by_context():
    words = f"{NODE} model_name=qwen3-30b-a3b compile_topology_num_slices=4 {ACROSS} max_target_length=262144"
    own = estimate(f"{words} per_device_batch_size=1")
    (best,) = fastest(f"{words} per_device_batch_size=1")
    assert own.verdict is Verdict.TOO_LARGE and best.layout.length_axes


@pytest.mark.slow
@settings(max_examples=8, deadline=None, derandomize=True)
@given(
    model=st.sampled_from(["olmoe-1b-7b", "deepseek2-16b", "gpt-oss-20b", "qwen3.5-35b-a3b"]),
    topology=st.sampled_from(["h100-80gb-8", "v6e-16", "v5p-16"]),
    slices=st.sampled_from([2, 3]),
    rows=st.sampled_from([1, 6, 64]),
)
def test_each_layouts_keys_give_that_layout_and_the_same_global_batch(model, topology, slices, rows):
    words = f"{NODE} model_name={model} compile_topology={topology} compile_topology_num_slices={slices}"
    words += f" per_device_batch_size={rows}"
    report = plan(*words.split())
    assert report["best_layout"] == next(x["keys"] for x in report["layouts"] if x["fits"])
    for layout in report["layouts"]:
        pasted = estimate(" ".join([words, *(f"{key}={value}" for key, value in layout["keys"].items())]))
        assert (pasted.hbm_bytes, pasted.time.seconds) == (layout["hbm_bytes"], layout["step_seconds_estimate"])
        assert math.isclose(pasted.config.step_tokens_per_device, rows * 4096)

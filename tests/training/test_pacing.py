"""The batch size at each step, the batches that are passed over, and the steps that some rows last for."""

import itertools
import math
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

import maxmoe
from maxmoe.config.sections.host import step_ranges
from maxmoe.io.errors import InputError
from maxmoe.training.pacing import Pacing

FOUR_DEVICES = types.SimpleNamespace(micro_batch_rows=lambda batch: round(4 * batch.per_device_batch_size))


def pacing(step=0, earlier=None, **keys):
    config = maxmoe.load_config(**keys)
    saved = (earlier.record(), earlier.keys) if earlier else ({}, {})
    made = Pacing(config.batch, config.rampup, step_ranges(config.skip_data_steps), FOUR_DEVICES, step, *saved)
    made.keys = config.to_dict()
    return made


def batches(own, step, count):
    """Follows the pacing as the loop does, and gives the number of each batch that is trained on."""
    found = []
    for number in range(step, step + count):
        while own.batches_to_pass_over(number):
            own.note_passed_over()
        found.append(number + own.record()["passed_over"])
    return found


def rampup(start=1, increment=1, size=3, samples=40):
    keys = {"per_device_batch_size_start": start, "per_device_batch_size_increment": increment}
    return keys | {"enable_rampup_batch_size": True, "per_device_batch_size": size, "global_rampup_samples": samples}


@given(
    start=st.sampled_from([0.25, 1, 4]),
    increment=st.sampled_from([0.5, 2]),
    increments=st.integers(1, 4),
    samples=st.integers(1, 300),
    accumulation=st.integers(1, 2),
    skips=st.sets(st.integers(0, 30), max_size=8),
    rows=st.integers(1, 900),
)
def test_the_batch_grows_as_in_maxtext_and_the_steps_are_counted_exactly(
    start, increment, increments, samples, accumulation, skips, rows
):
    final = start + increments * increment
    keys = rampup(start, increment, final, samples) | {"gradient_accumulation_steps": accumulation}
    own = pacing(**keys, skip_data_steps=",".join(map(str, skips)))
    # The batch grows, and the count starts again, once one size has had its share of the samples.
    sizes, size, seen = [], start, 0
    for _ in range(1000):
        sizes.append(round(4 * size * accumulation))
        seen += sizes[-1]
        if seen >= samples / increments:
            size, seen = min(size + increment, final), 0
    assert [own.phase(step).rows for step in range(1000)] == sizes

    step = used = 0
    for batch in itertools.count():
        if used >= rows:
            break
        used, step = used + sizes[step], step + (batch not in skips)
    assert own.walk(0, rows=rows)[0] == step
    assert pacing(**keys).walk(3, end_step=20, rows=math.inf) == (20, sum(sizes[3:20]))


def test_a_stage_keeps_the_ramp_up_that_is_under_way_and_starts_one_that_is_new():
    first = pacing(**rampup())
    assert [phase[::2] for phase in first.phases] == [(0, 4), (5, 8), (8, 12)]
    assert pacing(6, first, **rampup()).phases == first.phases
    second = pacing(100, first, **rampup(start=3, size=4))
    assert [phase[::2] for phase in second.phases] == [(100, 12), (104, 16)]
    assert pacing(102, second, **rampup(start=3, size=4)).phases == second.phases


def test_a_range_names_the_steps_that_the_user_has_seen():
    first = pacing(skip_data_steps="2-3, 6")
    assert batches(first, 0, 3) == [0, 1, 4]
    # On resuming, nothing is passed over twice. Step 5 of this run, and not batch 5, is what a new range means.
    assert batches(pacing(3, first, skip_data_steps="2-3,6"), 3, 4) == [5, 7, 8, 9]
    first = pacing(skip_data_steps="2-3")
    assert batches(first, 0, 7) == [0, 1, 4, 5, 6, 7, 8]
    assert batches(pacing(3, first, skip_data_steps="2-3,5"), 3, 4) == [5, 6, 8, 9]
    with pytest.raises(InputError, match="the steps before 3 have been trained already"):
        pacing(3, skip_data_steps="2-4")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"skip_data_steps": "9-3"}, "ranges from a first step to a last one"),
        ({"skip_data_steps": "3..9"}, "such as 120-139,400-409"),
        (rampup(increment=1.5), "a whole number of increments"),
        (rampup(start=3), "a whole number of increments"),
        (rampup(increment=1e-9), "the limit is 256 increments"),
        ({"steps": -1}, "this data never runs out"),
        ({"steps": 0}, "a positive number, or -1"),
    ],
)
def test_what_cannot_be_paced_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        maxmoe.load_config(**keys)

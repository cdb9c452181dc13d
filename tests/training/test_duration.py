"""The step at which a run and its schedule end."""

import pytest

import maxmoe
from maxmoe.data.dataset import Dataset
from maxmoe.training.duration import find_duration
from tests.support import FEWEST_WEIGHTS, small_steps
from tests.training.runs import KEYS, write_data

UNBOUNDED = {key: value for key, value in KEYS.items() if key not in ("steps", "learning_rate_schedule_steps")}
DEFAULT_STEPS = maxmoe.load_config().steps


@pytest.mark.parametrize(
    ("keys", "end_step", "fits_data"),
    [
        ({}, 5, True),
        ({"steps": -1}, 5, True),
        ({"steps": DEFAULT_STEPS}, DEFAULT_STEPS, False),
        ({"num_epoch": 10**9}, DEFAULT_STEPS, False),
        ({"learning_rate_schedule_steps": 3}, 3, False),
        ({"learning_rate_schedule_steps": 3, "steps": 4}, 4, False),
    ],
    ids=str,
)
def test_a_run_ends_with_its_data_or_its_schedule_unless_steps_was_given(tmp_path, keys, end_step, fits_data):
    write_data(tmp_path)  # Its 290 tokens need five batches of 64.
    config = maxmoe.load_config(**UNBOUNDED | {"num_epoch": 1} | keys)
    duration = find_duration(config, small_steps(**FEWEST_WEIGHTS).layout, Dataset(config, 4, True))
    assert (duration.end_step, duration.fits_data) == (end_step, fits_data)

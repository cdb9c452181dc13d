"""A run that the first release saved goes on as it would have there.

The fixture has alternating windows, a dense layer, MTP and Muon's state. For each `scan_layers`, that release ran
`config.yml` to step 3, and a copy of the run to step 6 for the expected metrics. Never remake it.
"""

import shutil

import numpy as np
import pytest

from maxmoe.commands import cli
from tests.support import FIXTURES, learning_figures, read_metrics, saved_arrays


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saved", "keys"),
    [("true", "scan_layers=false"), ("false", "scan_layers=true"), ("true", "cpu_devices=2 per_device_batch_size=1")],
)
def test_format_1_resumes_with_the_losses_of_the_release(saved, keys):
    shutil.copytree(FIXTURES / "format_1_windows", ".", dirs_exist_ok=True)
    assert cli.run(["train", f"runs/scan_{saved}/config.yml", "steps=6", "jax_cache_dir=", *keys.split()]) == 0
    found, expected = learning_figures(f"scan_{saved}.jsonl"), learning_figures(f"six_steps_{saved}.jsonl")
    assert len(found) == len(expected) == 6
    for ours, theirs in zip(found, expected, strict=True):
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=2e-5)


@pytest.mark.slow
def test_format_1_keeps_its_arrays_and_step_and_goes_on_in_todays_order():
    """It was saved by: python -m maxmoe.train config.yml steps=3, in its folder. Never remake it."""
    shutil.copytree(FIXTURES / "format_1", ".", dirs_exist_ok=True)
    command = ["train", "runs/saved/config.yml", "jax_cache_dir=", "learning_rate_schedule_steps=5"]
    for steps in (4, 5):
        assert cli.run([*command, f"steps={steps}"]) == 0
    stage = ["run_name=new", "metrics_file=new.jsonl", "load_full_state_path=runs/saved/checkpoints/3"]
    assert cli.run([*command, *stage, "steps=5"]) == 0
    assert [line["data/tokens_by_part"] for line in read_metrics("metrics.jsonl")[3:]] == [[12, 12]] * 2
    np.testing.assert_equal(saved_arrays("runs/saved/checkpoints/5"), saved_arrays("runs/new/checkpoints/5"))

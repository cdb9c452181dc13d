"""Keys that a command leaves unused are named."""

import pytest

from maxmoe.training.advice import warn_of_likely_mistakes
from tests.support import FEWEST_WEIGHTS, small_steps


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({}, "checkpoint_step, moe_quant, system_prompt"),
        ({"use_dpo": True}, "checkpoint_step, moe_quant"),
        ({"sample_after_training": True}, "checkpoint_step"),
    ],
)
def test_train_names_the_keys_of_other_commands(keys, named, caplog):
    caplog.set_level("INFO", "maxmoe")
    steps = small_steps(**FEWEST_WEIGHTS, **keys, checkpoint_step=3, moe_quant="w4a16", system_prompt="Be brief.")
    warn_of_likely_mistakes(steps.config, steps)
    assert caplog.messages[-1] == f"These keys are for other commands: {named}"

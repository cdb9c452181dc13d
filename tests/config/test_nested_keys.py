"""MaxText's nested keys work flat, with a dot, and as a block."""

from pathlib import Path

import pytest

import maxmoe
from maxmoe.commands.loading.loader import config_from_arguments
from maxmoe.io.errors import InputError


def test_the_three_spellings_give_one_config():
    Path("nested.yml").write_text("lora:\n  lora_rank: 8\ndpo:\n  dpo_beta: 0.3\nrl:\n  epsilon_high: 0.28\n")
    flat = maxmoe.load_config(lora_rank=8, dpo_beta=0.3, epsilon_high=0.28)
    dotted = config_from_arguments("base.yml", ["lora.lora_rank=8", "dpo.dpo_beta=0.3", "rl.epsilon_high=0.28"])
    assert (flat.lora_rank, flat.dpo_beta, flat.epsilon_high) == (8, 0.3, 0.28)
    assert maxmoe.load_config("nested.yml") == dotted == flat
    assert maxmoe.load_config("nested.yml", lora_rank=4).lora_rank == 4
    assert maxmoe.load_config().replace(lora={"lora_rank": 8}).lora_rank == 8


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["lora.lora_rank=8", "lora_rank=4"], "one key, set twice"),
        (["lora=8"], "expected a block of keys"),
        (["lora.lora_rnak=8"], "Did you mean lora_rank"),
        (["dpo.orpo_lambda=1"], "maxmoe lacks"),
    ],
)
def test_a_bad_nested_key_is_named(words, message):
    with pytest.raises(InputError, match=message):
        config_from_arguments("base.yml", words)

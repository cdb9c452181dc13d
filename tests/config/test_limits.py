"""Every number has a stated limit, past which it is refused before anything is allocated."""

import re
import resource
import subprocess
import sys

import pytest

from maxmoe.config.defaults import base_config
from maxmoe.config.schema import Config
from maxmoe.io.errors import InputError
from scripts.key_reference import limit_of, page

NUMBERS = re.findall(r"^\| `(\w+)` \| (?:integer|number)", page(), re.MULTILINE)


def test_every_number_has_a_limit_and_is_refused_past_it():
    assert len(NUMBERS) > 130 and set(NUMBERS) <= Config.section_of_key().keys()
    assert [key for key in NUMBERS if limit_of(key) is None] == []
    for key in NUMBERS:
        for past in (2 * limit_of(key), "1e99", "1e999999999"):
            with pytest.raises(InputError, match=key):
                base_config().replace(**{key: past})


def test_the_limits_lie_above_what_users_bring():
    largest = {"base_emb_dim": 65_536, "base_num_decoder_layers": 1000, "num_experts": 2**20, "vocab_size": 10**7}
    largest |= {"max_target_length": 10**7, "steps": 10**9, "checkpoint_period": 10**12, "max_new_tokens": 10**6}
    largest |= {"stalled_step_seconds": 10**7, "ici_fsdp_parallelism": 2**17, "gradient_accumulation_steps": 10**5}
    assert base_config().replace(**largest).to_dict().items() >= largest.items()


def capped():
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (5, 5))


@pytest.mark.parametrize(
    ("command", "words", "message"),
    [
        ("train", "per_device_batch_size=1e99", "the limit is 1,048,576"),
        ("train", "per_device_batch_size=1e6 max_target_length=1e6", "a device's tokens in a step, is 268,435,456"),
        ("train", "stalled_step_seconds=1e99", "the limit is 1,000,000,000"),
        ("decode", "max_new_tokens=1000000000", "the limit is 16,777,216"),
        ("plan", "base_num_decoder_layers=1e9", "the limit is 10,000"),
    ],
)
def test_a_refusal_takes_little_memory_and_time(command, words, message):
    line = [sys.executable, "-m", f"maxmoe.{command}", "smoke.yml", *words.split()]
    result = subprocess.run(line, capture_output=True, text=True, preexec_fn=capped)
    assert (result.returncode, result.stderr.count("\n")) == (2, 2)
    assert message in result.stderr

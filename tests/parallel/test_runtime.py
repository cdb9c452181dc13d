import os
import subprocess
import sys
from pathlib import Path

import pytest

import maxmoe
from maxmoe.commands import cli
from maxmoe.io.errors import InputError
from maxmoe.parallel.process import runtime
from tests.support import FEWEST_WEIGHTS, FIXTURES, SMALL, arguments

START = """
import logging, sys, jax, maxmoe
from maxmoe.parallel.process import runtime

logging.basicConfig(stream=sys.stdout, format="%(message)s")
print(runtime.start(maxmoe.load_config(hardware="cpu", jax_cache_dir="cache"))[0].platform, jax.config.jax_platforms)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
print(jax.jit(lambda x: 3 * x)(2))
"""


def start(**environment):
    inherited = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    done = subprocess.run([sys.executable, "-c", START], env=inherited | environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


@pytest.mark.slow
def test_a_truncated_entry_of_the_compilation_cache_is_rebuilt_with_one_line():
    assert start() == ["cpu cpu", "6"]
    (entry,) = Path("cache").glob("*lambda*")
    size = entry.stat().st_size
    os.truncate(entry, size // 2)
    _, warning, result = start()
    assert "is damaged, and is rebuilt" in warning and result == "6"
    assert entry.stat().st_size == pytest.approx(size, rel=0.1)
    assert start() == ["cpu cpu", "6"]


@pytest.mark.slow
def test_hardware_cpu_keeps_jax_from_starting_any_other_back_end():
    assert start(JAX_PLATFORMS="no_such_accelerator") == ["cpu cpu", "6"]


@pytest.mark.parametrize("command", ["train", "evaluate", "decode", "check"])
@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("hardware=tpu", "the tpu extra"),
        ("hardware=gpu_multiprocess", "driver 580"),
        ("hardware=gpu cpu_devices=1", "cpu_devices=1 asks for it"),
    ],
)
def test_a_command_that_would_fall_to_the_cpu_is_refused(command, keys, cause, capsys):
    assert cli.run([command, "base.yml", *keys.split(), "jax_cache_dir="]) == 2
    errors = capsys.readouterr().err
    assert "JAX would run on the CPU" in errors and cause in errors and "set hardware=cpu" in errors
    assert not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "plan smoke.yml compile_topology=v6e-1",
        f"train_compile base.yml {' '.join(arguments(SMALL | FEWEST_WEIGHTS))}",
        "train smoke.yml show_data=1",
        f"export base.yml hf_model_path={FIXTURES / 'families/mixtral'} export_path=exported",
        "submit smoke.yml launcher=local dry_run=true",
    ],
    ids=lambda words: words.split()[0],
)
def test_a_command_that_needs_no_accelerator_takes_the_config_of_one(words):
    assert cli.run([*words.split(), "hardware=tpu"]) == 0


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9"}),
        ({"XLA_CLIENT_MEM_FRACTION": "0.5"}, {"XLA_CLIENT_MEM_FRACTION": "0.5"}),
    ],
)
def test_a_command_takes_most_of_a_gpus_memory_unless_told_otherwise(given, expected, monkeypatch):
    others = {name: value for name, value in os.environ.items() if "MEM_FRACTION" not in name}
    monkeypatch.setattr(os, "environ", others | given)
    runtime.start(maxmoe.load_config(jax_cache_dir=""))
    assert {name: value for name, value in os.environ.items() if "MEM_FRACTION" in name} == expected


@pytest.mark.slow
def test_xla_flags_are_checked_and_rank_below_the_environments(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_pipelined_all_gather=false")
    recipe = maxmoe.load_config("recipes/qwen3-30b-bf16-h100-8.yml")
    runtime.set_compiler_flags(recipe.compiling)
    assert os.environ["XLA_FLAGS"].split() == [
        *runtime.default_xla_flags(),
        *recipe.xla_flags,
        "--xla_gpu_enable_pipelined_all_gather=false",
    ]
    with pytest.raises(InputError, match=r"Unknown flag.*--xla_gpu_mistyped"):
        runtime.set_compiler_flags(recipe.replace(xla_flags=["--xla_gpu_mistyped=1"]).compiling)

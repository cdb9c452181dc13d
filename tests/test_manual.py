"""The manual's commands work. Those in `sh` blocks are run, and those in `console` blocks must at least load."""

import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import maxmoe
from maxmoe.commands import cli
from maxmoe.config.schema import Config
from tests.support import arguments

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in sorted((ROOT / "docs").glob("*.md"))}
# The environment outranks a config file, so these shrink a page's models and leave its commands as they are.
TINY = {"base_emb_dim": 32, "base_num_decoder_layers": 2, "base_mlp_dim": 32, "base_moe_mlp_dim": 32}
TINY |= {"base_num_query_heads": 2, "base_num_kv_heads": 2}
AT_FULL_SIZE = {"maxtext.md", "scaling.md", "parallelism.md", "long_context.md", "laptop_to_pod.md", "gpus.md"}
# A folder goes before a hub id of the same name, so a tiny model with random weights can stand in for each of these.
STAND_INS = {
    "ibm-granite/granite-3.1-1b-a400m-instruct": {"model_name": "granite-3.1-1b-a400m", "num_experts": 8},
    "HuggingFaceTB/SmolLM2-135M-Instruct": {"model_name": "default"},
}


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)


def run_in_shell(script, sizes):
    environment = {key: value for key, value in os.environ.items() if key != "JAX_NUM_CPU_DEVICES"}
    environment |= {f"M_{key.upper()}": str(value) for key, value in sizes.items()}
    environment |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "PYTHON": sys.executable}
    command = ["bash", "-euo", "pipefail", "-c", script]
    result = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout


def write_what_a_reader_has(script):
    """Writes the files, the run and the models that a page's commands take for granted."""
    text = Path(sysconfig.get_path("stdlib"), "_pydecimal.py").read_text()
    pieces = [text[start : start + 500] for start in range(0, 50_000, 500)]
    chats = [[{"role": "user", "content": x[:20]}, {"role": "assistant", "content": x[20:60] + "."}] for x in pieces]
    Path("code").mkdir()
    files = {"train.txt": text * 4, "held_out.txt": text[:4000], "code/a.txt": text[-4000:], "my.yml": "run_name: my"}
    for name, field, values in [("articles", "body", pieces), ("notes", "text", pieces), ("chats", "messages", chats)]:
        files[f"{name}.jsonl"] = "\n".join(json.dumps({field: value}) for value in values)
    for name, content in files.items():
        Path(name).write_text(content)

    for name in set(re.findall(r"runs/(mine|quickstart)/", script)):
        keys = TINY | {"run_name": name, "steps": 150, "checkpoint_period": 100, "eval_interval": -1, "cpu_devices": 1}
        assert cli.run(["train", "smoke.yml", *arguments(keys)]) == 0
    for name, keys in STAND_INS.items():
        if name in script:
            config = maxmoe.load_config(**TINY | keys, head_dim=16, vocab_size=264, cpu_devices=1)
            maxmoe.save_model(maxmoe.load_model(config), config, name)


@pytest.mark.slow
@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if blocks(text, "sh") and name != "tutorial.md"])
def test_the_commands_of_a_page_run_in_order(page):
    script = "".join(blocks(PAGES[page], "sh"))
    write_what_a_reader_has(script)
    assert run_in_shell(script, {} if page in AT_FULL_SIZE else TINY)


@pytest.mark.slow
def test_the_tutorials_script_takes_a_tiny_model_through_its_life():
    output = run_in_shell(f"{shlex.quote(str(ROOT / 'scripts/tutorial.sh'))} story", TINY)
    stages = {"pretrained": 300, "annealed": 450, "chat": 250, "rewarded": 20}
    assert all(Path(f"story/runs/{name}/checkpoints/{step}").is_dir() for name, step in stages.items())
    losses = [float(loss) for loss in re.findall(r"^completed step.* loss: ([-\d.]+)", output, re.MULTILINE)]
    assert losses[449] < losses[0] / 2 and losses[699] < losses[450] / 2
    assert json.loads(Path("story/little-adder/config.json").read_text())["model_type"] == "deepseek_v3"


def test_every_command_that_cannot_run_here_has_only_keys_that_exist():
    scripts = [block for text in PAGES.values() for block in blocks(text, "console")]
    commands = re.findall(r"python -m maxmoe\.\w+ (.*)", "".join(scripts).replace("\\\n", " "))
    keys = {word.partition("=")[0] for line in commands for word in shlex.split(line, comments=True) if "=" in word}
    assert len(commands) > 3 and keys - Config.section_of_key().keys() == set()

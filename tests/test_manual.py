"""What the manual says is true.

The commands in `sh` blocks are run, and those in `console` blocks must at least load. Every setting, default, path and
Python name that a page gives must be a real one.
"""

import ast
import builtins
import inspect
import json
import os
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import maxmoe
from maxmoe.commands import cli
from maxmoe.commands.loading import maxtext
from maxmoe.commands.loading.arguments import split_config
from maxmoe.commands.loading.loader import config_from_arguments
from maxmoe.config.checks.unused_keys import refuse_unused_keys
from maxmoe.config.defaults import base_config
from maxmoe.config.schema import Config
from maxmoe.io.errors import InputError
from maxmoe.model.decoder import Decoder
from tests.support import FIXTURES, ROOT, arguments, sweep, words_in_code

PAGES = {page.name: page.read_text() for page in sorted((ROOT / "docs").glob("*.md"))}
# The environment outranks a config file, so these shrink a page's models and leave its commands as they are.
TINY = {"base_emb_dim": 32, "base_num_decoder_layers": 2, "base_mlp_dim": 32, "base_moe_mlp_dim": 32}
TINY |= {"base_num_query_heads": 2, "base_num_kv_heads": 2}
AT_FULL_SIZE = {"maxtext.md", "scaling.md", "parallelism.md", "long_context.md", "laptop_to_pod.md", "gpus.md"}
# A folder goes before a hub id of the same name, so a tiny model with random weights can stand in for each of these.
STAND_INS = {
    "ibm-granite/granite-3.1-1b-a400m-instruct": {"model_name": "granite-3.1-1b-a400m"},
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
    training_text = text * 4 if "steps=600" in script else text[4000:24_000]
    files = {
        "train.txt": training_text,
        "held_out.txt": text[:4000],
        "code/a.txt": text[-4000:],
        "my.yml": "run_name: my",
    }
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


WITH_SCRIPTS = [name for name, text in PAGES.items() if blocks(text, "sh") and name != "tutorial.md"]
TAKE_MINUTES = {"episodes.md", "lora.md", "post_training.md", "sampling.md", "stages.md", "take_it_home.md"}
TAKE_MINUTES |= {"laptop_to_pod.md"}


@pytest.mark.slow
@pytest.mark.parametrize("page", sweep(WITH_SCRIPTS, *set(WITH_SCRIPTS) - TAKE_MINUTES))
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


# ---- Every command loads, also one that needs a cluster

# The hub's models that pages name, and a tiny model of the same family for each.
FAMILY_OF = {
    "ibm-granite/granite-3.1-1b-a400m-instruct": "granitemoe",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "Qwen/Qwen3-30B-A3B": "qwen3_moe",
}


def commands(script):
    """Gives the name and the words of each maxmoe command in a shell script."""
    lines = re.findall(r"python -m maxmoe\.(\w+) (.*)", script.replace("\\\n", " "))
    return [(name, shlex.split(line, comments=True)) for name, line in lines]


def save_config(config):
    Path(config.directory).mkdir(parents=True, exist_ok=True)
    Path(config.directory, "config.yml").write_text(config.to_yaml())


def load_commands(text):
    """Loads a page's commands in order, with the config files that it and its runs write. It gives their number."""
    script = "".join(blocks(text, "(?:sh|console)"))
    for name, content in re.findall(r"^cat > (\S+\.yml) <<'END'\n(.*?)^END$", script, re.DOTALL | re.MULTILINE):
        Path(name).write_text(content)
    for name, family in FAMILY_OF.items():
        Path(name).mkdir(parents=True)
        settings = json.loads((FIXTURES / "families" / family / "config.json").read_text())
        experts = {"num_local_experts": 32} if family == "granitemoe" else {}  # A page prunes these.
        Path(name, "config.json").write_text(json.dumps(settings | experts))
    for name in ("mine", "quickstart"):
        save_config(maxmoe.load_config("smoke.yml", run_name=name))
    Path("my.yml").write_text("run_name: my")
    shutil.copy("runs/mine/config.yml", "config.yml")

    for name, words in commands(script):
        assert name in cli.COMMANDS
        config = config_from_arguments(*split_config(words), evaluates=name == "evaluate")
        if name == "train" or (name == "submit" and config.submit_command == "train"):
            refuse_unused_keys(config)
        if name == "train" and not config.show_data and config.base_output_directory == "runs":
            save_config(config)
        if name == "prune" and config.hf_model_path:
            shutil.copytree(config.hf_model_path, config.export_path)
    return len(commands(script))


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if commands("".join(blocks(text, r"\w+")))])
def test_the_commands_of_a_page_load_and_training_would_accept_them(page):
    assert load_commands(PAGES[page])


def test_so_do_those_of_the_readme():
    assert load_commands((ROOT / "README.md").read_text()) == 4


# ---- Names, paths and defaults

ALL_PAGES = PAGES | {name: (ROOT / name).read_text() for name in ("README.md", "CONTRIBUTING.md")}
KEYS = Config.section_of_key().keys()
# Pages name these, which belong to other programs.
OF_OTHERS = {"DatasetDict", "WANDB_MODE", "accuracy_reward", "dataset_info", "purge_step", "save_to_disk"}
OF_OTHERS |= {"entropy_coef", "environment_factory", "eval_dataset", "importance_sampling_level", "rollout_func"}
OF_OTHERS |= {"load_best_model_at_end", "log_completions", "max_tool_calling_iterations", "reward_weights"}
# These stand for the reader's own.
PLACEHOLDERS = {"TORCH_PYTHON", "prompt_number", "reward_NAME"}


def prose(text):
    return re.sub(r"^```.*?^```$", "", text, flags=re.DOTALL | re.MULTILINE)


def spans(pages):
    """Gives each piece of inline code, with the name of its page."""
    return [(page, span) for page, text in pages.items() for span in re.findall(r"`([^`\n]+)`", prose(text))]


def parsed(key, text):
    return getattr(base_config().with_values(**{key: text}), key)


def bad_settings(pages):
    """Lists each inline key=value whose value the key does not take. Capitals and dots stand for the reader's value."""
    bad = []
    for page, span in spans(pages):
        for key, value in re.findall(r"(?:^| )(\w+)(?:=|: )([^\s')]+)", span):
            if (key, value) in maxtext.OTHER_VALUES:
                continue
            if key in KEYS and not re.search(r"[A-Z]{2}|^N$|\.\.\.|fading", value):  # A toy mixer is called fading.
                try:
                    parsed(key, value.strip('"'))
                except InputError:
                    bad.append(f"{page}: {key}={value}")
    return bad


def unknown_names(pages):
    """Lists inline names like a_b, AB or A_B that are no key, and that the code has nowhere but in comments."""
    known = {*KEYS, *(f"M_{key.upper()}" for key in KEYS), *maxtext.all_keys(), *dir(builtins)}
    known |= OF_OTHERS | PLACEHOLDERS | words_in_code("maxmoe") | words_in_code("scripts")
    for path in [ROOT / "configs/base.yml", *(ROOT / "scripts").glob("*.sh")]:
        known |= set(re.findall(r"\w+", re.sub("#.*", "", path.read_text())))
    unknown = []
    for page, text in pages.items():
        # A page may also name what its examples define, or what is in a file of tests that it names.
        of_page = set(re.findall(r"\w+", "".join(blocks(text, r"\w+"))))
        of_page = of_page.union(*map(words_in_code, re.findall(r"`(tests/\S+\.py)`", text)))
        code = " ".join(span for _, span in spans({page: text}))
        names = re.findall(r"(?<![\w*{-])(?:[a-zA-Z]\w*_\w*[^\W_]|[A-Z][a-z]\w+)(?![\w*{]|\.py|\.sh)", code)
        unknown += [f"{page}: {name}" for name in names if name not in known and name not in of_page]
    return sorted(set(unknown))


def test_every_inline_setting_is_one_that_its_key_takes():
    assert bad_settings(ALL_PAGES) == []
    assert bad_settings({"page": "Set `remat_policy=some`."}) == ["page: remat_policy=some"]


def test_every_inline_name_is_a_key_or_is_in_the_code():
    assert unknown_names(ALL_PAGES) == []
    assert unknown_names({"page": "`Decoder`, `NoSuchClass`, `no_such_key=1`"}) == [
        "page: NoSuchClass",
        "page: no_such_key",
    ]


def test_every_path_of_the_repository_exists():
    """A page may give a path from the root, or from the package, the configs or the benchmarks."""
    homes = [ROOT, ROOT / "maxmoe", ROOT / "configs", ROOT / "scripts/benchmarks"]
    folders = {path.name for home in homes[:3] for path in home.iterdir() if path.is_dir()} - {"runs", "data"}
    paths = [
        (page, word)
        for page, span in spans(ALL_PAGES)
        for word in span.split()
        if re.fullmatch(r"[a-z_.][a-z\d_./*-]+", word)
        and (word.endswith((".py", ".sh")) or ("/" in word and word.split("/")[0] in folders - {".venv"}))
        and f"cat > {word}" not in ALL_PAGES[page]
    ]
    assert len(paths) > 60
    assert [(page, word) for page, word in paths if not any(list(home.glob(word)) for home in homes)] == []


def test_every_dotted_name_in_the_package_can_be_imported():
    names = {name for text in ALL_PAGES.values() for name in re.findall(r"\bmaxmoe(?:\.[A-Za-z_]\w*)+", text)}
    for text in ALL_PAGES.values():
        for module, imported in re.findall(r"^from (maxmoe[\w.]*) import (.*)", text, re.MULTILINE):
            names |= {f"{module}.{name}" for name in imported.split(", ")}
    assert len(names) > 10
    for name in names - {"maxmoe.NAME"}:
        pkgutil.resolve_name(name)


def test_the_signatures_of_the_python_page_are_the_real_ones():
    rows = re.findall(r"^\| `(model\.)?(\w+)\((.*?)\)` \|", PAGES["python.md"], re.MULTILINE)
    assert len(rows) >= 8
    for of_model, name, stated in rows:
        real = inspect.signature(getattr(Decoder if of_model else maxmoe, name)).parameters
        for parameter, _, default in (text.partition("=") for text in stated.split(", ") if "*" not in text):
            assert parameter in real, f"{name} has no parameter {parameter}"
            assert not default or real[parameter].default == ast.literal_eval(default), f"{name}: {parameter}"


def stated_defaults(text):
    """Gives each key and default that a page states, in a table's column or in one of the manual's usual phrases."""
    text = prose(text)
    yield from re.findall(r"`(\w+)=([^`]+)`, the default", text)
    yield from ((key, "true") for key in re.findall(r"With `(\w+)`, the default", text))
    phrases = {"True by default": "true", "False by default": "false", "Empty by default": "", "Unset by default": "-1"}
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        heading, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        for row in rows:
            values = [value for phrase, value in phrases.items() if row[1].startswith(phrase)] if row[1:] else []
            values += re.findall(r"^Defaults to `([^`]+)`$", row[-1])
            values += re.findall(r"With the default of (\S+)", " ".join(heading))
            if "Default" in heading and "base.yml" not in (cell := row[heading.index("Default")]):
                values.append(cell.strip("`").strip('"'))
            yield from ((key, value) for key in re.findall(r"`(\w+)`", row[0]) for value in values)


def test_every_stated_default_is_the_real_one():
    stated = [(page, *pair) for page, text in ALL_PAGES.items() for pair in stated_defaults(text) if pair[0] in KEYS]
    assert len(stated) > len(KEYS) and len({page for page, *_ in stated}) > 4
    # Pages give the model's keys as they are under no preset.
    real = maxmoe.load_config(model_name="default").with_values(model_name=maxmoe.load_config().model_name)
    assert [(page, key, value) for page, key, value in stated if parsed(key, value) != getattr(real, key)] == []

"""Runs of format 2 resume: with the release's losses, or where their records are read differently now, with them all.

scripts/fixtures/format_2.py made the runs, each stopped after four steps.
"""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest

import maxmoe
from maxmoe.commands import cli
from maxmoe.data.dataset import Dataset
from maxmoe.data.prompt_dataset import PromptDataset
from maxmoe.io.errors import InputError
from maxmoe.migrations.positions import migrate_position
from tests.data.helpers import lines, read, read_and_save, targets, write
from tests.support import FIXTURES, learning_figures, read_metrics

# Each record has one of these, in an answer or at the end of its text.
MARK = re.compile(r"A(\d+)a")
RECORD_COUNTS = {"misread_chats": 24, "misread_pairs": 140, "misread_prompts": 18, "misread_tokens": 16}


@pytest.fixture(autouse=True)
def runs(in_empty_folder):
    shutil.copytree(FIXTURES / "format_2_runs", ".", dirs_exist_ok=True)


def record_of(name, step=4):
    return json.loads(Path(f"runs/{name}/checkpoints/{step}/run/metadata").read_text())


def resumed(name, record=None, **keys):
    """Gives the data of a run, and its position today."""
    config = maxmoe.load_config(f"{name}.yml", **keys)
    source = (PromptDataset if config.use_grpo else Dataset)(config, 2, True)
    record = record or record_of(name)
    record["config"] = config.to_dict() | record["config"]
    return source, json.loads(json.dumps(migrate_position(record, source, is_same_run=True)))


def marks_after(source, position):
    if isinstance(source, PromptDataset):
        return Counter(MARK.findall(" ".join(x.text for (x,), _ in source.prompts(position, 1))))
    return marks_in(read(source, position=position), source)


def marks_in(batches, source):
    return Counter(MARK.findall(source.encoder.tokenizer.decode(targets(batches))))


def marks_before(name):
    """Four steps took eight rows, or eight prompts."""
    rows = re.split(r"---- (?:Row|Prompt) 9:", Path(f"{name}.rows.txt").read_text())[0]
    return Counter(MARK.findall(rows if "prompts" in name else "".join(re.findall("⟦(.*?)⟧", rows))))


@pytest.mark.parametrize("name", ["pretraining", "lora", "dpo", "grpo"])
def test_a_position_in_data_that_is_read_as_before_stays(name):
    source, position = resumed(name)
    assert position == record_of(name)["data_position"] and source.can_resume(position)


@pytest.mark.parametrize("name", ["misread_prompts", "misread_tokens"])
def test_under_new_tokens_each_record_comes_once(name):
    assert marks_before(name) + marks_after(*resumed(name)) == Counter(map(str, range(RECORD_COUNTS[name])))


@pytest.mark.parametrize("name", ["misread_chats", "misread_pairs"])
def test_without_its_old_index_a_pass_starts_again(name, caplog):
    assert marks_after(*resumed(name)) == Counter(map(str, range(RECORD_COUNTS[name])))
    assert "its pass 1 starts again" in caplog.text


@pytest.mark.parametrize(
    ("name", "keys"),
    [("misread_chats", {"system_prompt": "Hi."}), ("misread_tokens", {"add_bos": False}), ("misread_tokens", {})],
)
def test_other_data_is_still_refused(name, keys):
    if not keys:
        write("thoughts.jsonl", Path("thoughts.jsonl").read_text().replace("A1a", "A2a"))
    source, position = resumed(name, **keys)
    with pytest.raises(InputError, match="Cannot resume on other data"):
        source.can_resume(position)


def conversation(number):
    """Rows of 96 tokens cut every third, and can hold no answer of every seventh."""
    turns = [("user", "?" * (9 if number % 7 else 99)), ("assistant", f"A{number}a.")]
    turns += [("user", "And?"), ("assistant", "So." * 20)] * (number % 3 == 0)
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


@pytest.mark.parametrize("done", [30, 200])
def test_the_old_index_tells_exactly_which_records_are_left(done, caplog):
    """The release stored conversations whole, as rows of 256 tokens do today."""
    write("misread_chats.jsonl", lines(map(conversation, range(800))))
    old = Dataset(maxmoe.load_config("misread_chats.yml", max_target_length=256), 1, True)
    before, position = read_and_save(old, done)
    position["settings"]["max_target_length"] = 96
    record = record_of("misread_chats") | {"data_position": position}
    write("misread_chats.jsonl", Path("misread_chats.jsonl").read_bytes())  # A copy has another time.

    source, position = resumed("misread_chats", record)
    first, position = read_and_save(source, 3, position)
    read_then = marks_in(before, old)
    left = Counter(str(number) for number in range(800) if number % 7 and str(number) not in read_then)
    assert marks_in(first + read(source, position=position), source) == left
    assert "starts again" not in caplog.text

    write("misread_chats.jsonl", lines(map(conversation, range(801))))
    source, position = resumed("misread_chats", record)
    with pytest.raises(InputError, match=r"misread_chats\.jsonl has changed"):
        source.can_resume(position)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "steps"), [("pretraining", 8), ("lora", 8), ("dpo", 8), ("grpo", 6)])
def test_a_run_resumes_with_the_losses_of_the_release(name, steps):
    """GRPO's ratio has been corrected, so it agrees only until its saved batch is used up."""
    assert cli.run(["train", f"{name}.yml"]) == 0
    found, expected = (learning_figures(f"{name}.{kind}.jsonl") for kind in ("metrics", "expected"))
    assert len(found) == len(expected)
    for metric in ("learning/loss", "learning/raw_grad_norm", "learning/total_weights"):
        assert [x[metric] for x in found[:steps]] == pytest.approx([x[metric] for x in expected[:steps]], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORD_COUNTS)
def test_a_run_whose_records_were_misread_goes_on_to_the_end_of_its_data(name):
    """A run's own config.yml holds the steps that were counted from the old ids."""
    assert cli.run(["train", f"runs/{name}/config.yml" if name == "misread_pairs" else f"{name}.yml"]) == 0
    last = record_of(name, len(read_metrics(f"{name}.metrics.jsonl")))
    assert last["step"] == last["config"]["steps"]
    assert not marks_after(*resumed(name, last))

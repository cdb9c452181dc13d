"""A model on a stand-in hub that fails each request in turn."""

import json
import shutil

import pytest

import maxmoe
from maxmoe.commands import cli
from maxmoe.data.tokenization.tokenizers import load_tokenizer
from maxmoe.io import faults
from maxmoe.io.errors import InputError, RunError
from maxmoe.training.run_folder.revisions import with_pinned_revisions
from tests.stand_ins import HANG_UP
from tests.support import FIXTURES


def model_files(end="</s>"):
    from tokenizers import Tokenizer, models

    tokenizer = Tokenizer(models.WordLevel({"a": 0, "<unk>": 1}, "<unk>"))
    tokenizer.add_special_tokens(["</s>", "<end>"])
    files = {name: (FIXTURES / "families/llama" / name).read_bytes() for name in ("config.json", "model.safetensors")}
    return files | {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps({"eos_token": end}).encode(),
        "generation_config.json": b'{"eos_token_id": [2, 3]}',
        "chat_template.jinja": b"{{ messages }}",
    }


def what_is_read(**keys):
    config = maxmoe.load_config(hf_model_path="org/model", **keys)
    tokenizer = load_tokenizer(config)
    return config, tokenizer.eos, tokenizer.chat_template, config.model_folder.tensor_files()


@pytest.mark.slow
@pytest.mark.parametrize("status", [429, 503, HANG_UP])
def test_a_fault_at_any_request_changes_nothing_or_is_exit_1(hub, tmp_path, monkeypatch, status):
    monkeypatch.setattr(faults, "_pause", lambda _: None)
    hub.publish("org/model", model_files())
    expected, count = what_is_read(), len(hub.requests)
    assert (expected[0].eos_token_ids, *expected[1:3]) == ((2, 3), "</s>", "{{ messages }}") and count > 10
    for first in range(count):
        shutil.rmtree(tmp_path / "hub cache", ignore_errors=True)
        monkeypatch.setenv(faults.PATIENCE_VARIABLE, "60")
        hub.fail(first, count=10, status=status)  # The hub's client gives up by itself after seven.
        assert what_is_read() == expected

        shutil.rmtree(tmp_path / "hub cache")
        monkeypatch.setenv(faults.PATIENCE_VARIABLE, "0")
        hub.fail(first, status=status)
        try:
            assert what_is_read() == expected  # All that is still asked for has been answered before.
            assert set(hub.failed) <= set(hub.requests[:first])
        except RunError as error:
            assert "This may pass" in str(error)


def test_the_exit_code_says_whether_a_restart_can_help(hub, capsys):
    hub.publish("org/model", model_files())
    words = ["plan", "compile_topology=v5e-1"]
    assert (
        cli.run([*words, "hf_model_path=org/other"])
        == cli.run([*words, "hf_model_path=org/model", "hf_revision=v9"])
        == 2
    )
    for status, code in ((401, 2), (503, 1)):
        hub.fail(0, status=status)
        assert cli.run([*words, "hf_model_path=org/model"]) == code
    errors = capsys.readouterr().err
    assert errors.count("Error: ") == 4 and "no such repository" in errors and "no such revision" in errors


def test_a_cached_model_is_read_while_the_hub_is_down_or_switched_off(hub, monkeypatch):
    hub.publish("org/model", model_files())
    expected = what_is_read()
    hub.fail(0)
    assert what_is_read() == expected
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert what_is_read() == expected
    with pytest.raises(InputError, match=r"has no config\.json"):
        maxmoe.load_config(hf_model_path="org/other")


def test_a_run_keeps_the_commits_that_it_started_with(hub, tmp_path):
    first = hub.publish("org/model", model_files())
    keys = {"run_name": "mine", "tokenizer_path": "org/model"}
    config = with_pinned_revisions(what_is_read(**keys)[0])
    assert (config.hf_revision, config.tokenizer_revision) == (first, first)
    (tmp_path / "runs/mine").mkdir(parents=True)
    (tmp_path / "runs/mine/config.yml").write_text(config.to_yaml())

    second = hub.publish("org/model", model_files(end="<end>"))
    shutil.rmtree(tmp_path / "hub cache")  # The restart is on another host.
    assert what_is_read(**keys)[:2] == (config, "</s>")
    fresh, end, *_ = what_is_read(run_name="other")
    assert (fresh.hf_revision, end) == (second, "<end>")
    assert what_is_read(hf_revision=first)[1] == "</s>"
    other = hub.publish("org/other", model_files(end="<end>"))
    assert maxmoe.load_config("runs/mine/config.yml", hf_model_path="org/other").hf_revision == other

"""`decode` with a file of prompts, and its chat."""

import codecs
import io
import json
from pathlib import Path

import pytest

import maxmoe
from maxmoe.commands import cli
from tests.support import FEWEST_WEIGHTS, SMALL, arguments, read_metrics

KEYS = SMALL | FEWEST_WEIGHTS | {"max_target_length": 64, "per_device_batch_size": 2}


def decode(**keys):
    return cli.run(["decode", "base.yml", *arguments(KEYS | keys)])


def text_of(ids):
    return bytes(x for x in ids if x < 256).decode(errors="replace")


@pytest.mark.slow
def test_each_prompt_of_a_file_gets_in_order_what_it_gets_alone(capsys):
    records = [{"id": number, "prompt": text} for number, text in enumerate(["a", "é" * 14, "", "bcd" * 9])]
    records.append({"prompt": [{"role": "user", "content": "Hi"}], "note": "\ud800"})
    Path("in.jsonl").write_bytes(codecs.BOM_UTF8 + "\r\n\r\n".join(map(json.dumps, records)).encode())
    assert decode(prompts_file="in.jsonl", completions_file="out/new.jsonl", return_log_prob=True) == 0
    sampler = maxmoe.Sampler(maxmoe.load_config(**KEYS))
    prompts = [*(record["prompt"].encode() for record in records[:4]), b"user: Hi\nassistant: "]
    written = [json.loads(line) for line in Path("out/new.jsonl").read_bytes().splitlines()]
    for record, prompt, line in zip(records, prompts, written, strict=True):
        (ids,), (scores,) = sampler.generate([[256, *prompt]], logprobs=True)
        added = {"completion": text_of(ids), "completion_ids": ids, "log_probs": pytest.approx(scores, abs=1e-4)}
        assert line == record | added

    capsys.readouterr()
    assert decode(prompts_file="in.jsonl") == 0
    Path("printed").write_text("".join(x for x in io.StringIO(capsys.readouterr().out) if x.startswith("{")))
    assert [x["completion"] for x in read_metrics("printed")] == [x["completion"] for x in written]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"prompt": "a"}\n{"text": "b"}', "line 2: expected a record such as"),
        ('{"prompt": "a"', "line 1: not a JSON record"),
        ('{"prompt": [{"content": "a"}]}', "has no role"),
        ('{"prompt": "\\ud800"}', "half of a surrogate pair"),
        (json.dumps({"prompt": "a" * 63}), "line 1: A prompt of 64 tokens fills max_target_length"),
        ("\n", "holds no record"),
    ],
)
def test_a_bad_record_is_named_before_any_weight_is_read(content, message, capsys):
    Path("in.jsonl").write_text(content)
    assert decode(prompts_file="in.jsonl", completions_file="out.jsonl") == 2
    output = capsys.readouterr()
    assert (message in output.err, "Weights:" in output.out, Path("out.jsonl").exists()) == (True, False, False)


@pytest.fixture
def chat(monkeypatch, capsys):
    """Chats with a model that always says Ok. It gives each prompt, and what had been printed before each token."""

    def run(lines, **keys):
        prompts, printed = [], []

        class Agreeing:
            def __init__(self, *_, **__):
                pass

            def generate(self, rows, logprobs, on_token):
                prompts.append(text_of(rows[0]))
                for token in b"Ok":
                    printed.append(capsys.readouterr().out)
                    on_token(0, token)
                return [list(b"Ok")], [[0.0, 0.0]]

        monkeypatch.setattr("maxmoe.commands.decode.Sampler", Agreeing)
        monkeypatch.setattr("sys.stdin", io.StringIO(lines))
        assert decode(interactive=True, **keys) == 0
        return prompts, printed

    return run


def test_a_chat_remembers_its_turns_and_streams_each_answer(chat):
    prompts, printed = chat("Hi\n\nMore\n/new\nAgain\n/exit\nUnread\n", system_prompt="Agree", max_new_tokens=9)
    assert prompts == [
        "system: Agree\nuser: Hi\nassistant: ",
        "system: Agree\nuser: Hi\nassistant: Okuser: More\nassistant: ",
        "system: Agree\nuser: Again\nassistant: ",
    ]
    assert printed[1:4] == ["O", "k\n", "O"]


def test_a_long_chat_forgets_its_oldest_turns_and_outlives_a_message_that_is_too_long(chat):
    prompts, printed = chat(f"A\nB\n{'x' * 64}\nC\n")
    assert prompts[2:] == ["user: B\nassistant: Okuser: C\nassistant: "]
    assert "is left out" in printed[4] and "are forgotten" in printed[4]

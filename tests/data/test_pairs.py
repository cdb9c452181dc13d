"""Preference pairs and prompts, in the forms that people keep them in."""

import csv
import itertools
import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import maxmoe
from maxmoe.commands import cli
from maxmoe.commands.loading.loader import config_from_arguments
from maxmoe.data.encoding.prompts import Prompt
from maxmoe.data.prompt_dataset import PromptDataset
from maxmoe.io.errors import InputError
from tests.data.helpers import BOS, EOS, dataset, lines, read, write
from tests.support import FIXTURES

GRPO = {"use_grpo": True, "reward_functions_path": "rewards.py", "reward_functions": "f", "dataset_type": "grain"}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def spelt(ids):
    return "".join({BOS: "^", EOS: "$"}.get(x, chr(x)) for x in ids)


def pairs_of(batches):
    """Gives each pair's two sides, each as its context and its trained text."""
    found = []
    for inputs, targets, positions, segments, mask in (row for batch in batches for row in zip(*batch, strict=True)):
        sides = []
        for own in (segments == number for number in range(1, segments.max() + 1)):
            assert positions[own].tolist() == list(range(own.sum()))
            is_trained = mask[own] == 1
            sides.append((spelt(inputs[own][: is_trained.argmax() + 1]), spelt(targets[own][is_trained])))
        found += zip(sides[::2], sides[1::2], strict=True)
    return found


def one_pair(record, **keys):
    source = dataset(write("a.jsonl", lines([record])), use_dpo=True, max_target_length=256, **keys)
    (pair,) = pairs_of(read(source))
    return pair


ASKED = "^user: Hi\nassistant: "
EARLIER = [user("Hi"), assistant("Yes"), user("Hi")]
LONGER = "^user: Hi\nassistant: Yes$user: Hi\nassistant: "


@pytest.mark.parametrize(
    ("record", "context"),
    [
        ({"prompt": "Hi ", "chosen": "a", "rejected": "bc"}, "^Hi "),
        ({"instruction": "Do", "input": "it ", "chosen": "a", "rejected": "bc"}, "^Do\n\nit "),
        ({"system": "Be", "input": "Hi", "chosen": "a", "rejected": "bc"}, "^system: Be\nuser: Hi\nassistant: "),
        ({"system": "", "question": "Hi", "chosen": "a", "rejected": "bc"}, ASKED),
        ({"question": "Hi ", "chosen": "a", "rejected": "bc"}, "^Hi "),
        ({"chosen": "Human: Hi. Bot: a", "rejected": "Human: Hi. Bot: bc"}, "^Human: Hi. Bot: "),
        ({"prompt": [user("Hi")], "chosen": [assistant("a")], "rejected": [assistant("bc")]}, ASKED),
        ({"prompt": [user("Hi")], "chosen": "a", "rejected": "bc"}, ASKED),
        ({"prompt": "Hi", "chosen": assistant("a"), "rejected": assistant("bc")}, ASKED),
        ({"prompt": "Hi", "chosen": [user("Hi"), assistant("a")], "rejected": [user("Hi"), assistant("bc")]}, ASKED),
        ({"chosen": [*EARLIER, assistant("a")], "rejected": [*EARLIER, assistant("bc")]}, LONGER),
        ({"prompt": EARLIER, "chosen": "a", "rejected": "bc"}, LONGER),
        (
            {
                "system": "Be brief.",
                "conversations": [{"from": "human", "value": "Hi"}],
                "chosen": {"from": "gpt", "value": "a"},
                "rejected": {"from": "gpt", "value": "bc"},
            },
            "^system: Be brief.\n" + ASKED[1:],
        ),
    ],
)
def test_only_the_answers_are_trained_in_any_form(record, context):
    assert one_pair(record) == ((context, "a$"), (context, "bc$"))


def test_keys_name_the_columns_and_send_text_through_the_template():
    record, expected = {"q": "Hi", "good": "a", "bad": 42}, ((ASKED, "a$"), (ASKED, "42$"))
    assert one_pair(record, train_data_columns="q,good,bad", use_chat_template=True) == expected
    assert one_pair({"good": "Hi a", "bad": "Hi a"}, train_data_columns="good,bad") == (("^Hi a", "$"),) * 2


def test_a_table_gives_what_json_lines_give():
    import pyarrow.parquet

    record = {"prompt": [user("Hi")], "chosen": [assistant("a")], "rejected": [assistant("bc")]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record | {"score": 1}]), "a.parquet")
    with open("a.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([["Prompt", "Chosen", "Rejected"], map(json.dumps, record.values())])
    for name in ("a.parquet", "a.csv"):
        assert pairs_of(read(dataset(name, use_dpo=True, max_target_length=64))) == [one_pair(record)]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=20)
@given(st.lists(st.tuples(*[st.text("ab ", min_size=1, max_size=7)] * 3), min_size=1, max_size=20), st.booleans())
def test_each_pair_stays_whole_and_comes_once_in_a_pass(triples, is_training):
    records = [dict(zip(("prompt", "chosen", "rejected"), triple, strict=True)) for triple in triples]
    source = dataset(write("a.jsonl", lines(records)), 2, is_training, use_dpo=True, max_target_length=48)
    expected = [((f"^{prompt}", f"{good}$"), (f"^{prompt}", f"{bad}$")) for prompt, good, bad in triples]
    assert Counter(pairs_of(read(source))) == Counter(expected)


def test_pairs_are_packed():
    records = [{"prompt": "Q", "chosen": "a" * (i % 9), "rejected": "b" * (i % 4)} for i in range(400)]
    batches = read(dataset(write("a.jsonl", lines(records)), use_dpo=True, max_target_length=64))
    assert np.mean([batch.segment_ids != 0 for batch in batches[:-1]]) > 0.9


def test_a_pair_longer_than_a_row_is_refused_or_left_out(caplog):
    short, long = ({"prompt": "Q", "chosen": text, "rejected": "b"} for text in ("a", "a" * 10))
    name = write("a.jsonl", lines([short, long]))
    with pytest.raises(InputError, match=r"1 of its 2 pairs are longer than a row of 8 .* max_target_length=16 would"):
        dataset(name, use_dpo=True)
    assert len(pairs_of(read(dataset(name, use_dpo=True, max_target_length=16)))) == 2
    assert pairs_of(read(dataset(name, use_dpo=True, skip_bad_records=True))) == [(("^Q", "a$"), ("^Q", "b$"))]
    assert "left out 1 bad record" in caplog.text


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Q", "chosen": "a"}, "no column rejected"),
        ({"query": "Q", "chosen": "a", "rejected": "b"}, "there is no prompt.* Name its column in train_data_columns"),
        ({"chosen": [user("A"), assistant("a")], "rejected": [user("B"), assistant("b")]}, "there is no prompt"),
        ({"chosen": [user("A"), assistant("a")], "rejected": [user("A"), user("b")]}, "no message of the assistant"),
        ({"prompt": "Q", "chosen": True, "rejected": "b"}, "neither text nor messages"),
        ({"prompt": "Q", "chosen": "\ud800", "rejected": "b"}, "surrogate"),
    ],
)
def test_a_bad_pair_is_named_by_its_line(record, message):
    with pytest.raises(InputError, match=f"a.jsonl, line 1: .*{message}"):
        one_pair(record)


def prompts_of(files, **keys):
    return PromptDataset(maxmoe.load_config(**GRPO | {"grain_train_files": files} | keys), 4, is_training=True)


JSON = st.recursive(st.none() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3), max_leaves=5)


@given(st.lists(st.integers(0, 2**26), min_size=1), st.text(), st.dictionaries(st.text(), JSON, max_size=3))
def test_an_index_holds_any_columns_of_a_prompt(ids, text, columns):
    found = Prompt.from_document(Prompt(np.uint32(ids), text, columns).as_document())
    assert (found.ids.tolist(), found.text, found.columns) == (ids, text, columns)


def test_a_prompt_is_text_or_messages_and_keeps_its_columns():
    name = write("a.jsonl", lines([{"prompt": "Hi", "answer": [1]}, {"prompt": [user("Hi")]}, {"prompt": None}]))
    ((prompts, _),) = prompts_of(name, enable_data_shuffling=False).prompts(None, 5)
    assert [(spelt(x.ids), x.columns) for x in prompts] == [
        ("^Hi", {"answer": [1]}),
        (ASKED, {}),
    ]


def test_a_mixture_of_prompts_has_its_shares_by_record_and_resumes():
    write("a.jsonl", lines({"prompt": f"a{i}", "notes": "x" * 500} for i in range(30)))
    write("b.jsonl", lines({"prompt": f"b{i}"} for i in range(30)))
    source = prompts_of("a.jsonl,3;b.jsonl,1", num_generations=2, num_iterations=3)
    batches = list(source.prompts(None, 4))
    texts = [[prompt.text for prompt in prompts] for prompts, _ in batches]
    assert all(sorted(text[0] for text in batch) == list("aaab") for batch in texts[:-1])
    assert len(set(itertools.chain(*texts))) == 40 and source.order(None).rows_left() == 40 * 2 * 3
    position = json.loads(json.dumps(source.position(batches[3][1])))
    assert [[prompt.text for prompt in prompts] for prompts, _ in source.prompts(position, 4)] == texts[4:]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "x" * 255}, "256 tokens, which leaves no room"),
        ({"prompt": [user("Hi"), assistant("a")]}, "ends with a message of the assistant"),
        ({"prompt": "Hi", "tests": "x" * 800_000}, "past their limit"),
        ({"text": "Hi"}, "no column prompt"),
    ],
)
def test_a_bad_prompt_is_named_by_its_line(record, message):
    with pytest.raises(InputError, match=f"a.jsonl, line 1: .*{message}"):
        prompts_of(write("a.jsonl", lines([record])))


def test_show_data_prints_pairs_and_prompts(capsys):
    assert cli.run(["train", "dpo.yml", "show_data=1", "enable_data_shuffling=false"]) == 0
    assert "<s>abc\u27e6cccc</s>\u27e7\n<s>abc\u27e6aaaa</s>\u27e7\n" in capsys.readouterr().out
    assert cli.run(["train", "grpo.yml", "show_data=1", "enable_data_shuffling=false"]) == 0
    assert '"letter": "c"}\n<s>abc\n' in capsys.readouterr().out


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"use_dpo": True, "use_sft": True, "dataset_type": "grain"}, "a run has one objective"),
        ({"use_dpo": True, "dataset_type": "synthetic"}, "random ids have no prompts"),
        ({"use_dpo": True, "train_data_columns": "text"}, "name the fields of the prompt"),
        ({"train_data_columns": "a,b"}, "name the one field"),
        ({"use_dpo": True, "tokenize_train_data": False}, "and not ids"),
        ({"use_grpo": True}, "name a Python file"),
        (GRPO | {"decode_sampling_temperature": 0}, "would all be the same"),
        (GRPO | {"num_iterations": 2, "skip_data_steps": "3"}, "can neither grow nor be passed over"),
    ],
)
def test_impossible_settings_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        maxmoe.load_config(**keys)


def test_a_saved_config_serves_another_objective_and_evaluate():
    write("sft.yml", maxmoe.load_config(use_sft=True, dataset_type="grain", eval_data_columns="chat").to_yaml())
    tuned = maxmoe.load_config("sft.yml", use_sft=False, use_grpo=True, reward_functions_path="a", reward_functions="f")
    assert (tuned.train_data_columns, tuned.eval_data_columns) == (("prompt",), ("chat",))
    write("dpo.yml", maxmoe.load_config("dpo.yml").to_yaml())
    for words, column in (([], "text"), (["use_sft=true"], "messages"), (["eval_data_columns=body"], "body")):
        config = config_from_arguments("dpo.yml", [*words, "dataset_type=grain", "grain_eval_files=a"], evaluates=True)
        assert (config.use_dpo, config.eval_data_columns) == (False, (column,))


def test_a_text_prompt_has_the_ids_that_decode_gives_it():
    """The published tokenizer has a BOS that it puts before no prompt, and the prompt has been through a template."""
    folder = Path(shutil.copytree(FIXTURES / "families/mixtral", "model"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"Hi": 0, "a": 1, "b": 2, "?": 3}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.add_special_tokens(["<s>", "</s>", "<|user|>"])
    words.save(str(folder / "tokenizer.json"))
    write(folder / "tokenizer_config.json", json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    name = write("a.jsonl", lines([{"prompt": "<|user|>Hi", "chosen": " a", "rejected": " b"}]))
    asked = maxmoe.load_tokenizer(maxmoe.load_config(hf_model_path="model")).encode("<|user|>Hi")
    assert asked == [6, 0]
    (((prompt,), _),) = prompts_of(name, hf_model_path="model").prompts(None, 1)
    assert prompt.ids.tolist() == asked
    (batch,) = read(dataset(name, use_dpo=True, hf_model_path="model"))
    assert batch.inputs[batch.segment_ids == 2].tolist() == [*asked, 2]


def test_system_prompt_opens_the_conversations_of_every_objective_that_have_none():
    own = {"role": "system", "content": "Own"}
    assert one_pair({"prompt": "Hi", "chosen": "a", "rejected": "b"}, system_prompt="Be")[0][0].startswith(
        "^system: Be"
    )
    name = write("a.jsonl", lines({"messages": [*first, user("Hi"), assistant("a")]} for first in ([], [own])))
    for system, expected in (("", "user: Hi"), ("Be", "system: Be\nuser: Hi")):
        (batch,) = read(dataset(name, use_sft=True, system_prompt=system, max_target_length=64, packing=False))
        text = spelt(batch.targets[batch.segment_ids != 0])
        assert sorted(text.split("\nassistant: a$")) == sorted(["", expected, "system: Own\nuser: Hi"])

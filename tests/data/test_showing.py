import numpy as np

import maxmoe
from maxmoe.data.preview import show_data
from tests.data.helpers import lines, write


def shown(capsys, files, rows, **keys):
    keys = {"max_target_length": 64, "enable_data_shuffling": False} | keys
    show_data(maxmoe.load_config(dataset_type="grain", grain_train_files=files, show_data=rows, **keys))
    return capsys.readouterr().out.splitlines()[2:]


def test_rows_are_shown_as_text_with_the_trained_tokens_marked(capsys):
    name = write("a.jsonl", lines([{"prompt": "Hi\x1b", "completion": "Hé"}] * 9))
    conversation = ["<s>user: Hi\\x1b", "assistant: ⟦Hé</s>⟧"]
    assert shown(capsys, name, 2, use_sft=True) == [
        *("---- Row 1: 50 of 64 tokens, 8 trained, from a.jsonl", *conversation * 2, ""),
        *("---- Row 2: 50 of 64 tokens, 8 trained, from a.jsonl", *conversation * 2),
    ]


def test_stored_ids_without_a_tokenizer_are_shown_as_numbers(capsys):
    np.save("a.npy", np.arange(3))
    assert shown(capsys, "a.npy", 5) == ["---- Row 1: 2 of 64 tokens, 2 trained, from a.npy", " 0 ⟦ 1 2 ⟧"]

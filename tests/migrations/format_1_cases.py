"""Data and settings of runs in format 1, with what such runs have read in fixtures/format_1_reads.json.

That file was made by running this module in an empty folder, with the package of commit eca202e on PYTHONPATH. So was
format_1_batches.json, which has each run's position after five batches. Neither is ever made again.
"""

import gzip
import itertools
import json
import struct
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np

import maxmoe

ROWS = 3
REWRITING = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content if loop.last else (m.content or '').split('</think>')[-1] }}"
    "{{ m.tool_calls | join }}{{ tools | length if tools }}</s>\n{% endfor %}"
    "{{ '[assistant]' if add_generation_prompt }}"
)
CHAT = {"use_sft": True, "max_target_length": 96, "num_epoch": 2}
IDS = dict.fromkeys(["tokenize_train_data", "tokenize_eval_data"], False)
IDS |= dict.fromkeys(["train_data_columns", "eval_data_columns"], "input_ids")
CASES = {
    "records": {"grain_train_files": "a.jsonl", "num_epoch": 2},
    "a text": {"grain_train_files": "b.txt", "data_shuffle_seed": 3},
    "a mixture": {"grain_train_files": "a.jsonl,0.5;b.txt,0.2;ids.npy,0.3", "num_epoch": 3},
    "unpacked, in order": {"grain_train_files": "a.jsonl", "packing": False, "enable_data_shuffling": False},
    "a folder with a licence and a copy": {"grain_train_files": "folder", "add_bos": False, "max_target_length": 64},
    "a tokenizer": {"grain_train_files": "a.jsonl,1;b.txt,1", "tokenizer_path": "tokenizer.json", "vocab_size": 300},
    "labels": {"grain_train_files": "ids.jsonl", **IDS},
    "megatron": {"grain_train_files": "ids.bin"},
    "large files": {"grain_train_files": "large.*", "max_target_length": 2048},
    "conversations": {"grain_train_files": "chat.jsonl", **CHAT},
    "mixed conversations": {"grain_train_files": "chat.jsonl,1;more.jsonl,2", "chat_template": REWRITING, **CHAT},
    "every turn": {"grain_train_files": "chat.jsonl", "sft_train_on_completion_only": False, **CHAT},
    "synthetic": {"dataset_type": "synthetic"},
}


def config_of(case, **keys):
    return maxmoe.load_config(**{"dataset_type": "grain", "max_target_length": 16} | CASES[case] | keys)


def write_files():
    def lines(values):
        return "".join(json.dumps(value) + "\n" for value in values).encode()

    def words(number, count):
        return " ".join(f"the{number}é{word}</s>"[: 4 + word % 9] for word in range(count))

    def conversation(number):
        turns = [("user", words(number, 1)), ("assistant", f"<think>{number}</think>a"), ("user", "Eh?")]
        messages = [{"role": role, "content": content} for role, content in turns]
        messages.append({"role": "assistant", "content": words(number, number % 9), "name": None})
        if number % 4 == 0:
            messages[-1] |= {"content": None, "tool_calls": ["look"]}
        return {"messages": messages, "tools": '[{"name": "look"}]' if number % 8 == 0 else None}

    texts = lines({"text": words(number, 150 if number == 7 else number % 6)} for number in range(40))
    ids = [[1 + (7 * number + place) % 250 for place in range(number % 30)] for number in range(50)]
    sizes = np.int32([len(own) for own in ids])
    table = sizes.tobytes() + np.int64(2 * (np.cumsum(sizes) - sizes)).tobytes() + np.arange(51, dtype="<i8").tobytes()
    plain = [chr(number) for number in range(33, 127)] + ["Ġ", "Ċ", "Ã", "©", "th", "the", "Ġthe", "</s>"]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    model = {"vocab": {x: number for number, x in enumerate(plain)}, "merges": [["t", "h"], ["th", "e"], ["Ġ", "the"]]}
    tokenizer = {"version": "1.0", "pre_tokenizer": level, "decoder": level, "model": {"type": "BPE", **model}}
    tokenizer["added_tokens"] = [{"id": len(plain) - 1, "content": "</s>", **flags}]
    contents = {
        "a.jsonl": texts,
        "b.txt": "\r\n".join(words(number, 12) for number in range(25)).encode(),
        "folder/a.jsonl": texts,
        "folder/a.jsonl.gz": gzip.compress(texts),
        "folder/LICENSE.txt": b"Use it.",
        "folder/empty.txt": b"",
        "ids.jsonl": lines({"input_ids": own, "labels": [-100] * len(own[:4]) + own[4:]} for own in ids),
        "ids.bin": np.concatenate(ids).astype("<u2").tobytes(),
        "ids.idx": b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 50, 51) + table,
        "large.jsonl": lines({"text": words(number, 900)} for number in range(20)),
        "chat.jsonl": lines(map(conversation, range(24))),
        "more.jsonl": lines(map(conversation, range(100, 130))),
        "tokenizer.json": json.dumps(tokenizer).encode(),
    }
    Path("folder").mkdir()
    for name, content in contents.items():
        Path(name).write_bytes(content)
    np.save("ids.npy", np.arange(900).reshape(30, 30) % 251)
    np.save("large.npy", np.arange(140_000) % 251)


def record(training, count):
    """Gives the position after some batches, and their targets: as text for conversations, and otherwise counted."""
    with closing(training.batches()) as batches:
        given = list(itertools.islice(batches, count))
        position = training.position(batches.get_state())
    # A target that is only context was held as ~id.
    rows = np.concatenate([np.where(x.segment_ids, np.maximum(x.targets, ~x.targets), -1) for x in given], axis=1)
    targets = rows[rows >= 0].tolist()
    if position["settings"]["use_sft"]:
        return {"position": position, "text": bytes(x for x in targets if x < 256).decode(errors="ignore")}
    return {"position": position, "targets": dict(sorted(Counter(targets).items()))}


if __name__ == "__main__":
    from maxmoe.data.dataset import Dataset

    write_files()
    counts = {case: (5, 12 if "use_sft" in keys else 23) for case, keys in CASES.items() if case != "synthetic"}
    counts["a mixture"] += (110,)
    reads = {case: [record(Dataset(config_of(case), ROWS, True), x) for x in counts[case]] for case in counts}
    print("{\n" + ",\n".join(f"{json.dumps(case)}: {json.dumps(reads[case])}" for case in reads) + "\n}")

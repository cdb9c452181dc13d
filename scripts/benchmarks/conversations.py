"""How many conversations one host indexes in a second, and how the time grows with a conversation's turns."""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import maxmoe
from maxmoe.data.dataset import Dataset
from maxmoe.data.tokenization.tokenizers import find_tokenizer


def write_conversations(path: Path, text: str, count: int, exchanges: int) -> None:
    """Writes conversations in which a question has about 100 characters, and an answer about 300."""
    generator = random.Random(0)

    def say(role: str, length: int) -> dict[str, str]:
        start = generator.randrange(len(text) - 2 * length)
        return {
            "role": role,
            "content": text[start : start + generator.randrange(length // 2, 3 * length // 2)].strip(),
        }

    with path.open("w") as file:
        for _ in range(count):
            messages = [x for _ in range(exchanges) for x in (say("user", 100), say("assistant", 300))]
            print(json.dumps({"messages": messages}), file=file)


def index(path: Path, keys: dict[str, object]) -> tuple[float, float]:
    """Returns the seconds by the clock, and the CPU time of this process and its workers."""
    with tempfile.TemporaryDirectory() as folder:
        config = maxmoe.load_config(grain_train_files=path, data_index_directory=folder, **keys)
        start = time.perf_counter()
        cpu_start = sum(os.times()[:4])
        Dataset(config, 1, is_training=True)
        return time.perf_counter() - start, sum(os.times()[:4]) - cpu_start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="any text to make messages from")
    parser.add_argument("--tokenizer", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--template", type=Path, help="a Jinja file to use in place of the tokenizer's template")
    parser.add_argument("--exchanges", nargs="*", type=int, default=[1, 3, 6, 500, 1000])
    parser.add_argument("--total", type=int, default=90_000, help="how many exchanges each file has")
    parser.add_argument("--workers", type=int, default=-1, help="grain_worker_count")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    keys: dict[str, object] = {"use_sft": True, "dataset_type": "grain", "vocab_size": 2**18}
    # With the tokenizer's file in place of a hub id, no pass waits for the hub.
    tokenizer_file = find_tokenizer(maxmoe.load_config(tokenizer_path=options.tokenizer, **keys))[0]
    keys |= {"tokenizer_path": str(tokenizer_file), "max_target_length": 2**18, "grain_worker_count": options.workers}
    keys |= {"chat_template": options.template.read_text()} if options.template else {}
    with tempfile.TemporaryDirectory() as folder:
        for exchanges in options.exchanges:
            count = options.total // exchanges
            write_conversations(path := Path(folder, "chats.jsonl"), options.text.read_text(), count, exchanges)
            runs = [index(path, keys) for _ in range(options.repeats)]
            by_clock, by_cpu = (count / statistics.median(seconds) for seconds in zip(*runs, strict=True))
            print(f"{2 * exchanges} messages: {by_clock:,.1f} conversations/s ({by_cpu:,.1f} by CPU time)", flush=True)


if __name__ == "__main__":
    main()

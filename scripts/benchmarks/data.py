"""How start-up and memory grow with the corpus, and how fast one host delivers tokens."""

import argparse
import functools
import itertools
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import workloads

import maxmoe
from maxmoe.data.dataset import Dataset
from maxmoe.data.tokenization.tokenizers import find_tokenizer, load_tokenizer

SMALL = {"base_num_decoder_layers": 1, "num_experts": 1, "per_device_batch_size": 4, "enable_report": False}


def write_corpus(path: Path, text: str, size: int) -> list[str]:
    """Writes records of 0.5 to 5 kB, and returns the different ones among them."""
    generator = random.Random(0)
    documents = [
        text[(start := generator.randrange(len(text))) : start + generator.randrange(500, 5000)] for _ in range(4000)
    ]
    block = "".join(json.dumps({"text": document}) + "\n" for document in documents)
    with path.open("w") as file:
        file.writelines(itertools.repeat(block, round(size / len(block))))
    return documents


def growth(folder: Path, path: Path) -> None:
    keys = SMALL | {"dataset_type": "grain", "grain_train_files": path, "base_output_directory": folder}
    start = time.perf_counter()
    Dataset(maxmoe.load_config(**keys), 4, is_training=True)
    figures = [f"index {time.perf_counter() - start:.1f} s"]
    keys |= {"run_name": path.stem, "learning_rate_schedule_steps": 1000}
    for label, steps in (("", 500), ("step 0", 1), ("resume", 501)):
        command = workloads.train_command(
            keys | {"steps": steps} | ({"run_name": f"{path.stem}-new"} if steps == 1 else {})
        )
        finished = workloads.run(command)
        figures.append(
            f"{label} {finished.first_step_seconds:.1f} s" if label else f"peak {finished.peak_bytes / 1e6:.0f} MB"
        )
    print(f"{path.stat().st_size / 1e6:.0f} MB: {', '.join(figures)}", flush=True)


class Rate(NamedTuple):
    """A rate by the clock, and by the CPU time of all threads, which other work on the machine hardly changes."""

    tokens: int
    seconds: float
    cpu_seconds: float


def timed(work: Callable[[], int]) -> Rate:
    start, cpu_start = time.perf_counter(), time.process_time()
    return Rate(work(), time.perf_counter() - start, time.process_time() - cpu_start)


def one_pass(path: Path, index_folder: Path, **keys: object) -> int:
    """Opens the data, which indexes it unless that has been done, and takes all its batches."""
    keys |= {"grain_train_files": path, "data_index_directory": index_folder, "max_target_length": 4096}
    dataset = Dataset(maxmoe.load_config(dataset_type="grain", vocab_size=2**18, **keys), 32, True)
    with closing(dataset.batches()) as batches:
        return sum(np.count_nonzero(batch.segment_ids) for batch in batches)


def bare(library: Any, documents: list[str], repeats: int) -> int:
    """This is the library's own batch call, on text that is in memory, with no ids taken out."""
    return sum(len(x) for _ in range(repeats) for x in library.encode_batch(documents, add_special_tokens=False))


def report(label: str, pairs: list[tuple[Rate, Rate]]) -> None:
    rate = statistics.median(ours.tokens / ours.seconds for ours, _ in pairs)
    by_clock = statistics.median((x.tokens / x.seconds) / (y.tokens / y.seconds) for x, y in pairs)
    by_cpu = statistics.median((x.tokens / x.cpu_seconds) / (y.tokens / y.cpu_seconds) for x, y in pairs)
    print(f"{label}: {rate / 1e6:.1f}M tokens/s, {by_clock:.2f} of the bare tokenizer ({by_cpu:.2f} by CPU time)")


def speed(folder: Path, text: str, tokenizer_path: str) -> None:
    documents = write_corpus(path := folder / "text.jsonl", text, 2 * 10**8)
    config = maxmoe.load_config(tokenizer_path=tokenizer_path, vocab_size=2**18)
    library = load_tokenizer(config)._parsed
    tokenizer_path = str(find_tokenizer(config)[0])  # With its file in place of a hub id, no pass waits for the hub.
    bare(library, documents, 1)
    first, later = [], []
    for number in range(5):  # The three take turns, so that they meet the same noise.
        ours = functools.partial(one_pass, path, folder / f"index{number}", tokenizer_path=tokenizer_path)
        with_indexing, reference, indexed = timed(ours), timed(lambda: bare(library, documents, 18)), timed(ours)
        first.append((with_indexing, reference))
        later.append((indexed, reference))
    report("text, with its indexing counted", first)
    report("text, once it is indexed", later)
    np.save(folder / "ids.npy", np.random.default_rng(0).integers(50_000, size=50_000_000, dtype=np.uint16))
    rate = timed(lambda: one_pass(folder / "ids.npy", folder))
    print(f"a token array, with its indexing counted: {rate.tokens / rate.seconds / 1e6:.1f}M tokens/s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="any text to make records from")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--megabytes", nargs="*", type=int, default=[100, 1000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, text = Path(name), options.text.read_text()
        speed(folder, text, options.tokenizer)
        for megabytes in options.megabytes:
            write_corpus(folder / f"{megabytes}.jsonl", text, megabytes * 10**6)
            growth(folder, folder / f"{megabytes}.jsonl")


if __name__ == "__main__":
    main()

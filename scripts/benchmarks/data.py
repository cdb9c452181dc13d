"""How start-up and memory grow with the corpus, and how fast one host delivers tokens."""

import argparse
import itertools
import json
import random
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import workloads

import maxmoe
from maxmoe.data.dataset import Dataset
from maxmoe.data.tokenizers import load_tokenizer

SMALL = {"base_num_decoder_layers": 1, "num_experts": 1, "per_device_batch_size": 4, "enable_report": False}


def write_corpus(path: Path, text: str, size: int) -> list[str]:
    """Records of 0.5 to 5 kB. Returns a sample of them."""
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


def delivered(**keys: object) -> float:
    dataset = Dataset(
        maxmoe.load_config(dataset_type="grain", max_target_length=4096, vocab_size=2**18, **keys), 32, True
    )
    with closing(dataset.batches()) as batches:
        start = time.perf_counter()
        tokens = sum(np.count_nonzero(batch.segment_ids) for batch in itertools.islice(batches, 64))
    return tokens / (time.perf_counter() - start)


def bare(tokenizer_path: str, documents: list[str]) -> float:
    """The library's own batch call, on text that is in memory, with no ids taken out."""
    library = load_tokenizer(maxmoe.load_config(tokenizer_path=tokenizer_path, vocab_size=2**18))._parsed
    start = time.perf_counter()
    tokens = sum(len(x) for _ in range(3) for x in library.encode_batch(documents, add_special_tokens=False))
    return tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="any text to make records from")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--megabytes", nargs="*", type=int, default=[100, 1000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, text = Path(name), options.text.read_text()
        documents = write_corpus(folder / "text.jsonl", text, 10**8)
        np.save(folder / "ids.npy", np.random.default_rng(0).integers(50_000, size=50_000_000, dtype=np.uint16))
        print(
            "token arrays, in tokens/s:",
            round(delivered(grain_train_files=folder / "ids.npy", base_output_directory=folder), -5),
        )
        for workers in (1, 2):
            keys = {
                "grain_train_files": folder / "text.jsonl",
                "base_output_directory": folder,
                "grain_worker_count": workers,
            }
            pairs = [
                (delivered(**keys, tokenizer_path=options.tokenizer), bare(options.tokenizer, documents))
                for _ in range(3)
            ]
            rate, ratio = statistics.median(x for x, _ in pairs), statistics.median(x / y for x, y in pairs)
            print(
                f"text, {workers} workers: {rate / 1e6:.1f}M tokens/s, {ratio:.2f} of the bare tokenizer",
                flush=True,
            )
        for megabytes in options.megabytes:
            write_corpus(folder / f"{megabytes}.jsonl", text, megabytes * 10**6)
            growth(folder, folder / f"{megabytes}.jsonl")


if __name__ == "__main__":
    main()

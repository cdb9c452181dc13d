"""Generation on a real model, in turn with llama.cpp's own benchmarks: a prompt, one text and 16 texts."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import workloads
from decoding import sampler_of

import maxmoe

# Each of llama.cpp's types meets this format of ours.
FORMATS = {"bf16": "bf16", "q4_0": "w4a16+dense"}
CASES = ("a prompt of 512", "one text", "16 texts")


def ours(sampler: maxmoe.Sampler) -> list[float]:
    """Gives the tokens a second of each case. Prompts are fresh, so that none comes from the cache."""

    def seconds(texts: int, prompt: int, new: int) -> float:
        prompts = np.random.default_rng().integers(4096, size=(texts, prompt))
        start = time.perf_counter()
        sampler.generate(prompts, new, temperature=1)
        return time.perf_counter() - start

    def decoding(texts: int, prompt: int, new: int) -> float:
        return texts * new / (seconds(texts, prompt, 1 + new) - seconds(texts, prompt, 1))

    return [512 / seconds(1, 512, 1), decoding(1, 1, 64), decoding(16, 16, 32)]


def theirs(build: Path, file: Path) -> list[float]:
    def output(program: str, options: str) -> str:
        command = [build / "bin" / program, "-m", file, "-t", str(os.cpu_count()), *options.split()]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    alone = json.loads(output("llama-bench", "-p 512 -n 64 -r 1 -o json"))
    batched = output("llama-batched-bench", "-c 4096 -npp 16 -ntg 32 -npl 16 --output-format jsonl")
    return [*(test["avg_ts"] for test in alone), json.loads(batched[batched.index("{") :])["speed_tg"]]


def race(options: argparse.Namespace, kind: str, file: Path) -> None:
    keys = {"hf_model_path": options.model, "export_format": "gguf", "gguf_type": kind, "export_path": file}
    workloads.run([sys.executable, "-m", "maxmoe.export", "base.yml", *workloads.arguments(keys)])
    sampler = sampler_of(options.model, FORMATS[kind])
    ours(sampler)  # This compiles.
    our_rounds, their_rounds = zip(
        *((ours(sampler), theirs(options.build, file)) for _ in range(options.rounds)), strict=True
    )
    for case, own, other in zip(CASES, np.transpose(our_rounds), np.transpose(their_rounds), strict=True):
        rates = f"{statistics.median(own):.1f} tokens/s, and llama.cpp {statistics.median(other):.1f}"
        print(f"{kind}, {case}: {rates}, a ratio of {workloads.median_ratio(own, other):.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder of scripts/build_llama_cpp.sh")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--types", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for kind in options.types:
            race(options, kind, Path(folder, "model.gguf"))


if __name__ == "__main__":
    main()

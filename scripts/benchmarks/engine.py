"""What continuous batching and the reuse of prefixes are worth, and the server beside transformers' own batching.

The model is the random Qwen3-MoE of decoding.py, unless --model names another.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from decoding import sampler_of, write_model

import maxmoe

GENERATOR = np.random.default_rng(0)
CLIENTS = 32


def random_ids(count: int) -> list[int]:
    return GENERATOR.integers(16, 4096, count).tolist()


def seconds(sampler: maxmoe.Sampler, prompts: list[list[int]], lengths: list[int]) -> float:
    """The engine learns each answer's length only when the answer ends."""
    start = time.perf_counter()
    sampler.generate(prompts, max(lengths), temperature=1, until=lambda row, ids: len(ids) == lengths[row])
    return time.perf_counter() - start


def compare(name: str, first: Callable[[], float], second: Callable[[], float], rounds: int) -> None:
    pairs = [(first(), second()) for _ in range(rounds)]
    medians = " and ".join(f"{statistics.median(times):.2f} s" for times in zip(*pairs, strict=True))
    print(f"{name}: {medians}, a ratio of {statistics.median(x / y for x, y in pairs):.2f}", flush=True)


def engine_cases(model: str, options: argparse.Namespace) -> None:
    sampler = sampler_of(model, "")
    sampler.warm_up()

    def timer(prompt_lengths: list[int], answer_lengths: list[int]) -> Callable[[], float]:
        return lambda: seconds(sampler, [random_ids(length) for length in prompt_lengths], answer_lengths)

    def tenth_turn(reuses: bool) -> float:
        """Each turn is a question of 80 tokens and an answer of 20, of which only the last answer is generated."""
        history = random_ids(8 * 100 + 80)
        history += sampler.generate([history], 20, temperature=1)[0]
        if not reuses:
            sampler.engine().free_memory()
        return seconds(sampler, [history + random_ids(80)], [1])

    equal = timer([16] * 96, [22] * 96)
    cases = {
        "unequal": (timer([16] * 96, [120, *[8] * 7] * 12), equal),
        "long-prompt": (timer([900] + [16] * 95, [22] * 96), equal),
        "tenth-turn": (lambda: tenth_turn(reuses=True), lambda: tenth_turn(reuses=False)),
    }
    for name in options.cases:
        if name in cases:
            compare(name, *cases[name], options.rounds)


def clients(model: str, options: argparse.Namespace) -> None:
    """Each client sends one request, with 8 to 64 tokens of prompt and 8 to 64 of answer."""
    command = [sys.executable, "-m", "maxmoe.serve", f"hf_model_path={model}", "serve_port=0", "max_target_length=256"]
    peer_command = [options.torch_python, Path(__file__).with_name("peer_batching.py"), model, options.torch_dtype]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as server, subprocess.Popen(peer_command, **pipes) as peer:
        url = next(found[0] for line in server.stdout if (found := re.search(r"http://\S+", line)))
        ends = maxmoe.load_config(hf_model_path=model).eos_token_ids

        def ask(request: tuple[list[int], int]) -> int:
            body = {"prompt": request[0], "max_tokens": request[1], "temperature": 1}
            body["logit_bias"] = dict.fromkeys(map(str, ends), -100)
            with urllib.request.urlopen(f"{url}/completions", json.dumps(body).encode()) as response:
                return json.load(response)["usage"]["completion_tokens"]

        def theirs(requests: list[tuple[list[int], int]]) -> float:
            print(json.dumps(requests), file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        theirs([(random_ids(8), 2)] * 4)
        for _ in range(options.rounds):
            requests = [
                (random_ids(prompt), answer) for prompt, answer in GENERATOR.integers(8, 65, (CLIENTS, 2)).tolist()
            ]
            start = time.perf_counter()
            with ThreadPoolExecutor(CLIENTS) as pool:
                ours = sum(pool.map(ask, requests)) / (time.perf_counter() - start)
            peers = theirs(requests)
            print(f"clients: {ours:.1f} tokens/s, transformers {peers:.1f}, a ratio of {ours / peers:.2f}", flush=True)
        server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=["unequal", "long-prompt", "tenth-turn", "clients"])
    parser.add_argument("--model", help="a Hugging Face folder or name. For clients it needs a tokenizer")
    parser.add_argument("--torch-python", help="a Python with torch and transformers, for clients")
    parser.add_argument("--torch-dtype", default="bfloat16")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not options.model:
            write_model(Path(folder))
        if set(options.cases) - {"clients"}:
            engine_cases(options.model or folder, options)
        if "clients" in options.cases:
            clients(options.model, options)


if __name__ == "__main__":
    main()

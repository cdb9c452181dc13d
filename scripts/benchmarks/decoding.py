"""Decoding speed on a random Qwen3-MoE of 824M parameters, in turn with transformers' generate.

--model takes a real model instead. A format is a value of moe_quant, and "+dense" after it sets dense_quant too.
With --memory it measures instead what import, export and weight sync need on the host for that model.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import workloads
from safetensors.numpy import save_file

import maxmoe
from maxmoe.hf.families import family_of
from maxmoe.model.sources.adapters import weight_shapes

SETTINGS = {
    "model_type": "qwen3_moe",
    "vocab_size": 4096,
    "hidden_size": 1024,
    "intermediate_size": 1024,
    "moe_intermediate_size": 1024,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
}
PROMPT, NEW = 32, 64


def write_model(folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(SETTINGS))
    config, generator, tensors = maxmoe.load_config(hf_model_path=folder), np.random.default_rng(0), {}
    pool = generator.normal(0, 0.02, 1 << 23).astype(ml_dtypes.bfloat16)
    for place in family_of(SETTINGS["model_type"]).exported_places(config, weight_shapes(config)):
        values = pool[generator.integers(1 << 22) :][: np.prod(place.tensor_shape)].reshape(place.tensor_shape)
        tensors[place.tensor] = np.ones_like(values) if "norm" in place.tensor else values
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def ours(sampler: maxmoe.Sampler, batch: int) -> float:
    """Sampled, since a random model's greedy text repeats itself, and its experts would stay in the cache."""
    prompts, start = np.random.default_rng().integers(4096, size=(batch, PROMPT)), time.perf_counter()
    tokens = sum(map(len, sampler.generate(prompts, NEW, temperature=1)))
    return tokens / (time.perf_counter() - start)


def theirs(peer: subprocess.Popen, batch: int) -> float:
    print(batch, PROMPT, NEW, file=peer.stdin, flush=True)
    return batch * NEW / float(peer.stdout.readline())


def sampler_of(model: str, format: str) -> maxmoe.Sampler:
    name, _, dense = format.partition("+")
    sampler = maxmoe.Sampler(maxmoe.load_config(hf_model_path=model, moe_quant=name, dense_quant=dense and name))
    sampler.stop_ids = []  # Every text has the same length.
    return sampler


def bfloat16_bytes_of_a_token(model: str) -> float:
    """A token reads its share of the experts, and all else but the embedding, unless that is also the head."""
    config = maxmoe.load_config(hf_model_path=model)
    shares = {"/experts/": config.moe.num_experts_per_tok / config.moe.num_experts}
    shares["embedding"] = config.model.logits_via_embedding
    return sum(
        2 * math.prod(shape) * next((share for part, share in shares.items() if part in name), 1)
        for name, shape in weight_shapes(config).items()
    )


def memory_bound(model: str, folder: Path) -> Callable[[int], float]:
    """Gives a timer of the tokens a second at which one text would do nothing but read its bfloat16 weights."""
    source, probe, size = Path(__file__).with_name("bandwidth.cc"), folder / "probe", bfloat16_bytes_of_a_token(model)
    subprocess.run(["c++", "-std=c++17", "-O3", "-march=native", "-pthread", source, "-o", probe], check=True)
    print(f"In bf16, a token reads {size / 1e6:.0f} MB.")
    return lambda _: float(subprocess.check_output([probe])) / size


def speed(model: str, folder: Path, options: argparse.Namespace) -> None:
    timers: dict[str, Callable[[int], float]] = {x: partial(ours, sampler_of(model, x)) for x in options.formats}
    if options.torch_python:
        command = [options.torch_python, Path(__file__).with_name("peer_generate.py"), model]
        timers["transformers"] = partial(
            theirs, subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
    bound = {"the bound of memory": memory_bound(model, folder)}
    for batch in options.batches:
        own = timers | bound if batch == 1 else timers
        for format in options.formats:
            timers[format](batch)
        rounds = [{name: timer(batch) for name, timer in own.items()} for _ in range(options.rounds)]
        for name in own:
            rates, first = ([x[key] for x in rounds] for key in (name, options.formats[0]))
            ratio = workloads.median_ratio(rates, first)
            print(
                f"batch {batch}, {name}: {statistics.median(rates):.1f} tokens/s, {ratio:.2f} of {options.formats[0]}",
                flush=True,
            )


def memory(folder: Path) -> None:
    print("The largest tensor is 8 MB, and a shard of the export 200 MB.")
    for task in ("export from safetensors", "import", "export from a checkpoint"):
        print(
            workloads.run([sys.executable, str(Path(__file__).with_name("host_memory.py")), task, str(folder)]).output,
            end="",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch-python", help="a Python with torch and transformers")
    parser.add_argument("--model", help="a Hugging Face folder or name")
    parser.add_argument("--formats", nargs="+", default=["bf16", "w4a16", "w4a16+dense"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", action="store_true", help="on Linux, and always for the random model")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.memory or not options.model:
            write_model(Path(folder))
        memory(Path(folder)) if options.memory else speed(options.model or folder, Path(folder), options)


if __name__ == "__main__":
    main()

"""On one NVIDIA card: the quickstart, the kernels' tests, and our products and training beside their peers.

All four parts take under ten minutes. The peers need torch and transformers, in this Python or in --torch-python.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import workloads
from workloads import GPU_MODELS, GPU_PRODUCTS, GPU_TRAINING

HERE = Path(__file__).parent
ON_THE_CARD = {"JAX_PLATFORMS": "cuda"}
RECIPES = ("", "fp8_full", "fp8_block")


def last_json(command: list[str]) -> Any:
    """Each side runs in a process of its own, and so has the card to itself."""
    lines = workloads.run(command, ON_THE_CARD).output.splitlines()
    return json.loads(next(line for line in reversed(lines) if line.startswith(("[{", '{"'))))


def ours(*words: str) -> Any:
    return last_json([sys.executable, __file__, "--worker", *words])


def peer(options: argparse.Namespace, *words: str) -> Any:
    return last_json([options.torch_python, str(HERE / "peer_gpu.py"), *words])


def quickstart(_: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        keys = workloads.arguments({"base_output_directory": folder, "jax_cache_dir": f"{folder}/cache"})
        command = [sys.executable, "-m", "maxmoe.train", "quickstart.yml", *keys]
        finished = workloads.run(command, ON_THE_CARD | {"XDG_CACHE_HOME": folder})
    loss = re.findall(r"eval metrics .* loss=([\d.]+)", finished.output)[-1]
    print(f"quickstart: first step after {finished.first_step_seconds:.0f} s with cold caches, held-out loss {loss}")


def tests(_: argparse.Namespace) -> None:
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-n",
        str(min(8, os.cpu_count() or 1)),
        "tests/kernels/accelerator",
    ]
    environment = os.environ | ON_THE_CARD | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    done = subprocess.run(command, cwd=HERE.parents[1], env=environment, capture_output=True, text=True)
    print("tests:", done.stdout.splitlines()[-1] if done.returncode == 0 else done.stdout[-6000:] + done.stderr[-2000:])


def products(options: argparse.Namespace) -> None:
    for (m, k, n, groups), own, theirs in zip(GPU_PRODUCTS, ours("products"), peer(options, "products"), strict=True):
        for product, peer_seconds in theirs.items():
            bf16, *narrow = (own[f"{recipe} {product}"] for recipe in RECIPES)
            rate, ratios = 2 * m * k * n / bf16 / 1e12, [f"{bf16 / seconds:.2f}" for seconds in narrow]
            print(
                f"{m} x {k} x {n} in {groups} groups, {product}: {rate:.0f} TFLOP/s, {peer_seconds / bf16:.2f} of "
                f"torch._grouped_mm; {' and '.join(RECIPES[1:])} {' and '.join(ratios)} of that"
            )


def training(options: argparse.Namespace) -> None:
    tokens = GPU_TRAINING["per_device_batch_size"] * GPU_TRAINING["max_target_length"]
    for model in options.models:
        sides = {"maxmoe": ours("train", model), "transformers": peer(options, "train", model)}
        if model == options.models[0]:
            sides["maxmoe, unfused"] = ours("train", model, "fuse_experts=false")
        for name, side in sides.items():
            print(f"{model}, {name}: {tokens / side['seconds']:,.0f} tokens/s in {side['peak_bytes'] / 2**30:.1f} GiB")
        print(f"{model}: {sides['transformers']['seconds'] / sides['maxmoe']['seconds']:.2f} times the peer")


def seconds(function: Callable[..., Any], *operands: Any, calls: int = 20) -> float:
    """The median of three runs of calls that are queued back to back, after one run to warm up."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(calls):
            result = function(*operands)
        result.block_until_ready()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def time_our_products(m: int, k: int, n: int, groups: int) -> dict[str, float]:
    """Each product from operands that are quantized already, in the fastest of the tilings that a run would time."""
    import jax

    import maxmoe
    from maxmoe.kernels.checking.cases import multiplying, operands_of
    from maxmoe.kernels.checking.comparison import compiled_together
    from maxmoe.kernels.gmm.backend import Product
    from maxmoe.kernels.gmm.selection import choose_backends
    from maxmoe.kernels.quant.recipes import choose_recipe
    from maxmoe.parallel.target import Target

    shapes, sizes = [(m, k), (groups, k, n), (m, n)], jax.numpy.array(workloads.skewed_sizes(m, groups))
    arrays = [jax.random.normal(jax.random.key(seed, impl="rbg"), x, "bfloat16") for seed, x in enumerate(shapes)]
    found = {}
    for name in RECIPES:
        config = maxmoe.load_config(quantization=name)
        backend = choose_backends(config.kernels, config.tiles, name, Target.local()).wi
        pairs = jax.jit(operands_of, static_argnums=0)(choose_recipe(config.numerics), *arrays)
        cases = [
            (product, multiplying(backend.with_tilings({product: tiling}), product, "bfloat16"), (*pair, sizes))
            for product, pair in zip(Product, pairs, strict=True)
            for tiling in backend.tilings(product, *pair, sizes)
        ]
        kernels = compiled_together((function, operands) for _, function, operands in cases)
        for (product, _, operands), kernel in zip(cases, kernels, strict=True):
            key = f"{name} {product.name.lower()}"
            found[key] = min(found.get(key, float("inf")), seconds(kernel.result(), *operands))
    return found


def time_our_training(model: str, *overrides: str) -> dict[str, float]:
    """Through the command line's own entry, with its kernel check, data loading and reporting."""
    from maxmoe.commands import cli

    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "metrics.jsonl")
        keys = {"model_name": model, "override_model_config": True, "steps": 16, "enable_checkpointing": False}
        keys |= {"base_output_directory": folder, "metrics_file": metrics}
        if code := cli.run(["train", "base.yml", *workloads.arguments(GPU_TRAINING | keys), *overrides]):
            sys.exit(code)
        steps = [json.loads(line)["perf/step_time_seconds"] for line in metrics.read_text().splitlines()]
    peak_bytes = sys.modules["jax"].devices()[0].memory_stats()["peak_bytes_in_use"]
    return {"seconds": statistics.median(steps[4:]), "peak_bytes": peak_bytes}


def main() -> None:
    parts = {part.__name__: part for part in (quickstart, tests, products, training)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--models", nargs="+", choices=GPU_MODELS, default=GPU_MODELS)
    parser.add_argument("--torch-python", default=sys.executable)
    parser.add_argument("--worker", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker == ["products"]:
        print(json.dumps([time_our_products(*shape) for shape in GPU_PRODUCTS]))
    elif options.worker:
        print(json.dumps(time_our_training(*options.worker[1:])))
    for name in [] if options.worker else options.parts:
        parts[name](options)
        sys.stdout.flush()


if __name__ == "__main__":
    main()

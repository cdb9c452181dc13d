"""Training speed and peak memory on a CPU, in turn with transformers and MaxText.

Each peer lives in an environment of its own, and is left out unless its Python is named.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import workloads

STEPS, WARM_UP = 7, 2
MAXTEXT_STEPS = 4  # Each takes seconds.
TOKENS = workloads.TRAINING["max_target_length"] * workloads.TRAINING["per_device_batch_size"]
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_ARENA_MAX": "1"}

# The variables that hold XLA, maxmoe's kernels and torch's three libraries to the instructions of a lesser CPU.
LIMITS = {
    name: {
        "XLA_FLAGS": f"--xla_cpu_max_isa={name.upper()}",
        "ATEN_CPU_CAPABILITY": name,
        "MKL_ENABLE_INSTRUCTIONS": name.upper(),
        "ONEDNN_MAX_CPU_ISA": for_onednn,
    }
    for name, for_onednn in (("avx512", "AVX512_CORE"), ("avx2", "AVX2"))
}

Result = tuple[list[float], workloads.Finished]  # With each step's seconds.


def maxmoe(overrides: list[str], cache: str) -> Result:
    settings = workloads.TRAINING | {"steps": STEPS, "jax_cache_dir": cache, "enable_report": False}
    lines, finished = workloads.train(settings, overrides, {"XDG_CACHE_HOME": cache})  # With the C++ kernel's cache.
    return [line["perf/step_time_seconds"] for line in lines], finished


def transformers(python: str, dtype: str, environment: dict[str, str], *mode: str) -> Result:
    script = Path(__file__).with_name("peer_transformers.py")
    finished = workloads.run([python, str(script), dtype, str(STEPS), *mode], environment)
    return json.loads(finished.output.splitlines()[-1]), finished


def maxtext(python: str, cache: str) -> Result:
    settings = workloads.TRAINING | {
        "steps": MAXTEXT_STEPS,
        "run_name": "peer",
        "jax_cache_dir": cache,
        "hardware": "cpu",
        "attention": "dot_product",
        "sparse_matmul": False,  # With megablox=false, its fastest dropless mode on a CPU.
        "megablox": False,
        "override_model_config": True,
        "skip_jax_distributed_system": True,
        "enable_checkpointing": False,
        "enable_goodput_recording": False,
        "monitor_goodput": False,
    }
    # MaxText carries cloud clients, so it gets a network with nothing on it.
    offline = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    with tempfile.TemporaryDirectory() as folder:
        keys = workloads.arguments(settings | {"base_output_directory": folder})
        command = [*offline, python, "-m", "maxtext.trainers.pre_train.train", *keys]
        finished = workloads.run(command, {"DECOUPLE_GCLOUD": "TRUE"})
    return [float(x) for x in re.findall(r"completed step: \d+, seconds: ([\d.]+)", finished.output)], finished


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for maxmoe alone")
    parser.add_argument("--torch-python", help="a Python with torch and transformers")
    parser.add_argument("--torch-dtypes", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--maxtext-python", help="a Python with maxtext[tpu]")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--instructions", choices=LIMITS, help="hold every trainer to these, on a CPU that has more")
    parser.add_argument("--cold", action="store_true", help="empty the caches before every round, not only the first")
    options = parser.parse_args()
    os.environ.update(LIMITS.get(options.instructions, {}))

    cache = tempfile.TemporaryDirectory()
    trainers: dict[str, Callable[[], Result]] = {"maxmoe": partial(maxmoe, options.overrides, cache.name)}
    for dtype in options.torch_dtypes if options.torch_python else []:
        peer = partial(transformers, options.torch_python, dtype)
        trainers[f"transformers, {dtype}"] = partial(peer, {})
        trainers[f"transformers, {dtype}, keeping freed memory"] = partial(peer, KEEP_FREED_MEMORY)
        trainers[f"transformers, {dtype}, also compiled"] = partial(peer, KEEP_FREED_MEMORY, "compiled")
    if options.maxtext_python:
        trainers["MaxText"] = partial(maxtext, options.maxtext_python, cache.name)

    rates: dict[str, list[float]] = {name: [] for name in trainers}
    runs: dict[str, list[workloads.Finished]] = {name: [] for name in trainers}
    for _ in range(options.rounds):
        if options.cold:
            shutil.rmtree(cache.name)
            os.mkdir(cache.name)
        for name, trainer in trainers.items():
            seconds, finished = trainer()
            rates[name].append(TOKENS / statistics.median(seconds[WARM_UP:]))
            runs[name].append(finished)
            print(f"{name}: {rates[name][-1]:,.0f} tokens/s", file=sys.stderr, flush=True)
    print(
        "| Trainer | Tokens/s | maxmoe's speed over it | Peak memory | First step, cold and warm |\n" + "|---" * 5 + "|"
    )
    launches = {name: [run.first_step_seconds for run in own] for name, own in runs.items()}
    for name, rate in rates.items():
        ratio, peak = workloads.median_ratio(rates["maxmoe"], rate), max(run.peak_bytes for run in runs[name])
        cold_rounds = options.rounds if options.cold else 1
        cold, warm = launches[name][:cold_rounds], launches[name][cold_rounds:]
        starts = f"{statistics.median(cold):.0f} s" + (f", {statistics.median(warm):.1f} s" if warm else "")
        starts = "" if "nan" in starts else starts
        print(f"| {name} | {statistics.median(rate):,.0f} | {ratio:.2f} | {peak / 1e9:.2f} GB | {starts} |")
    if options.cold and "MaxText" in launches:
        print(
            f"A cold launch takes {workloads.median_ratio(launches['maxmoe'], launches['MaxText']):.2f} of MaxText's."
        )


if __name__ == "__main__":
    main()

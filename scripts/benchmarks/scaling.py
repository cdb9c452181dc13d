"""How the training workload's cost changes with more experts, a longer row, and FP8."""

import argparse
import time

import jax
import numpy as np
import workloads

import maxmoe
from maxmoe.data.batch import Batch
from maxmoe.model.layers.weights import values
from maxmoe.parallel.process import allocator
from maxmoe.training.step import Steps


def gradient_timer(**keys: object) -> object:
    """Forward and backward alone, without the optimizer."""
    config = maxmoe.load_config(**workloads.TRAINING | keys)
    model = maxmoe.load_model(config)
    steps = Steps(config, model.context.layout.mesh)
    shape, generator = steps.batch.inputs.shape, np.random.default_rng(0)
    ids = generator.integers(config.vocab_size, size=(2, *shape), dtype=np.int32)
    batch = Batch(*ids, np.broadcast_to(np.arange(shape[2], dtype=np.int32), shape), *np.ones((2, *shape), np.int32))
    gradients = jax.jit(steps.gradients)

    def seconds() -> float:
        start = time.perf_counter()
        jax.block_until_ready(gradients(values(model), batch))
        return time.perf_counter() - start

    seconds()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, short = range(parser.parse_args().rounds), workloads.TRAINING | {"steps": 4, "enable_report": False}
    allocator.keep_freed_memory()

    shapes = [{"per_device_batch_size": rows, "max_target_length": 2560 // rows} for rows in (10, 1)]
    peaks = [workloads.train(short | shape, [])[1].peak_bytes / 1e9 for shape in shapes]
    print(
        f"10 rows of 256 and 1 of 2,560: {peaks[0]:.2f} and {peaks[1]:.2f} GB, {peaks[1] / peaks[0]:.2f} times",
        flush=True,
    )

    def step_seconds(recipe: str) -> float:
        return min(line["perf/step_time_seconds"] for line in workloads.train(short | {"quantization": recipe}, [])[0])

    plain, quantized = zip(*((step_seconds(""), step_seconds("fp8_full")) for _ in rounds), strict=True)
    print(f"fp8_full: {workloads.median_ratio(quantized, plain):.2f} times bfloat16's step", flush=True)

    timers = [gradient_timer(num_experts=count) for count in (32, 256)]
    few, many = zip(*([timer() for timer in timers] for _ in rounds), strict=True)
    print(f"256 experts: {np.median(many):.2f} s, against 32 {workloads.median_ratio(many, few):.2f} times")


if __name__ == "__main__":
    main()

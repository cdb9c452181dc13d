"""A small Qwen3-Next on a CPU: its training speed in turn with transformers, and its Gated DeltaNet on one long row."""

import argparse
import json
import statistics
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import workloads

import maxmoe
from maxmoe.hf.to_hf import translate
from maxmoe.model.layers import weights
from maxmoe.model.layers.context import Sequences

STEPS, WARM_UP = 6, 2
MODEL = {
    "model_name": "qwen3-next-80b-a3b",
    "base_emb_dim": 512,
    "base_num_decoder_layers": 4,
    "vocab_size": 4096,
    "gdn_num_key_heads": 4,
    "gdn_num_value_heads": 8,
    "gdn_key_head_dim": 64,
    "gdn_value_head_dim": 64,
    "base_num_query_heads": 8,
    "head_dim": 64,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "base_moe_mlp_dim": 256,
    "max_target_length": 512,
    "per_device_batch_size": 8,
    "dataset_type": "synthetic",
    "remat_policy": "none",
}


def training(peer: str, dtype: str, rounds: int) -> None:
    shape = [MODEL["per_device_batch_size"], MODEL["max_target_length"]]
    settings = json.dumps(translate(maxmoe.load_config(**MODEL)).settings)
    command = [peer, str(Path(__file__).with_name("peer_hybrid.py")), settings, dtype, *map(str, [STEPS, *shape])]
    ours, theirs = [], []
    for _ in range(rounds):
        lines, _ = workloads.train(MODEL | {"steps": STEPS, "dtype": dtype, "enable_report": False}, [])
        ours.append(shape[0] * shape[1] / statistics.median(x["perf/step_time_seconds"] for x in lines[WARM_UP:]))
        seconds = json.loads(workloads.run(command).output.splitlines()[-1])
        theirs.append(shape[0] * shape[1] / statistics.median(seconds[WARM_UP:]))
        print(f"Tokens/s in {dtype}: maxmoe {ours[-1]:,.0f}, transformers {theirs[-1]:,.0f}", flush=True)
    print(f"Median ratio: {workloads.median_ratio(ours, theirs):.2f}")


def one_layer(dtype: str) -> None:
    """Times the forward and backward pass of one mixer, on the same tokens in two shapes."""
    config = maxmoe.load_config(**MODEL, dtype=dtype)
    layer = config.spec.layers[0]
    stored = jax.tree.map(lambda weight: weight[0], maxmoe.load_model(config).stacks[layer.stack].attention)

    def total(arrays: dict[str, jax.Array], x: jax.Array, segment_ids: jax.Array) -> jax.Array:
        mixer = weights.gathered(weights.with_values(stored, arrays), dtype)
        mixed, _ = mixer(x, Sequences(segment_ids != 0, segment_ids, segment_ids), layer.spec)
        return jnp.sum(mixed.astype(jnp.float32) ** 2)

    runs = {}
    for shape in ((8, 512), (1, 4096)):
        x = jax.random.normal(jax.random.key(0), (*shape, config.base_emb_dim), dtype)
        inputs = (weights.values(stored), x, jnp.ones(shape, jnp.int32))
        runs[shape] = (jax.jit(jax.grad(total, (0, 1))).lower(*inputs).compile(), inputs, [])
    for _ in range(12):
        for compiled, inputs, seconds in runs.values():
            start = time.perf_counter()
            jax.block_until_ready(compiled(*inputs))
            seconds.append(time.perf_counter() - start)
    for shape, (compiled, _, seconds) in runs.items():
        mebibytes = compiled.memory_analysis().temp_size_in_bytes / 2**20
        print(f"One mixer on {shape[0]} x {shape[1]}: {1000 * min(seconds):.0f} ms, {mebibytes:.0f} MiB of temporaries")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transformers", metavar="PYTHON", help="A Python that has torch and transformers.")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.transformers:
        training(options.transformers, options.dtype, options.rounds)
    one_layer(options.dtype)

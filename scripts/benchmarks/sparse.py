"""Sparse attention on a CPU: one layer beside the dense one, or a small model's two stages beside going on densely."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import maxmoe
from maxmoe.commands import cli
from maxmoe.model.layers import weights
from maxmoe.model.layers.context import Sequences

LAYER = {"base_emb_dim": 512, "base_num_decoder_layers": 1, "num_experts": 1, "remat_policy": "none"}
LAYER |= {"base_num_query_heads": 8, "base_num_kv_heads": 8, "q_lora_rank": 192, "kv_lora_rank": 128}
LAYER |= {"qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 64}
INDEXER = {"use_indexer": True, "indexer_n_heads": 4, "indexer_head_dim": 64, "indexer_topk": 512}


def both_passes(length: int, **keys: Any) -> tuple[Any, tuple[Any, ...]]:
    """Compiles the gradient of one mixer with its projections, and of any indexer's loss."""
    config = maxmoe.load_config(**LAYER | keys)
    layer = config.spec.layers[0]
    stored = jax.tree.map(lambda weight: weight[0], maxmoe.load_model(config).stacks[layer.stack].attention)

    def total(arrays: dict[str, jax.Array], x: jax.Array, positions: jax.Array, segment_ids: jax.Array) -> jax.Array:
        mixer = weights.gathered(weights.with_values(stored, arrays), config.dtype)
        mixed, losses = mixer(x, Sequences(segment_ids != 0, positions, segment_ids), layer.spec)
        return jnp.sum(mixed.astype(jnp.float32) ** 2) + sum(losses.values())

    x = jax.random.normal(jax.random.key(0), (1, length, config.base_emb_dim), config.dtype)
    inputs = (weights.values(stored), x, jnp.arange(length)[None], jnp.ones((1, length), jnp.int32))
    return jax.jit(jax.grad(total, (0, 1))).lower(*inputs).compile(), inputs


def one_layer(rounds: int) -> None:
    programs = {"dense": both_passes(16_384), "sparse": both_passes(16_384, **INDEXER)}
    seconds: dict[str, list[float]] = {name: [] for name in programs}
    for _ in range(rounds):
        for name, (compiled, inputs) in programs.items():
            start = time.perf_counter()
            jax.block_until_ready(compiled(*inputs))
            seconds[name].append(time.perf_counter() - start)
    dense, sparse = map(min, seconds.values())
    print(f"At 16,384 tokens: dense {dense:.2f} s, sparse {sparse:.2f} s, a ratio of {dense / sparse:.2f}")
    short, long = (both_passes(x, **INDEXER)[0].memory_analysis().temp_size_in_bytes / 2**20 for x in (4096, 40_960))
    print(f"Temporaries: {short:.0f} MiB at 4,096 tokens and {long:.0f} MiB at 40,960, a ratio of {long / short:.2f}")


def two_stages(folder: Path) -> None:
    """Runs the commands of docs/long_context.md, and beside them a dense run of as many steps."""

    def held_out_loss(name: str, start: str, *keys: str) -> float:
        metrics = folder / f"{name}.jsonl"
        own = [f"run_name={name}", f"base_output_directory={folder}", f"metrics_file={metrics}"]
        assert cli.run(["train", start, *own, *keys]) == 0
        return [x["eval/avg_loss"] for x in map(json.loads, metrics.read_text().splitlines()) if "eval/avg_loss" in x][
            -1
        ]

    def after(name: str, step: int) -> list[str]:
        return [f"{folder}/{name}/config.yml", f"load_full_state_path={folder}/{name}/checkpoints/{step}"]

    held_out_loss(
        "dense", "quickstart.yml", "steps=240", "learning_rate_schedule_steps=480", "sample_after_training=false"
    )
    indexer = ["use_indexer=true", "indexer_topk=16", "indexer_n_heads=4", "indexer_head_dim=32"]
    held_out_loss("warm", *after("dense", 240), "steps=260", *indexer, "indexer_sparse_training=false")
    sparse = held_out_loss("sparse", *after("warm", 260), "steps=480", "indexer_sparse_training=true")
    dense = held_out_loss("on", *after("dense", 240), "steps=480")
    print(f"Held-out loss: dense {dense:.4f}, sparse {sparse:.4f}, which is {sparse / dense - 1:+.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["layer", "stages"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        one_layer(options.rounds) if options.case == "layer" else two_stages(Path(work))

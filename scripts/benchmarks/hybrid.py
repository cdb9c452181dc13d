"""Small models with unlike layers on a CPU: their training speed in turn with transformers, or one mixer's alone."""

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

STEPS, WARM_UP = 5, 2
SMALL = {
    "base_emb_dim": 512,
    "base_num_decoder_layers": 4,
    "vocab_size": 4096,
    "base_num_query_heads": 8,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "base_moe_mlp_dim": 256,
    "max_target_length": 512,
    "per_device_batch_size": 4,
    "dataset_type": "synthetic",
    "remat_policy": "none",
}
MAMBA = {"mamba_num_heads": 16, "mamba_state_dim": 64, "head_dim": 64, "shared_expert_mlp_dim": 512}
MODELS = {
    "qwen3_next": {"model_name": "qwen3-next-80b-a3b", "head_dim": 64, "gdn_num_key_heads": 4}
    | {"gdn_num_value_heads": 8, "gdn_key_head_dim": 64, "gdn_value_head_dim": 64},
    "granitemoehybrid": MAMBA | {"model_name": "granite-4.0-h-tiny", "mixer_pattern": "[mamba2,mamba2,mamba2,global]"},
    "nemotron_h": MAMBA | {"model_name": "nemotron3-nano-30b-a3b", "base_num_decoder_layers": 7, "mamba_num_groups": 2},
    "kimi_linear": {"model_name": "kimi-linear-48b-a3b", "kda_num_heads": 8, "kda_head_dim": 64, "base_mlp_dim": 1024}
    | {"base_num_kv_heads": 8, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32},
    "gemma4_text": {"model_name": "gemma4-26b", "embedding_multiplier": 512**0.5, "shared_expert_mlp_dim": 512}
    | {"head_dim": 64, "global_head_dim": 128, "base_num_kv_heads": 4, "sliding_window_size": 128}
    | {"sliding_window_pattern": "[true,true,true,false]"},
}


def training(name: str, options: argparse.Namespace) -> None:
    model = SMALL | MODELS[name]
    shape = [model["per_device_batch_size"], model["max_target_length"]]
    settings = json.dumps(translate(maxmoe.load_config(**model)).settings)
    script = str(Path(__file__).with_name("peer_hybrid.py"))
    command = [options.transformers, script, settings, options.torch_dtype, *map(str, [STEPS, *shape])]
    ours, theirs = [], []
    for _ in range(options.rounds):
        lines, _ = workloads.train(model | {"steps": STEPS, "dtype": options.dtype, "enable_report": False}, [])
        ours.append(shape[0] * shape[1] / statistics.median(x["perf/step_time_seconds"] for x in lines[WARM_UP:]))
        seconds = json.loads(workloads.run(command).output.splitlines()[-1])
        theirs.append(shape[0] * shape[1] / statistics.median(seconds[WARM_UP:]))
    rates = f"maxmoe {statistics.median(ours):,.0f} tokens/s, transformers {statistics.median(theirs):,.0f}"
    print(f"{name}: {rates}, a ratio of {workloads.median_ratio(ours, theirs):.2f}", flush=True)


def one_layer(name: str, dtype: str) -> None:
    """Times the forward and backward pass of the first mixer, on the same tokens in two shapes."""
    config = maxmoe.load_config(**SMALL | MODELS[name], dtype=dtype)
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
        print(f"{name}: a mixer on {shape[0]} x {shape[1]}: {1000 * min(seconds):.0f} ms, {mebibytes:.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transformers", metavar="PYTHON", help="A Python that has torch and transformers.")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--torch-dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=f"of {', '.join(MODELS)}")
    options = parser.parse_args()
    for name in options.names:
        training(name, options) if options.transformers else one_layer(name, options.dtype)

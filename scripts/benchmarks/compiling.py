"""Compiles named cases for TPUs or GPUs, and sets `plan`'s estimate of memory beside the compiler's figure."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

MIDDLE = (
    "base.yml model_name=deepseek3-671b dataset_type=synthetic base_emb_dim=2048 base_num_query_heads=16 "
    "base_num_kv_heads=16 base_moe_mlp_dim=1024 num_experts=64 first_num_dense_layers=0 base_num_decoder_layers=12 "
    "vocab_size=32768 max_target_length=2048 compile_topology=tpu7x-8"
)
GROUPED = "attention_type=global base_num_kv_heads=4 rope_type=default"
BF16, FP8 = (f"recipes/deepseek3-671b-{name}-tpu7x-512.yml" for name in ("bf16", "fp8"))
SPLIT = (
    "base.yml model_name=deepseek3-671b-batchsplit dataset_type=synthetic compile_topology=tpu7x-512 "
    "max_target_length=4096 per_device_batch_size=4 ici_expert_parallelism=8 ragged_buffer_factor=2 "
    "allow_split_physical_axes=true mu_dtype=bfloat16"
)

# For the TPU compiler, a minute or so each, and far from the chip's capacity.
ROOMY = {
    "fsdp": f"{MIDDLE} per_device_batch_size=8",
    "kept": f"{MIDDLE} {GROUPED} per_device_batch_size=4 remat_policy=minimal",
    "experts": f"{MIDDLE} {GROUPED} per_device_batch_size=4 ici_expert_parallelism=4 ragged_buffer_factor=2",
    "dense": f"{MIDDLE} {GROUPED} num_experts=1 per_device_batch_size=16 compile_topology=v6e-4",
    "tensor": f"{MIDDLE} {GROUPED} per_device_batch_size=4 ici_tensor_parallelism=2 compile_topology=v5p-8",
    "fp8": f"{MIDDLE} {GROUPED} per_device_batch_size=16 quantization=fp8_full gradient_accumulation_steps=2",
}
NODE = "base.yml dataset_type=synthetic compile_topology=h100-80gb-8 max_target_length=4096"
ACROSS = "dcn_data_parallelism=1 dcn_fsdp_parallelism=-1"
PAIRS = "use_dpo=true dataset_type=grain grain_train_files=pairs.jsonl"
# For the GPU compiler, a minute or two each. Some do not fit.
ON_GPUS = {
    "stages": f"{NODE} model_name=mixtral-8x7b per_device_batch_size=4 compile_topology_num_slices=4 "
    "dcn_data_parallelism=1 dcn_pipeline_parallelism=4 num_pipeline_microbatches=8",
    "one-gather": f"{NODE} model_name=qwen3-30b-a3b per_device_batch_size=2 ici_pipeline_parallelism=4 "
    "pipeline_fsdp_ag_once=true mu_dtype=bfloat16",
    "wide-gather": f"{NODE} model_name=olmoe-1b-7b per_device_batch_size=4 compile_topology_num_slices=2 "
    "dcn_data_parallelism=1 dcn_pipeline_parallelism=2 num_pipeline_microbatches=8 pipeline_fsdp_ag_once=true",
    "repeated-heads": f"{NODE} model_name=qwen3-30b-a3b per_device_batch_size=2 ici_tensor_parallelism=8 "
    f"compile_topology_num_slices=2 {ACROSS}",
    "ring": f"{NODE} model_name=deepseek2-16b first_num_dense_layers=0 max_target_length=65536 "
    "per_device_batch_size=0.5 ici_context_parallelism=4 context_parallel_strategy=ring compile_topology=h200-141gb-8",
    "pieces": f"{NODE} model_name=qwen2-57b-a14b per_device_batch_size=8 ici_expert_parallelism=8 "
    f"num_moe_token_chunks=4 compile_topology=b200-8 compile_topology_num_slices=2 {ACROSS}",
    "lora": f"{NODE} model_name=mixtral-8x22b per_device_batch_size=4 enable_lora=true lora_rank=8",
    "dpo": f"{NODE} model_name=qwen1.5-moe-a2.7b per_device_batch_size=4 {PAIRS}",
    "small-cards": f"{NODE} model_name=granite-3.1-1b-a400m per_device_batch_size=4 remat_policy=minimal "
    "compile_topology=l4-4",
    "unbounded": f"{NODE} model_name=qwen3-235b-a22b per_device_batch_size=4 ici_expert_parallelism=8 "
    f"compile_topology_num_slices=16 {ACROSS}",
    "edge": f"{NODE} model_name=olmoe-1b-7b per_device_batch_size=6 compile_topology=a100-40gb-4",
}
NARROW = (
    "base.yml dataset_type=synthetic compile_topology=h100-80gb-1 vocab_size=1024 base_emb_dim=512 "
    "base_num_decoder_layers=4 per_device_batch_size=1 max_target_length=16384"
)
QWEN_NEXT = (
    f"{NARROW} model_name=qwen3-next-80b-a3b num_experts=1 num_experts_per_tok=1 shared_experts=0 "
    "gated_shared_expert=false base_mlp_dim=512"
)
# For the GPU compiler, a minute or less each. A mixer's activations are most of their memory.
MIXERS = {
    "delta-kept": f"{QWEN_NEXT} mixer_pattern=[gated_delta_net] remat_policy=none",
    "delta-shards": f"{QWEN_NEXT} mixer_pattern=[gated_delta_net] compile_topology=h100-80gb-2 "
    "ici_context_parallelism=2 per_device_batch_size=0.5",
    "delta-and-gated": f"{QWEN_NEXT} base_num_decoder_layers=8",
    "gated": f"{QWEN_NEXT} mixer_pattern=[global]",
    "gated-kept": f"{QWEN_NEXT} mixer_pattern=[global] remat_policy=none",
    "scores": f"{QWEN_NEXT} mixer_pattern=[global] attention=dot_product max_target_length=4096",
    "clipped-kept": f"{NARROW} model_name=olmoe-1b-7b clip_qkv=8 remat_policy=none num_experts=16",
    "latent-kept": f"{NARROW} model_name=deepseek2-16b first_num_dense_layers=0 remat_policy=none num_experts=16",
}
RECIPES = {
    "lora-4-bit": "recipes/qwen3-30b-lora-w4a16-h100-1.yml",
    "node": "recipes/qwen3-30b-bf16-h100-8.yml",
    "long": "recipes/qwen3-30b-128k-bf16-h100-32.yml",
    "hybrid": "recipes/qwen3-next-80b-bf16-h100-32.yml",
    "gemma": "recipes/gemma4-26b-bf16-h100-16.yml",
    "nemotron": "recipes/nemotron3-nano-30b-bf16-h100-16.yml",
    "granite": "recipes/granite-4.0-h-tiny-bf16-h100-8.yml",
    "kimi": "recipes/kimi-linear-48b-bf16-h100-32.yml",
    "sparse": "recipes/deepseek3.2-671b-128k-bf16-h100-256.yml",
    "compressed": "recipes/deepseek4-284b-bf16-h100-128.yml",
    "glm": "recipes/glm4.5-355b-bf16-h100-160.yml",
    "fsdp-nodes": "recipes/deepseek3-671b-bf16-h100-256.yml",
    "pipeline": "recipes/deepseek3-671b-bf16-h100-232-pipeline.yml",
}
# For the TPU compiler, many minutes each.
FULL_SIZE = {
    "bf16-pod": BF16,
    "bf16-pod-16": f"{BF16} per_device_batch_size=16",
    "fp8-pod": FP8,
    "split-pod": SPLIT,
    "plain-pod": f"{SPLIT} use_batch_split_schedule=false",
}


def report(command: str, words: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        arguments = [sys.executable, "-m", f"maxmoe.{command}", *words.split(), f"report_file={path}"]
        result = subprocess.run(arguments, capture_output=True, text=True)
        if not path.exists():
            sys.exit(result.stderr[-3000:])
        return json.loads(path.read_text())


def main() -> None:
    cases = ROOMY | FULL_SIZE | ON_GPUS | MIXERS | RECIPES
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(cases)}; by default the small ones")
    parser.add_argument("--gpu", action="store_true", help="makes the default the small cases for GPUs")
    asked = parser.parse_args()
    for name in asked.cases or (ON_GPUS | MIXERS if asked.gpu else ROOMY):
        compiled, planned = report("train_compile", cases[name]), report("plan", cases[name])
        used, estimate = compiled["hbm_bytes"], planned["hbm_bytes"]
        print(
            f"{name}: {used / 2**30:.2f} GiB, fits {compiled['fits']}, in {compiled['compile_seconds']:.0f} s; "
            f"plan {estimate / 2**30:.2f} GiB ({estimate / used - 1:+.0%}), fits {planned['fits']}; "
            f"token overlap {compiled.get('token_overlap')}",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""Compiles named cases for TPUs, and sets `plan`'s estimate of memory beside the compiler's figure."""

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

# A minute or so each, and far from the chip's capacity.
ROOMY = {
    "fsdp": f"{MIDDLE} per_device_batch_size=8",
    "kept": f"{MIDDLE} {GROUPED} per_device_batch_size=4 remat_policy=minimal",
    "experts": f"{MIDDLE} {GROUPED} per_device_batch_size=4 ici_expert_parallelism=4 ragged_buffer_factor=2",
    "dense": f"{MIDDLE} {GROUPED} num_experts=1 per_device_batch_size=16 compile_topology=v6e-4",
    "tensor": f"{MIDDLE} {GROUPED} per_device_batch_size=4 ici_tensor_parallelism=2 compile_topology=v5p-8",
    "fp8": f"{MIDDLE} {GROUPED} per_device_batch_size=16 quantization=fp8_full gradient_accumulation_steps=2",
}
# Many minutes each.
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
    cases = ROOMY | FULL_SIZE
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", default=list(ROOMY), help=f"of {', '.join(cases)}; by default the small ones"
    )
    for name in parser.parse_args().cases:
        compiled, planned = report("train_compile", cases[name]), report("plan", cases[name])
        used, estimate = compiled["hbm_bytes"], planned["hbm_bytes"]
        print(
            f"{name}: {used / 2**30:.2f} GiB, fits {compiled['fits']}, in {compiled['compile_seconds']:.0f} s; "
            f"plan {estimate / 2**30:.2f} GiB ({estimate / used - 1:+.0%}); "
            f"token overlap {compiled.get('token_overlap')}",
            flush=True,
        )


if __name__ == "__main__":
    main()

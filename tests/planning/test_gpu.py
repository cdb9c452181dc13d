"""Our GPU kernels, through the real compiler, for each generation of card. It needs JAX's CUDA plugin and no card."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from maxmoe.planning.compiling import gpus
from tests.support import ROOT, arguments, run_command, sweep

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not gpus.has_compiler(), reason="needs JAX's CUDA plugin")]

# One layer at real head sizes, with its experts spread over a node.
SIZES = {
    "override_model_config": True,
    "base_num_decoder_layers": 1,
    "base_emb_dim": 512,
    "base_moe_mlp_dim": 256,
    "num_experts": 16,
    "vocab_size": 512,
    "max_target_length": 512,
    "per_device_batch_size": 1,
    "remat_policy": "none",
    "ici_expert_parallelism": 8,
}
DEEPSEEK = {"model_name": "deepseek2-16b", "first_num_dense_layers": 0}
QWEN, GPT_OSS = {"model_name": "qwen3-30b-a3b"}, {"model_name": "gpt-oss-20b"}


@pytest.mark.parametrize(
    ("node", "keys", "matmul", "attention"),
    [
        ("h100-80gb-8", DEEPSEEK | {"quantization": "fp8_block"}, "mosaic_gpu (for Hopper)", "Mosaic GPU"),
        pytest.param("h100-80gb-8", QWEN, "mosaic_gpu (for Hopper)", "Mosaic GPU", marks=pytest.mark.exhaustive),
        pytest.param(
            "b200-8",
            GPT_OSS | {"quantization": "fp8_full"},
            "mosaic_gpu (for Blackwell)",
            "Triton",
            marks=pytest.mark.exhaustive,
        ),
        pytest.param("a100-40gb-8", QWEN | {"quantization": "fp8"}, "triton", "Triton", marks=pytest.mark.exhaustive),
    ],
)
def test_a_step_compiles_with_fused_kernels_that_spill_no_registers(node, keys, matmul, attention):
    words = arguments(SIZES | keys | {"compile_topology": node, "report_file": "report.json"})
    # ptxas then reports on each of Mosaic's kernels, and on each of XLA's, which include Triton's, that spills.
    environment = {"MOSAIC_GPU_DUMP_PTXAS": "1", "TF_CPP_MIN_LOG_LEVEL": "0", "XLA_FLAGS": ""}
    done = run_command("train_compile", "base.yml", *words, environment=environment | {"JAX_COMPILATION_CACHE_DIR": ""})
    assert done.returncode == 0, done.stderr[-3000:]
    assert f"{matmul}, with flash ({attention}) attention" in done.stdout

    report = json.loads(Path("report.json").read_text())
    assert report["collectives"]["ragged-all-to-all"]["calls"]
    calls = [report["kernels"][f"grouped_{product}"] for product in ("fwd", "dlhs", "drhs")]
    if "quantization" in keys:
        assert min(calls) >= 3
    else:  # Fused experts take gate and up in one call, and so the gradient of their rows.
        assert calls == [2, 2, 3]
    assert {"flash_attend", "flash_query_gradient", "flash_key_and_value_gradients"} <= set(report["kernels"])

    output = done.stdout + done.stderr
    assert ("0 bytes spill stores" in output) >= ("mosaic_gpu" in matmul)  # The reports are really there.
    assert re.findall(r"spilled to local memory in function '((?:grouped|flash)_\w+)'", output) == []
    assert "wgmma.mma_async instructions are serialized" not in output


KERNELS = """
import jax, maxmoe
from maxmoe.kernels.checking.sparse import sparse_trial
from maxmoe.kernels.sparse.selection import SparseChoice
from maxmoe.parallel.hardware import parse_topology
from maxmoe.parallel.target import Target
from maxmoe.planning.compiling.topology import absent_devices
from tests.planning.test_tpu import PAGED_SHAPES, paged_attention

device = absent_devices(parse_topology("h100-80gb-8"), 1)[0]
target = Target.of(device)

def compiled(run, operands):
    with jax.sharding.use_abstract_mesh(jax.sharding.Mesh([device], "cards").abstract_mesh):
        lowered = jax.jit(run, in_shardings=jax.sharding.make_single_device_sharding(device)).lower(*operands)
    return lowered.compile().as_text()
"""
PAGED_ATTENTION = """
for shape in PAGED_SHAPES:
    print("paged_attention" in compiled(*paged_attention("triton", shape, target)))
"""
SPARSE_PRESETS = ["deepseek3.2-671b", "deepseek4-284b", "deepseek4-1600b", "glm5-744b", "qwen3.8-flash-next"]
SPARSE_ATTENTION = """
shape = maxmoe.load_config(model_name={preset!r}).spec.sparse_shapes[-1]
trial = sparse_trial(SparseChoice(target, shape).chosen(), shape, "bfloat16")
print("sparse_attention_backward" in compiled(trial.kernel, jax.eval_shape(trial.draw)))
"""


def compile_kernels(script):
    environment = os.environ | {"XLA_FLAGS": "", "JAX_COMPILATION_CACHE_DIR": ""}
    command = [sys.executable, "-c", KERNELS + script]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_paged_attention_compiles_at_published_sizes():
    done = compile_kernels(PAGED_ATTENTION)
    assert done.stdout.split() == ["True"] * 3, done.stderr[-3000:]


@pytest.mark.parametrize("preset", sweep(SPARSE_PRESETS, "deepseek4-284b"))
def test_sparse_attention_fits_shared_memory_at_published_sizes(preset):
    done = compile_kernels(SPARSE_ATTENTION.format(preset=preset))
    assert done.stdout.split() == ["True"], done.stderr[-3000:]


LAYER = """
from scripts.benchmarks.gpu_traffic import compiled_layer, traffic
print(traffic(compiled_layer({!r}, {!r}))["passes"])
"""


def bytes_of_passes(case, node="h100-80gb-8"):
    done = compile_kernels(LAYER.format(case, node))
    assert done.returncode == 0, done.stderr[-3000:]
    return int(done.stdout)


@pytest.mark.parametrize("node", sweep(["h100-80gb-8", "b200-8", "a100-40gb-8"], "h100-80gb-8"))
def test_fused_experts_leave_only_the_sums_of_each_tokens_rows_to_xla(node):
    """Each of the two reads 262,144 rows of 4 kB, and writes an eighth as many."""
    assert bytes_of_passes("fused", node) == pytest.approx(2 * 262144 * 4096 * 9 / 8, rel=0.02)


@pytest.mark.exhaustive
def test_hoppers_transposed_copies_cost_no_passes_in_float32():
    """Left to itself, XLA transposes the quantizers' inputs, and its passes then move 44 GB in place of 22."""
    assert 10e9 < bytes_of_passes("fp8_full") < 25e9

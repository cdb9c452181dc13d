"""`train_compile` for nodes of GPUs. The real compiler runs where JAX's CUDA plugin is installed, with no card."""

import json
from pathlib import Path

import pytest
from jax.sharding import AbstractMesh

from maxmoe.commands import cli
from maxmoe.planning.compiling import gpus
from maxmoe.planning.compiling.program import along_axis, count_collectives, count_kernels, count_token_overlap
from tests.support import arguments, run_command

needs_compiler = pytest.mark.skipif(not gpus.has_compiler(), reason="needs JAX's CUDA plugin, from the cuda extra")

# In the form that XLA's GPU compiler prints.
PROGRAM = """
  %ragged-all-to-all-start = ((bf16[8,4]{1,0}), bf16[8,4]{1,0:S(1)}) ragged-all-to-all-start(%a), channel_id=1
  %mpmd_map.3 = bf16[4] custom-call(%a), custom_call_target="mosaic_gpu_v2", metadata={op_name="jit(f)/gmm/mpmd_map"}
  %ragged-all-to-all-done = bf16[8,4]{1,0:S(1)} ragged-all-to-all-done(%ragged-all-to-all-start)
  %call.4 = bf16[4] custom-call(%a), custom_call_target="__gpu$xla.gpu.triton", metadata={op_name="f/jvp(flash)/call"}
  %cudnn.5 = bf16[4] custom-call(%a), custom_call_target="__cudnn$fmhaSoftmax"
  %ragged-all-to-all-start.1 = ((bf16[8,4]{1,0}), bf16[8,4]{1,0}) ragged-all-to-all-start(%a), channel_id=1
  %buffer = bf16[4] custom-call(), custom_call_target="AllocateBuffer"
  %ragged-all-to-all-done.1 = bf16[8,4]{1,0} ragged-all-to-all-done(%ragged-all-to-all-start.1)
  %product = bf16[4] custom-call(%a, %b), custom_call_target="__cublas$lt$matmul"
"""


def test_the_kernels_and_collectives_of_a_gpu_program_are_counted():
    assert count_kernels(PROGRAM) == {"gmm": 1, "flash": 1, "cudnn": 1}
    assert count_collectives(PROGRAM) == {"ragged-all-to-all": (2, 128)}
    assert count_token_overlap(PROGRAM) == (2, 1)


@pytest.mark.parametrize(
    ("groups", "axes"),
    [
        ("replica_groups={{0,1,2},{3,4,5}}", ["expert"]),
        ("source_target_pairs={{0,3},{3,0}}", ["stage"]),
        ("replica_groups=[2,3]<=[6]", ["expert"]),
        ("replica_groups=[3,2]<=[2,3]T(1,0)", ["stage"]),
        ("replica_groups=mesh['stage'=2,'expert'=3] {'expert'}", ["expert"]),
        ("replica_groups=mesh['axis_0'=2,'axis_1'=3] {'axis_0'}", ["stage"]),
        ("replica_groups=mesh['stage'=2,'expert'=3] {'stage','expert'}", ["stage", "expert"]),
        ("replica_groups={}", ["stage", "expert"]),
    ],
)
def test_a_collective_is_found_along_the_axes_that_it_crosses(groups, axes):
    text = f"""
      %sum-start.1 = bf16[8] all-reduce-start(%a), {groups}, to_apply=%add
      %sum-done.1 = bf16[8] all-reduce-done(%sum-start.1)"""
    mesh = AbstractMesh((2, 3), ("stage", "expert"))
    found = {axis: count_collectives(along_axis(text, mesh, axis)) for axis in mesh.axis_names}
    assert found == {axis: {"all-reduce": (1, 16)} if axis in axes else {} for axis in mesh.axis_names}


def test_without_the_plugin_the_extra_is_named(monkeypatch, capsys):
    monkeypatch.setattr(gpus, "has_compiler", lambda: False)
    assert cli.run(["train_compile", "base.yml", "compile_topology=h100-80gb-8"]) == 2
    assert "pip install '.[cuda]'" in capsys.readouterr().err


def train_compile(**keys):
    sizes = {"base_num_decoder_layers": 1, "first_num_dense_layers": 0, "base_emb_dim": 256, "remat_policy": "none"}
    done = run_command("train_compile", "base.yml", *arguments(sizes | keys), "report_file=report.json")
    assert Path("report.json").exists(), done.stderr
    return done, json.loads(Path("report.json").read_text())


@needs_compiler
@pytest.mark.slow
def test_a_step_compiles_for_two_nodes_that_are_not_there():
    stages = {"dcn_pipeline_parallelism": 2, "base_num_decoder_layers": 2}
    done, report = train_compile(
        compile_topology="h100-80gb-8", compile_topology_num_slices=2, ici_expert_parallelism=4, **stages
    )
    assert done.returncode == 0, done.stderr
    assert "16 NVIDIA H100 80GB HBM3 devices as stage 2 x fsdp 2 x expert 4" in done.stdout
    assert "Peak:    989 TFLOP/s" in done.stdout
    assert (report["fits"], report["hbm_capacity_bytes"]) == (True, int(0.9 * (79 << 30)))
    assert report["kernel_calls"] >= 6 and report["collectives"]["ragged-all-to-all"]["calls"] >= 4
    assert report["across_stages"]["collective-permute"]["calls"] == 2 and "cross stages" in done.stdout
    assert "ragged-all-to-all" not in report["across_stages"]


@needs_compiler
@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_step_that_is_too_large_for_a_card_exits_with_2():
    """The GPU compiler itself accepts it."""
    done, report = train_compile(compile_topology="h100-80gb-1", num_experts=1, base_emb_dim=4096, vocab_size=1_000_000)
    assert (done.returncode, report["fits"]) == (2, False)
    assert report["hbm_bytes"] > 2 * 4096 * 1_000_000 * 12
    assert "does not fit" in done.stderr

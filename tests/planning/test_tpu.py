"""Whole train steps through the real TPU compiler. test_tpu_lowering.py has each case for a host without it."""

import functools
import importlib.util
import json
import re
from pathlib import Path

import jax
import pytest
from jax.extend.core import jaxprs_in_params

import maxmoe
from maxmoe.commands import cli
from maxmoe.commands.train_compile import steps_for_topology
from maxmoe.config.specs.mixers import AttentionShape
from maxmoe.io.errors import InputError
from maxmoe.kernels.checking.paged import paged_trial
from maxmoe.kernels.gmm.tiles import resolve_tiles
from maxmoe.kernels.paged.selection import PagedChoice
from maxmoe.kernels.quant.formats import QUANT_FORMATS
from maxmoe.kernels.runners.fused import prepare, run_experts
from maxmoe.kernels.runners.pallas import PallasRunner
from maxmoe.kernels.runners.selection import RUNNERS
from maxmoe.parallel.hardware import parse_topology
from maxmoe.parallel.target import Target
from maxmoe.planning.compiling.program import count_kernels, count_token_overlap
from maxmoe.planning.compiling.topology import absent_devices
from maxmoe.training.executable import compile_step
from tests.support import arguments, run_command

pytestmark = [
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ["libtpu", "tokamax"])), reason="needs libtpu and tokamax"
    ),
]

# One layer, and the least attention that there is. Compile time follows the number of operations.
KEYS = {
    "compile_topology": "tpu7x-2",
    "base_num_decoder_layers": 1,
    "first_num_dense_layers": 0,
    "shared_experts": 0,
    "num_experts": 4,
    "base_emb_dim": 256,
    "base_moe_mlp_dim": 128,
    "attention_type": "global",
    "base_num_query_heads": 1,
    "base_num_kv_heads": 1,
    "per_device_batch_size": 1,
    "max_target_length": 128,
    "remat_policy": "none",
    "use_iota_embed": True,
    "logits_via_embedding": True,
    "norm_topk_prob": False,
    "routed_bias": False,
}
V1 = {"use_tokamax_gmm": True}
V2 = {**V1, "use_gmm_v2": True}
HEURISTIC = {**V2, "use_gmm_v2_tiling_fn": True}


def lowered(**keys):
    return steps_for_topology(maxmoe.load_config(**KEYS | keys)).lower_train()


@functools.cache
def compiled_text(**keys):
    return compile_step(lowered(**keys)).as_text()


def expert_kernels(text):
    """Each grouped matmul's name, and the text of its operands' types."""
    calls = re.findall(r'%(\S+) = .*"tpu_custom_call".*?operand_layout_constraints=\{(.*?\})\}', text)
    return [(name, operands) for name, operands in calls if "splash" not in name]


@pytest.mark.parametrize(
    ("backend", "quantization"),
    # In bfloat16, megablox is compiled by the command's own test, and v1 by the pod recipe's.
    [({}, "fp8_full"), (V1, "fp8_full"), (V2, ""), (V2, "fp8_full"), (HEURISTIC, "")],
    ids=["megablox fp8", "v1 fp8", "v2", "v2 fp8", "v2 heuristic"],
)
def test_a_train_step_compiles_for_tpu7x(backend, quantization):
    text = compiled_text(**backend, quantization=quantization, attention="dot_product" if backend else "autoselected")
    kernels = expert_kernels(text)
    assert len(kernels) == 9
    assert any("splash" in name for name in count_kernels(text)) != bool(backend)
    eight_bit = sorted(tuple(re.findall(r"f8e\dm\d", operands)) for _, operands in kernels)
    if quantization:
        assert eight_bit == [("f8e4m3", "f8e4m3")] * 3 + [("f8e4m3", "f8e5m2")] * 3 + [("f8e5m2", "f8e4m3")] * 3
        assert re.search(r"f8e4m3fn\[4,256,128\]\S* all-gather", text)
    else:
        assert not any(eight_bit)


@pytest.mark.parametrize(
    "keys",
    [
        {"compile_topology": "v5p-8", "quantization": "int8", "ici_context_parallelism": 2, "max_target_length": 256},
        {"compile_topology": "v6e-1", "quantization": "fp8_block", "compile_topology_num_slices": 2},
    ],
    ids=["v5p", "v6e"],
)
def test_other_chips(keys):
    kernels = expert_kernels(compiled_text(**keys))
    assert len(kernels) >= 9
    assert all(re.search(r"s8\[|f8e4m3", operands) for _, operands in kernels), kernels


def test_a_mesh_that_does_not_follow_the_torus_needs_leave_to_split_it():
    keys = KEYS | {"compile_topology": "v5p-128", "ici_data_parallelism": 2}
    with pytest.raises(InputError, match="set allow_split_physical_axes=true"):
        steps_for_topology(maxmoe.load_config(**keys))
    assert steps_for_topology(maxmoe.load_config(**keys, allow_split_physical_axes=True)).mesh.shape["fsdp"] == 32


SMALL_RECIPE = {"base_num_decoder_layers": 2, "first_num_dense_layers": 0, "base_emb_dim": 256, "base_moe_mlp_dim": 128}
SMALL_RECIPE |= {"num_experts": 16, "vocab_size": 512, "base_num_query_heads": 1, "logits_via_embedding": True}
SMALL_RECIPE |= {
    "compile_topology": "tpu7x-8",
    "per_device_batch_size": 1,
    "max_target_length": 128,
    "shared_experts": 0,
}
SMALL_RECIPE |= {
    "attention_type": "global",
    "base_num_kv_heads": 1,
    "n_routing_groups": -1,
    "load_balance_loss_weight": 0,
}
RECIPE = "recipes/deepseek3-671b-bf16-tpu7x-512.yml"


def test_the_pod_recipe_compiles_with_its_flags_at_a_small_size():
    # The compiler reads its flags once, so this needs a process of its own.
    result = run_command("train_compile", RECIPE, *arguments(SMALL_RECIPE), "report_file=report.json")
    assert result.returncode == 0, result.stderr
    report = json.loads(Path("report.json").read_text())
    assert (report["fits"], report["gmm_backend"]) == (True, "tokamax")
    grouped = sum(calls for name, calls in report["kernels"].items() if "ragged_dot" in name)
    assert grouped >= 11  # Nine, and two that are recomputed. Fewer would mean a dense fallback.
    assert "fsdp 4 x fsdp_transpose 2" in result.stdout and "replicated" not in result.stdout
    assert report["collectives"]["reduce-scatter"]["bytes"] > report["collectives"]["all-reduce"]["bytes"]


def tiles_by_kernel(**keys):
    """The tiles of each grouped matmul, in the order in which the step runs them."""
    sizes = {"base_emb_dim": 4096, "base_moe_mlp_dim": 4096, "max_target_length": 4096, "attention": "dot_product"}
    steps = steps_for_topology(maxmoe.load_config(**KEYS | sizes | keys))

    def kernels(jaxpr):
        for equation in jaxpr.eqns:
            if equation.params.get("metadata") or str(equation.params.get("name")).startswith("megablox"):
                yield f"{equation.params['name']} {equation.params['metadata']}"
            else:
                yield from (name for inner in jaxprs_in_params(equation.params) for name in kernels(inner))

    names = kernels(jax.make_jaxpr(steps.train_step)(steps.state, steps.batch).jaxpr)
    # megablox and v2 show their tiles in their names, and v1 in its metadata.
    pattern = r"(?:_m|-tm_|tile_m\W+)(\d+)(?:_k|-tk_|\W+tile_k\W+)(\d+)(?:_n|-tn_|\W+tile_n\W+)(\d+)"
    return [tuple(map(int, re.search(pattern, name).groups())) for name in names]


@pytest.mark.parametrize("backend", [{}, V1, V2], ids=["megablox", "v1", "v2"])
def test_18_distinct_tiles_each_reach_their_pass_and_axis(backend):
    passes = [f"{projection}_tile_{product}" for projection in ("wi", "wo") for product in ("fwd", "dlhs", "drhs")]
    keys = {}
    for index, name in enumerate(passes):
        keys |= {
            f"{name}_batch_seq": 128 * (1 + index),
            f"{name}_embed_dim": 128 * (7 + index),
            f"{name}_mlp_dim": 128 * (18 - index),
        }

    def expected(name):
        """Rows, and the weight's input and output axes. In dlhs, tokamax's kernels name the contracted axis first."""
        axes = ["embed_dim", "mlp_dim"][:: 1 if name.startswith("wi") else -1]
        axes = axes[::-1] if backend and "dlhs" in name else axes
        return tuple(keys[f"{name}_{axis}"] for axis in ["batch_seq", *axes])

    order = "wi_fwd wi_fwd wo_fwd wo_dlhs wo_drhs wi_dlhs wi_drhs wi_dlhs wi_drhs"
    assert tiles_by_kernel(**backend, **keys) == [expected(name.replace("_", "_tile_")) for name in order.split()]


def test_heuristic_tiles_differ_from_explicit_ones_in_every_pass_and_are_logged(caplog):
    with caplog.at_level("INFO"):
        explicit, heuristic = tiles_by_kernel(**V2), tiles_by_kernel(**HEURISTIC)
    assert explicit == [(512, 1024, 1024)] * 9
    assert (512, 1024, 1024) not in heuristic
    assert (
        "wi_tile_fwd: batch_seq {}, embed_dim {}, mlp_dim {} (tokamax's heuristic)".format(*heuristic[0]) in caplog.text
    )


@pytest.mark.parametrize("backend", [{}, V1, V2], ids=["megablox", "v1", "v2"])
def test_a_tile_that_overflows_vmem_is_a_short_error_that_offers_a_fit(backend):
    with pytest.raises(
        InputError, match=r"wo_tile_drhs_mlp_dim=4096 wo_tile_drhs_embed_dim=4096 need \d+ MiB of VMEM"
    ) as caught:
        tiles_by_kernel(**backend, wo_tile_drhs_embed_dim=4096, wo_tile_drhs_mlp_dim=4096)
    offered = dict(pair.split("=") for pair in str(caught.value).split("These fit: ")[1].rstrip(".").split())
    assert tuple(map(int, offered.values())) in tiles_by_kernel(**backend, **offered)


def test_the_command_reports_and_saves_a_step_that_train_refuses_on_other_hardware(capsys):
    resolve_tiles.cache_clear()
    words = ["base.yml", *arguments(KEYS), "report_file=out/report.json", "compiled_trainstep_file=step.bin"]
    assert cli.run(["train_compile", *words]) == 0
    output, report = capsys.readouterr().out, json.loads(Path("out/report.json").read_text())
    assert all(part in output for part in ("of 94.7 GiB", "wo_tile_drhs: batch_seq 128", "megablox_dlhs", "all-gather"))
    assert (report["fits"], report["gmm_backend"], report["kernel_calls"]) == (True, "megablox", 12)
    assert report["total_params"] - report["active_params"] == 2 * 3 * 256 * 128
    assert report["hbm_bytes"] > report["total_params"] * 12 / 2
    assert cli.run(["train", *words, "cpu_devices=1"]) == 2
    assert "the device was TPU7x and is cpu" in capsys.readouterr().err


TOO_LARGE = {"compile_topology": "v5e-1", "vocab_size": 2**23, "use_iota_embed": False, "num_experts": 1}


def test_a_step_that_does_not_fit_says_so_briefly(capsys):
    assert cli.run(["train_compile", "base.yml", *arguments(KEYS | TOO_LARGE), "report_file=report.json"]) == 2
    errors, report = capsys.readouterr().err, json.loads(Path("report.json").read_text())
    assert "does not fit" in errors and "per_device_batch_size" in errors and len(errors) < 700
    assert not report["fits"] and report["hbm_bytes"] > report["hbm_capacity_bytes"]


SPLITTABLE = KEYS | {"compile_topology": "tpu7x-8", "ici_expert_parallelism": 4, "ici_data_parallelism": 2}
SPLITTABLE |= {"per_device_batch_size": 2, "batch_split_factor": 2, "attention": "dot_product"}


def test_the_batch_split_schedule_has_more_overlapped_token_collectives():
    def overlap(is_on):
        lowered = steps_for_topology(maxmoe.load_config(**SPLITTABLE, use_batch_split_schedule=is_on)).lower_train()
        return count_token_overlap(lowered.compile({"xla_tpu_enable_async_ragged_all_to_all": True}).as_text())

    plain, split = overlap(False), overlap(True)
    assert split.collectives >= split.overlapped > plain.overlapped, (plain, split)


def fused_experts(format, target):
    """The sampler's experts at DeepSeek-V3's size, as a function and the shapes of its operands."""
    shapes, quant_format = (
        {"gate": (8, 7168, 2048), "up": (8, 7168, 2048), "down": (8, 2048, 7168)},
        QUANT_FORMATS[format],
    )
    fused = jax.eval_shape(
        lambda x: prepare(x, quant_format, "tpu"),
        {name: jax.ShapeDtypeStruct(x, "bfloat16") for name, x in shapes.items()},
    )
    work = [jax.ShapeDtypeStruct(*x) for x in (((16, 7168), "bfloat16"), ((16,), "float32"), ((8,), "int32"))]
    return functools.partial(run_experts, PallasRunner(target), quant_format, maxmoe.load_config().mlp), (fused, *work)


@pytest.mark.parametrize("format", RUNNERS["pallas"].formats)
def test_the_samplers_fused_experts_compile_at_deepseeks_size(format):
    device, _ = absent_devices(parse_topology("tpu7x-2"), 1)
    run, operands = fused_experts(format, Target.of(device))
    compiled = jax.jit(run, in_shardings=jax.sharding.make_single_device_sharding(device)).lower(*operands).compile()
    assert count_kernels(compiled.as_text()).total() == 2
    assert compiled.memory_analysis().temp_size_in_bytes < 7168 * 2048  # No expert is widened outside the kernel.


# Qwen3-30B's attention, gpt-oss's with its window and sinks, and DeepSeek-V3's latent.
PAGED_SHAPES = [AttentionShape(32, 4, 128, 128), AttentionShape(64, 8, 64, 64, 128, True)]
PAGED_SHAPES += [AttentionShape(128, 1, 576, 512, has_value_in_key=True)]


def paged_attention(name, shape, target):
    """Gives a kernel of paged attention as a function, and the shapes of its operands."""
    trial = paged_trial(name, PagedChoice(target).build(name), shape, "bfloat16", target)
    return trial.kernel, jax.eval_shape(trial.draw)


@pytest.mark.parametrize("shape", PAGED_SHAPES, ids=["grouped", "window", "latent"])
def test_paged_attention_compiles_at_published_sizes(shape):
    device, _ = absent_devices(parse_topology("tpu7x-2"), 1)
    run, operands = paged_attention("pallas", shape, Target.of(device))
    compiled = jax.jit(run, in_shardings=jax.sharding.make_single_device_sharding(device)).lower(*operands).compile()
    assert count_kernels(compiled.as_text()).total() == 1

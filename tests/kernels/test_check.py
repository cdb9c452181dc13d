"""The kernel check, on the CPU's kernels and on interpreted ones, with faults planted in them."""

import json
import logging
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import maxmoe
from maxmoe.commands import cli
from maxmoe.kernels import choice
from maxmoe.kernels.attention.cpu import CpuAttention
from maxmoe.kernels.checking import check
from maxmoe.kernels.checking.cases import ExpertShape, skewed_sizes
from maxmoe.kernels.gmm.backend import Product
from maxmoe.kernels.gmm.cpu import CpuBackend
from maxmoe.kernels.gmm.selection import MatmulChoice, choose_backends
from maxmoe.kernels.gmm.triton import Tiling
from maxmoe.kernels.passes.cpu import CpuPasses
from maxmoe.kernels.passes.selection import passes_beside
from maxmoe.model import kernel_check
from maxmoe.parallel.hardware import CHIPS
from maxmoe.parallel.mesh import build_mesh
from maxmoe.parallel.target import HOST, Target
from tests.kernels.attention_formula import host_attention

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_verdicts(monkeypatch):
    monkeypatch.setattr(choice, "_REJECTED", set())
    monkeypatch.setattr("maxmoe.kernels.gmm.selection._FASTEST_TILINGS", {})


def checked(**keys):
    """The findings, and the kernels that a model then gets."""
    config = maxmoe.load_config(
        num_experts=8, base_moe_mlp_dim=64, max_target_length=32, per_device_batch_size=4, **keys
    )
    findings = kernel_check.check_kernels(config, build_mesh(config.mesh, jax.devices()[:1]))
    backends = choose_backends(config.kernels, config.tiles, config.quantization, HOST)
    return findings, backends.wi, host_attention()


WINDOWS = {"sliding_window_size": 8, "sliding_window_pattern": [True, False], "attention_sink": True}


@pytest.mark.parametrize("keys", [{}, {"quantization": "fp8_block"} | WINDOWS])
def test_right_kernels_pass_and_stay(keys):
    findings, matmul, attention = checked(**keys)
    assert len(findings) == 6 + (2 if keys else 1)
    assert all(finding.passed and finding.tflops_per_second > 0 for finding in findings)
    assert isinstance(matmul, CpuBackend) and isinstance(attention, CpuAttention)


def test_each_mixer_is_checked_at_its_own_head_sizes():
    sizes = {"head_dim": 8, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12}
    sizes |= {"base_num_decoder_layers": 5, "gdn_key_head_dim": 20, "kda_head_dim": 24, "mamba_state_dim": 40}
    findings, _, _ = checked(mixer_pattern="global,mla,gated_delta_net,kda,mamba2", gmm_backend="xla", **sizes)
    assert [finding.name.split(", ")[-1] for finding in findings] == [
        *("heads of 8 and 8", "heads of 24 and 12"),
        *("states of 40 x 64", "states of 20 x 128", "states of 24 x 24"),
    ]
    assert all(finding.passed for finding in findings)


def one_row_lost(product, result, sizes):
    return result.at[sizes[0] - 1].set(0) if product is Product.DLHS else result


def empty_group_unwritten(product, result, sizes):
    return jnp.where(sizes[:, None, None] > 0, result, jnp.nan) if product is Product.DRHS else result


def refused(product, result, sizes):
    raise NotImplementedError("no such instruction")


@pytest.mark.parametrize(
    ("fault", "named"), [(one_row_lost, "cpu wi dlhs"), (empty_group_unwritten, "cpu wi drhs"), (refused, "no such")]
)
def test_a_wrong_grouped_matmul_is_named_and_replaced(fault, named, monkeypatch, caplog):
    right = CpuBackend.multiply_values
    monkeypatch.setattr(CpuBackend, "multiply_values", lambda *x: fault(x[1], right(*x), x[4]))
    with caplog.at_level(logging.WARNING):
        _, matmul, attention = checked()
    assert named in caplog.text and "xla takes its place" in caplog.text
    assert matmul.name == "xla" and isinstance(attention, CpuAttention)


def test_wrong_peaks_are_found_where_the_run_needs_them(monkeypatch):
    findings, _, attention = checked(use_qk_clip=True, gmm_backend="xla")
    assert [finding.passed for finding in findings] == [True, True] and isinstance(attention, CpuAttention)

    forward = CpuAttention.forward
    monkeypatch.setattr(CpuAttention, "forward", lambda *x: (found := forward(*x))._replace(peaks=found.log_sums))
    findings, _, attention = checked(use_qk_clip=True, gmm_backend="xla")
    assert [finding.passed for finding in findings] == [True, False] and attention.describe().startswith("xla")


def test_attention_that_looks_across_documents_is_replaced(monkeypatch):
    monkeypatch.setattr(CpuAttention, "ranges", lambda _, visibility: visibility.ranges().at[..., 0].set(0))
    findings, matmul, attention = checked()
    assert [finding.passed for finding in findings] == [True] * 6 + [False]
    assert matmul.name == "cpu" and attention.describe().startswith("xla")


def test_wrong_passes_are_replaced_and_the_matmul_stays(monkeypatch):
    config = maxmoe.load_config()
    matmul = choose_backends(config.kernels, config.tiles, "", HOST).wi
    assert isinstance(passes_beside(matmul), CpuPasses)
    right = CpuPasses.sum_rows
    monkeypatch.setattr(CpuPasses, "sum_rows", lambda *x, **named: right(*x, **named).at[3].set(0))
    (finding,) = check.run_checks([check.passes_check(HOST, config.mlp, 40, "bfloat16")])
    assert not finding.passed and not finding.fault
    assert not isinstance(passes_beside(matmul), CpuPasses)
    assert choose_backends(config.kernels, config.tiles, "", HOST).wi == matmul


def test_the_fastest_tiling_is_used_and_remembered(monkeypatch, tmp_path):
    monkeypatch.setattr("maxmoe.kernels.timing.build.cache_directory", lambda: tmp_path)
    monkeypatch.setattr(check, "_WORTH_TUNING_FLOPS", 0)
    monkeypatch.setattr("maxmoe.kernels.gmm.triton.TritonBackend.tilings", lambda *_: [Tiling(64, 64, 4), winner])
    winner, seconds = Tiling(128, 128, 8), [1, 2] * 6
    monkeypatch.setattr(check, "time_calls", lambda *_: seconds.pop())
    for _ in range(2):  # A second timing would find no seconds left.
        findings, matmul, _ = checked(gmm_backend="triton", attention="dot_product", fuse_experts=False)
        assert all(finding.passed for finding in findings) and not seconds
        assert dict(matmul.tuned) == dict.fromkeys(Product, winner)


def test_wrong_fused_experts_are_replaced_and_the_matmul_stays(monkeypatch, caplog):
    monkeypatch.setattr("maxmoe.kernels.pallas.triton.Span.through", lambda span, _: span)  # It forgets to gather.
    config = maxmoe.load_config(gmm_backend="triton", base_moe_mlp_dim=48)
    matmul = MatmulChoice(HOST, config.kernels, config.tiles, "", "bfloat16")
    assert choose_backends(config.kernels, config.tiles, "", HOST).fused
    checks = [check.fusion_check(matmul, ExpertShape(4, 40, 48, 64), config.mlp, x) for x in (False, True)]
    assert [finding.passed for finding in check.run_checks(checks)] == [True, False]
    backends = choose_backends(config.kernels, config.tiles, "", HOST)
    assert backends.wi.name == "triton" and not backends.fused and "fused experts, 64 x 40 x 48" in caplog.text


def test_the_groups_are_skewed_with_an_empty_one_and_spare_rows():
    sizes = skewed_sizes(4096, 16)
    assert {0, 1} <= set(sizes) and sizes.max() > 2 * np.median(sizes) and sizes.sum() < 4096


@pytest.mark.parametrize("is_right", [True, False])
def test_the_command_prints_a_table_and_writes_its_report(is_right, monkeypatch, capsys):
    if not is_right:
        monkeypatch.setattr(CpuAttention, "ranges", lambda *_: refused(None, None, None))
    keys = ["max_target_length=32", "moe_quant=w4a16", "moe_runner=triton", "report_file=report.json"]
    assert cli.run(["check", "base.yml", *keys]) == (0 if is_right else 1)
    report, output = json.loads(Path("report.json").read_text()), capsys.readouterr().out
    assert report["passed"] == is_right and ("WRONG no such instruction" in output) != is_right
    assert len(report["kernels"]) == 7 and report["kernels"][-2]["name"] == "triton runner, w4a16"
    assert report["kernels"][-1]["name"].startswith("cpu paged attention")
    for kernel in report["kernels"]:
        assert kernel["name"] in output
        assert kernel["relative_error"] < 0.06 if kernel["passed"] else kernel["tflops_per_second"] is None


def test_training_checks_only_accelerators_and_only_if_asked(monkeypatch):
    calls, mesh = [], jax.sharding.Mesh(jax.devices()[:1], ["fsdp"])
    monkeypatch.setattr(kernel_check, "check_kernels", lambda config, _: calls.append(config.kernel_check))
    kernel_check.check_before_training(maxmoe.load_config(), mesh)
    assert not calls
    monkeypatch.setattr(Target, "of", lambda _: Target.of_chip(CHIPS["v6e"]))
    for wanted in (False, True):
        kernel_check.check_before_training(maxmoe.load_config(kernel_check=wanted), mesh)
    assert calls == [True]

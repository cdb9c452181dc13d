import json
from pathlib import Path

import pytest

from maxmoe.commands import cli
from maxmoe.io.errors import InputError
from maxmoe.parallel.hardware import parse_topology

RECIPE = "recipes/deepseek3-671b-bf16-tpu7x-512.yml"


def plan(*words):
    assert cli.run(["plan", *words, "report_file=report.json"]) == 0
    return json.loads(Path("report.json").read_text())


def test_the_pod_recipe_fits_at_batch_8_and_not_at_32(capsys):
    report = plan(RECIPE)
    assert (report["fits"], report["total_params"] // 10**9, report["active_params"] // 10**9) == (True, 671, 37)
    assert report["hbm_bytes_by_part"]["optimizer"] == pytest.approx(671e9 * (2 + 4) / 512, rel=0.01)
    assert "roofline estimate" in capsys.readouterr().out
    assert not plan(RECIPE, "per_device_batch_size=32")["fits"]


def test_a_batch_that_the_tpu_compiler_refused_is_not_said_to_fit(capsys):
    report = plan(RECIPE, "per_device_batch_size=16")
    assert (report["fits"], report["needs_train_compile"]) == (False, True)
    assert "94.7 GiB, only train_compile can tell" in capsys.readouterr().out


def test_the_printed_keys_can_be_pasted(capsys):
    words = ["base.yml", "model_name=qwen3-30b-a3b", "compile_topology=h100-80gb-8", "compile_topology_num_slices=2"]
    own = plan(*words, "per_device_batch_size=64")
    output = capsys.readouterr().out
    best = plan(*words, "per_device_batch_size=64", *output.split("Best: ")[1].split())
    assert "This is an estimate" in output
    assert (own["fits"], best["fits"], best["flops_per_step"]) == (False, True, own["flops_per_step"])


def test_no_layout_is_offered_for_a_model_that_the_devices_cannot_hold(capsys):
    report = plan("base.yml", "model_name=deepseek3-671b", "compile_topology=h100-80gb-8")
    assert (report["fits"], report["needs_train_compile"], report["best_layout"]) == (False, False, None)
    assert "No layout fits" in capsys.readouterr().out


@pytest.mark.slow
def test_the_best_layout_fits_where_the_configs_own_does_not():
    words = ["base.yml", "model_name=deepseek3-671b", "compile_topology=v5p-1024", "max_target_length=4096"]
    words += ["per_device_batch_size=4", "ici_data_parallelism=16"]
    own = plan(*words)
    best = plan(*words, *(f"{key}={value}" for key, value in own["best_layout"].items()))
    assert (own["fits"], best["fits"]) == (False, True)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "cards"), [("qwen3-30b", 8), ("glm4.5-355b", 160), ("deepseek3-671b", 256)])
def test_the_gpu_recipes_are_planned_on_their_nodes(model, cards, capsys):
    report = plan(f"recipes/{model}-bf16-h100-{cards}.yml")
    assert report["fits"] != report["needs_train_compile"] and report["hbm_capacity_bytes"] == int(0.9 * (79 << 30))
    assert report["hbm_bytes_by_part"]["weights"] == pytest.approx(report["total_params"] * 4 / cards, rel=0.01)
    assert report["step_seconds_bound"] >= report["flops_per_step"] / cards / 989e12
    assert f"{cards} NVIDIA H100" in capsys.readouterr().out


@pytest.mark.slow
def test_a_model_that_no_node_holds_is_sharded_across_nodes():
    words = ["base.yml", "model_name=qwen3-235b-a22b", "compile_topology=b200-8", "compile_topology_num_slices=8"]
    own = plan(*words)
    best = plan(*words, *(f"{key}={value}" for key, value in own["best_layout"].items()))
    assert (own["fits"], best["fits"]) == (False, True)
    assert best["hbm_bytes_by_part"]["weights"] == pytest.approx(own["hbm_bytes_by_part"]["weights"] / 8, rel=0.1)


def test_most_tokens_cross_the_network_when_experts_span_nodes():
    words = ["base.yml", "compile_topology=h100-80gb-8", "compile_topology_num_slices=2", "ici_expert_parallelism=8"]
    report = plan(*words, "dcn_expert_parallelism=2", "per_device_batch_size=64")
    to_the_other_node = report["traffic_bytes_by_axis"]["expert"] * 8 / 15
    assert report["step_seconds_bound"] == pytest.approx(to_the_other_node / 12.5e9, rel=0.03)  # Weights travel too.


def test_a_step_must_fit_the_share_of_a_card_that_train_gives_to_xla(monkeypatch, capsys):
    words = ["base.yml", "model_name=mixtral-8x7b", "compile_topology=h100-80gb-1", "base_num_decoder_layers=1"]
    monkeypatch.delenv("XLA_PYTHON_CLIENT_MEM_FRACTION", raising=False)
    report = plan(*words)
    assert report["hbm_capacity_bytes"] == pytest.approx(0.9 * 79 * 2**30)
    assert report["fits"]
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", str(1.05 * report["hbm_bytes"] / (79 * 2**30)))
    assert not plan(*words)["fits"]
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "most")
    assert cli.run(["plan", *words]) == 2 and "must be a share" in capsys.readouterr().err


def test_traffic_is_two_gathers_a_reduce_scatter_and_an_all_reduce():
    sizes = ["base_num_decoder_layers=200", "base_emb_dim=1024", "compile_topology=v6e-8"]
    report = plan("base.yml", *sizes, "compile_topology_num_slices=2")
    params = report["total_params"]
    expected = {"fsdp": 3 * params * 2 * 7 / 8, "data": 2 * params / 8 * 4 * 1 / 2}
    assert report["traffic_bytes_by_axis"] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("name", "shape", "devices"),
    [
        ("tpu7x-512", (4, 8, 8), 512),
        ("v5p-1024", (8, 8, 8), 512),
        ("v5p-8", (2, 2, 1), 4),
        ("v5litepod-32", (4, 8), 32),
    ],
)
def test_slices_by_name(name, shape, devices):
    assert (parse_topology(name).shape, parse_topology(name).devices) == (shape, devices)


@pytest.mark.parametrize(("name", "message"), [("v6e-100", "v6e-64 and v6e-128"), ("h100", "not a TPU slice")])
def test_an_unknown_slice_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        parse_topology(name)

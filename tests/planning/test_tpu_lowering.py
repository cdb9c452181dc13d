"""Every case of test_tpu.py, lowered for a TPU without its compiler. This says nothing of VMEM or of fit."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from jax._src import tpu_info

import maxmoe
from maxmoe.commands.train_compile import steps_for_topology
from maxmoe.kernels.gmm.tiles import resolve_tiles
from maxmoe.parallel.hardware import CHIPS
from maxmoe.parallel.target import Target
from tests.planning import test_tpu as compiled
from tests.planning.test_tpu import KEYS
from tests.planning.tpu_stand_in import lowered_text, play, stand_in

pytest.importorskip("tokamax")


@pytest.fixture(autouse=True)
def without_libtpu(monkeypatch):
    stand_in(monkeypatch)
    resolve_tiles.cache_clear()
    yield
    tpu_info.get_tpu_info.cache_clear()


def lowers(test):
    """Gives a test the cases of the compiled one that it stands for."""

    def decorate(function):
        function.stands_for, function.pytestmark = test, getattr(test, "pytestmark", [])
        return function

    return decorate


def test_every_compiled_test_has_one_here():
    here = {
        function.stands_for
        for function in globals().values()
        if inspect.isfunction(function) and hasattr(function, "stands_for")
    }
    assert here == {function for name, function in vars(compiled).items() if name.startswith("test_")}


def text_of(path="base.yml", **keys):
    return lowered_text(steps_for_topology(maxmoe.load_config(path, **keys)))


def expert_kernels(text):
    """Each grouped matmul's operand types."""
    calls = re.findall(r'@tpu_custom_call\(.*kernel_name = "(.*?)".* : \((.*)\) ->', text)
    return [operands for name, operands in calls if "splash" not in name]


@lowers(compiled.test_a_train_step_compiles_for_tpu7x)
def test_a_train_step_lowers_for_tpu7x(backend, quantization):
    text = text_of(**KEYS, **backend, quantization=quantization, attention="dot_product" if backend else "autoselected")
    eight_bit = {tuple(re.findall(r"f8E\dM\d", operands)) for operands in expert_kernels(text)}
    assert len(expert_kernels(text)) >= 6 and ("splash" in text) != bool(backend)
    assert eight_bit == ({("f8E4M3", "f8E4M3"), ("f8E4M3", "f8E5M2"), ("f8E5M2", "f8E4M3")} if quantization else {()})


@lowers(compiled.test_other_chips)
def test_other_chips(keys):
    kernels = expert_kernels(text_of(**KEYS | keys))
    assert len(kernels) >= 6 and all(re.search(r"xi8>|f8E4M3", operands) for operands in kernels)


@pytest.mark.slow
@lowers(compiled.test_a_mesh_that_does_not_follow_the_torus_needs_leave_to_split_it)
def test_a_mesh_of_64_chips():
    script = f"""
import pytest, maxmoe
from maxmoe.commands.train_compile import steps_for_topology
from tests.planning.tpu_stand_in import lowered_text, stand_in
stand_in(pytest.MonkeyPatch())
keys = {KEYS | {"compile_topology": "v5p-128", "ici_data_parallelism": 2, "allow_split_physical_axes": True}}
steps = steps_for_topology(maxmoe.load_config(**keys))
assert steps.mesh.shape["fsdp"] == 32 and "@tpu_custom_call" in lowered_text(steps)"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "64"}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=Path(__file__).parents[2], check=True)


@lowers(compiled.test_the_pod_recipe_compiles_with_its_flags_at_a_small_size)
def test_the_pod_recipe_lowers_with_its_flags_at_a_small_size():
    text = text_of(compiled.RECIPE, **compiled.SMALL_RECIPE)
    assert "--xla_tpu_scoped_vmem_limit_kib" in os.environ["LIBTPU_INIT_ARGS"]
    assert len(expert_kernels(text)) >= 6 and "splash" in text and "reduce_scatter" in text


@pytest.fixture
def lowering_each_traced_step(monkeypatch):
    """The tests of tiles only trace a step, so they run here as they are, and each such step is lowered too."""

    def lowered_steps(config):
        steps = steps_for_topology(config)
        assert expert_kernels(lowered_text(steps))
        return steps

    monkeypatch.setattr(compiled, "steps_for_topology", lowered_steps)


@lowers(compiled.test_18_distinct_tiles_each_reach_their_pass_and_axis)
def test_18_distinct_tiles(lowering_each_traced_step, backend):
    compiled.test_18_distinct_tiles_each_reach_their_pass_and_axis(backend)


@lowers(compiled.test_heuristic_tiles_differ_from_explicit_ones_in_every_pass_and_are_logged)
def test_heuristic_tiles(lowering_each_traced_step, caplog):
    compiled.test_heuristic_tiles_differ_from_explicit_ones_in_every_pass_and_are_logged(caplog)


@lowers(compiled.test_a_tile_that_overflows_vmem_is_a_short_error_that_offers_a_fit)
def test_a_tile_that_overflows_vmem(lowering_each_traced_step, backend):
    compiled.test_a_tile_that_overflows_vmem_is_a_short_error_that_offers_a_fit(backend)


@lowers(compiled.test_the_command_reports_and_saves_a_step_that_train_refuses_on_other_hardware)
def test_the_default_step_has_megablox_and_splash():
    text = text_of(**KEYS)
    assert all(name in text for name in ("megablox_fwd", "megablox_dlhs", "megablox_drhs", "splash", "all_gather"))


@lowers(compiled.test_a_step_that_does_not_fit_says_so_briefly)
def test_a_step_that_is_too_large_still_lowers():
    text = text_of(**KEYS | compiled.TOO_LARGE)
    assert f"tensor<{2**23}x256xf32>" in text and "splash" in text


@lowers(compiled.test_the_batch_split_schedule_has_more_overlapped_token_collectives)
def test_the_batch_split_schedule_has_real_token_collectives_between_its_barriers():
    plain, split = (text_of(**compiled.SPLITTABLE, use_batch_split_schedule=is_on) for is_on in (False, True))
    assert split.count("ragged_all_to_all") > plain.count("ragged_all_to_all") > 0
    assert split.count("optimization_barrier") > plain.count("optimization_barrier")


@lowers(compiled.test_the_samplers_fused_experts_compile_at_deepseeks_size)
def test_the_samplers_fused_experts_lower_at_deepseeks_size(monkeypatch, format):
    play(monkeypatch, CHIPS["tpu7x"])
    run, operands = compiled.fused_experts(format, Target.of_chip(CHIPS["tpu7x"]))
    assert jax.jit(run).trace(*operands).lower(lowering_platforms=("tpu",)).as_text().count("@tpu_custom_call") == 2


@lowers(compiled.test_paged_attention_compiles_at_published_sizes)
def test_paged_attention_lowers_at_published_sizes(monkeypatch, shape):
    play(monkeypatch, CHIPS["tpu7x"])
    run, operands = compiled.paged_attention("pallas", shape, Target.of_chip(CHIPS["tpu7x"]))
    assert jax.jit(run).trace(*operands).lower(lowering_platforms=("tpu",)).as_text().count("@tpu_custom_call") == 1

"""Every key has an effect. Those that no test of a feature turns are turned here, each on the part that reads it."""

import functools
import re
import zlib
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import maxmoe
from maxmoe.checkpoint.storage.writer import CheckpointWriter
from maxmoe.config.schema import Config
from maxmoe.generation.choice import Strategy
from maxmoe.kernels.attention.splash import SplashAttention
from maxmoe.kernels.attention.visibility import Visibility
from maxmoe.kernels.quant.recipes import choose_recipe
from maxmoe.model.declaring import declare_shapes
from maxmoe.model.layers import rope, weights
from maxmoe.parallel.mesh import build_mesh
from maxmoe.parallel.process import hosts
from maxmoe.training.optim import optimizer, spikes
from maxmoe.training.reporting.profiler import Profiler
from tests.support import small_config


def test_every_key_is_named_in_some_test():
    text = "".join(path.read_text() for path in Path(__file__).parents[1].rglob("*.py"))
    keys = [
        key for key in Config.section_of_key() if not re.match(r"w[io]_tile_", key)
    ]  # Their tests spell them by parts.
    assert [key for key in keys if not re.search(rf"\b{key}\b", text)] == []


@pytest.mark.parametrize("seed", [0, 7])
def test_a_first_weight_is_drawn_from_the_seed_and_its_name(seed):
    found = weights.values(maxmoe.load_model(small_config(init_weights_seed=seed)))
    for name, std in (("embedding", 1), ("moe_layers/experts/down", 8**-0.5)):
        key = jax.random.fold_in(jax.random.key(seed), np.uint32(zlib.crc32(name.encode())))
        np.testing.assert_allclose(found[name], std * jax.random.normal(key, found[name].shape), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("given", "key", "added"),
    [
        ({"attention_bias": True}, "attention_out_bias", {"attention/out_bias"}),
        ({}, "attention_sink", {"attention/sinks"}),
        ({}, "router_logit_bias", {"router/logit_bias"}),
        ({}, "mlp_bias", {f"{mlp}/{part}_bias" for mlp in ("mlp", "experts") for part in ("gate", "up", "down")}),
    ],
)
def test_keys_that_add_weights(given, key, added):
    off, on = (weights.values(declare_shapes(small_config(**given, **{key: x})).moe_layers) for x in (False, True))
    assert on.keys() - off.keys() == added


def test_a_tied_heads_logits_are_normalized():
    tied = functools.partial(small_config, logits_via_embedding=True)
    assert [declare_shapes(tied(normalize_embedding_logits=x)).logit_scale for x in (True, False)] == [16**-0.5, 1]


def test_rope_keys_follow_their_formulas():
    def of(**keys):
        return maxmoe.load_config(**keys).rope

    plain = rope.frequencies(of(), 32)
    np.testing.assert_allclose(rope.frequencies(of(rope_linear_scaling_factor=4), 32), plain / 4)
    llama = {"llama3_rope_factor": 5, "llama3_low_freq_factor": 2, "llama3_high_freq_factor": 9}
    stretched = rope.frequencies(of(rope_type="llama3.1", llama3_original_context=300, **llama), 32)
    np.testing.assert_allclose(stretched, plain * np.interp(300 * plain / (2 * np.pi), [2, 9], [1 / 5, 1]))
    assert of(rope_type="yarn", rope_attention_factor=1.5).rotary_gain == 1.5
    assert of(rope_type="yarn", max_position_embeddings=4096).latent_score_scale == 1
    assert of(rope_type="yarn", max_position_embeddings=4097).latent_score_scale > 1


def test_each_calibration_key_bounds_its_own_operand():
    config = maxmoe.load_config(
        quantization="fp8_full",
        weight_quantization_calibration_method="fixed,-1,1",
        act_quantization_calibration_method="fixed,-2,2",
        bwd_quantization_calibration_method="fixed,-3,3",
    )
    recipe, large = choose_recipe(config.numerics), np.full((1, 1), 9.0, np.float32)
    clamped = [x(large, (1, 1)).dequantized().item() for x in (recipe.weights, recipe.activations, recipe.gradients)]
    assert clamped == pytest.approx([1, 2, 3])


@functools.cache
def splash_program(**keys):
    kernel, heads = SplashAttention(maxmoe.load_config(**keys).splash, 0), np.zeros((1, 512, 1, 128), np.float32)
    attend = jax.grad(lambda x: kernel(x, x, x, Visibility(np.ones((1, 512), np.int32))).sum())
    return re.sub(r"0x[0-9a-f]+", "", str(jax.make_jaxpr(attend)(heads)))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((key, 128) for key in ("sa_block_kv_compute", "sa_block_q_dkv", "sa_block_kv_dkv_compute")),
        *((key, 128) for key in ("sa_block_q_dq", "sa_block_kv_dq")),
        *((key, "SEQ_MINOR") for key in ("sa_q_layout", "sa_v_layout")),
    ],
)
def test_a_splash_key_changes_the_kernels(key, value):
    assert splash_program(**{key: value}) != splash_program()


def test_the_same_splash_keys_give_the_same_kernels():
    assert splash_program(sa_q_layout="HEAD_DIM_MINOR") == splash_program()


def test_cost_estimates_reach_tokamaxs_kernels():
    pytest.importorskip("tokamax")
    program = splash_program(use_tokamax_splash=True, cost_estimate_flops_fwd=111222, cost_estimate_flops_bwd=333444)
    assert re.findall(r"flops=(\d+)", program) == ["111222", "333444"]


@pytest.mark.parametrize(
    "key",
    ["dcn_fsdp_transpose_parallelism", "dcn_context_parallelism", "dcn_tensor_parallelism", "dcn_expert_parallelism"],
)
def test_an_axis_across_slices(key):
    mesh = build_mesh(small_config(**{key: 2}).mesh, jax.devices())
    halves = np.moveaxis(mesh.device_ids, mesh.axis_names.index(key[4:].removesuffix("_parallelism")), 0)
    assert halves.reshape(2, 4).tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_the_keys_of_joining_other_hosts(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    for name, value in {"COORDINATOR_ADDRESS": "127.0.0.1:1", "NUM_PROCESSES": "2", "PROCESS_ID": "1"}.items():
        monkeypatch.setenv(f"JAX_{name}", value)
    hosts.join_cluster(small_config(skip_jax_distributed_system=True).run)
    hosts.join_cluster(small_config(jax_distributed_initialization_timeout=7).run)
    assert [options["initialization_timeout"] for options in calls] == [7]


FIRST, SECOND, PARAMETER = np.random.default_rng(0).normal(size=(3, 8, 4)).astype(np.float32)


def second_update(**keys):
    built = optimizer.Optimizer(maxmoe.load_config(**keys), {"w": True}, ["w"])

    @jax.jit
    def run(params):
        moments = built.update(params, {"w": FIRST}, built.initial_moments(params), 1.0, 0)[1]
        return built.update(params, {"w": SECOND}, moments, 1.0, 1)[0]["w"]

    return PARAMETER - np.asarray(run({"w": PARAMETER}))


def test_adams_keys_follow_its_formula():
    mean = (0.6 * 0.4 * FIRST + 0.4 * SECOND) / (1 - 0.6**2)
    square = (0.7 * 0.3 * FIRST**2 + 0.3 * SECOND**2) / (1 - 0.7**2)
    found = second_update(adam_b1=0.6, adam_b2=0.7, adam_eps_root=0.5, adam_weight_decay=0)
    np.testing.assert_allclose(found, mean / np.sqrt(square + 0.5), atol=1e-5)


def test_muons_keys_set_momentum_decay_and_scale():
    plain = second_update(opt_type="muon", muon_beta=0)
    assert np.abs(second_update(opt_type="muon") - plain).max() > 0.1
    found = second_update(opt_type="muon", muon_beta=0, muon_weight_decay=0.5, muon_consistent_rms=0.2)
    np.testing.assert_allclose(found, 0.2 * np.sqrt(8) * plain + 0.5 * PARAMETER, atol=1e-4)


@pytest.mark.parametrize(("factor", "is_skipped"), [(2.9, True), (3.1, False)])
def test_a_spike_is_that_many_deviations(factor, is_skipped):
    config = maxmoe.load_config(skip_step_on_spikes=True, skip_step_interval=2, skip_step_scaling_factor=factor)
    assert spikes.judge(config.optimizer, np.float32([[1, 3], [1, 3]]), np.float32([5, 2]))[0] == is_skipped


def test_profiles_start_and_repeat_at_their_steps(monkeypatch):
    events = []
    monkeypatch.setattr(jax.profiler, "start_trace", lambda _: events.append(("start", step)))
    monkeypatch.setattr(jax.profiler, "stop_trace", lambda: events.append(("stop", step)))
    keys = {"skip_first_n_steps_for_profiler": 3, "profiler_steps": 2, "profile_periodically_period": 10}
    profiler = Profiler(maxmoe.load_config(profiler="xplane", **keys).reporting, "run", first_step=100, end_step=120)
    for step in range(100, 120):
        profiler.before_step(step, None)
    assert events == [("start", 103), ("stop", 105), ("start", 113), ("stop", 115)]


def test_a_checkpoints_storage_keys(monkeypatch):
    limits, initialize = [], ocp.PyTreeCheckpointHandler.__init__

    def noting_the_limit(handler, **options):
        limits.append(options.get("save_concurrent_gb"))
        initialize(handler, **options)

    def data_files(name, **keys):
        config = maxmoe.load_config(run_name=name, async_checkpointing=False, **keys)
        noise = np.random.default_rng(0).normal(size=(4, 128, 128)).astype(np.float32)
        CheckpointWriter(config, 1).save(1, {"weights": {"w": jax.device_put(noise)}})
        return len(list(Path(config.directory).glob("checkpoints/1/arrays/ocdbt.process_0/d/*")))  # Whole already.

    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "__init__", noting_the_limit)
    many = data_files("b", checkpoint_storage_target_data_file_size_bytes=20_000, checkpoint_storage_concurrent_gb=3)
    assert many > data_files("a") > 0
    assert 3 in limits


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("greedy", (0, 0, 1)),
        ("weighted", (0.5, 0, 1)),
        ("topk", (0.5, 7, 1)),
        ("nucleus", (0.5, 0, 0.9)),
        ("composite", (0.5, 7, 0.9)),
    ],
)
def test_each_sampling_strategy_takes_its_own_keys(name, expected):
    keys = {"decode_sampling_temperature": 0.5, "decode_sampling_top_k": 7, "decode_sampling_nucleus_p": 0.9}
    assert Strategy.of(maxmoe.load_config(decode_sampling_strategy=name, **keys).sampling) == expected

"""Adapters and packed experts in the model: their numbers against merged weights, on any mesh, and their cost."""

import functools
import re

import jax
import numpy as np
import pytest

import maxmoe
from maxmoe.checkpoint.weights import load_arrays
from maxmoe.io.errors import InputError
from maxmoe.kernels.quant.formats import QUANT_FORMATS
from maxmoe.model.declaring import initialize
from maxmoe.model.layers import weights
from maxmoe.model.layers.tuned import factor_names
from maxmoe.model.sources.adapters import adapter_shapes, beside_adapters, weight_shapes
from maxmoe.model.sources.packed import load_packed, widened_layer
from maxmoe.model.sources.seeded import Seeded
from maxmoe.model.sources.source import Overlay, read_part, whole
from maxmoe.training.state import new_state
from tests.kernels import packed_formula
from tests.support import assert_trees_close, packed_batch, shaped, small_config, small_steps
from tests.tuning.helpers import LORA, RandomAdapters

SIZES = {"base_emb_dim": 32, "base_moe_mlp_dim": 64, "base_num_decoder_layers": 2, "num_experts": 4}
SIZES |= {"num_experts_per_tok": 2, "n_routing_groups": -1, "mlp_bias": True, "mtp_num_layers": 0}
ONE_LAYER = SIZES | {"base_num_decoder_layers": 1, "first_num_dense_layers": 0, "shared_experts": 0}
# One name for each format of weights.
PACKED = sorted({x.weights: name for name, x in QUANT_FORMATS.items() if "float" not in x.weights.element}.values())


def random_source(config):
    adapters = RandomAdapters(config)
    return Overlay(Seeded(config), adapters, adapters.shapes)


def read_all(source, config):
    return {name: read_part(source, name, whole(x), np.float32) for name, x in weight_shapes(config).items()}


def loss_and_gradients(**keys):
    steps = small_steps(**SIZES | LORA | keys)
    arrays = load_arrays(steps.model, random_source(steps.config))
    terms, gradients = jax.device_get(jax.jit(steps.gradients)(arrays, shaped(steps, packed_batch())))
    return terms.loss, gradients


@functools.cache
def plain_gradients():
    steps = small_steps(**SIZES)
    return functools.partial(jax.jit(steps.gradients), batch=shaped(steps, packed_batch()))


def by_the_chain_rule(qtype=""):
    """A model without adapters runs on W + scale x A B, and NumPy turns its gradients into those of A and B."""
    config = small_config(**SIZES | LORA, lora_weight_qtype=qtype)
    arrays, scale = read_all(beside_adapters(random_source(config), config), config), 1.5
    factors = factor_names(adapter_shapes(config))
    plain = {name: x for name, x in arrays.items() if "_lora_" not in name}
    terms, whole_gradients = plain_gradients()(
        plain | {name: plain[name] + scale * arrays[a] @ arrays[b] for name, (a, b) in factors.items()}
    )
    gradients = dict.fromkeys(adapter_shapes(config), 0)
    for name, (a, b) in factors.items():
        gradients[a] += scale * np.asarray(whole_gradients[name]) @ arrays[b].swapaxes(-1, -2)
        gradients[b] += scale * arrays[a].swapaxes(-1, -2) @ np.asarray(whole_gradients[name])
    return np.float32(terms.loss), gradients


ON_EIGHT = {"cpu_devices": 8, "ici_tensor_parallelism": 2, "ici_expert_parallelism": 2, "ici_fsdp_parallelism": 2}
SPLIT = {"use_batch_split_schedule": True, "batch_split_factor": 2, "cpu_devices": 2, "per_device_batch_size": 4}


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {},
        ON_EIGHT | {"per_device_batch_size": 0.5, "gradient_accumulation_steps": 2, "remat_policy": "full"},
        ON_EIGHT | {"per_device_batch_size": 1, "lora_weight_qtype": "w4a16"},
        SPLIT | {"lora_weight_qtype": "nvfp4"},
    ],
    ids=["one device", "a mesh with accumulation", "a mesh with packed experts", "the batch split"],
)
def test_loss_and_gradients_are_those_of_the_merged_weights(keys):
    assert_trees_close(loss_and_gradients(**keys), by_the_chain_rule(keys.get("lora_weight_qtype", "")), 1e-4)


@pytest.mark.slow
def test_in_fp8_the_gradients_stay_near_and_the_adapters_are_not_quantized():
    keys = {"quantization": "fp8", "lora_weight_qtype": "mxfp8"}
    (loss, gradients), (expected_loss, expected) = loss_and_gradients(**keys), by_the_chain_rule("mxfp8")
    ours, exact = (np.concatenate([x[name].ravel() for name in sorted(x)]) for x in (gradients, expected))
    assert loss == pytest.approx(expected_loss, rel=0.02)
    assert 0.9 < ours @ exact / np.linalg.norm(ours) / np.linalg.norm(exact) < 0.99999
    products = grouped_products(**ONE_LAYER, **LORA | {"lora_rank": 3}, **keys)
    assert {"f8E4M3FN" in line for line in products if re.search(r"[<x]3x", line)} == {False}
    assert {"f8E4M3FN" in line for line in products if not re.search(r"[<x]3x", line)} == {True, False}  # The head.


def grouped_products(**keys):
    """The types of each product in the lowered step. On a CPU the dense ones are grouped too, with one group."""
    text = small_steps(**keys).lower_train().as_text()
    assert not re.search(r"dot_general.*-> tensor<(\d+x)*4x(32x64|64x32)x", text)  # As a merged copy would be.
    return [line.rpartition(" : ")[2] for line in text.splitlines() if "maxmoe_grouped_matmul" in line]


@pytest.mark.slow
def test_frozen_weights_get_no_gradient_product():
    def weight_gradients(**keys):
        results = (line.rpartition("-> tensor<")[2].split("x")[:-1] for line in grouped_products(**ONE_LAYER | keys))
        return {tuple(map(int, shape)) for shape in results if len(shape) == 3}

    assert weight_gradients() >= {(4, 32, 64), (4, 64, 32), (1, 32, 264)}
    assert weight_gradients(trainable_parameters_mask=["experts/down$", "embedding"]) == {(4, 64, 32)}
    with_adapters = weight_gradients(**LORA | {"lora_rank": 3}, remat_policy="full")
    assert with_adapters >= {(4, 32, 3), (4, 3, 64)} and all(3 in shape for shape in with_adapters)


@pytest.mark.slow
def test_a_new_adapter_changes_no_logit():
    tokens, models = packed_batch().inputs, [maxmoe.load_model(small_config(**ONE_LAYER | x)) for x in ({}, LORA)]
    np.testing.assert_array_equal(*(model.logits(tokens) for model in models))


@pytest.mark.slow
def test_over_a_bfloat16_base_adapters_learn_in_float32_and_nothing_else_moves():
    keys = {"dtype": "bfloat16", "weight_dtype": "bfloat16", "routed_bias_update_rate": 0.1, "adam_weight_decay": 0.5}
    steps = small_steps(**ONE_LAYER | LORA | keys, learning_rate=1e-6, warmup_steps_fraction=0, adamw_mask=[])
    state = new_state(steps.state, load_arrays(steps.model, random_source(steps.config)), steps.initial_moments)
    before, adapters = jax.tree.map(np.array, state.weights), adapter_shapes(steps.config)
    state, _ = jax.jit(steps.train_step)(state, shaped(steps, packed_batch()))

    moments = {name: x for name, x in state.checkpoint_groups()["optimizer"].items() if x.ndim}
    assert moments.keys() == {f"{kind}/{name}" for kind in ("mu", "nu") for name in adapters}
    assert {x.dtype.name for x in [*moments.values(), *map(state.weights.get, adapters)]} == {"float32"}
    assert "moe_layers/router/bias" in before
    assert {name for name, x in before.items() if x.tobytes() != np.array(state.weights[name]).tobytes()} == {*adapters}


def adapted(**keys):
    return set(factor_names(adapter_shapes(small_config(**LORA | keys))))


def test_adapters_go_on_mixers_mlps_and_experts_and_never_the_router():
    attention = {f"attention/{name}" for name in ("query_down", "query", "kv_down", "kv_up", "out")}
    mlp, experts = ({f"{owner}/{name}" for name in ("gate", "up", "down")} for owner in ("mlp", "experts"))
    expected = {f"dense_layers/{x}" for x in attention | mlp} | {f"moe_layers/{x}" for x in attention | mlp | experts}
    assert adapted(mtp_num_layers=0) == adapted(mtp_num_layers=0, lora_module_path=".") == expected
    assert adapted(mtp_num_layers=1) - expected == {f"mtp/0/layers/{x}" for x in attention | mlp | experts}
    assert adapted(lora_module_path="^moe_layers/experts/up") == {"moe_layers/experts/up"}
    of_maxtext = "decoder/(dense_layers|moe_stack)/self_attention/wkv_a|decoder/moe_stack/shared_experts/wo"
    assert adapted(lora_module_path=of_maxtext, mtp_num_layers=0) == {
        *("dense_layers/attention/kv_down", "moe_layers/attention/kv_down", "moe_layers/mlp/down")
    }


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lora_rank": 0}, "needs lora_rank"),
        ({"lora_module_path": "router"}, "matches no matrix that can have an adapter. They are: dense_layers/att"),
        ({"lora_module_path": "(q"}, "is not a regular expression"),
        ({"lora_weight_qtype": "w4a8"}, "multiples of 128, and they are 32 and 64"),
        ({"lora_weight_qtype": "w4a16", "trainable_parameters_mask": ["experts"]}, "which then cannot train"),
        ({"lora_weight_qtype": "fp8_block", "cpu_devices": 2, "ici_tensor_parallelism": 2}, "a multiple of 256"),
    ],
)
def test_keys_that_cannot_work_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        small_steps(**SIZES | LORA | keys)


@pytest.mark.slow
@pytest.mark.parametrize("qtype", PACKED)
def test_packed_experts_hold_the_formats_values_in_its_bits(qtype):
    sizes = {"base_emb_dim": 128, "base_moe_mlp_dim": 128 if qtype == "w4a8" else 96, "num_experts": 2}
    steps = small_steps(**ONE_LAYER | LORA | sizes, lora_weight_qtype=qtype)
    seeded, shapes = Seeded(steps.config), weight_shapes(steps.config)
    arrays = load_packed(steps.model, seeded)
    packed = weights.packed_matrices(weights.with_values(steps.model, weights.values(steps.model) | arrays))
    names = [f"moe_layers/experts/{part}" for part in ("gate", "up", "down")]
    gate, up, down = (read_part(seeded, name, whole(shapes[name]), np.float32)[0, 1].T for name in names)
    formula = packed_formula.FORMULAS[qtype][0]
    in_one = qtype != "fp8_block"  # Gate and up share any scale of the whole matrix, but no block.
    expected = [*(np.split(formula(np.vstack([gate, up])), 2) if in_one else map(formula, (gate, up))), formula(down)]
    for name, wanted in zip(names, expected, strict=True):
        np.testing.assert_allclose(widened_layer(packed[name], 0, np.float32)[1].T, wanted, rtol=1e-6)
    bits = 8 * sum(x.nbytes for x in arrays.values()) / (3 * 2 * gate.size)
    assert 0 < bits - (8 if "e4m3" in packed[names[0]].format.element else 4) < 0.51


def test_any_part_of_a_seeded_weight_is_what_the_whole_model_would_draw():
    steps = small_steps(**ONE_LAYER | {"vocab_size": 9000, "attention_type": "global", "head_dim": 4})
    drawn, seeded = weights.values(initialize(steps.model, 0)), Seeded(steps.config)
    assert_trees_close(read_all(seeded, steps.config), drawn, 0)
    for name, index in [("embedding", np.s_[8100:8300, 3:9]), ("moe_layers/experts/up", np.s_[0:1, 1:3, 5:7, 9:64])]:
        np.testing.assert_array_equal(read_part(seeded, name, index, np.float32), drawn[name][index])

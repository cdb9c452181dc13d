"""Training through a rounding, against the formats' formulas in NumPy."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import maxmoe
from maxmoe.commands import cli
from maxmoe.io.errors import InputError
from maxmoe.model.layers import weights
from maxmoe.model.rounding import rounded_weights
from tests import reference
from tests.gguf.cases import contents
from tests.support import (
    assert_samples_as_it_scores,
    assert_slopes_agree,
    assert_trees_close,
    family_config,
    packed_batch,
    random_weights,
    read_metrics,
    shaped,
    small_config,
    small_steps,
    stored_weights,
    sweep,
)
from tests.training.runs import RUN, train, write_data

WIDE = {"base_emb_dim": 32, "base_moe_mlp_dim": 32, "base_num_decoder_layers": 1, "first_num_dense_layers": 0}
LORA = {"enable_lora": True, "lora_rank": 2, "lora_alpha": 3}
EXPERTS = [f"moe_layers/experts/{part}" for part in ("gate", "up", "down")]


def in_mxfp4(matrices):
    """Rounds [..., inputs, outputs] to the nearest of E2M1's values, under a power of two for each 32 inputs."""
    blocks = matrices.reshape(*matrices.shape[:-2], -1, 32, matrices.shape[-1])
    scales = 2 ** np.ceil(np.log2(np.abs(blocks).max(axis=-2, keepdims=True) / 6))
    values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    nearest = values[np.abs(np.abs(blocks / scales)[..., None] - values).argmin(axis=-1)]
    return (np.sign(blocks) * nearest * scales).reshape(matrices.shape)


CASES = {
    "plain": {},
    "adapters on a mesh": LORA | {"cpu_devices": 4, "ici_tensor_parallelism": 2, "per_device_batch_size": 2},
    "pipeline": {"cpu_devices": 2, "ici_pipeline_parallelism": 2, "per_device_batch_size": 4},
}


@pytest.mark.slow
@pytest.mark.parametrize("case", sweep(list(CASES), "adapters on a mesh"))
def test_the_loss_is_that_of_rounded_weights_and_the_gradient_passes_straight_through(case):
    steps = small_steps(**WIDE | CASES[case] | {"base_num_decoder_layers": 2}, qat_format="w4a16")
    arrays = random_weights(steps)
    terms, gradients = jax.device_get(jax.jit(steps.gradients)(arrays, shaped(steps, packed_batch())))
    merged = reference.merged(steps.config, arrays)
    errors = {name: in_mxfp4(merged[name]) - merged[name] for name in EXPERTS}

    def loss(arrays):
        rounded = arrays | {name: arrays[name] + error for name, error in errors.items()}
        return reference.losses(steps.config, rounded, packed_batch())[0]["loss"]

    assert terms.loss == pytest.approx(loss(arrays), rel=1e-5)
    assert terms.loss != pytest.approx(reference.losses(steps.config, arrays, packed_batch())[0]["loss"], rel=1e-4)
    assert_slopes_agree(loss, arrays, {name: x for name, x in gradients.items() if "/experts/" in name})


@pytest.mark.parametrize(
    ("qat_format", "export_format", "keys"),
    [("fp8_block", "fp8_block", {"base_moe_mlp_dim": 192}), ("nvfp4", "float32", LORA), ("w4a16", "bf16", {})],
)
def test_an_export_holds_the_weights_that_the_model_computed_with(qat_format, export_format, keys):
    config = small_config(**WIDE | keys, qat_format=qat_format)
    model = small_steps(**WIDE | keys, qat_format=qat_format).model
    generator = np.random.default_rng(0)
    arrays = {name: generator.normal(size=x.shape).astype(np.float32) for name, x in weights.values(model).items()}
    rounded = jax.device_get(jax.jit(rounded_weights)(weights.with_values(model, arrays), arrays))
    assert set(EXPERTS) <= rounded.keys() and ("moe_layers/attention/out" in rounded) == (qat_format == "fp8_block")
    computed = reference.merged(config, arrays | rounded)
    maxmoe.save_model(weights.with_values(model, arrays), config, "out", export_format)
    found = stored_weights(family_config(Path("out").absolute()))
    assert_trees_close({name: found[name] for name in rounded}, {name: computed[name] for name in rounded}, 1e-6)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"base_moe_mlp_dim": 48}, "multiples of 32"),
        ({"num_experts": 1}, "the model has none"),
        (LORA | {"lora_weight_qtype": "w4a16"}, "packed experts cannot be rounded"),
    ],
)
def test_a_format_that_does_not_fit_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        small_steps(**WIDE | keys, qat_format="w4a16")


@pytest.mark.slow
def test_a_run_learns_from_its_unrounded_start_and_every_command_sees_the_rounded_model(capsys):
    write_data(Path())
    keys = (
        WIDE | LORA | {"shared_experts": 1, "qat_format": "w4a16", "teacher_overrides.init_weights_seed": 0, "steps": 4}
    )
    assert train(**keys) == 0
    lines = read_metrics("out/metrics.jsonl")
    assert 1e-5 < lines[0]["learning/distill_kl"] < 0.05  # At first the two differ by the rounding alone.

    saved = str(RUN / "config.yml")
    assert cli.run(["evaluate", saved, "report_file=report.json"]) == 0
    assert json.loads(Path("report.json").read_text())["loss"] == pytest.approx(lines[-1]["eval/avg_loss"], rel=1e-5)
    config = maxmoe.load_config(saved)
    model = maxmoe.load_model(config)
    assert_samples_as_it_scores(config, model)
    assert_samples_as_it_scores(config, model, from_files=True)

    assert cli.run(["export", saved, "export_format=gguf", "gguf_type=q4_0", "export_path=a.gguf"]) == 2
    assert "would not keep those" in capsys.readouterr().err
    assert cli.run(["export", saved, "export_format=gguf", "gguf_type=mxfp4", "export_path=a.gguf"]) == 0
    merged = reference.merged(config, jax.device_get(weights.values(model)))
    found = contents("a.gguf")[1]["blk.0.ffn_up_exps.weight"]
    np.testing.assert_array_equal(found, in_mxfp4(merged["moe_layers/experts/up"])[0].swapaxes(1, 2))

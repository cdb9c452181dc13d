"""A mixer from outside the package, with a head size of its own: each token gets a fading sum of those before it."""

import json
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import maxmoe
from maxmoe.commands import cli
from maxmoe.config.specs.mixers import MixerSpec
from maxmoe.config.tables.mixers import MIXERS
from maxmoe.model.layers.basic import project
from maxmoe.model.layers.mixers.cache import RecurrentState, run_recurrent
from maxmoe.model.layers.mixers.mixer import Footprint, Mixer
from maxmoe.model.layers.weights import matrix
from tests.support import assert_samples_as_it_scores, read_metrics
from tests.training.runs import RUN, train, words, write_data


class FadingSum(Mixer):
    def __init__(self, context, spec):
        super().__init__(context, spec)
        self.value = matrix(spec.width, spec.head_size, ("embed_attn", "kv_heads"))
        self.out = matrix(spec.head_size, spec.width, ("heads", "embed_attn"))

    def advance(self, inputs, is_token, state):
        def add(state, token):
            value, position, is_token = token
            return (jnp.where(is_token, 0.5 * state * (position > 0) + value, state),) * 2

        values, positions = inputs
        by_token = (values, positions[..., None], is_token[..., None])
        state, sums = jax.lax.scan(add, state, [field.swapaxes(0, 1) for field in by_token])
        return sums.swapaxes(0, 1), state

    def __call__(self, x, sequences, layer):
        values = project(self.context, x, self.value)
        sums, _ = self.advance((values, sequences.positions_BL), sequences.is_token_BL, jnp.zeros_like(values[:, 0]))
        mixed = project(self.context, sums, self.out)
        return mixed, {"fading_loss": 1e-4 * jnp.sum(mixed**2, where=sequences.is_token_BL[..., None])}

    def declare_cache(self):
        return RecurrentState(jax.ShapeDtypeStruct((self.spec.head_size,), self.context.dtype))

    def extend(self, x, tokens, layer, pool):
        values = project(self.context, x[0], self.value)
        sums, pool = run_recurrent(self.advance, (values, tokens.positions_T), tokens, pool)
        return project(self.context, sums[None], self.out), pool

    def multiply_adds(self, length, window):
        return self.spec.head_size

    def footprint(self, layout, length, item_bytes):
        return Footprint({"context": self.spec.head_size * item_bytes})


@dataclass(frozen=True)
class FadingSpec(MixerSpec):
    implementation = FadingSum

    head_size: int

    @classmethod
    def read_keys(cls, keys, layer):
        return {"head_size": 5 if layer == 0 else 11}


HYBRID = {"mixer_pattern": "fading,mla", "base_num_decoder_layers": 4, "remat_policy": "full"}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(MIXERS, "fading", FadingSpec)


@pytest.mark.slow
def test_it_trains_between_layers_of_attention_and_samples(tmp_path):
    write_data(tmp_path)
    assert train(**HYBRID) == 0
    first, *_, last = read_metrics("out/metrics.jsonl")
    assert last["eval/avg_loss"] < first["learning/lm_loss"] - 0.5
    assert first["learning/loss"] - first["learning/lm_loss"] == pytest.approx(first["learning/fading_loss"], rel=1e-3)

    config = maxmoe.load_config(RUN / "config.yml", moe_runner="xla")
    model = maxmoe.load_model(config)
    assert model.fading_moe_layers.attention.out.shape == (1, 5, 16)
    assert model.fading_moe_2_layers.attention.out.shape == (1, 11, 16)
    assert_samples_as_it_scores(config, model)


def test_plan_counts_its_weights_flops_and_saved_tensor():
    def report(**keys):
        assert (
            cli.run(["plan", *words(attention_type="fading", compile_topology="v5e-1", report_file="r.json", **keys)])
            == 0
        )
        return json.loads(Path("r.json").read_text())

    dense, tokens = {"num_experts": 1, "remat_policy": "custom"}, 4 * 16
    plain, keeping = report(**dense), report(**dense, context="device")
    matrices = 2 * 16 * (5 + 11) + 2 * 3 * 16 * 24 + 16 * 264
    assert plain["total_params"] == matrices + 16 * 264 + 5 * 16
    assert plain["flops_per_step"] == 6 * tokens * (matrices + 5 + 11)
    assert keeping["hbm_bytes"] - plain["hbm_bytes"] == tokens * (5 + 11) * 4

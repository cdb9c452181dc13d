"""A model is built from its spec alone, also where its layers differ in ways that no keys ask for."""

import dataclasses

import pytest

import maxmoe
from maxmoe.config.specs.from_keys import model_spec
from maxmoe.config.specs.layer import NormSpec
from maxmoe.config.specs.model import into_stacks
from tests.support import assert_follows_the_reference, assert_samples_as_it_scores, small_config


@pytest.fixture(autouse=True)
def unlike_layers(monkeypatch):
    """Makes the layers a lone mixer, lone experts, a lone MLP, and two whole layers with norms on their outputs."""

    def changed_spec(*sections):
        spec = model_spec(*sections)
        dense, moe = spec.layers[0].spec, spec.layers[-1].spec
        with_output_norms = dataclasses.replace(
            moe, norms=NormSpec(False, on_mixer_output=True, on_feed_forward_output=True)
        )
        layers = [
            dataclasses.replace(dense, mlp=None),
            dataclasses.replace(moe, mixer=None, mlp=None),
            dataclasses.replace(dense, mixer=None),
            with_output_norms,
            with_output_norms,
        ]
        return dataclasses.replace(spec, layers=into_stacks(layers, main_mixer="mla"))

    monkeypatch.setattr("maxmoe.config.groups.model.model_spec", changed_spec)


def test_each_kind_of_layer_has_a_stack():
    stacks = {name: len(layers) for name, layers in small_config().spec.stacks.items()}
    assert stacks == {"mixer_layers": 1, "only_moe_layers": 1, "only_dense_layers": 1, "moe_layers": 2}


@pytest.mark.slow
def test_the_loss_and_every_gradient_follow_the_formulas():
    mesh = {"cpu_devices": 4, "per_device_batch_size": 2, "ici_expert_parallelism": 2, "ici_tensor_parallelism": 2}
    assert_follows_the_reference(**mesh, use_batch_split_schedule=True, batch_split_factor=2, remat_policy="full")


@pytest.mark.slow
def test_the_sampler_runs_them():
    config = small_config(moe_runner="xla")
    assert_samples_as_it_scores(config, maxmoe.load_model(config))

"""A residual path from outside the package: two streams, which each half of a layer mixes, reads and writes."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import maxmoe
from maxmoe.config.specs.layer import RESIDUAL_PATHS, ResidualSpec
from maxmoe.model.layers.residual import Connection, Pending, ResidualPath
from maxmoe.model.layers.weights import WeightInfo, declare
from tests import reference
from tests.support import assert_follows_the_reference, assert_samples_as_it_scores, read_metrics
from tests.training.runs import RUN, train, write_data


def small_weight(*shape):
    return declare(shape, WeightInfo((None,) * len(shape), mean=0.5, std=0.2, is_precise=True))


def by_stream(stream):
    return stream.reshape(*stream.shape[:2], 2, -1)


class MixingConnection(Connection):
    def __init__(self, context, spec, width):
        super().__init__(context, spec, width)
        self.mixing = small_weight(2, 2)
        self.gates = small_weight(width, 2)

    def read(self, stream):
        x = by_stream(stream).mean(axis=2)
        mixed = jnp.einsum("st,bltd->blsd", self.mixing[...], by_stream(stream))
        return x, Pending(mixed.reshape(stream.shape), gains=jax.nn.sigmoid(x @ self.gates[...]))

    def write(self, pending, output):
        return pending.stream + (pending.gains[..., None] * output[:, :, None]).reshape(pending.stream.shape)


class TwoStreams(ResidualPath):
    connection = MixingConnection

    def __init__(self, context, spec, width):
        super().__init__(context, spec, width)
        self.shares = small_weight(2, 1)

    def enter(self, x):
        return jnp.concatenate([x, 2 * x], axis=-1)

    def leave(self, stream):
        return jnp.sum(self.shares[...] * by_stream(stream), axis=2)


@dataclass(frozen=True)
class TwoStreamsSpec(ResidualSpec):
    implementation = TwoStreams

    @classmethod
    def from_keys(cls, model):
        return cls(streams=2)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    def connect(w, streams, half):
        x = (streams[0] + streams[1]) / 2
        gains = 1 / (1 + np.exp(-x @ w["gates"]))
        output = half(x)
        return [w["mixing"][s] @ np.stack(streams, axis=1) + gains[:, [s]] * output for s in range(2)]

    def through_layers(w, x, layers):
        first, second = layers([x, 2 * x])
        return w["shares"][0] * first + w["shares"][1] * second

    monkeypatch.setattr(reference, "connect", connect)
    monkeypatch.setattr(reference, "through_layers", through_layers)
    RESIDUAL_PATHS.insert(0, TwoStreamsSpec)
    yield
    RESIDUAL_PATHS.remove(TwoStreamsSpec)


SCHEDULES = {
    "the batch split and a prediction layer, on a mesh": {
        "cpu_devices": 4,
        "per_device_batch_size": 2,
        "ici_expert_parallelism": 2,
        "ici_tensor_parallelism": 2,
        "use_batch_split_schedule": True,
        "batch_split_factor": 2,
        "mtp_num_layers": 1,
    },
    "a pipeline, with experts in pieces": {
        "cpu_devices": 2,
        "per_device_batch_size": 4,
        "ici_pipeline_parallelism": 2,
        "num_moe_token_chunks": 2,
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SCHEDULES)
def test_its_loss_and_every_gradient_follow_the_formulas(name):
    assert_follows_the_reference(remat_policy="full", **SCHEDULES[name])


@pytest.mark.slow
def test_it_trains_is_saved_and_samples(tmp_path):
    write_data(tmp_path)
    assert train() == 0
    first, *_, last = read_metrics("out/metrics.jsonl")
    assert last["eval/avg_loss"] < first["learning/lm_loss"] - 0.5
    config = maxmoe.load_config(RUN / "config.yml", moe_runner="xla")
    assert_samples_as_it_scores(config, maxmoe.load_model(config))

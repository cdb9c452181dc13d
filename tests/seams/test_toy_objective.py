"""An objective from outside the package: the likelihood of each row, weighted by a field that it adds to the batch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import maxmoe
from maxmoe.data import packing
from maxmoe.objectives import OBJECTIVES
from maxmoe.objectives.feed import Feed
from maxmoe.objectives.layer_terms import BatchSize
from maxmoe.objectives.objective import Objective
from tests.support import FEWEST_WEIGHTS, learning_figures, small_config
from tests.training.runs import train, write_data


class Rewarded(NamedTuple):
    rows: Any
    rewards: Any


class RewardingFeed(Feed):
    def take(self):
        rows = super().take()
        return Rewarded(rows, jax.device_put(1.0 + rows.inputs[..., 0] % 3, rows.inputs.sharding))


class RewardWeighted(Objective):
    def declare_row(self):
        return Rewarded(super().declare_row(), jax.ShapeDtypeStruct((), jnp.float32))

    def open_source(self, dataset, declared, position):
        return RewardingFeed(dataset, declared.rows.inputs, position)

    def denominators(self, batch):
        return jnp.sum(batch.rewards[..., None] * batch.rows.in_loss), BatchSize.of(self.config, batch.rows.segment_ids)

    def loss(self, model, batch, denominators):
        (total_reward, size), counted = denominators, batch.rows.in_loss
        hidden, stats = model.hidden_states(batch.rows.inputs, batch.rows.positions, batch.rows.segment_ids)
        log_probs = model.target_log_probs(hidden, batch.rows.targets)
        loss = -jnp.sum(batch.rewards[:, None] * log_probs, where=counted) / total_reward
        metrics = {"total_weights": counted.sum(), "reward": jnp.sum(batch.rewards[:, None] * counted)}
        return self.with_layer_terms(loss, metrics, stats, size)


@pytest.mark.slow
def test_it_trains_alike_under_accumulation_on_a_mesh_and_across_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr("maxmoe.objectives.OBJECTIVES", [RewardWeighted, *OBJECTIVES])
    write_data(tmp_path)
    spread = {"cpu_devices": 4, "ici_context_parallelism": 2, "per_device_batch_size": 0.5}
    spread |= {"gradient_accumulation_steps": 2, "run_name": "spread", "metrics_file": "spread.jsonl"}
    assert train() == train(steps=4, **spread) == train(**spread) == 0
    alone = learning_figures("out/metrics.jsonl")
    assert learning_figures("spread.jsonl") == [pytest.approx(line, rel=1e-3) for line in alone]
    assert alone[0]["learning/reward"] > alone[0]["learning/total_weights"]
    assert alone[-1]["eval/avg_loss"] < alone[0]["learning/loss"] - 0.5


class Counting:
    """A source with only the members that `BatchSource` requires. Its nth batch has n targets in each row."""

    error = None
    has_data = True

    def __init__(self, declared, position):
        self.declared = declared
        self.taken = position["taken"] if position else 0

    def take(self):
        self.taken += 1
        rows = packing.pack([[np.arange(self.taken + 1, dtype=np.uint32)]] * 8, 16)
        return jax.tree.map(lambda x, declared: jax.device_put(x[None], declared.sharding), rows, self.declared)

    def position(self):
        return {"taken": self.taken}

    def close(self):
        pass


class Repeating(maxmoe.NextToken):
    uses_per_batch = 2

    def open_source(self, dataset, declared, position):
        return Counting(declared, position)


@pytest.mark.slow
def test_a_source_of_its_own_resumes_between_two_uses_of_a_batch():
    metrics = {}
    for steps in (3, 5):
        config = small_config(**FEWEST_WEIGHTS, dataset_type="synthetic", steps=steps, enable_report=False)
        maxmoe.fit(config, Repeating, metrics.__setitem__)
    assert [x["learning/total_weights"] / 8 for x in metrics.values()] == [1, 1, 2, 2, 3]

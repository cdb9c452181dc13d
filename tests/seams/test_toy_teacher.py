"""An objective from outside the package with a second model: distillation from a frozen teacher with its own config."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import maxmoe
from maxmoe.checkpoint.weights import find_weights, load_weights
from maxmoe.model.declaring import declare_model
from maxmoe.model.layers import weights
from maxmoe.objectives.frozen_model import FrozenModel
from maxmoe.objectives.layer_terms import BatchSize
from maxmoe.objectives.objective import Objective
from tests.support import saved_arrays, small_config
from tests.training.runs import KEYS, write_data

# It is dense, and has another mixer, width and depth than the student.
TEACHER = {"base_emb_dim": 24, "base_num_decoder_layers": 1, "num_experts": 1, "attention_type": "global"}
TEACHER |= {"head_dim": 6, "init_weights_seed": 5}


class Teacher(FrozenModel):
    def __init__(self, config, mesh):
        super().__init__(declare_model(config, mesh))
        self.config = config

    def load(self, trained, checkpoint, is_resumed):
        return weights.values(load_weights(self.declared, self.config, find_weights(self.config)))


class Distillation(Objective):
    def frozen_models(self, model, trainable):
        return {"teacher": Teacher(small_config(**TEACHER), model.context.layout.mesh)}

    def consult(self, frozen, batch):
        return batch, log_probs(frozen["teacher"], batch)[0]

    def denominators(self, batch):
        return batch.in_loss.sum(), BatchSize.of(self.config, batch.segment_ids)

    def loss(self, model, consulted, denominators):
        (batch, wanted), (tokens, size) = consulted, denominators
        found, stats = log_probs(model, batch)
        divergence = jnp.sum(jnp.sum(jnp.exp(wanted) * (wanted - found), axis=-1), where=batch.in_loss) / tokens
        return self.with_layer_terms(divergence, {"total_weights": batch.in_loss.sum(), "kl": divergence}, stats, size)


def log_probs(model, batch):
    hidden, stats = model.hidden_states(batch.inputs, batch.positions, batch.segment_ids)
    normed, head = model.lm_head.operands(hidden)
    return jax.nn.log_softmax(normed @ head), stats


def distill(**keys):
    divergences = {}
    config = maxmoe.load_config(**KEYS | {"metrics_file": "", "base_num_decoder_layers": 1} | keys)
    student = maxmoe.fit(config, Distillation, lambda step, x: divergences.update({step: x["learning/kl"]}))
    return student, divergences


@pytest.mark.slow
def test_a_student_nears_its_teacher_alike_on_a_mesh_and_across_a_restart(tmp_path):
    write_data(tmp_path)
    student, alone = distill()
    spread = {"cpu_devices": 2, "per_device_batch_size": 1, "gradient_accumulation_steps": 2, "run_name": "spread"}
    spread |= {"eval_interval": -1}
    assert distill(**spread, steps=4)[1] | distill(**spread)[1] == pytest.approx(alone, rel=1e-3)
    assert set(saved_arrays("my runs/spread/checkpoints/4")) == {"weights", "optimizer"}

    # The teacher here is loaded apart from the run.
    ids = np.array([maxmoe.load_tokenizer(small_config()).encode("7 squared is 49")])
    untrained = maxmoe.load_model(maxmoe.load_config(**KEYS | {"base_num_decoder_layers": 1, "run_name": "none"}))
    wanted = jax.nn.log_softmax(maxmoe.load_model(small_config(**TEACHER)).logits(ids))
    before, after = (
        np.sum(np.exp(wanted) * (wanted - jax.nn.log_softmax(x.logits(ids))), axis=-1).mean()
        for x in (untrained, student)
    )
    assert after < 0.7 * before

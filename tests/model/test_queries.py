"""`token_logprobs` and `routing`, and the replay of a routing, against the model's formulas in NumPy."""

import jax
import numpy as np
import pytest

from maxmoe.model.layers import weights
from tests import reference
from tests.support import assert_trees_close, random_weights, small_steps

TOKENS = np.random.default_rng(0).integers(264, size=(3, 7))
SEGMENTS = np.array([[5, 5, 5, 2, 2, 5, 5], [0, 0, 1, 1, 1, 1, 0], [1] * 7])
DOCUMENTS = [(0, 0, 3), (0, 3, 5), (0, 5, 7), (1, 2, 6), (2, 0, 7)]  # Each is a row, a start and an end.
MESH = {"cpu_devices": 8, "ici_expert_parallelism": 2, "ici_tensor_parallelism": 2, "per_device_batch_size": 1}
MESHES = [{}, pytest.param(MESH, marks=pytest.mark.slow)]


def model_of(**keys):
    steps = small_steps(**keys)
    arrays = random_weights(steps)
    return steps.config, weights.with_values(steps.model, arrays), arrays


def by_formula(config, arrays):
    scores, routed = np.zeros((3, 6)), []
    for row, start, end in DOCUMENTS:
        tokens, layers = TOKENS[row, start:end], {}
        logits = next(reference.logits_by_depth(config, arrays, tokens, layers))
        scores[row, start : end - 1] = np.log(reference.softmax(logits))[np.arange(end - start - 1), tokens[1:]]
        routed.append([layers["moe_layers", place] for place in range(2)])
    return scores, routed


@pytest.mark.parametrize("mesh", MESHES)
def test_each_document_is_scored_alone_and_the_gradient_is_right(mesh):
    config, model, arrays = model_of(**mesh)

    def total(arrays):
        scores = weights.with_values(model, arrays).token_logprobs(TOKENS, SEGMENTS)
        return scores.sum(), scores

    gradients, scores = jax.jit(jax.grad(total, has_aux=True))(arrays)
    assert scores.dtype == np.float32
    assert_trees_close(scores, by_formula(config, arrays)[0])
    wide = {name: array.astype(np.float64) for name, array in arrays.items()}
    for name in ("final_norm", "moe_layers/experts/up", "moe_layers/router/kernel"):
        direction = np.random.default_rng(1).normal(size=wide[name].shape)
        up, down = (by_formula(config, wide | {name: wide[name] + x * direction})[0].sum() for x in (1e-6, -1e-6))
        assert np.sum(gradients[name] * direction) == pytest.approx((up - down) / 2e-6, rel=1e-3)


@pytest.mark.parametrize("mesh", MESHES)
def test_routing_gives_each_tokens_experts_and_weights(mesh):
    config, model, arrays = model_of(**mesh)
    experts, chosen_weights = jax.device_get(model.routing(TOKENS, SEGMENTS))
    assert experts.shape == chosen_weights.shape == (2, 3, 7, config.num_experts_per_tok)
    assert (experts[:, SEGMENTS == 0] == config.num_experts).all()
    for (row, start, end), layers in zip(DOCUMENTS, by_formula(config, arrays)[1], strict=True):
        for place, tokens in enumerate(layers):
            bias = arrays["moe_layers/router/bias"][place]
            expected = [reference.choose(config, scores, bias) for scores, *_ in tokens]
            np.testing.assert_array_equal(experts[place, row, start:end], [x for x, _ in expected])
            np.testing.assert_allclose(chosen_weights[place, row, start:end], [x for _, x in expected], rtol=1e-4)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="segment_ids must have the shape"):
        model_of()[1].token_logprobs(TOKENS, SEGMENTS[:, 1:])
    with pytest.raises(ValueError, match="no experts"):
        model_of(num_experts=1)[1].routing(TOKENS)

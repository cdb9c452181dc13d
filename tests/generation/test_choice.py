"""The choice of tokens, against the shares and the formulas that each setting stands for."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

from maxmoe.generation.engine.batch import Output, rows_of
from maxmoe.generation.engine.choice import choose, gumbel_noise
from maxmoe.generation.engine.request import Request, Strategy
from maxmoe.generation.engine.text import Text

CHOOSE = jax.jit(choose, static_argnums=3)
ROWS = 4000
PROBABILITIES = np.float32([0.1, 0.4, 0.2, 0.3])


def choices(strategy, at_once, generated):
    outputs = []
    for stream in range(ROWS - 5):
        text = Text(Request([1], 9, strategy, seed=2**32 - 1, stream=stream), page_size=16)
        text.tokens += generated
        outputs.append(Output(text, len(generated), stream))
    rows, penalties = rows_of(outputs, ROWS, SimpleNamespace(penalties=4 * ROWS))
    logits = np.tile(np.log(PROBABILITIES) + 1, (ROWS, 1))
    return jax.tree.map(lambda x: np.asarray(x)[: len(outputs)], CHOOSE(logits, rows, penalties, at_once))


def penalized(factors, offsets):
    logits = np.log(PROBABILITIES) + 1
    return np.exp(np.where(logits < 0, logits * factors, logits / factors) + offsets)


@pytest.mark.parametrize("at_once", [40, ROWS])
@pytest.mark.parametrize(
    ("strategy", "shares"),
    [
        (Strategy(0, 0, 1), [0, 1, 0, 0]),
        (Strategy(1e-50, 0, 1), [0, 1, 0, 0]),
        (Strategy(1, 0, 1), [0.1, 0.4, 0.2, 0.3]),
        (Strategy(0.5, 0, 1), [1, 16, 4, 9]),
        (Strategy(1, 2, 1), [0, 4, 0, 3]),
        (Strategy(1, 0, 0.75), [0, 4, 2, 3]),
        (Strategy(1, 3, 0.75), [0, 4, 0, 3]),
        (Strategy(1, 0, 1, min_p=0.45), [0, 4, 2, 3]),
        # The prompt is [1], and [3, 3, 2] have been generated.
        (Strategy(1, 0, 1, repetition_penalty=4), penalized(np.array([1, 4, 4, 4]), 0)),
        (Strategy(1, 0, 1, presence_penalty=1), penalized(1, [0, 0, -1, -1])),
        (Strategy(1, 0, 1, frequency_penalty=1, logit_bias=((0, 2), (3, 0.5))), penalized(1, [2, 0, -1, -1.5])),
    ],
)
def test_draws_have_their_strategys_shares(strategy, shares, at_once):
    tokens, scores, *_ = choices(strategy, at_once, generated=[3, 3, 2])
    found, shares = np.bincount(tokens, minlength=4) / len(tokens), np.divide(shares, sum(shares))
    np.testing.assert_allclose(found, shares, atol=0.025)
    assert not found[shares == 0].any()
    np.testing.assert_allclose(scores, np.log(PROBABILITIES[tokens]), atol=1e-6)


def test_a_stream_is_a_row_of_jaxs_own_noise():
    """Saved runs of GRPO drew their rollouts with this noise, and must go on alike."""
    noise = jax.random.gumbel(jax.random.fold_in(jax.random.key(7), 3), (64, 5000))
    for stream in (0, 63):
        np.testing.assert_allclose(gumbel_noise(*np.int32([7, stream, 3]), 5000), noise[stream], atol=1e-6)

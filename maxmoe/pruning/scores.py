"""Scores experts as REAP does (arXiv:2510.13999), and chooses those to keep."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.data.batch import Batch
from maxmoe.model.layer_by_layer import LayerByLayer
from maxmoe.model.layers.moe.exchange import ExpertRows
from maxmoe.model.layers.moe.experts import Experts


class Scores(NamedTuple):
    """Each expert's use on some data, as [layers with experts, experts]."""

    saliency_LE: np.ndarray  # The mean, over the tokens that chose it, of its gate times the norm of its output.
    tokens_LE: np.ndarray


def score_experts(model: LayerByLayer, batches: Sequence[Batch]) -> Scores:
    """Scores every expert on all tokens of the batches, whether or not they are in the loss."""
    measured = model.run(batches, "Scoring the experts", _sums).measured
    sums_LE, tokens_LE = np.array(list(measured.values()), np.float64).sum(axis=1).transpose(1, 0, 2)
    return Scores(sums_LE / np.maximum(tokens_LE, 1), tokens_LE.astype(int))


def _sums(_: Experts, work: ExpertRows, results_MD: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A row's result has been multiplied by its gate already. Spare rows fall past the last expert."""
    norms_M = jnp.linalg.norm(results_MD.astype(jnp.float32), axis=1)
    experts_M = jnp.searchsorted(jnp.cumsum(work.sizes_G), jnp.arange(len(norms_M)), side="right")
    return jax.ops.segment_sum(norms_M, experts_M, len(work.sizes_G)), work.sizes_G


def best_experts(scores: Scores, count: int, groups: int) -> np.ndarray:
    """Gives [layers, count], in rising order. Each group keeps as many, and one that no token chose goes first."""
    layers, experts = scores.tokens_LE.shape
    ranked = np.where(scores.tokens_LE > 0, scores.saliency_LE, -np.inf).reshape(layers, groups, -1)
    in_groups = np.argsort(-ranked, axis=2, kind="stable")[..., : count // groups]
    return np.sort((in_groups + np.arange(0, experts, experts // groups)[:, None]).reshape(layers, count))

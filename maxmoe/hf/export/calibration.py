"""Finds the largest activations that each layer's experts see, from which NVFP4's input scales come."""

import jax
import jax.numpy as jnp

from maxmoe.config.groups.model import ModelSettings
from maxmoe.data.batch import Batch
from maxmoe.kernels.gmm.backend import without_spare_rows
from maxmoe.kernels.ops.activation import activated
from maxmoe.model.layer_by_layer import LayerByLayer
from maxmoe.model.layers.moe.exchange import ExpertRows
from maxmoe.model.layers.moe.experts import Experts
from maxmoe.model.sources.source import Source

# For each MoE layer, by its stack and its index there, the largest input of gate and up, and that of down.
LargestInputs = dict[tuple[str, int], tuple[float, float]]


def largest_inputs(config: ModelSettings, source: Source, batch: Batch) -> LargestInputs:
    """Runs the batch through the model, and holds only one layer's weights at a time."""
    measured = LayerByLayer(config, source).run([batch], "Calibrating", _largest).measured
    return {(layer.stack, layer.place): (float(x[0][0]), float(x[0][1])) for layer, x in measured.items()}


def _largest(experts: Experts, work: ExpertRows, _: jax.Array) -> list[jax.Array]:
    inputs = work.rows_MD, activated(experts.settings, *experts.projected(work))
    return [jnp.abs(without_spare_rows(x, work.sizes_G)).max() for x in inputs]

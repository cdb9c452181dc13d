"""Parameters and FLOPs, counted on the declared model itself."""

import math
from typing import NamedTuple

from flax import nnx

from maxmoe.model.decoder import Decoder
from maxmoe.model.layers.weights import named_weights
from maxmoe.model.pipeline.stacks import ordered_shape


class ModelSize(NamedTuple):
    """A model's parameters, and its FLOPs for one token."""

    total_params: int
    active_params: int  # Those that one token uses, with the embedding table.
    flops_per_token: int  # Forward and backward, without recomputation.


def measure(model: Decoder, length: int) -> ModelSize:
    """Counts for rows of this length.

    A product costs 2 FLOPs forward and 2 for its input's gradient, and 2 more unless its weight is frozen.
    """
    experts = {layer.stack: layer.spec.experts for layer in model.spec.all_layers}
    total = active = flops = 0
    for name, weight in named_weights(model, nnx.Param).items():
        shape = ordered_shape(model.context.layout.pipeline, name, weight.shape)
        count = used = math.prod(shape) * weight.info.parameters_per_entry
        if routed := experts.get(name.partition("/experts/")[0]):
            used = count * routed.router.top_k // routed.count
        if weight.info.rows_looked_up:
            used = weight.info.rows_looked_up * shape[-1]
        total += count
        active += used
        products = 1 + len(model.mtp) if weight is model.lm_head.matrix else weight.info.is_matrix
        flops += products * used * (4 if weight.info.is_frozen else 6)
    mixers = model.mixers
    layers = [layer for layer in model.spec.all_layers if layer.spec.mixer]
    mixing = sum(mixers[layer.stack].multiply_adds(length, layer.spec.window) for layer in layers)
    return ModelSize(total, active, flops + 6 * round(mixing))

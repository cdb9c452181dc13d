"""Parameters and FLOPs, counted on the declared model itself."""

import math
from typing import NamedTuple

from flax import nnx

from maxmoe.config import Config
from maxmoe.layers.weights import named_weights
from maxmoe.model.decoder import Decoder


class ModelSize(NamedTuple):
    total_params: int
    active_params: int  # Those that one token uses, with the embedding table.
    flops_per_token: int  # Forward and backward, without recomputation.


def measure(model: Decoder, config: Config) -> ModelSize:
    total = active = multiplied = 0
    for name, weight in named_weights(model, nnx.Param).items():
        count = used = math.prod(weight.shape)
        if weight.info.is_expert:
            used = count * config.moe.num_experts_per_tok // config.moe.num_experts
        total, active = total + count, active + used
        if name != "embedding" and "norm" not in weight.info.axes:
            multiplied += used
    depths, heads = config.objective.mtp_num_layers, config.heads
    multiplied += depths * math.prod(model.head.shape)
    # A causal query sees half of the row on average.
    attention = heads.base_num_query_heads * (heads.key_size + heads.value_size) * config.batch.max_target_length // 2
    return ModelSize(total, active, 6 * (multiplied + (config.model.base_num_decoder_layers + depths) * attention))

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
    for weight in named_weights(model, nnx.Param).values():
        count = used = math.prod(weight.shape)
        if "exp" in weight.info.axes:
            used = count * config.moe.num_experts_per_tok // config.moe.num_experts
        total, active = total + count, active + used
        if weight.info.is_matrix:
            multiplied += used
    depths, heads = config.objective.mtp_num_layers, config.heads
    multiplied += (depths + config.model.logits_via_embedding) * math.prod(model.embedding.shape)
    length = config.batch.max_target_length
    windows = (
        heads.sliding_window_size if heads.slides(layer) else length
        for layer in range(config.model.base_num_decoder_layers + depths)
    )
    # On average over a row. Without a window, that is half of it.
    keys_seen = sum(min(window, length) * (1 - min(window, length) / (2 * length)) for window in windows)
    attention = round(heads.base_num_query_heads * (heads.key_size + heads.value_size) * keys_seen)
    return ModelSize(total, active, 6 * (multiplied + attention))

"""Turns on dropout of the adapters' inputs, for one training pass."""

import dataclasses
import zlib
from typing import Any

import jax
from flax import nnx

from maxmoe.model.decoder import Decoder
from maxmoe.model.layers.tuned import Adapted, Dropout
from maxmoe.model.layers.weights import WeightInfo

# With no parameters in its entries, `weights.gathered` leaves such an array's type alone.
_KEYS = WeightInfo(("layers", None), mean=0, std=0, parameters_per_entry=0)


def with_lora_dropout(model: Decoder, rate: float, step: Any, micro_batch: Any) -> Decoder:
    """Inside shard_map, gives a copy of the model whose adapters drop each input with probability `rate`.

    A mask follows from the step, the micro-batch of gradient accumulation, the matrix, the layer and the device. So
    recomputation and a resumed run draw it again. Tensor-parallel peers that hold the same inputs draw the same mask.
    """
    if not rate:
        return model
    layout = model.context.layout

    def with_keys(path: Any, node: Any) -> Any:
        if not isinstance(node, Adapted) or node.lora_a is None:
            return node
        input_axes = node.lora_a.info.split[-2]
        axes = [axis for axis in layout.axes if axis not in layout.tensor_axes or axis in input_axes]
        key = jax.random.key(zlib.crc32(jax.tree_util.keystr(path, simple=True).encode()), impl=Dropout.GENERATOR)
        for number in (step, micro_batch, *map(jax.lax.axis_index, axes)):
            key = jax.random.fold_in(key, number)
        keys = jax.random.key_data(jax.random.split(key, node.lora_a.shape[0]))
        return dataclasses.replace(node, dropout=Dropout(nnx.Variable(keys, info=_KEYS), rate))

    return jax.tree.map_with_path(with_keys, model, is_leaf=lambda node: isinstance(node, Adapted))

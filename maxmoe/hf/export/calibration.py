"""Finds the largest activations that each layer's experts see, from which NVFP4's input scales come."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.config.groups.model import ModelSettings
from maxmoe.config.specs.model import Layer
from maxmoe.data.batch import Batch
from maxmoe.kernels.gmm.backend import without_spare_rows
from maxmoe.kernels.ops.activation import activated
from maxmoe.model.block import Block
from maxmoe.model.declaring import declare_for_inference
from maxmoe.model.layers import weights
from maxmoe.model.layers.context import Sequences
from maxmoe.model.layers.moe.exchange import ExpertRows
from maxmoe.model.sources.source import Source, read_part, whole

# For each MoE layer, by its stack and its index there, the largest input of gate and up, and that of down.
LargestInputs = dict[tuple[str, int], tuple[float, float]]


def largest_inputs(config: ModelSettings, source: Source, batch: Batch) -> LargestInputs:
    """Runs the batch through the model on one device, and holds only one layer's weights at a time."""
    model = declare_for_inference(config, np.array(jax.local_devices()[:1]).reshape(1, 1, 1))
    sequences = Sequences(batch.segment_ids != 0, batch.positions, batch.segment_ids, ids_BL=batch.inputs)

    def read(name: str, weight: Any, *at: int) -> Any:
        part = read_part(source, name, whole(weight.shape, at), weight.dtype)
        return weight.replace(jnp.asarray(part.reshape(weight.shape[len(at) :])))

    def read_block(layer: Layer) -> Block:
        stack = model.stacks[layer.stack]
        return weights.map_weights(lambda name, weight: read(f"{layer.stack}/{name}", weight, layer.place), stack)

    def read_if_first(name: str, weight: Any) -> Any:
        return read(name, weight) if name.startswith(("embedding", "residual/")) else weight

    stream = weights.map_weights(read_if_first, model).first_stream(batch.inputs, needs_gradient=False)
    found = {}
    for layer in model.spec.layers:
        stream, largest = _run_layer(read_block(layer), layer, stream, sequences)
        jax.block_until_ready(stream)  # Otherwise the next layer would be read beside this one.
        if largest:
            found[layer.stack, layer.place] = (float(largest[0]), float(largest[1]))
    return found


@functools.partial(jax.jit, static_argnums=1)
def _run_layer(block: Block, layer: Layer, x_BLD: jax.Array, sequences: Sequences) -> tuple[jax.Array, list[jax.Array]]:
    largest = []

    def measuring_experts(work: ExpertRows) -> jax.Array:
        for inputs in (work.rows_MD, activated(block.experts.settings, *block.experts.projected(work))):
            largest.append(jnp.abs(without_spare_rows(inputs, work.sizes_G)).max())
        return block.experts(work)

    return block(x_BLD, sequences, layer, experts=measuring_experts)[0], largest

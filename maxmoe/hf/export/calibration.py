"""Finds the largest activations that each layer's experts see, from which NVFP4's input scales come."""

import functools
import logging
from contextlib import closing
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.config.schema import Config
from maxmoe.config.specs.model import Layer
from maxmoe.data import packing
from maxmoe.data.batch import Batch
from maxmoe.data.dataset import Dataset
from maxmoe.data.prompt_dataset import PromptDataset
from maxmoe.kernels.gmm.backend import without_spare_rows
from maxmoe.kernels.ops.activation import swiglu
from maxmoe.model.block import Block
from maxmoe.model.declaring import declare_for_inference
from maxmoe.model.layers import weights
from maxmoe.model.layers.context import Sequences
from maxmoe.model.layers.moe.exchange import ExpertRows
from maxmoe.model.sources.source import Source, read_part, whole

logger = logging.getLogger(__name__)

_TOKENS = 8192


def largest_inputs(config: Config, source: Source) -> list[tuple[float, float]]:
    """Gives for each MoE layer the largest input of gate and up, and of down, over the first training batch."""
    batch = _first_batch(config)
    model = declare_for_inference(config, np.array(jax.local_devices()[:1]).reshape(1, 1, 1))
    sequences = Sequences(batch.segment_ids != 0, batch.positions, batch.segment_ids)

    def read(name: str, weight: Any, *at: int) -> Any:
        part = read_part(source, name, whole(weight.shape, at), weight.dtype)
        return weight.replace(jnp.asarray(part.reshape(weight.shape[len(at) :])))

    def read_block(layer: Layer) -> Block:
        stack = model.stacks[layer.stack]
        return weights.map_weights(lambda name, weight: read(f"{layer.stack}/{name}", weight, layer.place), stack)

    def read_if_first(name: str, weight: Any) -> Any:
        return read(name, weight) if name.startswith(("embedding", "residual/")) else weight

    stream = weights.map_weights(read_if_first, model).first_stream(batch.inputs, needs_gradient=False)
    found = []
    for layer in model.spec.layers:
        stream, largest = _run_layer(read_block(layer), layer, stream, sequences)
        stream.block_until_ready()  # Waiting here keeps one layer's weights in memory at a time.
        if largest:
            found.append((float(largest[0]), float(largest[1])))
    return found


def _first_batch(config: Config) -> Batch:
    length = config.batch.max_target_length
    dataset = (PromptDataset if config.rl.use_grpo else Dataset)(config, max(1, _TOKENS // length), is_training=True)
    logger.info("Calibrating the input scales on one batch of %s", dataset.describe())
    if isinstance(dataset, PromptDataset):
        prompts, _ = next(dataset.prompts(None, dataset.rows))
        return packing.pack([[np.append(prompt.ids, 0)] for prompt in prompts], length)  # A row's last id is not read.
    with closing(dataset.batches()) as batches:
        return next(batches)


@functools.partial(jax.jit, static_argnums=1)
def _run_layer(block: Block, layer: Layer, x_BLD: jax.Array, sequences: Sequences) -> tuple[jax.Array, list[jax.Array]]:
    largest = []

    def measuring_experts(work: ExpertRows) -> jax.Array:
        for inputs in (work.rows_MD, swiglu(block.experts.settings, *block.experts.gate_and_up(work))):
            largest.append(jnp.abs(without_spare_rows(inputs, work.sizes_G)).max())
        return block.experts(work)

    return block(x_BLD, sequences, layer, experts=measuring_experts)[0], largest

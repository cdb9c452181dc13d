"""The largest activations that each layer's experts see, from which NVFP4's input scales come."""

import logging
from contextlib import closing

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.checkpoint.source import Source, read_part, whole
from maxmoe.config import Config
from maxmoe.data.dataset import Dataset
from maxmoe.kernels.activation import swiglu
from maxmoe.kernels.gmm.backend import without_spare_rows
from maxmoe.layers import weights
from maxmoe.layers.context import Sequences
from maxmoe.model.block import Block
from maxmoe.model.declaring import declare_for_inference

logger = logging.getLogger(__name__)

_TOKENS = 8192


def largest_inputs(config: Config, source: Source) -> list[tuple[float, float]]:
    """For each MoE layer, of gate and up, and of down. It runs the first training batch, a layer at a time."""
    dataset = Dataset(config, max(1, _TOKENS // config.batch.max_target_length), is_training=True)
    logger.info("Calibrating the input scales on one batch of %s", dataset.describe())
    with closing(dataset.batches()) as batches:
        batch = next(batches)
    model, found = declare_for_inference(config, np.array(jax.local_devices()[:1]).reshape(1, 1, 1)), []

    def read(name: str, weight: jax.ShapeDtypeStruct, *at: int) -> np.ndarray:
        return read_part(source, name, whole(weight.shape, at), weight.dtype).reshape(weight.shape[len(at) :])

    x, done = read("embedding", weights.values(model)["embedding"])[batch.inputs], 0
    for stack_name in ("dense_layers", "moe_layers"):
        stack = getattr(model, stack_name)
        for index in range(0 if stack is None else stack.mlp_norm.shape[0]):
            arrays = {
                name: read(f"{stack_name}/{name}", weight, index) for name, weight in weights.values(stack).items()
            }
            sequences = Sequences(batch.segment_ids != 0, batch.positions, batch.segment_ids, config.heads.slides(done))
            (x, largest), done = _run_layer(weights.with_values(stack, arrays), x, sequences), done + 1
            found += [(float(largest[0]), float(largest[1]))] if largest else []
    return found


@jax.jit
def _run_layer(block: Block, x_BLD: jax.Array, sequences: Sequences) -> tuple[jax.Array, list[jax.Array]]:
    dispatched, _ = block.dispatch(block.attend(x_BLD, sequences))
    work = dispatched.work
    inputs = [] if work is None else [work.rows_MD, swiglu(block.experts.config, *block.experts.gate_and_up(work))]
    largest = [jnp.abs(without_spare_rows(x, work.sizes_G)).max() for x in inputs if work]
    return block.combine(block.compute(dispatched)), largest

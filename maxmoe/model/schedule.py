"""Runs a stack of blocks: the order of their stages, the gathering of their weights, and the loop."""

import jax

from maxmoe.config.sections import MemoryConfig
from maxmoe.layers.context import Sequences
from maxmoe.layers.moe.router import RouterStats
from maxmoe.layers.weights import gathered
from maxmoe.model.block import Block
from maxmoe.model.remat import rematerialized


def run_stack(
    stack: Block, x_BLD: jax.Array, sequences: Sequences, memory: MemoryConfig
) -> tuple[jax.Array, RouterStats | None]:
    """`stack` has a leading axis of layers on every weight, and so have the statistics."""

    def layer(x: jax.Array, stored: Block) -> tuple[jax.Array, RouterStats | None]:
        block = gathered(stored, stored.context.dtype)
        attended, stats = block.attend(x, sequences)
        return block.combine(block.compute(block.dispatch(attended))), stats

    in_loop = memory.scan_layers and stack.mlp_norm.shape[0] > 1
    return jax.lax.scan(rematerialized(layer, memory, in_loop), x_BLD, stack, unroll=not in_loop)

"""Runs a stack of blocks: the order of their stages, the gathering of their weights, and the loop."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from maxmoe.config.sections.step import MemoryConfig
from maxmoe.layers.context import Sequences
from maxmoe.layers.moe.experts import Origin
from maxmoe.layers.moe.router import RouterStats
from maxmoe.layers.weights import gathered
from maxmoe.model.block import Block, Computed
from maxmoe.model.remat import LAYER_INPUT, rematerialized

Result = tuple[jax.Array, RouterStats | None]
# The micro-batches but the last, and the last one's work, which still waits for its combine.
_Carry = tuple[list[jax.Array], Computed]


def run_stack(stack: Block, first_layer: int, x_BLD: jax.Array, sequences: Sequences, memory: MemoryConfig) -> Result:
    """`stack` has a leading axis of layers on every weight, and so have the statistics."""
    slides = [stack.attention.config.slides(first_layer + index) for index in range(stack.mlp_norm.shape[0])]
    in_loop, is_mixed = memory.scan_layers and len(slides) > 1, len(set(slides)) > 1

    def scan(layer: Callable[..., Any], carry: Any) -> Any:
        def one_layer(carry: Any, own: tuple[Block, jax.Array]) -> Any:
            stored, index = own
            window = jnp.array(slides)[index] if is_mixed else slides[0]
            return layer(carry, stored, sequences._replace(slides=window), index)

        by_layer = (stack, jnp.arange(len(slides)))
        return jax.lax.scan(rematerialized(one_layer, memory, in_loop), carry, by_layer, unroll=not in_loop)

    if stack.is_moe and stack.context.layout.batch_splits > 1:
        return _batch_split(scan, stack, x_BLD, sequences)
    return _plain(scan, stack, x_BLD)


def _plain(scan: Callable[..., Any], stack: Block, x_BLD: jax.Array) -> Result:
    all_experts = jax.lax.stop_gradient(stack.experts) if stack.is_moe else None

    def layer(x: jax.Array, stored: Block, sequences: Sequences, index: jax.Array) -> Result:
        block = gathered(stored, stored.context.dtype)
        dispatched, stats = block.dispatch(block.attend(checkpoint_name(x, LAYER_INPUT), sequences))
        experts = functools.partial(block.experts, origin=Origin(all_experts, index)) if all_experts else None
        return block.combine(block.compute(dispatched, experts)), stats

    return scan(layer, x_BLD)


def _batch_split(scan: Callable[..., Any], stack: Block, x_BLD: jax.Array, sequences: Sequences) -> Result:
    """Pairs each micro-batch's arithmetic with the travel of the one before it.

    A barrier ends each pair, which leaves the compiler just these two to overlap. A barrier's gradient is a barrier,
    so the backward pass runs the same pairs in reverse.
    """
    context, count = stack.context, stack.context.layout.batch_splits
    together = jax.lax.optimization_barrier
    *first_inputs, last_input = jnp.split(x_BLD, count)

    def in_parts(sequences: Sequences) -> list[Sequences]:
        parts = zip(*(jnp.split(x, count) for x in sequences[:3]), strict=True)
        return [Sequences(a, b, c, sequences.slides) for a, b, c in parts]

    def layer(carry: _Carry, stored: Block, sequences: Sequences, _index: jax.Array) -> tuple[_Carry, RouterStats]:
        own = in_parts(sequences)
        # Micro-batches share one gather of the experts, unless a recipe gathers them in 8 bits.
        block, (inputs, waiting) = gathered(stored, context.dtype, with_experts=not context.recipe), carry
        inputs = [checkpoint_name(x, LAYER_INPUT) for x in inputs]
        attended, last = block.attend(inputs[0], own[0]), checkpoint_name(block.combine(waiting), LAYER_INPUT)
        attended, last = together((attended, last))

        dispatched = []
        for x, part in zip([*inputs[1:], last], own[1:], strict=True):
            attended, sent = together((block.attend(x, part), block.dispatch(attended)))
            dispatched.append(sent)
        computed, sent = together((block.compute(dispatched[0][0]), block.dispatch(attended)))
        dispatched.append(sent)

        outputs = []
        for work, _ in dispatched[1:]:
            computed, output = together((block.compute(work), block.combine(computed)))
            outputs.append(output)
        return (outputs, computed), jax.tree.map(lambda *parts: sum(parts), *(stats for _, stats in dispatched))

    def first_work(stack: Block) -> Computed:
        block = gathered(jax.tree.map(lambda weight: weight[0], stack), context.dtype)
        return block.compute(block.dispatch(block.attend(last_input, in_parts(sequences)[-1]))[0])

    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(first_work, stack))  # Its combine adds 0.
    (outputs, waiting), stats = scan(layer, (first_inputs, nothing._replace(residual_BLD=last_input)))
    return jnp.concatenate([*outputs, stack.combine(waiting)]), stats

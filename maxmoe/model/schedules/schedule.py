"""Training's two schedules for a block's four stages: one after another, or interleaved between micro-batches."""

import functools
import itertools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from maxmoe.config.sections.step import LAYER_INPUT
from maxmoe.config.specs.model import Layer
from maxmoe.kernels.gmm.backend import InStack
from maxmoe.model.block import Block, Computed, LayerStats
from maxmoe.model.layers.context import Sequences
from maxmoe.model.layers.residual import Carried, Pending, parted
from maxmoe.model.layers.weights import Tree, gathered
from maxmoe.model.schedules.pieces import in_pieces
from maxmoe.model.schedules.walk import Stacks, walk

StackStats = dict[str, LayerStats]  # These go by the stack's name, and have a leading axis of its layers.
# The streams of all micro-batches but the last, and the last one's work, which still waits for its combine.
_Carry = tuple[list[Carried], Computed]


def run_layers(
    layers: Sequence[Layer], stacks: Stacks, stream: Carried, sequences: Sequences
) -> tuple[Carried, StackStats]:
    """Takes a device's residual stream through the layers in order, and gives it back with their statistics."""

    def kind_of_split(layer: Layer) -> Hashable:
        """Gives a key that is equal for layers which can finish one another's work, and so share a loop."""
        spec = layer.spec
        stack = stacks[layer.stack]
        latent_up = jax.tree.structure(getattr(stack, "latent_up", None))  # It may have an adapter in only some stacks.
        return _splits_batch(stack) and (spec.experts, spec.mlp is None, spec.norms, latent_up, stack.experts.is_fused)

    stats: StackStats = {}
    for is_split, run in itertools.groupby(layers, kind_of_split):
        stream, of_run = (_batch_split if is_split else _plain)(list(run), stacks, stream, sequences)
        stats = in_sequence(stats, of_run)
    return stream, stats


def run_layer(
    layer: Layer, stored: Block, stream: Carried, sequences: Sequences, origin: InStack | None
) -> tuple[Carried, LayerStats]:
    """Runs one layer by itself, in the order that `run_layers` would, for a pipeline that has a loop of its own."""
    if not _splits_batch(stored):
        return _plain_layer(layer, stored, stream, sequences, origin)
    *first_inputs, last_input = _parts(stream, stored.context.layout.batch_splits)
    (outputs, waiting), stats = _split_layer(sequences, (first_inputs, Computed(Pending(last_input))), layer, stored)
    return _whole([*outputs, stored.combine(waiting)]), stats


def in_sequence(earlier: StackStats, later: StackStats) -> StackStats:
    """Joins the statistics of two runs of layers, which may have stacks in common."""
    shared = {name: (earlier[name], stats) for name, stats in later.items() if name in earlier}
    joined = {name: jax.tree.map(lambda *parts: jnp.concatenate(parts), *both) for name, both in shared.items()}
    return earlier | later | joined


def added_up(first: LayerStats, second: LayerStats) -> LayerStats:
    """Joins the statistics of the same layers on two micro-batches."""
    largest = jax.tree.map(jnp.maximum, first.max_logits_H, second.max_logits_H)
    return jax.tree.map(jnp.add, first, second)._replace(max_logits_H=largest)


def experts_in_place(stack: Block, index: jax.Array | int) -> InStack | None:
    """Says where a layer's experts lie in their stack. A back end may read them there, and spare the loop's copy."""
    return InStack(jax.lax.stop_gradient(stack.experts), index) if stack.spec.is_moe else None


def _splits_batch(block: Block) -> bool:
    """Tells whether a block interleaves micro-batches. Only one with experts has any traffic of tokens to hide."""
    return block.spec.is_moe and block.context.layout.batch_splits > 1


def _plain(layers: list[Layer], stacks: Stacks, stream: Carried, sequences: Sequences) -> tuple[Carried, StackStats]:
    origins = {name: experts_in_place(stack, 0) for name, stack in stacks.items()}

    def visit(stream: Carried, layer: Layer, stored: Block) -> tuple[Carried, LayerStats]:
        origin = origins[layer.stack]
        return _plain_layer(layer, stored, stream, sequences, origin and origin._replace(layer=layer.place))

    return walk(layers, stacks, visit, stream)


def _plain_layer(
    layer: Layer, stored: Block, stream: Carried, sequences: Sequences, origin: InStack | None
) -> tuple[Carried, LayerStats]:
    block = gathered(stored, stored.context.dtype)
    stream = _as_layer_input(stream)
    if not block.spec.is_moe:
        return block(stream, sequences, layer)
    if block.context.dispatch.num_moe_token_chunks > 1:
        return in_pieces(block, block.mix(stream, sequences, layer))
    return block(stream, sequences, layer, origin=origin)


def _batch_split(
    layers: list[Layer], stacks: Stacks, stream: Carried, sequences: Sequences
) -> tuple[Carried, StackStats]:
    first_stack = stacks[layers[0].stack]
    count = first_stack.context.layout.batch_splits
    *first_inputs, last_input = _parts(stream, count)

    def first_work(stack: Block) -> Computed:
        block = gathered(jax.tree.map(lambda weight: weight[0], stack), stack.context.dtype)
        return block.compute(block.dispatch(block.mix(last_input, _parts(sequences, count)[-1], layers[0]))[0])

    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(first_work, first_stack))  # Its combine adds 0.
    last_stream, selection = parted(last_input)
    carry = (first_inputs, nothing._replace(pending=Pending(last_stream, nothing.pending.gains, selection)))
    (outputs, waiting), stats = walk(layers, stacks, functools.partial(_split_layer, sequences), carry)
    return _whole([*outputs, first_stack.combine(waiting)]), stats


def _parts(by_row: Tree, count: int) -> list[Tree]:
    return [jax.tree.map(lambda x, part=part: jnp.split(x, count)[part], by_row) for part in range(count)]


def _whole(parts: list[Carried]) -> Carried:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)


def _as_layer_input(stream: Carried) -> Carried:
    return jax.tree.map(lambda x: checkpoint_name(x, LAYER_INPUT), stream)


def _split_layer(sequences: Sequences, carry: _Carry, layer: Layer, stored: Block) -> tuple[_Carry, LayerStats]:
    """Pairs each micro-batch's arithmetic with the communication of the one before it.

    A barrier ends each pair, which leaves the compiler just these two to overlap. A barrier's gradient is a barrier,
    so the backward pass runs the same pairs in reverse.
    """
    context = stored.context
    together = jax.lax.optimization_barrier
    parts = _parts(sequences, context.layout.batch_splits)
    # Micro-batches share one gather of the experts, unless a recipe gathers them in 8 bits.
    block = gathered(stored, context.dtype, with_experts=not context.recipe)
    inputs, waiting = carry
    inputs = _as_layer_input(inputs)
    mixed, last = together((block.mix(inputs[0], parts[0], layer), _as_layer_input(block.combine(waiting))))

    dispatched = []
    for x, part in zip([*inputs[1:], last], parts[1:], strict=True):
        mixed, sent = together((block.mix(x, part, layer), block.dispatch(mixed)))
        dispatched.append(sent)
    computed, sent = together((block.compute(dispatched[0][0]), block.dispatch(mixed)))
    dispatched.append(sent)

    outputs = []
    for work, _ in dispatched[1:]:
        computed, output = together((block.compute(work), block.combine(computed)))
        outputs.append(output)
    return (outputs, computed), functools.reduce(added_up, (stats for _, stats in dispatched))

"""Runs a model's layers as a circular pipeline, in which only activations cross between stages.

All stages run one program: a loop in which each pass takes one micro-batch through one layer. A table tells a stage
which layer that is. The backward pass is the loop's transpose, and so runs the same pipeline in reverse.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from maxmoe.config.pipeline_plan import Pass, PipelinePlan
from maxmoe.config.sections.step import LAYER_INPUT, REMAT_TENSORS, MemoryConfig
from maxmoe.config.specs.model import Layer
from maxmoe.kernels.gmm.backend import InStack
from maxmoe.model.block import Block, LayerStats
from maxmoe.model.layers.context import Sequences
from maxmoe.model.layers.weights import gathered
from maxmoe.model.pipeline.slots import EMPTY, outside_slots, slots_by_stack
from maxmoe.model.schedules.pieces import with_gradient_to
from maxmoe.model.schedules.remat import rematerialized
from maxmoe.model.schedules.schedule import StackStats, added_up, experts_in_place, in_sequence, run_layer, run_layers
from maxmoe.model.schedules.walk import Stacks
from maxmoe.parallel.layout import STAGE

logger = logging.getLogger(__name__)

_TURN_INPUT = "pipeline_layer_input"

# It takes a micro-batch's activations, whose first axis is rows, through one layer, as `schedule.run_layer` does.
RunLayer = Callable[[Layer, Block, Any, Sequences, InStack | None], tuple[Any, LayerStats]]


class _Turn(NamedTuple):
    """What a stage does in one pass of the loop."""

    kind: Any  # The index of the layer's spec among those of the pipeline. All stages agree on this and the next.
    ends_tick: Any
    slot: Any  # Where the layer's weights are, among the stage's own.
    place: Any  # The layer's place in its whole stack, or EMPTY if the stage has nothing to do.
    source: Any  # The micro-batch that it takes from its inbox.
    target: Any  # The one that it then puts there: the same, or at the end of a tick the one that has arrived.


def run_pipeline(
    plan: PipelinePlan, stacks: Stacks, stream: jax.Array, sequences: Sequences
) -> tuple[jax.Array, StackStats]:
    """Runs all layers on a device's rows, as `run_layers` does. Its statistics are 0 for other stages' layers."""
    stream, outside = run_layers(plan.outside, outside_stacks(plan, stacks), stream, sequences)
    stream, inside = through_stages(plan, stacks, run_layer, stream, sequences)
    return stream, in_sequence(outside, inside)


def outside_stacks(plan: PipelinePlan, stacks: Stacks) -> Stacks:
    """Gives the stacks of the layers before the pipeline. Those of a partly pipelined stack are gathered."""

    def outside(name: str) -> Block:
        if name not in slots_by_stack(plan):
            return stacks[name]
        count = outside_slots(plan, name)
        return jax.tree.map(lambda local: jax.lax.all_gather(local[:count], STAGE, tiled=True), stacks[name])

    return {name: outside(name) for name in dict.fromkeys(layer.stack for layer in plan.outside)}


def through_stages(
    plan: PipelinePlan, stacks: Stacks, run: RunLayer, activations: Any, sequences: Sequences
) -> tuple[Any, StackStats]:
    """Takes the rows of all stages through the pipelined layers, and brings each stage's own back to it."""

    def micro_batches(local: jax.Array) -> jax.Array:
        return jax.lax.all_gather(local, STAGE).reshape(plan.micro_batches, -1, *local.shape[1:])

    def local_rows(inbox: jax.Array) -> jax.Array:
        finished = _masked(jax.lax.axis_index(STAGE) == 0, inbox)
        return jax.lax.psum_scatter(finished.reshape(plan.stages, -1, *inbox.shape[2:]), STAGE)

    inbox, sequences = jax.tree.map(micro_batches, (activations, sequences))
    inbox, stats = _circulate(plan, _Stage(plan, stacks, run, sequences), inbox)
    return jax.tree.map(local_rows, inbox), stats


class _Stage:
    """One stage's layers. `sequences` has a leading axis of micro-batches."""

    def __init__(self, plan: PipelinePlan, stacks: Stacks, run: RunLayer, sequences: Sequences) -> None:
        self._run = run
        self._sequences = sequences
        self._kinds = _kinds(plan)
        local = {name: stacks[name] for name in slots_by_stack(plan)}
        if plan.gathers_once:
            local = {name: gathered(stack, stack.context.dtype, with_experts=True) for name, stack in local.items()}
        self._stacks = jax.lax.stop_gradient(local)  # Their gradients go to the float32 copies below.
        self._precise = jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x, local)
        self._origins = {name: experts_in_place(stack, 0) for name, stack in self._stacks.items()}
        self._places = {name: np.array([x.place for x in plan.layers if x.stack == name]) for name in self._stacks}
        memory = stacks[plan.layers[0].stack].context.memory
        self.take_turn = rematerialized(self._take_turn, memory, in_loop=True, **self._placements(memory))

    def _placements(self, memory: MemoryConfig) -> dict[str, str]:
        """Says where activations are kept. XLA cannot offload within a switch, so the input is named before it."""
        asked = memory.placements
        offloaded = [name for name in REMAT_TENSORS if asked[name] == "offload" and len(self._kinds) > 1]
        if offloaded:
            logger.warning(
                "A pipeline with several kinds of layer can offload only %s. These are computed again instead: %s.",
                *(LAYER_INPUT, ", ".join(offloaded)),
            )
        return dict.fromkeys([LAYER_INPUT, *offloaded], "remat") | {_TURN_INPUT: asked[LAYER_INPUT]}

    def _take_turn(self, x: Any, totals: StackStats, turn: _Turn) -> tuple[Any, StackStats]:
        """Runs one layer on one micro-batch. An idle stage runs it too, on padding, so that no token travels."""
        x = jax.tree.map(lambda array: checkpoint_name(array, _TURN_INPUT), x)
        is_busy = turn.place != EMPTY
        sequences = jax.tree.map(lambda field: _masked(is_busy, field), _pick(self._sequences, turn.source))
        # Picked within the switch, each block would get a gradient as large as its stack.
        blocks = jax.tree.map(_summed_precisely, _pick(self._stacks, turn.slot), _pick(self._precise, turn.slot))

        def run(kind: Layer) -> tuple[Any, StackStats]:
            layer = kind._replace(place=cast(int, jnp.maximum(turn.place, 0)))
            origin = self._origins[kind.stack]
            y, stats = self._run(layer, blocks[kind.stack], x, sequences, origin and origin._replace(layer=turn.slot))
            by_layer = jax.tree.map(lambda value: _masked(self._places[kind.stack] == turn.place, value), stats)
            return y, totals | {kind.stack: added_up(totals[kind.stack], by_layer)}

        y, totals = jax.lax.switch(turn.kind, [functools.partial(run, kind) for kind in self._kinds])
        return jax.tree.map(functools.partial(jnp.where, is_busy), y, x), totals

    def empty_stats(self, x: Any) -> StackStats:
        def of_stack(kind: Layer) -> LayerStats:
            block, sequences = _pick((self._stacks[kind.stack], self._sequences), 0)
            _, shapes = jax.eval_shape(functools.partial(self._run, kind), block, x, sequences, None)
            return jax.tree.map(lambda one: jnp.zeros((len(self._places[kind.stack]), *one.shape), one.dtype), shapes)

        return {name: of_stack(kind) for name, kind in {kind.stack: kind for kind in self._kinds}.items()}


def _circulate(plan: PipelinePlan, stage: _Stage, inbox: Any) -> tuple[Any, StackStats]:
    """Runs the pipeline's loop, and gives each stage's last inbox and its layers' statistics.

    A stage takes each micro-batch from its inbox, and at the end of a tick leaves the result in the next stage's.
    The last stage's next is the first. So that one's inbox starts with the inputs, holds the micro-batches that wait
    between repeats, and ends with the outputs. What a stage passes on in the bubble is never read: its real first
    micro-batch comes later to the same place, and the next stage is done with its real last one.
    """
    ring = [(sender, (sender + 1) % plan.stages) for sender in range(plan.stages)]
    pass_on = functools.partial(jax.lax.ppermute, axis_name=STAGE, perm=ring)

    def one_pass(carry: tuple[Any, StackStats], turn: _Turn) -> tuple[tuple[Any, StackStats], None]:
        inbox, totals = carry
        x, totals = stage.take_turn(_pick(inbox, turn.source), totals, turn)
        x = pass_on(x) if len(plan.passes) == plan.ticks else jax.lax.cond(turn.ends_tick, pass_on, lambda x: x, x)
        inbox = jax.tree.map(lambda held, new: jax.lax.dynamic_update_index_in_dim(held, new, turn.target, 0), inbox, x)
        return (inbox, totals), None

    local_turns = _pick(_turns(plan), jax.lax.axis_index(STAGE))
    return jax.lax.scan(one_pass, (inbox, stage.empty_stats(_pick(inbox, 0))), local_turns)[0]


def _turns(plan: PipelinePlan) -> _Turn:
    """Gives the table of all turns, with each field as [stages, passes]."""
    specs = [kind.spec for kind in _kinds(plan)]
    by_stack = slots_by_stack(plan)

    def turn(stage: int, together: Pass) -> _Turn:
        slot = 0
        place = EMPTY
        if layer := together.layers[stage]:
            slots = by_stack[layer.stack]
            place = layer.place
            slot = slots.index(place) % (len(slots) // plan.stages)
        sender = (stage - 1) % plan.stages if together.ends_tick else stage
        source = plan.micro_batch_at(together.tick, stage)
        target = plan.micro_batch_at(together.tick, sender)
        return _Turn(specs.index(together.spec), together.ends_tick, slot, place, source, target)

    table = np.array([[turn(stage, together) for together in plan.passes] for stage in range(plan.stages)], np.int32)
    return _Turn(*np.moveaxis(table, -1, 0))


def _kinds(plan: PipelinePlan) -> list[Layer]:
    """Gives one layer of each spec."""
    return list({layer.spec: layer for layer in plan.layers}.values())


def _summed_precisely(weight: jax.Array, precise: jax.Array) -> jax.Array:
    """Sends a weight's gradient to its float32 copy. In bfloat16 the loop's sum would lose late micro-batches."""
    return precise if weight.dtype == precise.dtype else with_gradient_to(weight, precise)


def _pick(tree: Any, index: jax.Array | int) -> Any:
    return jax.tree.map(lambda array: jax.lax.dynamic_index_in_dim(array, index, keepdims=False), tree)


def _masked(mask: jax.Array, value: jax.Array) -> jax.Array:
    """Gives `value` or zeros for each element of the mask, whose axes come first."""
    return jnp.where(jnp.reshape(mask, mask.shape + (1,) * value.ndim), value, jnp.zeros_like(value))

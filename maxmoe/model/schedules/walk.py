"""Loops over layers whose weights are stacked, so that the compiler sees each kind of layer once."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp

from maxmoe.config.specs.model import Layer, Period, periods
from maxmoe.model.block import Block
from maxmoe.model.schedules.remat import rematerialized

# Blocks by the name of their stack. Each of their weights has a leading axis of layers.
Stacks = dict[str, Block]
# From the carry, a layer and its block, this gives the next carry and the layer's output. Within a loop the layer is
# that of the first repeat, but for its `place`, which is then a traced index.
Visit = Callable[[Any, Layer, Block], tuple[Any, Any]]


def walk(layers: Sequence[Layer], stacks: Stacks, visit: Visit, carry: Any) -> tuple[Any, dict[str, Any]]:
    """Visits the layers in order, each with its own weights and under the remat policy.

    It gives the last carry, and by the name of each stack its layers' outputs, stacked along a leading axis.
    """
    by_stack = defaultdict(list)
    for period in periods(layers):
        carry, of_period = _loop(period, stacks, visit, carry)
        for name, output in of_period.items():
            by_stack[name].append(output)
    return carry, {name: _joined(jnp.concatenate, outputs) for name, outputs in by_stack.items()}


def _loop(period: Period, stacks: Stacks, visit: Visit, carry: Any) -> tuple[Any, dict[str, Any]]:
    memory = stacks[period.layers[0].stack].context.memory
    in_loop = memory.scan_layers and period.repeats > 1
    counts = Counter(layer.stack for layer in period.layers)
    first = {name: min(layer.place for layer in period.layers if layer.stack == name) for name in counts}

    def visit_one(layer: Layer, carry: Any, of_repeat: Block, repeat: jax.Array) -> tuple[Any, Any]:
        # The block is picked within the remat, or the loop would keep a copy of its weights for the backward pass.
        block = _pick(of_repeat, layer.place - first[layer.stack]) if counts[layer.stack] > 1 else of_repeat
        return visit(carry, layer._replace(place=cast(int, layer.place + repeat * counts[layer.stack])), block)

    def one_repeat(carry: Any, inputs: tuple[Stacks, jax.Array]) -> tuple[Any, dict[str, Any]]:
        blocks, repeat = inputs
        outputs = defaultdict(list)
        for layer in period.layers:
            run = rematerialized(functools.partial(visit_one, layer), memory, in_loop)
            carry, output = run(carry, blocks[layer.stack], repeat)
            outputs[layer.stack].append(output)
        return carry, {name: _joined(jnp.stack, of_stack) for name, of_stack in outputs.items()}

    by_repeat = {name: _by_repeat(stacks[name], first[name], period.repeats, counts[name]) for name in counts}
    carry, outputs = jax.lax.scan(one_repeat, carry, (by_repeat, jnp.arange(period.repeats)), unroll=not in_loop)
    return carry, jax.tree.map(lambda output: jax.lax.collapse(output, 0, 2), outputs)


def _joined(join: Callable[[Any], jax.Array], trees: list[Any]) -> Any:
    return jax.tree.map(lambda *parts: join(parts), *trees)


def _pick(blocks: Block, index: int) -> Block:
    return jax.tree.map(lambda weight: weight[index], blocks)


def _by_repeat(stack: Block, first: int, repeats: int, count: int) -> Block:
    """Cuts a period's layers out of their stack, as [repeats, count, ...], or as [repeats, ...] if it has one each."""
    leading = (repeats, count) if count > 1 else (repeats,)
    return jax.tree.map(lambda x: x[first : first + repeats * count].reshape(*leading, *x.shape[1:]), stack)

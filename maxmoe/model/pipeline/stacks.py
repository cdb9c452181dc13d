"""Converts between a stack in layer order, as files and statistics have it, and the stack as the devices hold it.

Under a pipeline the two differ along the leading axis, in order and in length. The second form is called staged. Each
function takes `layout.pipeline` and the name of a weight, a moment or a stack. Without a pipeline, or for a name that
is not pipelined, the two forms are the same.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from maxmoe.config.pipeline_plan import PipelinePlan
from maxmoe.model.layers import weights
from maxmoe.model.layers.weights import Tree
from maxmoe.model.pipeline.slots import EMPTY, slots_of
from maxmoe.parallel.layout import SLOTS, STAGE, Layout


def staged_weight(pipeline: PipelinePlan | None, name: str, weight: Any) -> Any:
    """Gives a weight's declaration in the staged form, whose leading axis is split over the stages."""
    if not (slots := slots_of(pipeline, name)):
        return weight
    info = dataclasses.replace(weight.info, axes=(SLOTS, *weight.info.axes[1:]))
    return weight.replace(jax.ShapeDtypeStruct((len(slots), *weight.shape[1:]), weight.dtype), info=info)


def staged_model(pipeline: PipelinePlan | None, model: Tree) -> Tree:
    """Gives a model's declaration with every weight in the staged form."""
    return weights.map_weights(functools.partial(staged_weight, pipeline), model)


def staged_values(pipeline: PipelinePlan | None, name: str, by_layer: Any) -> Any:
    """Lines up a NumPy or JAX array that has a leading axis of layers with the staged weights. Padding gets zeros."""
    if not (slots := slots_of(pipeline, name)):
        return by_layer
    places = np.array(slots)
    is_layer = (places != EMPTY).reshape(-1, *[1] * (by_layer.ndim - 1))
    return by_layer.__array_namespace__().where(is_layer, by_layer[places], 0)


def staged_index(pipeline: PipelinePlan | None, name: str, layer: int) -> int:
    """Finds a stack's layer on the leading axis of the staged form."""
    slots = slots_of(pipeline, name)
    return slots.index(layer) if slots else layer


def ordered_shape(pipeline: PipelinePlan | None, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """From an array's staged shape, gives its shape in layer order."""
    slots = slots_of(pipeline, name)
    return (max(slots) + 1, *shape[1:]) if slots else shape


def drawn_by_stages(layout: Layout, model: Tree, draw: Callable[[Tree], dict[str, jax.Array]]) -> dict[str, jax.Array]:
    """Inside jit, draws the weights that a staged model would have without a pipeline, and stages them."""
    pipeline = layout.pipeline
    declared = weights.named_weights(model)

    def in_layer_order(name: str, weight: Any) -> Any:
        return weight.replace(jax.ShapeDtypeStruct(ordered_shape(pipeline, name, weight.shape), weight.dtype))

    def staged(name: str, drawn: jax.Array) -> jax.Array:
        if not slots_of(pipeline, name):
            return drawn
        # Each stage draws a part of every layer, since no stage has room for all of them.
        split = [(), *declared[name].info.split[1:]]
        widest = max(range(1, drawn.ndim), key=lambda axis: drawn.shape[axis] // layout.size(split[axis]))
        split[widest] = (*split[widest], STAGE)
        spread = functools.partial(jax.lax.with_sharding_constraint, shardings=layout.sharding(tuple(split)))
        return spread(staged_values(pipeline, name, spread(drawn)))

    return {name: staged(name, drawn) for name, drawn in draw(weights.map_weights(in_layer_order, model)).items()}

"""How pipeline stages hold a stack: its layers lie in slots, stage by stage, and empty slots hold zeros.

Only the devices hold them so. Checkpoints, statistics and every other reader have the layers in their own order.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.config import pipeline_plan
from maxmoe.config.pipeline_plan import EMPTY
from maxmoe.model.decoder import Decoder
from maxmoe.model.layers import weights
from maxmoe.parallel.layout import SLOTS, STAGE, Layout


def with_slots(model: Decoder) -> Decoder:
    """Gives the declaration in which each pipelined stack has an axis of slots in place of its axis of layers."""

    def declare(name: str, weight: Any) -> Any:
        if not (slots := model.context.layout.slots_of(name)):
            return weight
        info = dataclasses.replace(weight.info, axes=(SLOTS, *weight.info.axes[1:]))
        return weight.replace(jax.ShapeDtypeStruct((len(slots), *weight.shape[1:]), weight.dtype), info=info)

    return weights.map_weights(declare, model)


def stored_shape(layout: Layout, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """From an array's shape on the devices, gives its shape without a pipeline."""
    return pipeline_plan.stored_shape(shape, layout.slots_of(name))


def slot_of(layout: Layout, name: str, place: int) -> int:
    slots = layout.slots_of(name)
    return slots.index(place) if slots else place


def into_slots(layout: Layout, name: str, by_layer: jax.Array) -> jax.Array:
    """Arranges values with a leading axis of layers as the devices hold the weight or the stack of this name."""
    if not (slots := layout.slots_of(name)):
        return by_layer
    places = np.array(slots)
    return jnp.where((places != EMPTY).reshape(-1, *[1] * (by_layer.ndim - 1)), by_layer[places], 0)


def drawn_into_slots(model: Decoder, draw: Callable[[Decoder], dict[str, jax.Array]]) -> dict[str, jax.Array]:
    """Inside jit, draws the weights that the model would have without a pipeline, and brings them to their stages."""
    layout, declared = model.context.layout, weights.named_weights(model)

    def without_slots(name: str, weight: Any) -> Any:
        return weight.replace(jax.ShapeDtypeStruct(stored_shape(layout, name, weight.shape), weight.dtype))

    def arranged(name: str, drawn: jax.Array) -> jax.Array:
        if not layout.slots_of(name):
            return drawn
        # Each stage draws a part of every layer, since no stage has room for all of them.
        split = [(), *declared[name].info.split[1:]]
        widest = max(range(1, drawn.ndim), key=lambda axis: drawn.shape[axis] // layout.size(split[axis]))
        split[widest] = (*split[widest], STAGE)
        spread = functools.partial(jax.lax.with_sharding_constraint, shardings=layout.sharding(tuple(split)))
        return spread(into_slots(layout, name, spread(drawn)))

    return {name: arranged(name, drawn) for name, drawn in draw(weights.map_weights(without_slots, model)).items()}

"""Lays a pipelined stack's layers out in slots, which is how the devices hold them.

A stack's leading axis is split evenly over the stages. Each stage gets the layers that it runs, so the layers are out
of order, and a stage with fewer layers than another has empty slots, which hold zeros. Code outside this package does
not see slots: it uses `stacks.py`, or reads weights through `sources.staged.Staged`.
"""

import functools
import math

from maxmoe.config.pipeline_plan import PipelinePlan

EMPTY = -1  # It marks a slot that holds no layer.

Slots = tuple[int, ...]  # For each slot, its layer's index in the stack, or EMPTY.


@functools.lru_cache(maxsize=32)
def slots_by_stack(plan: PipelinePlan) -> dict[str, Slots]:
    """Gives the slots of each stack that has a pipelined layer.

    A stage's slots begin with its share of the stack's layers that are outside the pipeline.
    """
    slots = {}
    for stack in dict.fromkeys(layer.stack for layer in plan.layers):
        share = outside_slots(plan, stack)
        outside = [layer.place for layer in plan.outside if layer.stack == stack]
        by_stage = [
            _padded(outside[stage * share : (stage + 1) * share], share)
            + [layer.place for chunk in plan.chunks[stage :: plan.stages] for layer in chunk if layer.stack == stack]
            for stage in range(plan.stages)
        ]
        slots[stack] = tuple(place for places in by_stage for place in _padded(places, max(map(len, by_stage))))
    return slots


def outside_slots(plan: PipelinePlan, stack: str) -> int:
    """Counts one stage's slots for those of a pipelined stack's layers that are outside the pipeline."""
    return math.ceil(sum(layer.stack == stack for layer in plan.outside) / plan.stages)


def slots_of(plan: PipelinePlan | None, name: str) -> Slots | None:
    """Gives the slots of an array such as moe_layers/mlp_norm or mu/moe_layers/mlp_norm, if it is pipelined."""
    slots = slots_by_stack(plan) if plan else {}
    return next((slots[part] for part in name.split("/") if part in slots), None)


def _padded(places: list[int], length: int) -> list[int]:
    return places + [EMPTY] * (length - len(places))

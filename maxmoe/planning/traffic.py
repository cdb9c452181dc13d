"""Counts the bytes that a device receives in a step, by mesh axis, and says whether arithmetic can hide them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from maxmoe.planning.shapes import BYTES, DeviceShapes, LayerShapes, Loop, Weight


class Transfer(NamedTuple):
    """Some bytes that a device receives along one mesh axis."""

    axis: str
    bytes: float
    is_hidden: bool = False  # It can travel while the device computes.
    is_all_to_all: bool = False  # Otherwise it goes from neighbour to neighbour, round a ring.


def in_a_turn(shapes: DeviceShapes, loop: Loop) -> list[Transfer]:
    """Lists the transfers of one turn of a loop over layers, in all of its passes."""
    pipeline = shapes.layout.pipeline
    transfers: list[Transfer] = []
    for layer in loop.layers:
        transfers += _of_activations(shapes, layer)
        if not (pipeline and loop.is_pipeline and pipeline.gathers_once):
            transfers += _gathers(shapes, layer.weights, forwards=1 + shapes.recomputes + shapes.has_reference)
        if pipeline and loop.is_pipeline:  # A micro-batch moves on after each chunk.
            moves = (2 + shapes.has_reference) / pipeline.depth
            transfers.append(Transfer("stage", moves * layer.tokens * shapes.stream_bytes))
    return transfers


def outside_the_loops(shapes: DeviceShapes) -> list[Transfer]:
    """Lists the other transfers of one micro-batch of gradient accumulation."""
    forwards = 1 + shapes.has_reference
    transfers = _gathers(shapes, [weight for weight in shapes.weights if not weight.stack], forwards)
    if pipeline := shapes.layout.pipeline:
        # Each pass gathers the rows of all stages, and scatters their results.
        other_rows = (pipeline.stages - 1) * shapes.tokens * shapes.stream_bytes
        transfers.append(Transfer("stage", 2 * (forwards + 1) * other_rows))
    for weight in filter(shapes.is_gathered_once, shapes.weights):
        gathers = _gathers(shapes, [weight._replace(travel_item=shapes.item)], forwards)
        transfers += [Transfer(x.axis, x.bytes * weight.shape[0]) for x in gathers]
    return transfers


def in_the_update(shapes: DeviceShapes) -> list[Transfer]:
    """Lists the all-reduces of gradients, along each axis that copies their weights, once a step."""
    by_axis: Counter[str] = Counter()
    for weight in shapes.weights:
        for axis in weight.copied_over if weight.trains else ():
            size = shapes.layout.size([axis])
            by_axis[axis] += 2 * weight.entries * BYTES[shapes.config.numerics.grad_dtype] * (size - 1) // size
    return [Transfer(axis, size) for axis, size in by_axis.items()]


def in_a_step(shapes: DeviceShapes) -> Iterator[Transfer]:
    """Gives all transfers of a step."""
    micro_batches = shapes.config.batch.gradient_accumulation_steps
    for loop in shapes.loops:
        yield from (x._replace(bytes=x.bytes * loop.turns * micro_batches) for x in in_a_turn(shapes, loop))
    yield from (x._replace(bytes=x.bytes * micro_batches) for x in outside_the_loops(shapes))
    yield from in_the_update(shapes)


def bytes_by_axis(shapes: DeviceShapes) -> dict[str, int]:
    """Adds up a step's transfers for each mesh axis."""
    transfers = list(in_a_step(shapes))
    return {axis: round(sum(x.bytes for x in transfers if x.axis == axis)) for axis in shapes.layout.axes}


def _gathers(shapes: DeviceShapes, weights: Iterable[Weight], forwards: int) -> list[Transfer]:
    """Lists FSDP's gathers of one layer's weights for each forward pass, and the scatters of their gradients."""
    by_axis: Counter[str] = Counter()
    for weight in weights:
        held = weight.layer_entries
        item = forwards * weight.travel_item + shapes.item * weight.trains
        # The axes that cross slices go first, while there is least to send.
        for axis in sorted(sum(weight.gathers, ()), key=lambda axis: shapes.dcn[axis] == 1):
            size = shapes.layout.mesh.shape[axis]
            by_axis[axis] += held * (size - 1) * item
            held *= size
    return [Transfer(axis, size, is_hidden=True) for axis, size in by_axis.items()]


def _of_activations(shapes: DeviceShapes, layer: LayerShapes) -> Iterator[Transfer]:
    config = shapes.config
    layout = shapes.layout
    row = shapes.token_bytes
    passes = 2 + shapes.has_reference  # Those that are whole. Recomputation stops short of a block's last collective.
    if layout.expert_axes and layer.spec.is_moe:  # Tokens go there and back.
        is_ring = config.dispatch.use_ring_of_experts
        shards = shapes.expert_shards
        from_each_peer = layer.shared_tokens if is_ring else layer.choices / shards
        received = (2 * passes + shapes.recomputes) * from_each_peer * (shards - 1) * layer.row_bytes
        yield Transfer("expert", received, is_hidden=layout.batch_splits > 1, is_all_to_all=not is_ring)
    if layout.tensor_axes:  # A gather and a reduce-scatter around each half of a block, and one for shared experts.
        has_shared_experts = layer.spec.is_moe and layer.spec.mlp is not None
        halves = bool(layer.spec.mixer) + layer.spec.has_feed_forward
        collectives = passes * (2 * halves + has_shared_experts) + (2 * halves - 1) * shapes.recomputes
        yield Transfer("tensor", collectives * layer.tokens * (shapes.tensor - 1) * row)
    if layout.context_axes:
        is_ring = config.mesh.context_parallel_strategy == "ring"
        passes = passes + shapes.recomputes
        peers = shapes.context - 1
        if is_ring and layer.spec.window:  # Blocks go only as far as the window reaches.
            peers = min(peers, -(-layer.spec.window // shapes.length))
        # A ring's backward pass sends the gradients of keys and values in float32, beside the blocks themselves.
        blocks = passes + is_ring * 4 / shapes.item
        yield Transfer("context", blocks * layer.shared_tokens * layer.mixer.received * peers, is_hidden=is_ring)
        if not layer.spec.window:
            yield Transfer("context", passes * layer.shared_tokens * layer.mixer.traded)

"""A step's time at the chip's peak rates: a bound that nothing can beat, and an estimate by which to rank layouts.

Kernels and networks fall short of their peaks, and experts' loads are uneven, so a real step is slower than either.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from maxmoe.planning import traffic
from maxmoe.planning.shapes import DeviceShapes, LayerShapes
from maxmoe.planning.traffic import Transfer

_UPDATE_BYTES = 7 * 4  # For each parameter, Adam reads four arrays and writes three.


class StepTime(NamedTuple):
    """A step's seconds, in three parts that add up."""

    compute: float
    traffic: float  # What arithmetic does not hide.
    bubble: float  # What a pipeline's stages spend with nothing to do.

    @property
    def seconds(self) -> float:
        return self.compute + self.traffic + self.bubble


def estimate_time(shapes: DeviceShapes) -> StepTime:
    """Estimates a step's seconds.

    In each turn of a loop, traffic that can overlap costs only what it takes beyond that turn's compute.
    """
    pipeline = shapes.layout.pipeline
    teaching = shapes.tokens * shapes.workload.teacher_flops / shapes.layout.target.chip.bf16_flops
    work = [(1.0, 0.0, _head_seconds(shapes) + teaching, traffic.outside_the_loops(shapes))]
    for loop in shapes.loops:
        idle = pipeline.idle_share if pipeline and loop.is_pipeline else 0.0
        seconds = sum(_layer_seconds(shapes, layer) for layer in loop.layers)
        work.append((loop.turns, idle, seconds, traffic.in_a_turn(shapes, loop)))

    compute = _update_seconds(shapes)
    exposed = sum(_network_seconds(shapes, traffic.in_the_update(shapes)))
    bubble = 0.0
    for turns, idle, seconds, transfers in work:
        overlapping = max(_network_seconds(shapes, (x for x in transfers if x.is_hidden)))
        waiting = max(0, overlapping - seconds) + sum(
            _network_seconds(shapes, (x for x in transfers if not x.is_hidden))
        )
        turns *= shapes.config.batch.gradient_accumulation_steps
        compute += turns * (1 - idle) * seconds
        exposed += turns * (1 - idle) * waiting
        bubble += turns * idle * (seconds + waiting)
    return StepTime(compute, exposed, bubble)


def roofline(shapes: DeviceShapes, flops_per_token: int) -> dict[str, float]:
    """Gives the seconds that each resource needs at its peak rate. With perfect overlap a step takes the longest."""
    config = shapes.config
    chip = shapes.layout.target.chip
    transfers = list(traffic.in_a_step(shapes))
    micro_batches = config.batch.gradient_accumulation_steps
    in_products = sum(loop.turns * _weight_bytes(layer, reads=2) for layer, loop in shapes.passes)
    across = sum(x.bytes * _share_across_slices(shapes, x) for x in transfers)
    return {
        "arithmetic": shapes.tokens * micro_batches * flops_per_token / chip.peak_flops(config.numerics.quantization),
        "HBM": micro_batches * in_products / chip.hbm_bandwidth + _update_seconds(shapes),
        "ICI": (sum(x.bytes for x in transfers) - across) / chip.ici_bandwidth,
        "DCN": across / shapes.workload.dcn_bandwidth,
    }


# ---- Compute


def _layer_seconds(shapes: DeviceShapes, layer: LayerShapes) -> float:
    """Times all passes of one layer, which take the longer of their arithmetic and the reading of weights."""
    config = shapes.config
    chip = shapes.layout.target.chip
    passes = 2 + shapes.has_reference + (config.memory.remat_policy in ("full", "custom"))
    multiply_adds = 0.0
    for weight in layer.weights:
        if (info := weight.info).is_matrix:
            rows_for_each = layer.choices * shapes.expert_shards / config.moe.num_experts
            rows = rows_for_each if info.is_expert else layer.shared_tokens
            multiply_adds += (passes + weight.trains) * rows * weight.used_entries * info.parameters_per_entry
    in_products = 2 * multiply_adds / chip.peak_flops(config.numerics.quantization)
    in_memory = _weight_bytes(layer, reads=passes) * layer.pieces / chip.hbm_bandwidth
    return max(in_products, in_memory) + _mixing_seconds(shapes, layer)


def _mixing_seconds(shapes: DeviceShapes, layer: LayerShapes) -> float:
    config = shapes.config
    spec = layer.spec
    passes = 3 + shapes.has_reference + (config.memory.placements["context"] == "remat")
    multiply_adds = passes * layer.shared_tokens * layer.mixing / shapes.tensor
    # All wait for the last shard of a row, whose queries see the most keys.
    is_uneven = not config.mesh.context_parallel_load_balance and not spec.window
    busiest = (2 * shapes.context - 1) / shapes.context if is_uneven else 1
    return 2 * multiply_adds * busiest / shapes.layout.target.chip.bf16_flops


def _weight_bytes(layer: LayerShapes, reads: int) -> int:
    """Counts the bytes moved when `reads` products read each weight, and its gradient is written."""
    return sum((reads + weight.trains) * weight.used_entries * weight.travel_item for weight in layer.weights)


def _head_seconds(shapes: DeviceShapes) -> float:
    config = shapes.config
    passes = 3 * (1 + config.mtp.mtp_num_layers) + shapes.has_reference
    multiply_adds = passes * shapes.tokens * config.model.vocab_size * config.model.base_emb_dim
    return 2 * multiply_adds / shapes.layout.target.chip.bf16_flops


def _update_seconds(shapes: DeviceShapes) -> float:
    trained = sum(weight.entries for weight in shapes.weights if weight.trains)
    return _UPDATE_BYTES * trained / shapes.layout.target.chip.hbm_bandwidth


# ---- Networks


def _share_across_slices(shapes: DeviceShapes, transfer: Transfer) -> float:
    size = shapes.layout.mesh.shape[transfer.axis]
    slices = shapes.dcn[transfer.axis]
    if transfer.axis == "stage":  # All stages wait for the slowest hop.
        return float(slices > 1)
    if transfer.is_all_to_all:  # Tokens go straight to each peer.
        return (size - size // slices) / (size - 1)
    return (slices - 1) / (size - 1)  # Of a ring's hops, one for each slice.


def _network_seconds(shapes: DeviceShapes, transfers: Iterable[Transfer]) -> tuple[float, float]:
    """Gives the seconds within slices, and those across them."""
    within = across = 0.0
    for transfer in transfers:
        share = _share_across_slices(shapes, transfer)
        within += transfer.bytes * (1 - share) / _bandwidth_within_a_slice(shapes, transfer)
        # Where whole buffers travel, a device gets the rows that are meant for all nodes, and not only its own.
        copies = shapes.dcn[transfer.axis] if transfer.is_all_to_all and shapes.habits.sends_whole_buffers else 1
        across += transfer.bytes * share * copies / shapes.workload.dcn_bandwidth
    return within, across


def _bandwidth_within_a_slice(shapes: DeviceShapes, transfer: Transfer) -> float:
    """Gives a transfer's bytes a second.

    NVLink's switch gives any group of cards their full rate. On a torus, which this takes for a cube, a mesh axis has
    only the links of the sides that it lies along, and an all-to-all's rows cross several links each.
    """
    chip = shapes.layout.target.chip
    mesh = shapes.layout.mesh
    size = mesh.shape[transfer.axis] // shapes.dcn[transfer.axis]
    devices = mesh.size // math.prod(shapes.dcn.values())
    if not chip.torus_axes or size <= chip.devices_per_chip:
        return chip.ici_bandwidth
    sides = math.ceil(round(chip.torus_axes * math.log(size, devices), 6))
    mean_hops = max(1, sides * size ** (1 / sides) / 4) if transfer.is_all_to_all else 1
    return chip.ici_bandwidth * sides / chip.torus_axes / mean_hops

"""The memory of GRPO's sampler, which is no part of the train step's program."""

import math

from maxmoe.kernels.paged.selection import PAGE_SIZES
from maxmoe.kernels.quant.formats import QUANT_FORMATS, Format
from maxmoe.parallel.layout import TENSOR_PARALLEL
from maxmoe.parallel.roles import sampler_sizes
from maxmoe.planning.shapes import DeviceShapes, SamplerLoad

_ELEMENT_BYTES = {"float32": 4, "bfloat16": 2, "e4m3": 1, "e2m1": 0.5, "int4": 0.5}
_SCALE_BYTES = {"": 0, "float32": 4, "e8m0": 1, "e4m3": 1, "offset": 0.5}


def _bytes_for_each_parameter(format: Format) -> float:
    """A scale for a whole row or matrix is too small to count."""
    scales = _SCALE_BYTES[format.scale] / (format.block * format.block_rows) if format.block > 0 else 0
    return _ELEMENT_BYTES[format.element] + scales


def sampler_grid(shapes: DeviceShapes, sampler: SamplerLoad) -> dict[str, int]:
    """The sampler splits weights only by expert and by tensor, and by default as the trainer does within a slice."""
    sizes = shapes.layout.mesh.shape
    of_trainer = {axis: sizes.get(axis, 1) // shapes.dcn.get(axis, 1) for axis in ("expert", "tensor")}
    return sampler_sizes(sampler.settings, sampler.own_devices or shapes.layout.mesh.size, of_trainer)


def shared_memory(shapes: DeviceShapes) -> tuple[int, int]:
    """Gives the bytes of the sampler's weights and of its cache on a device of the train step."""
    sampler = shapes.workload.sampler
    return (
        (_weight_bytes(shapes, sampler), _cache_bytes(shapes, sampler))
        if sampler and not sampler.own_devices
        else (0, 0)
    )


def own_memory(shapes: DeviceShapes) -> dict[str, int]:
    """Gives the parts of the memory of a device that only samples, or nothing if there is none."""
    if not ((sampler := shapes.workload.sampler) and sampler.own_devices):
        return {}
    weights = _weight_bytes(shapes, sampler)
    room = max((shapes.layout.target.memory_bytes or 0) - weights, 0)
    # The cache takes at most half of what is left, and texts then wait for its pages.
    return {"weights": weights, "cache": min(_cache_bytes(shapes, sampler), max(room // 2, _text_bytes(shapes)))}


def _weight_bytes(shapes: DeviceShapes, sampler: SamplerLoad) -> int:
    """Counts the sampler's copy of the weights and of any adapters, which it holds throughout."""
    config = shapes.config
    grid = sampler_grid(shapes, sampler)
    packing = sampler.expert_format or config.lora.lora_weight_qtype
    expert_item = _bytes_for_each_parameter(QUANT_FORMATS[packing].weights) if packing else shapes.item
    total = float(config.model.logits_via_embedding * config.model.vocab_size * shapes.token_bytes)  # It unties a head.
    for weight in shapes.weights:
        info = weight.info
        if not weight.name.startswith("mtp/"):
            shards = grid["expert"] if "exp" in info.axes else 1
            shards *= grid["tensor"] if set(info.axes) & set(TENSOR_PARALLEL) else 1
            shards = math.prod(grid.values()) if info.rows_looked_up else shards
            parameters = math.prod(weight.whole_shape) * info.parameters_per_entry
            total += parameters / shards * (expert_item if info.is_expert and not info.is_adapter else shapes.item)
    return round(total)


def _cache_bytes(shapes: DeviceShapes, sampler: SamplerLoad) -> int:
    """Counts the cache for whole batches of episodes. On shared devices it lives only between steps."""
    batch = shapes.config.batch
    devices = shapes.layout.mesh.size
    rows = batch.per_device_batch_size * batch.gradient_accumulation_steps * devices * sampler.batches
    peers = max(sampler_grid(shapes, sampler)["tensor"], shapes.layout.size(shapes.layout.tensor_axes))
    rows_of_peers = rows * peers / (sampler.own_devices or devices)
    return math.ceil(rows_of_peers) * _text_bytes(shapes)


def _text_bytes(shapes: DeviceShapes) -> int:
    """Counts the cache of one text of a row's length, with its heads split as the trainer's are."""
    page_size = PAGE_SIZES[shapes.layout.target.platform]
    tokens = math.ceil(shapes.config.batch.max_target_length / page_size) * page_size
    return tokens * sum(shapes.footprint(layer).cached for layer in shapes.config.spec.layers)

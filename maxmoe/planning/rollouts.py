"""The memory of GRPO's sampler, which shares the devices with the train step and is no part of that program."""

import math

from maxmoe.kernels.paged.selection import PAGE_SIZES
from maxmoe.kernels.quant.formats import QUANT_FORMATS, Format
from maxmoe.parallel.layout import TENSOR_PARALLEL
from maxmoe.planning.shapes import DeviceShapes

_ELEMENT_BYTES = {"float32": 4, "bfloat16": 2, "e4m3": 1, "e2m1": 0.5, "int4": 0.5}
_SCALE_BYTES = {"": 0, "float32": 4, "e8m0": 1, "e4m3": 1, "offset": 0.5}


def _bytes_for_each_parameter(format: Format) -> float:
    """A scale for a whole row or matrix is too small to count."""
    scales = _SCALE_BYTES[format.scale] / (format.block * format.block_rows) if format.block > 0 else 0
    return _ELEMENT_BYTES[format.element] + scales


def _grid(shapes: DeviceShapes) -> dict[str, int]:
    """The sampler splits weights only by expert and by tensor, and only within a slice."""
    sizes = shapes.layout.mesh.shape
    return {axis: sizes.get(axis, 1) // shapes.dcn.get(axis, 1) for axis in ("expert", "tensor")}


def sampler_bytes(shapes: DeviceShapes) -> int:
    """Counts the sampler's copy of the weights and of any adapters, which it holds throughout."""
    config = shapes.config
    grid = _grid(shapes)
    if not (sampler := shapes.workload.sampler):
        return 0
    packing = sampler.expert_format or config.lora.lora_weight_qtype
    expert_item = _bytes_for_each_parameter(QUANT_FORMATS[packing].weights) if packing else shapes.item
    total = float(config.model.logits_via_embedding * config.model.vocab_size * shapes.token_bytes)  # It unties a head.
    for weight in shapes.weights:
        info = weight.info
        if not weight.name.startswith("mtp/"):
            shards = grid["expert"] if "exp" in info.axes else 1
            shards *= grid["tensor"] if set(info.axes) & set(TENSOR_PARALLEL) else 1
            parameters = math.prod(weight.whole_shape) * info.parameters_per_entry
            total += parameters / shards * (expert_item if info.is_expert and not info.is_adapter else shapes.item)
    return round(total)


def cache_bytes(shapes: DeviceShapes) -> int:
    """Counts the sampler's cache for a whole batch of completions, which lives only between steps."""
    config = shapes.config
    if not shapes.workload.sampler:
        return 0
    rows = config.batch.per_device_batch_size * config.batch.gradient_accumulation_steps * _grid(shapes)["tensor"]
    page_size = PAGE_SIZES[shapes.layout.target.platform]
    tokens = math.ceil(rows) * math.ceil(config.batch.max_target_length / page_size) * page_size
    return tokens * sum(shapes.footprint(layer).cached for layer in config.spec.layers)

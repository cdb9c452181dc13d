"""Logs the summary with which a run starts: its model, mesh, kernels and batch."""

import logging
import math

from maxmoe.config.groups.weights import WeightSettings
from maxmoe.config.sections.step import ObjectiveConfig
from maxmoe.config.sections.tuning import LoraConfig
from maxmoe.kernels.recurrence.selection import RecurrenceChoice
from maxmoe.kernels.sparse.selection import SparseChoice
from maxmoe.model.layers import weights
from maxmoe.model.sources.adapters import shapes_of
from maxmoe.parallel.target import Target
from maxmoe.planning.report import short_bytes, short_count
from maxmoe.planning.size import ModelSize
from maxmoe.training.step import Steps

logger = logging.getLogger(__name__)


def peak_tflops(quantization: str, target: Target) -> float | None:
    """Returns the maker's figure for one device in the run's number format, if the chip is a known one."""
    return target.known_chip.peak_flops(quantization) / 1e12 if target.known_chip else None


def _what_trains(lora: LoraConfig, steps: Steps) -> dict[str, str]:
    """Returns the summary's line on trained and frozen weights, or nothing if all of them train."""
    declared = weights.named_weights(steps.model)
    frozen = [weight for weight in declared.values() if weight.info.is_frozen]
    if not frozen:
        return {}
    shapes = shapes_of(steps.model)
    count = short_count(sum(math.prod(shapes[name]) for name in steps.trainable.parameters))
    adapters = f", with adapters of rank {lora.lora_rank}" if lora.enable_lora else ""
    held = short_bytes(sum(math.prod(x.shape) * x.dtype.itemsize for x in frozen))
    dtype = min((x.dtype for x in frozen if x.dtype != "uint8"), key=lambda dtype: dtype.itemsize)
    experts = f", with {lora.lora_weight_qtype} experts" if weights.packed_matrices(steps.model) else ""
    return {"trains": f"{count} parameters{adapters}. The frozen ones take {held} in {dtype}{experts}"}


def _indexer_stage(losses: ObjectiveConfig) -> str:
    if losses.warms_up_indexers:
        return "warms up beside dense attention, and nothing else learns"
    if losses.indexer_loss_scaling_factor:
        return "learns beside sparse attention"
    return "stays as it is. With indexer_sparse_training=true it would learn"


def log_summary(config: WeightSettings, steps: Steps, size: ModelSize, **more_lines: str) -> None:
    """Logs one labelled line for each aspect of the run, and then `more_lines`."""
    moe = config.moe
    context = steps.model.context
    experts = f", {moe.num_experts_per_tok} of {moe.num_experts} experts" if config.moe_layer_count else ""
    precision = " and ".join(filter(None, [context.dtype, config.numerics.quantization]))
    precision += f", through weights rounded to {context.qat_format}" if context.qat_format else ""
    spec = config.spec
    recurrences = (RecurrenceChoice(steps.layout.target, shape, context.dtype) for shape in spec.recurrence_shapes)
    kernels = {f"{context.attention.for_shape(shape).describe()} attention" for shape in spec.attention_shapes}
    kernels |= {f"{choice.chosen().describe()} recurrence" for choice in recurrences}
    sparse = (SparseChoice(steps.layout.target, shape) for shape in spec.sparse_shapes)
    kernels |= {f"{choice.chosen().describe()} sparse attention" for choice in sparse}
    of_mixers = f", with {' and '.join(sorted(kernels))}" if kernels else ""
    lines = {
        "model": f"{config.run.model_name}, {config.model.base_num_decoder_layers} layers{experts}, "
        f"{short_count(size.total_params)} parameters ({short_count(size.active_params)} active)",
        **_what_trains(config.lora, steps),
        **({"indexer": _indexer_stage(context.losses)} if spec.indexers else {}),
        "mesh": steps.layout.describe(),
        **({"stages": steps.layout.pipeline.describe()} if steps.layout.pipeline else {}),
        "kernel": f"{context.backends.wi.describe()}{of_mixers}, in {precision}",
        "batch": f"{steps.global_batch} x {config.batch.max_target_length} tokens a step",
    }
    if peak := peak_tflops(config.numerics.quantization, steps.layout.target):
        lines["peak"] = f"{peak:,.0f} TFLOP/s a device, for dense products on the {steps.layout.target.device_kind}"
    for label, text in (lines | more_lines).items():
        logger.info("%-8s %s", f"{label.capitalize()}:", text)

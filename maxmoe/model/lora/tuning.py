"""Turns a declared model into one that is tuned: it freezes weights, adds adapters and packs the experts."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from maxmoe.config.groups.model import ModelSettings
from maxmoe.config.sections.tuning import LoraConfig
from maxmoe.io.errors import InputError
from maxmoe.kernels.quant.formats import Format
from maxmoe.kernels.quant.frozen import pack, packed_format
from maxmoe.model.decoder import Decoder
from maxmoe.model.layers import weights
from maxmoe.model.layers.tuned import Adapted, PackedMatrices
from maxmoe.parallel.layout import Layout

_ROUTER = "router/kernel"
_MAXTEXT_NAMES = {
    "gate": "wi_0",
    "up": "wi_1",
    "down": "wo",
    "query_down": "wq_a",
    "kv_down": "wkv_a",
    "kv_up": "wkv_b",
}


def regular_expression(key: str, pattern: str) -> re.Pattern[str]:
    """Compiles the value of a key, and names the key if that fails."""
    try:
        return re.compile(pattern)
    except re.error as error:
        raise InputError(f"{key}: {pattern} is not a regular expression: {error}.") from None


def for_tuning(model: Decoder, config: ModelSettings) -> Decoder:
    """Gives the declared model with its frozen weights marked, its adapters added and its experts packed.

    It also gives every weight its stored type, since that depends on whether the weight trains.
    """
    lora = config.lora
    if lora.enable_lora and not lora.lora_rank:
        raise InputError("enable_lora needs lora_rank, such as 8.")
    mask = [regular_expression("trainable_parameters_mask", x) for x in config.optimizer.trainable_parameters_mask]
    targets = _targets(model, config) if lora.enable_lora else set()
    format = packed_format(lora)

    def tune(name: str, weight: Any) -> Any:
        is_frozen = bool(mask or lora.enable_lora) and not any(pattern.search(name) for pattern in mask)
        dtype = weight.dtype if isinstance(weight, weights.Fixed) else config.numerics.weight_dtype
        if is_frozen and lora.enable_lora and not weight.info.is_precise and config.numerics.dtype == "bfloat16":
            dtype = "bfloat16"  # Every use would round it to this anyway.
        stored = weight.replace(
            jax.ShapeDtypeStruct(weight.shape, dtype), info=dataclasses.replace(weight.info, is_frozen=is_frozen)
        )
        if format and weight.info.is_expert:
            stored = _packed(name, stored, format, config)
        if name not in targets:
            return stored
        borrows_a = name.endswith("/experts/up") and name.removesuffix("up") + "gate" in targets
        a, b = _adapter(weight, lora.lora_rank)
        return Adapted(stored, None if borrows_a else a, b, adapter_scale(lora))

    return weights.map_weights(tune, model)


def adapter_scale(lora: LoraConfig) -> float:
    """Gives the factor on an adapter's product. Without `lora_alpha` it is 1."""
    return lora.lora_alpha / lora.lora_rank if lora.lora_alpha else 1.0


def _targets(model: Decoder, config: ModelSettings) -> set[str]:
    """Names the matrices that get an adapter.

    Any matrix within a layer can. By default only the large ones do, and the router only if a pattern spells it out.
    """
    matrices = {
        name: weight
        for name, weight in weights.named_weights(model).items()
        if weight.info.axes[0] == "layers"
        and not isinstance(weight, weights.Fixed)
        and (weight.info.is_matrix or (weight.ndim == 3 and "exp" not in weight.info.axes))
        and (not name.endswith(_ROUTER) or _ROUTER in config.lora.lora_module_path)
    }
    if not config.lora.lora_module_path:
        return {name for name, weight in matrices.items() if weight.info.is_matrix and not weight.info.resists_adapters}
    pattern = regular_expression("lora_module_path", config.lora.lora_module_path)
    chosen = {name for name in matrices if pattern.search(name) or any(map(pattern.fullmatch, _in_maxtext(name)))}
    if not chosen:
        raise InputError(
            f"lora_module_path={pattern.pattern} matches no matrix that can have an adapter. "
            f"They are: {', '.join(matrices)}. For the router, spell out {_ROUTER}."
        )
    return chosen


def _in_maxtext(name: str) -> Iterator[str]:
    """Gives the paths that MaxText's decoders have for a matrix, so that patterns which were written for it work."""
    stack, *_ = name.split("/")
    *_, owner, part = name.split("/")
    is_moe = "moe" in stack
    owners = {
        "attention": ["self_attention", "attention", "GptOssAttention"],
        "mlp": ["mlp", *["shared_experts", "mlp/shared_experts"] * is_moe],
        "experts": ["MoeBlock_0", "mlp/MoeBlock_0", "moe_block", "GptOssMlp"],
    }
    for their_stack in ["layers", "scanned_blocks/layers", stack, *["moe_stack"] * is_moe]:
        for their_owner in owners.get(owner, ()):
            yield f"decoder/{their_stack}/{their_owner}/{_MAXTEXT_NAMES.get(part, part)}"


def _adapter(weight: Any, rank: int) -> tuple[Any, Any]:
    """Declares A and B. B starts at 0, so no logit changes, and A as in PEFT, so its learning rates carry over."""
    *leading, inputs, outputs = weight.shape
    *leading_axes, input_axis, output_axis = weight.info.axes
    info = dataclasses.replace(weight.info, mean=0, is_matrix=True, is_adapter=True)
    a = dataclasses.replace(info, axes=(*leading_axes, input_axis, None), std=(3 * inputs) ** -0.5)
    b = dataclasses.replace(info, axes=(*leading_axes, None, output_axis), std=0)
    return weights.declare((*leading, inputs, rank), a), weights.declare((*leading, rank, outputs), b)


def _packed(name: str, weight: Any, format: Format, config: ModelSettings) -> PackedMatrices:
    """Declares a stack of frozen experts in a packed format."""
    key = f"lora_weight_qtype={config.lora.lora_weight_qtype}"
    if not weight.info.is_frozen:
        raise InputError(f"{key} packs {name}, which then cannot train. Take it out of trainable_parameters_mask.")
    if format.element != "e4m3" or format.scale == "e8m0":  # Only float32 scales may have a partial block at the edge.
        sizes = config.expert_width, config.expert_size
        if any(size % format.block for size in sizes):
            raise InputError(
                f"{key} needs {config.expert_width_key} and base_moe_mlp_dim to be multiples of {format.block}, "
                f"and they are {sizes[0]} and {sizes[1]}."
            )
    layers, *one_layer = weight.shape
    (parts,) = jax.eval_shape(lambda x: pack([x], format), jax.ShapeDtypeStruct(one_layer, jnp.float32))

    def field(part: jax.ShapeDtypeStruct | None, parameters: int) -> Any:
        if part is None:
            return None
        axes = weight.info.axes[: 1 + part.ndim]
        info = dataclasses.replace(weight.info, axes=axes, std=0, parameters_per_entry=parameters)
        return weight.replace(jax.ShapeDtypeStruct((layers, *part.shape), part.dtype), info=info)

    values = field(parts.values, one_layer[1] // parts.values.shape[1])
    declared = jax.ShapeDtypeStruct(weight.shape, jnp.float32)
    return PackedMatrices(values, field(parts.scales, 0), field(parts.matrix_scale, 0), format, declared)


def check_packed_layout(config: ModelSettings, layout: Layout) -> None:
    """Refuses tensor parallelism that would cut a packed block, since each device widens its share by itself."""
    format = packed_format(config.lora)
    shards = layout.size(layout.tensor_axes)
    if not (format and config.moe_layer_count and shards > 1):
        return
    multiple = format.block * (2 if format.scale == "offset" else 1)  # Two offsets share a byte.
    if config.expert_size % (multiple * shards):
        raise InputError(
            f"With lora_weight_qtype={config.lora.lora_weight_qtype} and tensor parallelism over {shards} devices, "
            f"base_moe_mlp_dim={config.expert_size} must be a multiple of {multiple * shards}."
        )

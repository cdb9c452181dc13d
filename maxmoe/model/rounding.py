"""Quantization-aware training: under `qat_format`, a model computes with its weights as an export will round them.

The weights are rounded once, before the model runs. The step applies the gradient of the rounded values to the
unrounded ones, which is the straight-through estimator.
"""

import functools
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from maxmoe.config.groups.model import ModelSettings
from maxmoe.io.errors import InputError
from maxmoe.kernels.quant.formats import QUANT_FORMATS, Format, fp8_blocks_in_files
from maxmoe.kernels.quant.frozen import packed_together, round_trip
from maxmoe.model.layers import weights
from maxmoe.model.layers.tuned import adapted_matrices, factor_names

if TYPE_CHECKING:
    from maxmoe.model.decoder import Decoder

EXPERT_MATRICES = re.compile(r"/experts/(gate|up|down)$")
# Files in fp8_block pack these. Those in any other format pack only the experts.
FP8_BLOCK_MATRICES = re.compile(
    r"/(attention/(query|key|value|gate|out|query_down|kv_down|kv_up)|(mlp|experts)/(gate|up|down))$"
)


def check_rounding(config: ModelSettings) -> None:
    """Refuses a `qat_format` that would round nothing, or whose blocks do not fit the experts."""
    name = config.numerics.qat_format
    if name in ("", "fp8_block"):
        return
    if not config.moe_layer_count:
        raise InputError(f"qat_format={name} rounds experts, and the model has none. fp8_block rounds other matrices.")
    multiple = QUANT_FORMATS[name].multiple
    if config.expert_width % multiple or config.expert_size % multiple:
        raise InputError(
            f"qat_format={name} needs {config.expert_width_key} and base_moe_mlp_dim to be multiples of {multiple}, "
            f"and they are {config.expert_width} and {config.expert_size}."
        )


def rounded_formats(qat_format: str, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Format]:
    """Gives the format of each weight that `qat_format` rounds."""
    if qat_format == "fp8_block":
        return {x: fp8_blocks_in_files(*shapes[x][:-3:-1]) for x in filter(FP8_BLOCK_MATRICES.search, shapes)}
    names = filter(EXPERT_MATRICES.search, shapes)
    return dict.fromkeys(names, QUANT_FORMATS[qat_format].weights) if qat_format else {}


def rounded_weights(model: "Decoder", arrays: dict[str, Any]) -> dict[str, jax.Array]:
    """Gives the arrays that take the place of some of a model's global `arrays`, in the type that it computes in.

    An export rounds a matrix after it has merged its adapter. So an adapted one is replaced by that, less the adapter.
    """
    context = model.context
    formats = rounded_formats(context.qat_format, {name: x.shape for name, x in arrays.items()})
    factors = factor_names(arrays)
    scale = next((x.scale for x in adapted_matrices(model)), 0)
    declared = weights.named_weights(model)

    def of_layer(format: Format, operands: list[list[jax.Array]]) -> list[jax.Array]:
        changes = [scale * jnp.matmul(*x[1:], precision="highest") if x[1:] else 0 for x in operands]
        merged = [x[0].astype(jnp.float32) + change for x, change in zip(operands, changes, strict=True)]
        rounded = round_trip([x.reshape(-1, *x.shape[-2:]) for x in merged], format)
        pairs = zip(rounded, changes, strict=True)
        return [(x.reshape(merged[0].shape) - change).astype(context.dtype) for x, change in pairs]

    found = {}
    for names in dict.fromkeys(packed_together(name, format, formats) for name, format in formats.items()):
        function = functools.partial(of_layer, formats[names[0]])
        stacks = [[arrays[x] for x in (name, *factors.get(name, ()))] for name in names]
        # A loop needs room for one layer's temporaries. Under a pipeline it would visit other stages' layers.
        results = jax.vmap(function)(stacks) if context.layout.pipeline else jax.lax.map(function, stacks)
        for name, stack in zip(names, results, strict=True):
            found[name] = jax.lax.with_sharding_constraint(stack, context.layout.sharding(declared[name].info.split))
    return found


def as_rounded(model: "Decoder") -> "Decoder":
    """Gives a model whose layers compute what this one stands for. Without `qat_format` that is the model itself."""
    if not model.context.qat_format:
        return model
    return weights.with_values(model, weights.values(model) | _of_own_weights(model))


@jax.jit
def _of_own_weights(model: "Decoder") -> dict[str, jax.Array]:
    return rounded_weights(model, weights.values(model))

"""Adapters among a source's weights, and their merging into the matrices that they adapt."""

import functools
from typing import Any, TypeVar

import numpy as np

from maxmoe.config.groups.model import ModelSettings
from maxmoe.kernels.quant.frozen import packed_format
from maxmoe.model.declaring import declare_shapes
from maxmoe.model.decoder import Decoder
from maxmoe.model.layers import weights
from maxmoe.model.lora.tuning import adapter_scale
from maxmoe.model.pipeline.stacks import ordered_shape
from maxmoe.model.sources.packed import Rounded
from maxmoe.model.sources.source import Index, Overlay, Shapes, Source, matrices_in, read_part, whole

_Settings = TypeVar("_Settings", bound=ModelSettings)


def weight_shapes(config: ModelSettings) -> Shapes:
    """Gives the weights that a source must have for this config. Adapters are among them, and no expert is packed."""
    return weights.unpacked_shapes(declare_shapes(config))


def declared_weights(config: ModelSettings) -> dict[str, Any]:
    """Gives the declarations of those weights, which also say whether each is frozen or an adapter."""
    return weights.named_weights(declare_shapes(config.with_values(lora_weight_qtype="")))


def shapes_of(model: Decoder) -> Shapes:
    """Gives `weight_shapes` of the config that a model was built from."""
    pipeline = model.context.layout.pipeline
    return {name: ordered_shape(pipeline, name, x) for name, x in weights.unpacked_shapes(model).items()}


def without_adapters(config: _Settings) -> _Settings:
    return config.with_values(enable_lora=False)


def adapter_shapes(config: ModelSettings) -> Shapes:
    """Gives the shapes of all As and Bs. Without LoRA there are none."""
    shapes = weight_shapes(config) if config.lora.enable_lora else {}
    return {name: shape for name, shape in shapes.items() if name.endswith(("_lora_a", "_lora_b"))}


def factor_names(shapes: Shapes) -> dict[str, tuple[str, str]]:
    """Gives the names of each adapted matrix's A and B. Only the experts' up can lack an A, and then has gate's."""
    matrices = [name.removesuffix("_lora_b") for name in shapes if name.endswith("_lora_b")]
    owners = {name: name if f"{name}_lora_a" in shapes else name.removesuffix("up") + "gate" for name in matrices}
    return {name: (f"{owners[name]}_lora_a", f"{name}_lora_b") for name in matrices}


def as_packed(source: Source, config: ModelSettings) -> Source:
    """Gives the weights that the model computes with, which differ from the stored ones if its experts are packed."""
    format = packed_format(config.lora)
    return Rounded(source, weight_shapes(config), format) if format else source


def merged(source: Source, config: ModelSettings) -> Source:
    """Gives the weights of a model without adapters that computes the same as this config's does with `source`."""
    if not config.lora.enable_lora:
        return source
    changes = _Changes(source, adapter_shapes(config), adapter_scale(config.lora))
    return Overlay(as_packed(source, config), changes, changes.factors, adds=True)


class _Changes:
    """A source that has, under each adapted matrix's name, what its adapter adds to it."""

    def __init__(self, source: Source, shapes: Shapes, scale: float) -> None:
        self.factors = factor_names(shapes)
        self._scale = scale

        @functools.lru_cache(8)  # Export asks for one expert at a time.
        def of_layer(name: str, layer: int) -> np.ndarray:
            return read_part(source, name, whole(shapes[name], (layer,)), np.float32)[0]

        self._of_layer = of_layer

    def describe(self) -> str:
        return "its adapters merged"

    def read(self, name: str, index: Index, out: np.ndarray) -> None:
        rows, columns = index[-2:]
        for (layer, *expert), matrix in matrices_in(index, out):
            # In float64, so that the rounded result does not depend on how the library orders its sums.
            a, b = (self._of_layer(factor, layer)[tuple(expert)].astype(np.float64) for factor in self.factors[name])
            matrix[...] = a[rows] @ (self._scale * b[:, columns])

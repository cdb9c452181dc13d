"""Adapters among a source's weights, and their merging into the matrices that they adapt."""

import functools
from typing import Any, TypeVar

import numpy as np

from maxmoe.config.groups.model import ModelSettings
from maxmoe.kernels.quant.frozen import packed_format
from maxmoe.model.declaring import declare_shapes
from maxmoe.model.decoder import Decoder
from maxmoe.model.layers import weights
from maxmoe.model.layers.tuned import factor_names
from maxmoe.model.lora.tuning import adapter_scale
from maxmoe.model.pipeline.stacks import ordered_shape
from maxmoe.model.rounding import EXPERT_MATRICES, rounded_formats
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


def _as_packed(source: Source, config: ModelSettings) -> Source:
    if not (format := packed_format(config.lora)):
        return source
    shapes = weight_shapes(config)
    return Rounded(source, shapes, dict.fromkeys(filter(EXPERT_MATRICES.search, shapes), format))


def as_computed(source: Source, config: ModelSettings) -> Source:
    """Gives the weights of a plain model, with no adapters and no `qat_format`, that computes what this one does."""
    source = merged(source, config)
    if not config.numerics.qat_format:
        return source
    shapes = weight_shapes(without_adapters(config))
    return Rounded(source, shapes, rounded_formats(config.numerics.qat_format, shapes))


def beside_adapters(source: Source, config: ModelSettings) -> Source:
    """Gives the weights that the model computes with. They differ from the stored ones if it packs or rounds any."""
    if not config.numerics.qat_format:
        return _as_packed(source, config)
    names = rounded_formats(config.numerics.qat_format, weight_shapes(config)).keys()
    rounded = Overlay(source, as_computed(source, config), names, mentions_top=False)
    if not config.lora.enable_lora:
        return rounded
    undone = _Changes(source, adapter_shapes(config), -adapter_scale(config.lora))
    return Overlay(rounded, undone, names & undone.factors.keys(), adds=True, mentions_top=False)


def merged(source: Source, config: ModelSettings) -> Source:
    """Gives the weights with their adapters merged, and with packed experts at the values that packing leaves."""
    if not config.lora.enable_lora:
        return source
    changes = _Changes(source, adapter_shapes(config), adapter_scale(config.lora))
    return Overlay(_as_packed(source, config), changes, changes.factors, adds=True)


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

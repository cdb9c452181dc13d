"""Reads the weights of a model that is on the devices, for an export or for the sampler."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.config.sections.tuning import LoraConfig
from maxmoe.io.errors import InputError
from maxmoe.model.decoder import Decoder
from maxmoe.model.layers import weights
from maxmoe.model.layers.tuned import adapted_matrices
from maxmoe.model.lora.tuning import adapter_scale
from maxmoe.model.pipeline.stacks import staged_index
from maxmoe.model.sources.packed import widened_layer
from maxmoe.model.sources.source import Index


class InMemory:
    """A source of a model's present weights, in layer order and with no expert packed.

    It refuses a model that has been donated to a step, or whose adapters have another scale than `lora` gives them.
    """

    def __init__(self, model: Decoder, lora: LoraConfig) -> None:
        self._arrays = weights.values(model)
        self._packed = weights.packed_matrices(model)
        self._pipeline = model.context.layout.pipeline
        self._in_stacks = {name for name in weights.unpacked_shapes(model) if name.split("/")[0] in model.spec.stacks}
        # Export asks for one expert at a time, and may take gate, up and down in turn.
        self._widened = functools.lru_cache(3)(lambda name, layer: self.copy(name, (layer,), np.float32)[None])
        for name, array in self._arrays.items():
            if isinstance(array, jax.Array) and array.is_deleted():
                raise InputError(
                    f"{name} of that model has been donated to a step. Pass the model that the step returned."
                )
        _check_adapter_scale(model, adapter_scale(lora))

    def describe(self) -> str:
        return "the model in memory"

    def copy(self, name: str, at: tuple[int, ...], dtype: Any) -> jax.Array:
        """Copies a weight on the devices: all of it if `at` is (), and one layer of a stack if `at` is (layer,)."""
        at = tuple(staged_index(self._pipeline, name, layer) for layer in at)
        if name in self._packed:
            return widened_layer(self._packed[name], *at, dtype)
        return _copy_of(self._arrays[name], at, dtype)

    def read(self, name: str, index: Index, out: np.ndarray) -> None:
        """Cuts the part out on the devices, so that the host never holds a whole stack of layers."""
        if name not in self._in_stacks and name not in self._packed:
            out[...] = _part(self._arrays[name], index)
            return
        for layer, of_layer in enumerate(out[:, None], index[0].start):
            if name in self._packed:
                of_layer[...] = _part(self._widened(name, layer), (slice(0, 1), *index[1:]))
            else:
                first = staged_index(self._pipeline, name, layer)
                of_layer[...] = _part(self._arrays[name], (slice(first, first + 1), *index[1:]))


def _check_adapter_scale(model: Decoder, scale: float) -> None:
    """Refuses adapters of another scale, which the weights' names and shapes would not reveal."""
    for node in adapted_matrices(model):
        if node.scale != scale:
            raise InputError(f"lora_alpha / lora_rank is {node.scale:g} in that model, and {scale:g} in the config.")


def _part(array: jax.Array, index: Index) -> np.ndarray:
    starts = [span.start for span in index]
    return np.asarray(jax.lax.dynamic_slice(array, starts, [span.stop - span.start for span in index]))


@functools.partial(jax.jit, static_argnums=2)
def _copy_of(array: jax.Array, at: tuple[int, ...], dtype: Any) -> jax.Array:
    return jnp.array(array[at], dtype, copy=True)

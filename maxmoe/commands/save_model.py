"""`maxmoe.save_model`: an export of weights that are in memory."""

import functools
import os

import jax
import numpy as np

from maxmoe.checkpoint.provenance import as_trained
from maxmoe.commands.export import write_export
from maxmoe.config.schema import Config
from maxmoe.io import faults
from maxmoe.io.errors import InputError
from maxmoe.model.decoder import Decoder
from maxmoe.model.layers import weights
from maxmoe.model.pipeline.slots import slot_of
from maxmoe.model.sources.adapters import check_adapter_scale, shapes_of, weight_shapes
from maxmoe.model.sources.packed import widened_layer
from maxmoe.model.sources.source import Index, check_shapes


class InMemory:
    """A `Source` that cuts each part out on the devices, so that the host never holds a whole stack of layers."""

    def __init__(self, model: Decoder) -> None:
        self._arrays, self._layout, packed = weights.values(model), model.context.layout, weights.packed_matrices(model)
        self._packed = packed.keys()
        # Export asks for one expert at a time, and may take gate, up and down in turn.
        self._widened = functools.lru_cache(3)(lambda name, slot: widened_layer(packed[name], slot, np.float32)[None])

    def describe(self) -> str:
        return "the model in memory"

    def read(self, name: str, index: Index, out: np.ndarray) -> None:
        if name not in self._packed and not self._layout.slots_of(name):
            out[...] = _part(self._arrays[name], index)
            return
        for place, layer in enumerate(out[:, None], index[0].start):
            slot = slot_of(self._layout, name, place)
            stack, first = (self._widened(name, slot), 0) if name in self._packed else (self._arrays[name], slot)
            layer[...] = _part(stack, (slice(first, first + 1), *index[1:]))


def _part(array: jax.Array, index: Index) -> np.ndarray:
    starts, sizes = [part.start for part in index], [part.stop - part.start for part in index]
    return np.asarray(jax.lax.dynamic_slice(array, starts, sizes))


def save_model(model: Decoder, config: Config, folder: str | os.PathLike[str], export_format: str = "bf16") -> None:
    """Writes the Hugging Face folder that `export` would, from the model's weights as they are now."""
    config, arrays = config.replace(export_path=os.fspath(folder), export_format=export_format), weights.values(model)
    check_shapes("The model to save", shapes_of(model), weight_shapes(config))
    for name, array in arrays.items():
        if isinstance(array, jax.Array) and array.is_deleted():
            raise InputError(f"{name} of that model has been donated to a step. Pass the model that the step returned.")
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            raise InputError("save_model needs a model that lies on one host. On several, export the run's checkpoint.")
    faults.reset()
    check_adapter_scale(model, config)
    # Experts that are packed have been rounded already.
    write_export(as_trained(config).with_values(lora_weight_qtype=""), InMemory(model))

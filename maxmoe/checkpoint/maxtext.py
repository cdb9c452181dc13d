"""The weights in a checkpoint that MaxText 0.2.7 wrote for DeepSeek or Qwen3-MoE, scanned or not."""

import json
import logging
import math
import re
from typing import Any

import numpy as np
from etils import epath

from maxmoe.checkpoint.storage.orbax_arrays import OrbaxArrays
from maxmoe.checkpoint.storage.store import is_checkpoint
from maxmoe.config.groups.model import Architecture
from maxmoe.io.errors import InputError
from maxmoe.io.paths import as_path, exists, read_bytes
from maxmoe.model.sources.source import Index, Shapes, check_shapes

logger = logging.getLogger(__name__)

_OUTER = {
    "embedding": "token_embedder.embedding",
    "final_norm": "decoder.decoder_norm.scale",
    "head": "decoder.logits_dense.kernel",
}
_PREDICTION = {
    "embedding_norm": "embedding_norm.scale",
    "hidden_norm": "hidden_state_norm.scale",
    "merge": "projection.kernel",
    "final_norm": "final_norm.scale",
}
_MLP = {"gate": "wi_0", "up": "wi_1", "down": "wo"}
_ROUTER = {"kernel": "gate.kernel", "bias": "gate.bias"}
_NORMS = {"attention_norm": "pre_self_attention_layer_norm", "mlp_norm": "post_self_attention_layer_norm"}
_LATENT = {"query_down": "wq_a", "query_norm": "q_norm", "query": "wq_b", "kv_down": "wkv_a", "kv_up": "wkv_b"}
_SCAN_AXIS = 1
# Where the weights lie in a training checkpoint, and in one of parameters alone.
_ROOTS = re.compile(r"^(params\.)+|^nnx_aux\.model\.(?=.*\.gate\.bias$)")


def maxtext_folder(name: str) -> epath.Path | None:
    """Gives the folder of arrays if `name` is one of MaxText's checkpoints, or the step's folder around it."""
    if not name or is_checkpoint(name):
        return None
    return next((folder for folder in (as_path(name), as_path(name) / "items") if exists(folder / "_METADATA")), None)


class MaxTextCheckpoint:
    """A source of the weights in one of MaxText's Orbax folders, whose arrays must fit `shapes` exactly."""

    def __init__(self, folder: epath.Path, config: Architecture, shapes: Shapes) -> None:
        self._folder = folder
        self._config = config
        self._shapes = shapes
        # MaxText has a decoder for each family, with names of its own. DeepSeek's is the one with a latent.
        self._has_latent = any(name.endswith("attention/kv_down") for name in shapes)
        # Its other families have the same names and shapes, but fold attention's scale into the queries' weights.
        if not self._has_latent and not config.heads.use_qk_norm:
            raise InputError(f"{folder}: of MaxText's checkpoints, only those of DeepSeek and Qwen3 are read.")
        content = read_bytes(folder / "_METADATA")
        try:
            metadata = json.loads(content)
            paths = [
                ".".join(part["key"] for part in entry["key_metadata"]) for entry in metadata["tree_metadata"].values()
            ]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"Cannot read the Orbax checkpoint {folder}: {error}") from None
        self._arrays = OrbaxArrays(folder, metadata.get("use_ocdbt", True), metadata.get("use_zarr3", False))
        self._stored = {_ROOTS.sub("", path): self._arrays.open(path) for path in paths if _ROOTS.match(path)}
        if not config.mtp.mtp_num_layers and any(name.startswith("mtp_block.") for name in self._stored):
            logger.info("With mtp_num_layers=0, the checkpoint's prediction layers are left out.")
            self._stored = {name: array for name, array in self._stored.items() if not name.startswith("mtp_block.")}
        self._is_scanned = not any(re.match(r"decoder\.\w*layers[_.]\d", name) for name in self._stored)
        expected = {array: shape for name in shapes for array, shape in self._arrays_of(name)}
        check_shapes(
            f"MaxText's checkpoint {folder}", {name: tuple(x.shape) for name, x in self._stored.items()}, expected
        )

    def describe(self) -> str:
        return f"{self._folder}, written by MaxText"

    def _arrays_of(self, name: str) -> list[tuple[str, tuple[int, ...]]]:
        """Gives the name and shape of MaxText's one array for a weight, or of its array for each layer."""
        (stack, _, inner) = name.partition("/")
        shape = self._shapes[name]
        if name in _OUTER:
            return [(_OUTER[name], shape)]
        if stack == "mtp":
            depth, _, inner = inner.partition("/")
            prefix = f"mtp_block.mtp_layer_{int(depth) + 1}.mtp_{int(depth) + 1}_"
            if inner in _PREDICTION:
                return [(prefix + _PREDICTION[inner], shape)]
            array, of_layer = self._in_layer(inner.removeprefix("layers/"), shape[1:], is_moe=True)
            return [(f"{prefix}transformer_layer.{array}", of_layer)]
        array, of_layer = self._in_layer(inner, shape[1:], is_moe=self._config.spec.stacks[stack][0].spec.is_moe)
        stack = stack if self._has_latent else "layers"
        if not self._is_scanned:
            return [(f"decoder.{stack}_{layer}.{array}", of_layer) for layer in range(shape[0])]
        axis = self._layer_axis(name)
        return [(f"decoder.{stack}.{array}", (*of_layer[:axis], shape[0], *of_layer[axis:]))]

    def _layer_axis(self, name: str) -> int:
        """Gives a scanned array's axis of layers. It is the first for a selection bias that is stored as state."""
        if not name.endswith("router/bias"):
            return _SCAN_AXIS
        stored = next(
            (array.shape for key, array in self._stored.items() if re.match(r"decoder.*gate\.bias", key)), None
        )
        return 0 if stored in (None, self._shapes[name]) else _SCAN_AXIS

    def _in_layer(self, name: str, shape: tuple[int, ...], is_moe: bool) -> tuple[str, tuple[int, ...]]:
        """Gives MaxText's name and shape for a weight within one layer."""
        heads = self._config.heads
        (owner, _, part) = name.partition("/")
        routed = "DeepSeekMoeBlock_0.MoeBlock_0" if self._has_latent else "moe_block"
        if owner in _NORMS:
            return f"{_NORMS[owner]}.scale", shape
        if owner in ("experts", "router"):
            return f"{routed}.{(_MLP | _ROUTER).get(part, part)}", shape
        if owner == "mlp":
            return f"{'DeepSeekMoeBlock_0.shared_experts' if is_moe else 'mlp'}.{_MLP.get(part, part)}.kernel", shape
        count = heads.base_num_kv_heads if part in ("key", "value") else heads.base_num_query_heads
        if part in ("query", "key", "value", "kv_up"):
            shape = (shape[0], count, shape[1] // count)
        elif part == "out":
            shape = (count, shape[0] // count, shape[1])
        renamed = _LATENT.get(part, part) if self._has_latent and (heads.q_lora_rank or part != "query") else part
        return f"self_attention.{renamed}.{'scale' if 'norm' in part else 'kernel'}", shape

    def read(self, name: str, index: Index, out: np.ndarray) -> None:
        arrays = [self._stored[array] for array, _ in self._arrays_of(name)]
        shape = self._shapes[name]

        def fill() -> None:
            if "layers/" not in name:
                out[...] = _read_flattened(arrays[0], shape, index)
            elif self._is_scanned and not name.startswith("mtp"):
                axis = self._layer_axis(name)
                order = [axis, *(other for other in range(arrays[0].ndim) if other != axis)]
                out[...] = _read_flattened(arrays[0].transpose(order), shape, index)
            else:
                for layer, array in enumerate(arrays[index[0]]):
                    out[layer] = _read_flattened(array, shape[1:], index[1:])

        self._arrays.read(name, fill)


def _read_flattened(array: Any, shape: tuple[int, ...], index: Index) -> np.ndarray:
    """Reads a part of `array` as reshaped to `shape`, in which heads and their size may have become one axis."""
    if array.ndim == len(shape):
        return array[index].read().result()
    axis = next((axis for axis in range(len(shape)) if array.shape[axis] != shape[axis]), len(shape) - 1)
    size = array.shape[axis + 1]
    part = index[axis]
    heads = slice(part.start // size, math.ceil(part.stop / size))
    covering = array[(*index[:axis], heads, slice(None), *index[axis + 1 :])].read().result()
    flat = covering.reshape(*covering.shape[:axis], -1, *covering.shape[axis + 2 :])
    return flat[(*[slice(None)] * axis, slice(part.start % size, part.stop - heads.start * size))]

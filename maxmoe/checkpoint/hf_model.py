"""The weights of `hf_model_path`, as they are or upcycled."""

import logging
import re
import zlib
from collections import defaultdict

import numpy as np

from maxmoe.checkpoint.hf_names import Place, expert_layout, places
from maxmoe.checkpoint.hf_tensors import TensorFiles
from maxmoe.checkpoint.source import Index, Shapes, check_shapes
from maxmoe.config import Config
from maxmoe.config.from_hf import announced_depths
from maxmoe.config.hub import ModelFolder
from maxmoe.errors import InputError

logger = logging.getLogger(__name__)

# Tables that are computed, the scales of a quantized cache, and a prediction layer's copies of shared weights.
_NOT_WEIGHTS = re.compile(r"rotary_emb\.inv_freq$|\.[kv]_scale$|layers\.\d+\.(embed_tokens|shared_head\.head)\.")
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_ROWS_AT_ONCE = 256  # Of a tensor. A transposed copy of so few stays in the cache, and decoding them needs little.


class HfModel:
    def __init__(self, config: Config, shapes: Shapes) -> None:
        folder = ModelFolder(config.hub.hf_model_path, config.hub.hf_access_token)
        self._config, self._shapes, self._tensors = config, shapes, TensorFiles(folder)
        theirs = folder.read_json("config.json")
        layout = expert_layout(theirs.get("model_type", ""), iter(self._tensors.shapes))
        self._places: dict[str, list[Place]] = defaultdict(list)
        for place in places(config, shapes, "dense" if config.hub.upcycle else layout):
            self._places[place.weight].append(place)
        expected = {place.tensor: place.tensor_shape for own in self._places.values() for place in own}
        stored = self._stored_weights(folder, expected, announced_depths(theirs))
        check_shapes(f"hf_model_path={folder.name}", stored, expected)

    def _stored_weights(self, folder: ModelFolder, expected: Shapes, announced: int) -> Shapes:
        config, tensors = self._config, self._tensors
        stored = {
            name: shape
            for name, shape in tensors.shapes.items()
            if name in expected or (all(shape) and not _NOT_WEIGHTS.search(name))
        }
        layers, depths = config.model.base_num_decoder_layers, config.objective.mtp_num_layers
        if unused := tuple(f"model.layers.{layers + depth}." for depth in range(depths, announced)):
            if any(name.startswith(unused) for name in stored):
                logger.info("With mtp_num_layers=%d, the files' further prediction layers are left out.", depths)
            stored = {name: shape for name, shape in stored.items() if not name.startswith(unused)}
        if config.model.logits_via_embedding and _HEAD in stored and stored[_HEAD] == stored.get(_EMBEDDING):
            for start in range(0, stored.pop(_HEAD)[0], 16 * _ROWS_AT_ONCE):
                rows = (slice(start, start + 16 * _ROWS_AT_ONCE), slice(None))
                if not np.array_equal(tensors.read(_HEAD, rows), tensors.read(_EMBEDDING, rows)):
                    raise InputError(
                        f"{folder.name} has tie_word_embeddings, but {_HEAD} differs from {_EMBEDDING}. "
                        "To use both, set logits_via_embedding=false."
                    )
        return stored

    def describe(self) -> str:
        made = f", upcycled to {self._config.moe.num_experts} experts" if self._config.hub.upcycle else ""
        return self._config.hub.hf_model_path + made

    def read(self, name: str, index: Index, out: np.ndarray) -> None:
        if name not in self._places:
            out[...] = self._new_router(name)[index]
        for place in self._places.get(name, ()):
            leading = list(zip(place.at, index, strict=False))
            if all(part.start <= at < part.stop for at, part in leading):
                self._read_place(place, index[len(leading) :], out[tuple(at - part.start for at, part in leading)])

    def _read_place(self, place: Place, index: Index, out: np.ndarray) -> None:
        columns = range(place.tensor_shape[len(place.tensor_at) if place.is_transposed else -1])[place.columns]
        ranges = [*(range(part.start, part.stop) for part in index[:-1]), columns[index[-1]]]
        if place.is_transposed:
            ranges, out = ranges[::-1], out.T
        step = _ROWS_AT_ONCE if place.is_transposed or not place.tensor_at else len(out)
        for start in range(0, len(out), step):
            parts = (slice(x.start, x.stop, x.step) for x in (ranges[0][start : start + step], *ranges[1:]))
            out[start : start + step] = self._tensors.read(place.tensor, (*place.tensor_at, *parts))

    def _new_router(self, name: str) -> np.ndarray:
        """Equal experts give the same result under any router. A random one sends them different tokens."""
        shape = self._shapes[name]
        if not name.endswith("router/kernel"):
            return np.zeros(shape, np.float32)
        generator = np.random.default_rng([self._config.run.init_weights_seed, zlib.crc32(name.encode())])
        return generator.standard_normal(shape, np.float32) * shape[-2] ** -0.5

"""The weights of `hf_model_path`, as they are or upcycled."""

import logging
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from maxmoe.config.groups.weights import WeightSettings
from maxmoe.hf.families import Family, family_of
from maxmoe.hf.families.names import UPCYCLED, Place
from maxmoe.hf.read.tensors import TensorFiles
from maxmoe.io.errors import InputError
from maxmoe.io.hub import ModelFolder
from maxmoe.model.sources.source import Index, Shapes, check_shapes

logger = logging.getLogger(__name__)

# Tables that are computed, the scales of a quantized cache, and a prediction layer's copies of shared weights.
_NOT_WEIGHTS = re.compile(r"rotary_emb\.inv_freq$|\.[kv]_scale$|layers\.\d+\.(embed_tokens|shared_head\.head)\.")
_ROWS_AT_ONCE = 256  # Of a tensor. A transposed copy of so few stays in the cache, and decoding them needs little.


def has_indexers(folder: ModelFolder) -> bool:
    """Says whether the model in a folder has sparse attention."""
    theirs = folder.read_json("config.json")
    return bool(family_of(theirs.get("model_type")).read(theirs).get("use_indexer"))


class HfModel:
    """A source of the weights in a Hugging Face folder. A tensor that is missing, extra or misshapen is refused."""

    def __init__(self, config: WeightSettings, shapes: Shapes) -> None:
        folder = config.model_folder
        self._config = config
        self._shapes = shapes
        self._tensors = TensorFiles(folder)
        theirs = folder.read_json("config.json")
        family = family_of(theirs.get("model_type")).as_stored(self._tensors.shapes)
        experts = UPCYCLED if config.hub.upcycle else family.experts
        self._places: dict[str, list[Place]] = defaultdict(list)
        for place in family.places(config, shapes, experts):
            self._places[place.weight].append(place)
        embedding = self._places["embedding"][0].tensor
        head = f"{family.head_module}.weight"
        if "head" in shapes and head not in self._tensors.shapes and family.read(theirs)["logits_via_embedding"]:
            self._places["head"] = [self._places["head"][0]._replace(tensor=embedding)]  # The config unties them.
        expected = {place.tensor: place.tensor_shape for places in self._places.values() for place in places}
        left_out = self._left_out(family, family.prediction_depths(theirs))
        stored = {
            name: shape
            for name, shape in self._tensors.shapes.items()
            if name in expected or (all(shape) and not _NOT_WEIGHTS.search(name) and not name.startswith(left_out))
        }
        if config.model.logits_via_embedding and head in stored and stored[head] == stored.get(embedding):
            self._check_tied(head, embedding, rows=stored.pop(head)[0])
        for name, values in family.constants(config).items():
            if stored.pop(name, None) is not None and not np.array_equal(self._tensors.read(name, (...,)), values):
                raise InputError(f"{name} in {folder.name} is not what the model's settings give: {values.tolist()}.")
        check_shapes(f"hf_model_path={folder.name}", stored, expected)
        of_floats = (x for weight, x in self._places.items() if not weight.endswith(family.integer_weights))
        self._tensors.require_floats(place.tensor for places in of_floats for place in places)

    def _left_out(self, family: Family, announced_depths: int) -> tuple[str, ...]:
        """Gives the beginnings of the names that the files may hold beyond the model, and logs those that they do."""
        layers = self._config.model.base_num_decoder_layers
        depths = self._config.mtp.mtp_num_layers
        unused = tuple(family.prediction_prefix(layers, depth) for depth in range(depths, announced_depths))
        if any(name.startswith(unused) for name in self._tensors.shapes):
            logger.info("With mtp_num_layers=%d, the files' further prediction layers are left out.", depths)
        if found := [x for x in family.carried_tensors if any(name.startswith(x) for name in self._tensors.shapes)]:
            names = " and ".join(f"{prefix}*" for prefix in found)
            logger.info("Only the text model is loaded. An export copies the tensors %s as they are.", names)
        return unused + family.carried_tensors

    def _check_tied(self, head: str, embedding: str, rows: int) -> None:
        """Refuses a stored head that differs from the embedding to which config.json ties it."""
        for start in range(0, rows, 16 * _ROWS_AT_ONCE):
            part = (slice(start, start + 16 * _ROWS_AT_ONCE), slice(None))
            if not np.array_equal(self._tensors.read(head, part), self._tensors.read(embedding, part)):
                raise InputError(
                    f"{self._config.hub.hf_model_path} has tie_word_embeddings, but {head} differs from {embedding}. "
                    "To use both, set logits_via_embedding=false."
                )

    def describe(self) -> str:
        folder = self._config.model_folder
        revision = f" at {folder.revision}" if folder.revision and folder.is_on_the_hub else ""
        upcycled = f", upcycled to {self._config.moe.num_experts} experts" if self._config.hub.upcycle else ""
        return folder.name + revision + upcycled

    def read(self, name: str, index: Index, out: np.ndarray) -> None:
        if name not in self._places:
            out[...] = self._new_router(name)[index]
        read_places(self._tensors, self._places.get(name, ()), index, out)

    def _new_router(self, name: str) -> np.ndarray:
        """Draws an upcycled model's router. Equal experts give the same result under any, and then diverge."""
        shape = self._shapes[name]
        if not name.endswith("router/kernel"):
            return np.zeros(shape, np.float32)
        generator = np.random.default_rng([self._config.run.init_weights_seed, zlib.crc32(name.encode())])
        return generator.standard_normal(shape, np.float32) * shape[-2] ** -0.5


def read_places(tensors: TensorFiles, places: Iterable[Place], index: Index, out: np.ndarray) -> None:
    """Fills `out`, the part `index` of a weight, wherever one of that weight's `places` covers it."""
    for place in places:
        if place.rows is not None:
            first, end = max(place.rows.start, index[0].start), min(place.rows.stop, index[0].stop)
            if first < end:
                within = (slice(first - place.rows.start, end - place.rows.start), *index[1:])
                _read_place(tensors, place, within, out[first - index[0].start : end - index[0].start])
            continue
        leading = list(zip(place.at, index, strict=False))
        if all(part.start <= at < part.stop for at, part in leading):
            _read_place(tensors, place, index[len(leading) :], out[tuple(at - part.start for at, part in leading)])


def _read_place(tensors: TensorFiles, place: Place, index: Index, out: np.ndarray) -> None:
    """Reads the part `index` of one layer's or one expert's weight."""
    positions = [*(range(part.start, part.stop) for part in index[:-1]), place.column_numbers[index[-1]]]
    if place.is_transposed:
        positions.reverse()
        out = out.T
    step = _ROWS_AT_ONCE if place.is_transposed or not place.tensor_at else len(out)
    for start in range(0, len(out), step):
        parts = map(_as_index, (positions[0][start : start + step], *positions[1:]))
        out[start : start + step] = tensors.read(place.tensor, (*place.tensor_at, *parts, *place.tensor_after))


def _as_index(positions: Sequence[int]) -> slice | list[int]:
    """Turns a range into a slice, which is read without a copy."""
    return slice(positions.start, positions.stop, positions.step) if isinstance(positions, range) else list(positions)

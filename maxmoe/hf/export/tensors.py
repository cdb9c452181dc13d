"""Makes each of a family's tensors from our weights."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from maxmoe.config.groups.model import ModelSettings
from maxmoe.hf.families.names import Place
from maxmoe.hf.to_hf import Translation, pair_order
from maxmoe.model.sources.adapters import weight_shapes
from maxmoe.model.sources.source import Source, whole

_LARGE = 1 << 24  # Elements.
_SLABS = 4  # A large matrix is read in so many parts, as each may pass through float32.


class TensorMaker:
    """Builds the exported tensors, one at a time, from a source of our weights.

    Where the folder will load as another architecture than ours, it changes the weights so that the function stays.
    `places` has the parts of each tensor, `shapes` its shape, and `tensor_of` the tensor of each weight's part.
    """

    def __init__(self, config: ModelSettings, translation: Translation, source: Source) -> None:
        family, _, loaded = translation
        self._config = config
        self._source = source
        self._shapes = weight_shapes(config)
        self._translation = translation
        self.places: dict[str, list[Place]] = defaultdict(list)
        for place in family.exported_places(loaded, weight_shapes(loaded)):
            is_tied_head = place.weight == "head" and config.model.logits_via_embedding
            ours = place._replace(weight="embedding", is_transposed=False) if is_tied_head else place
            self.places[place.tensor].append(ours)
        self.shapes = {name: places[0].tensor_shape for name, places in self.places.items()}
        self.tensor_of = {(place.weight, place.at): name for name, places in self.places.items() for place in places}

    def make(self, name: str, dtype: Any) -> np.ndarray:
        """Reads and assembles one tensor."""
        places = self.places[name]
        scale = self._config.model.base_emb_dim**-0.5 if self._holds_logit_scale(places[0].weight) else 1
        tensor = np.zeros(places[0].tensor_shape, dtype if scale == 1 else np.float32)
        for place in places:
            if place.weight in self._shapes:  # Otherwise it is a bias of 0, or is empty.
                index: Any = (*place.tensor_at, ..., *place.tensor_after)
                part = tensor[index]
                self._fill(place, part.T if place.is_transposed else part)
        offset = float(self._config.model.zero_centered_norms)
        return tensor if scale == 1 else ((tensor + offset) * scale - offset).astype(dtype)

    def _fill(self, place: Place, matrix: np.ndarray) -> None:
        """Fills `matrix`, the tensor's part for one layer or expert, with its axes in our order."""
        order = pair_order(self._config, self._translation, place.weight, self._shapes[place.weight][-1])
        if isinstance(place.columns, slice) and order is None:
            self._read(place, matrix[..., place.columns])
            return
        ours = np.empty(self._shapes[place.weight][len(place.at) :], matrix.dtype)
        self._read(place, ours)
        columns = place.columns if isinstance(place.columns, slice) else list(place.columns)
        matrix[..., columns] = ours if order is None else ours[..., order]

    def _read(self, place: Place, out: np.ndarray) -> None:
        index = list(whole(self._shapes[place.weight], place.at))
        axis = len(place.at)
        step = math.ceil(len(out) / _SLABS) if out.size > _LARGE else len(out)
        first = place.rows.start if place.rows else 0
        for start in range(0, len(out), step):
            part = out[start : start + step]
            index[axis] = slice(first + start, first + start + len(part))
            self._source.read(place.weight, tuple(index), part[(None,) * axis])

    def _holds_logit_scale(self, weight: str) -> bool:
        """Says whether this is the norm that takes over the scale of tied logits, which transformers lacks."""
        model = self._config.model
        return weight.endswith("final_norm") and model.logits_via_embedding and model.normalize_embedding_logits

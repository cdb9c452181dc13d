"""Makes each of a family's tensors from our weights."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from maxmoe.config.schema import Config
from maxmoe.hf.families.names import Place
from maxmoe.hf.to_hf import Translation, pair_order
from maxmoe.model.sources.adapters import weight_shapes
from maxmoe.model.sources.source import Source, whole

_SLABS, _LARGE = 4, 1 << 24  # A larger matrix is read in so many parts, as each may pass through float32.


class TensorMaker:
    """Where the exported folder will load as another config than ours, the weights make up for it."""

    def __init__(self, config: Config, translation: Translation, source: Source) -> None:
        family, _, loaded = translation
        self._config, self._source, self._shapes = config, source, weight_shapes(config)
        self._translation = translation
        self.places: dict[str, list[Place]] = defaultdict(list)
        for place in family.exported_places(loaded, weight_shapes(loaded)):
            is_tied_head = place.weight == "head" and config.model.logits_via_embedding
            own = place._replace(weight="embedding", is_transposed=False) if is_tied_head else place
            self.places[place.tensor].append(own)
        self.tensor_of = {(place.weight, place.at): name for name, own in self.places.items() for place in own}

    def make(self, name: str, dtype: Any) -> np.ndarray:
        places = self.places[name]
        scale = self._config.model.base_emb_dim**-0.5 if self._holds_logit_scale(places[0].weight) else 1
        tensor = np.zeros(places[0].tensor_shape, dtype if scale == 1 else np.float32)
        for place in places:
            if place.weight in self._shapes:  # Otherwise it is a bias of 0, or is empty.
                self._fill(place, tensor[place.tensor_at].T if place.is_transposed else tensor[place.tensor_at])
        offset = float(self._config.model.zero_centered_norms)
        return tensor if scale == 1 else ((tensor + offset) * scale - offset).astype(dtype)

    def _fill(self, place: Place, matrix: np.ndarray) -> None:
        """`matrix` is the tensor's part for one layer or expert, with its axes in our order."""
        order = pair_order(self._config, self._translation, place.weight, self._shapes[place.weight][-1])
        if isinstance(place.columns, slice) and order is None:
            self._read(place, matrix[..., place.columns])
            return
        ours = np.empty(self._shapes[place.weight][len(place.at) :], matrix.dtype)
        self._read(place, ours)
        columns = place.columns if isinstance(place.columns, slice) else list(place.columns)
        matrix[..., columns] = ours if order is None else ours[..., order]

    def _read(self, place: Place, out: np.ndarray) -> None:
        index, axis = list(whole(self._shapes[place.weight], place.at)), len(place.at)
        step = math.ceil(len(out) / _SLABS) if out.size > _LARGE else len(out)
        for start in range(0, len(out), step):
            index[axis] = slice(start, min(start + step, len(out)))
            self._source.read(place.weight, tuple(index), out[(*[None] * axis, index[axis])])

    def _holds_logit_scale(self, weight: str) -> bool:
        model = self._config.model
        return weight.endswith("final_norm") and model.logits_via_embedding and model.normalize_embedding_logits

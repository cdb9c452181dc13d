"""The weights of a model that has lost some of its experts."""

import numpy as np

from maxmoe.config.groups.model import ModelSettings
from maxmoe.model.sources.adapters import weight_shapes
from maxmoe.model.sources.source import Index, Source, read_part, whole


class Pruned:
    """A source of `base`, whose settings `config` has, with only the experts that `kept_LK` names for each layer."""

    def __init__(self, base: Source, config: ModelSettings, kept_LK: np.ndarray) -> None:
        self.base = base
        self._shapes = weight_shapes(config)
        self._experts = config.moe.num_experts
        self._kept = {(x.stack, x.place): kept for x, kept in zip(config.spec.moe_layers, kept_LK, strict=True)}

    def describe(self) -> str:
        return f"{self.base.describe()}, pruned"

    def read(self, name: str, index: Index, out: np.ndarray) -> None:
        """After the layers, the experts are the first axis of their own weights, and the last axis of a router's."""
        if "/experts/" not in name and "/router/" not in name:
            self.base.read(name, index, out)
            return
        for place, of_layer in enumerate(out, index[0].start):
            kept = self._kept[name.partition("/")[0], place]
            if "/experts/" in name:
                for expert, part in zip(kept[index[1]].tolist(), of_layer, strict=True):
                    self.base.read(name, (*whole((), (place, expert)), *index[2:]), part[None, None])
                continue
            stored = read_part(self.base, name, whole(self._shapes[name], (place,)), np.float32)[0]
            cut = _renumbered(stored.astype(int), kept, self._experts) if name.endswith("/table") else stored[..., kept]
            of_layer[...] = cut[index[1:]]


def _renumbered(table_KV: np.ndarray, kept: np.ndarray, experts: int) -> np.ndarray:
    """Renumbers a table of each id's experts. Ids that lose one are spread evenly over those that they lack."""
    numbers = np.full(experts, -1)
    numbers[kept] = range(len(kept))
    table_KV = numbers[table_KV]
    for row in table_KV:
        ids = np.flatnonzero(row < 0)
        tried = np.arange(len(ids))
        while len(ids):
            is_taken = np.any(table_KV[:, ids] == tried % len(kept), axis=0)
            row[ids[~is_taken]] = tried[~is_taken] % len(kept)
            ids, tried = ids[is_taken], tried[is_taken] + 1
    return table_KV

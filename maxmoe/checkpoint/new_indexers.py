"""Gives new indexers to the weights of a model that has none."""

from collections.abc import Callable

from maxmoe.config.groups.weights import WeightSettings
from maxmoe.config.sections.step import INDEXER_STAGE_KEYS
from maxmoe.io.errors import InputError
from maxmoe.model.layers.mixers.sparse.indexer import is_of_indexer
from maxmoe.model.sources.seeded import Seeded
from maxmoe.model.sources.source import Overlay, Shapes, Source, beneath


class NewIndexers(Seeded):
    """The seed's values for the indexers."""

    def describe(self) -> str:
        return "new indexers"


def with_indexers(read: Callable[[Shapes], Source], shapes: Shapes, config: WeightSettings, are_stored: bool) -> Source:
    """Opens stored weights by `read`, which is told the shapes to expect. Any indexers that they lack are drawn."""
    new = set() if are_stored else set(filter(is_of_indexer, shapes))
    source = read({name: shape for name, shape in shapes.items() if name not in new})
    return Overlay(source, NewIndexers(config), new) if new else source


def check_stage_is_meant(source: Source, config: WeightSettings) -> None:
    """Refuses to let new indexers choose the keys of a trained model, unless the user has named the stage."""
    is_named = any(config.origin(key).is_chosen for key in INDEXER_STAGE_KEYS)
    if isinstance(source, NewIndexers) and not (is_named or config.objective.warms_up_indexers):
        raise InputError(
            "These weights have no indexers, and new ones would choose keys at random. Warm them up first, with "
            "indexer_sparse_training=false. To train sparsely at once, set it to true."
        )
    for other in beneath(source):
        check_stage_is_meant(other, config)

"""Lists the weights that train. The others get no gradient, no moments and no weight decay."""

from collections.abc import Collection
from typing import NamedTuple

from flax import nnx

from maxmoe.config.origins import Origin
from maxmoe.config.schema import Config
from maxmoe.io.errors import InputError
from maxmoe.model.decoder import Decoder
from maxmoe.model.layers.weights import SelectionBias, named_weights, unpacked_shapes
from maxmoe.model.lora.tuning import regular_expression


class TrainableSet(NamedTuple):
    parameters: tuple[str, ...]  # The optimizer updates these.
    selection_biases: tuple[str, ...]  # The step moves these towards an even load.


def trainable_set(config: Config, model: Decoder) -> TrainableSet:
    names = named_weights(model)
    for key in ("trainable_parameters_mask", "adamw_mask"):
        if config.origin(key) is not Origin.SAVED_CONFIG:  # A run goes on with the patterns that it was saved with.
            _refuse_unmatched(key, getattr(config, key), unpacked_shapes(model))
    chosen = {name for name, weight in names.items() if not weight.info.is_frozen}
    parameters = tuple(name for name in named_weights(model, nnx.Param) if name in chosen)
    if not parameters:
        raise InputError(f"trainable_parameters_mask leaves no parameter to train. They are: {', '.join(names)}.")
    return TrainableSet(parameters, tuple(name for name in named_weights(model, SelectionBias) if name in chosen))


def _refuse_unmatched(key: str, patterns: Collection[str], names: Collection[str]) -> None:
    for pattern in patterns:
        if not matching(key, [pattern], names):
            raise InputError(f"{key}: {pattern} matches no parameter. They are: {', '.join(names)}.")


def matching(key: str, patterns: Collection[str], names: Collection[str]) -> set[str]:
    """Gives the names that any of a key's regular expressions finds."""
    return {name for pattern in patterns for name in filter(regular_expression(key, pattern).search, names)}

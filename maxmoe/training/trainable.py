"""Lists the weights that train. The others get no gradient, no moments and no weight decay."""

from collections.abc import Collection
from typing import NamedTuple

from flax import nnx

from maxmoe.io.errors import InputError
from maxmoe.model.decoder import Decoder
from maxmoe.model.layers.weights import SelectionBias, named_weights, unpacked_shapes
from maxmoe.model.lora.tuning import regular_expression


class TrainableSet(NamedTuple):
    """The names of the weights that a step changes."""

    parameters: tuple[str, ...]  # The optimizer updates these.
    selection_biases: tuple[str, ...]  # The step moves these towards an even load.

    @property
    def names(self) -> tuple[str, ...]:
        return self.parameters + self.selection_biases


def trainable_set(model: Decoder) -> TrainableSet:
    """Returns the weights that the model has not declared as frozen, and refuses a model that has none."""
    names = named_weights(model)
    chosen = {name for name, weight in names.items() if not weight.info.is_frozen}
    parameters = tuple(name for name in named_weights(model, nnx.Param) if name in chosen)
    if not parameters:
        raise InputError(f"trainable_parameters_mask leaves no parameter to train. They are: {', '.join(names)}.")
    return TrainableSet(parameters, tuple(name for name in named_weights(model, SelectionBias) if name in chosen))


def refuse_unmatched(key: str, patterns: Collection[str], model: Decoder) -> None:
    """Refuses a regular expression of `key` that finds none of the model's weights, since it may be a misspelling."""
    names = unpacked_shapes(model)
    for pattern in patterns:
        if not matching(key, [pattern], names):
            raise InputError(f"{key}: {pattern} matches no parameter. They are: {', '.join(names)}.")


def matching(key: str, patterns: Collection[str], names: Collection[str]) -> set[str]:
    """Returns the names that any of a key's regular expressions finds."""
    return {name for pattern in patterns for name in filter(regular_expression(key, pattern).search, names)}

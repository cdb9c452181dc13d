"""Maps our matrices to the modules and parameters of transformers' model, which are what PEFT adapts."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from maxmoe.config.groups.weights import WeightSettings
from maxmoe.hf.families.names import Experts, Place
from maxmoe.hf.to_hf import Translation, origin_family, pair_order, translate
from maxmoe.model.sources.adapters import weight_shapes


class Target(NamedTuple):
    """One matrix of transformers' model, or one parameter of its fused experts, which PEFT can adapt."""

    module: str  # The module whose tensor it is.
    is_parameter: bool  # That module is not linear, so PEFT reaches the tensor through `target_parameters`.
    inputs: int
    outputs: int
    experts: int  # This is 0 for a plain matrix.
    is_transposed: bool
    # Our matrices that lie in it, by name and leading indices, each with the target's output for each of its own.
    parts: dict[tuple[str, tuple[int, ...]], Sequence[int]]


class Targets:
    """The tensors of the model that an adapter goes on: hf_model_path's, or else the export of the frozen weights.

    `has_other_weights` says that the frozen weights are not hf_model_path's, even if no key says so.
    """

    def __init__(self, config: WeightSettings, has_other_weights: bool) -> None:
        # transformers builds no prediction layers.
        self._config = config.with_values(enable_lora=False, mtp_num_layers=0)
        self._shapes = weight_shapes(self._config)
        origin = origin_family(config.model_folder)
        has_other_weights |= bool(config.hub.upcycle or config.checkpoints.load_parameters_path)
        self.is_of_hf_model = origin is not None and not has_other_weights
        if origin and self.is_of_hf_model:
            self.translation = Translation(origin, {}, self._config)
        else:
            self.translation = translate(self._config, origin)
        self.family = self.translation.family

    def places(self, prefix: str, experts: Experts) -> Iterator[Place]:
        """Says where each weight lies in a model whose names have this prefix, and whose experts this form."""
        family = self.family.in_memory() if experts is self.family.experts_in_memory else copy.copy(self.family)
        family.prefix = prefix
        for place in family.places(self._config, self._shapes, experts):
            order = pair_order(self._config, self.translation, place.weight, self._shapes[place.weight][-1])
            yield place if order is None else place._replace(columns=[place.column_numbers[i] for i in order.argsort()])

    def by_tensor(self, prefix: str, experts: Experts) -> dict[str, Target]:
        """Gives the targets among those places, by the name of each one's tensor."""
        places: dict[str, list[Place]] = defaultdict(list)
        for place in self.places(prefix, experts):
            is_matrix = len(self._shapes[place.weight]) - len(place.at) == 2
            if is_matrix and not place.weight.endswith(self.family.integer_weights):
                places[place.tensor].append(place)
        return {tensor: _target(of_tensor) for tensor, of_tensor in places.items()}


def _target(places: list[Place]) -> Target:
    first = places[0]
    *experts, inputs, outputs = first.tensor_shape
    if first.is_transposed:
        inputs, outputs = outputs, inputs
    return Target(
        module=first.tensor.rpartition(".")[0],
        is_parameter=bool(experts) or "/router/" in first.weight,
        inputs=inputs,
        outputs=outputs,
        experts=experts[0] if experts else 0,
        is_transposed=first.is_transposed,
        parts={(place.weight, place.at): place.column_numbers for place in places},
    )

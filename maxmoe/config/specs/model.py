"""The spec of a whole model: its layers, the stacks that hold their weights, and the runs of layers that repeat."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from maxmoe.config.specs.layer import LayerSpec, NormSpec, ResidualSpec
from maxmoe.config.specs.mixers import AttentionShape, IndexerSpec, SparseShape
from maxmoe.config.specs.ngrams import NgramSpec
from maxmoe.config.specs.recurrent import RecurrenceShape, RecurrentSpec

_LONGEST_PERIOD = 64
_USUAL_PERIOD = 12  # A longer one takes so long to compile that any shorter loop within it goes first.


class Layer(NamedTuple):
    """One layer of a model, and where its weights are stored.

    Layers with weights of the same shapes share a stack, in which every weight has a leading axis of layers.
    """

    number: int
    spec: LayerSpec
    stack: str
    place: int  # Its index in the stack.

    def __hash__(self) -> int:
        """Leaves the spec out, which takes long to hash. The sampler looks layers up in every step."""
        return hash((self.number, self.stack))


class Period(NamedTuple):
    """A run of layers that repeats. The model compiles `layers` once, and loops over them `repeats` times."""

    layers: tuple[Layer, ...]
    repeats: int


@dataclass(frozen=True)
class ModelSpec:
    """All that decides which function a model's weights compute."""

    width: int
    vocab_size: int
    norm_epsilon: float
    norms: NormSpec
    residual: ResidualSpec
    embedding_multiplier: float
    has_tied_head: bool  # The embedding table then also gives the logits.
    logit_scale: float
    logit_soft_cap: float  # It bounds the logits, unless it is 0.
    layers: tuple[Layer, ...]
    prediction_layers: tuple[Layer, ...]  # Each depth of multi-token prediction has one, in a stack of its own.
    predicts_from_normed_state: bool  # A depth then takes the state after the final norm of the depth before it.

    @property
    def all_layers(self) -> tuple[Layer, ...]:
        return self.layers + self.prediction_layers

    @functools.cached_property
    def moe_layers(self) -> tuple[Layer, ...]:
        """The layers that have experts, without the prediction layers."""
        return tuple(layer for layer in self.layers if layer.spec.is_moe)

    @property
    def attention_shapes(self) -> list[AttentionShape]:
        """The different shapes of softmax attention among the layers."""
        specs = {layer.spec for layer in self.all_layers}
        shapes = {spec.mixer.attention_shape(spec.window) for spec in specs if spec.mixer}
        return sorted(shape for shape in shapes if shape)

    @property
    def recurrence_shapes(self) -> list[RecurrenceShape]:
        """The different shapes of recurrent mixers among the layers."""
        mixers = (layer.spec.mixer for layer in self.all_layers)
        return sorted({mixer.shape for mixer in mixers if isinstance(mixer, RecurrentSpec)})

    @property
    def sparse_shapes(self) -> list[SparseShape]:
        """The different shapes of sparse attention among the layers."""
        mixers = {layer.spec.mixer for layer in self.all_layers}
        return sorted({shape for mixer in mixers if mixer and (shape := mixer.sparse_shape())})

    @property
    def indexers(self) -> list[IndexerSpec]:
        """The indexer of each layer that has one or borrows one, in order."""
        return [x.spec.mixer.index for x in self.all_layers if x.spec.mixer and x.spec.mixer.index]

    @property
    def shared_selection(self) -> int:
        """The number of chosen keys that travel with each token's stream, for layers that borrow an indexer."""
        return max((indexer.count for indexer in self.indexers if indexer.is_borrowed), default=0)

    @property
    def ngrams(self) -> list[NgramSpec]:
        """The n-gram embeddings of each layer that has them, in order."""
        return [layer.spec.ngrams for layer in self.layers if layer.spec.ngrams]

    @property
    def longest_ngram(self) -> int:
        """The number of ids, its own included, that a token's n-gram embeddings depend on. It is 0 without any."""
        return max((spec.longest for spec in self.ngrams), default=0)

    @functools.cached_property
    def stacks(self) -> dict[str, list[Layer]]:
        """The layers of each stack, by the stack's name, without the prediction layers."""
        stacks: dict[str, list[Layer]] = {}
        for layer in self.layers:
            stacks.setdefault(layer.stack, []).append(layer)
        return stacks


def into_stacks(specs: Iterable[LayerSpec], main_mixer: str) -> tuple[Layer, ...]:
    """Numbers the layers, and gives each its stack. The stacks' names begin the names of weights in checkpoints."""
    stacks: dict[str, list[LayerSpec]] = {}
    layers = []
    for number, spec in enumerate(specs):
        names = _stack_names(spec, main_mixer)
        name = next(x for x in names if x not in stacks or stacks[x][0].shares_a_stack_with(spec))
        stack = stacks.setdefault(name, [])
        layers.append(Layer(number, spec, name, len(stack)))
        stack.append(spec)
    return tuple(layers)


def _stack_names(spec: LayerSpec, main_mixer: str) -> Iterator[str]:
    """Gives a name such as moe_layers or mla_dense_layers, and then numbered ones for further stacks of that kind."""
    kind = "moe" if spec.experts else "dense" if spec.mlp else "mixer"
    if spec.mixer is None:
        kind = f"only_{kind}"
    elif spec.mixer.name != main_mixer:
        kind = f"{spec.mixer.name}_{kind}"
    yield f"{kind}_layers"
    yield from (f"{kind}_{number}_layers" for number in itertools.count(2))


def periods(layers: Sequence[Layer]) -> Iterator[Period]:
    """Cuts the layers into runs, taking at each place the period whose repeats reach furthest."""
    numbers: dict[LayerSpec, int] = {}
    kinds = [numbers.setdefault(layer.spec, len(numbers)) for layer in layers]
    start = 0

    def repeats(length: int) -> int:
        count = 1
        first = kinds[start : start + length]
        while kinds[start + count * length : start + (count + 1) * length] == first:
            count += 1
        return count

    def reach(length: int) -> int:
        return length * repeats(length) if repeats(length) > 1 and length <= _USUAL_PERIOD else repeats(length)

    while start < len(layers):
        length = max(range(1, min(_LONGEST_PERIOD, len(layers) - start) + 1), key=reach)  # The shortest wins a tie.
        yield (period := Period(tuple(layers[start : start + length]), repeats(length)))
        start += length * period.repeats

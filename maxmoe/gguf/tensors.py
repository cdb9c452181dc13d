"""Makes llama.cpp's tensors from our weights. A matrix is [outputs, inputs], and a layer's experts are stacked."""

import enum
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from maxmoe.config.groups.model import ModelSettings
from maxmoe.config.specs.model import Layer
from maxmoe.gguf import mixers, names
from maxmoe.gguf.architectures import GgufArchitecture
from maxmoe.gguf.settings import query_scale
from maxmoe.hf.to_hf import Translation, pair_order
from maxmoe.model.layers.rope import frequencies
from maxmoe.model.sources.adapters import declared_weights
from maxmoe.model.sources.source import Source, read_part, whole

_PIECE = 1 << 22  # A table is read so many elements at a time.
_NEVER_TURNS = 1e30  # As a factor on a pair's wavelength.


class Kind(enum.Enum):
    """What a tensor is to its storage."""

    PRECISE = enum.auto()  # Norms, biases, routers and convolutions stay in float32.
    MATRIX = enum.auto()
    EXPERTS = enum.auto()
    VOCABULARY = enum.auto()  # The embedding and the head lose most by rounding.
    INTEGERS = enum.auto()


class Tensor(NamedTuple):
    """A tensor that is yet to be read."""

    name: str
    shape: tuple[int, ...]
    kind: Kind
    pieces: Callable[[], Iterator[np.ndarray]]  # They are float32, and each has some whole rows, in order.


class Tensors:
    """The tensors of a model without adapters, whose weights `source` has."""

    def __init__(
        self, config: ModelSettings, translation: Translation, architecture: GgufArchitecture, source: Source
    ) -> None:
        self._config = config
        self._architecture = architecture
        self._source = source
        self._declared = declared_weights(config)
        paired = translation.loaded.with_values(rope_interleave=architecture.pairs_neighbours)
        self._translation = translation._replace(loaded=paired)

    def __iter__(self) -> Iterator[Tensor]:
        yield from self._outer()
        for layer in self._config.spec.layers:
            for tensor in self._of_layer(layer):
                yield tensor._replace(name=f"blk.{layer.number}.{tensor.name}")

    def _outer(self) -> Iterator[Tensor]:
        spec = self._config.spec
        yield self._table("token_embd.weight", "embedding")
        if not spec.has_tied_head:
            yield self._table("output.weight", "head", is_transposed=True)
        elif self._architecture.needs_head:
            yield self._table("output.weight", "embedding")
        if spec.ngrams:
            yield self._table("per_layer_token_embd.weight", "ngram_tables/0")
        logit_scale = 1 if self._architecture.has_multipliers else spec.logit_scale
        for ours, theirs in names.OUTER.items():
            if ours in self._declared:
                values = self._read(ours).T * (logit_scale if ours == "final_norm" else 1)
                yield _of_values(theirs, values)
        rope = self._config.rope.of_layer(slides=False)
        if rope.rope_type == "llama3.1" or self._architecture.name == "gemma4":
            size = self._config.heads.of_global_layers().rotary_size
            turns = frequencies(rope, size) * (rope.rope_linear_scaling_factor if rope.rope_type == "default" else 1)
            plain = rope.rope_max_timescale ** (-np.arange(0, size, 2) / size)
            yield _of_values("rope_freqs.weight", plain / np.maximum(turns, plain / _NEVER_TURNS))

    def _table(self, name: str, weight: str, is_transposed: bool = False) -> Tensor:
        rows, width = self._declared[weight].shape[:: -1 if is_transposed else 1]
        step = max(1, _PIECE // width)

        def pieces() -> Iterator[np.ndarray]:
            for first in range(0, rows, step):
                piece = np.empty((min(step, rows - first), width), np.float32)
                index = (slice(first, first + len(piece)), slice(0, width))
                self._source.read(weight, *((index[::-1], piece.T) if is_transposed else (index, piece)))
                yield piece

        return Tensor(name, (rows, width), Kind.VOCABULARY, pieces)

    def _of_layer(self, layer: Layer) -> Iterator[Tensor]:
        stack = f"{layer.stack}/"
        declared = {name.removeprefix(stack): x for name, x in self._declared.items() if name.startswith(stack)}
        shapes = {name: weight.shape[1:] for name, weight in declared.items()}
        recipes = {x: mixers.plain(ours) for ours, x in names.of_layer(layer.spec, self._architecture).items()}
        recipes |= mixers.recipes(layer.spec, self._architecture, query_scale(self._config, self._architecture))
        unplaced = set(declared)
        for name, recipe in recipes.items():
            if not shapes.keys() >= set(recipe.inputs):
                continue
            unplaced -= set(recipe.inputs)
            info = declared[recipe.inputs[0]].info
            if info.is_expert:
                yield self._experts(name, stack + recipe.inputs[0], layer.place)
                continue
            kind = Kind.MATRIX if info.is_matrix and not info.is_precise else Kind.PRECISE
            kind = Kind.INTEGERS if name == names.ROUTING_TABLE else kind
            yield Tensor(name, recipe.shape(shapes), kind, self._maker(recipe, layer))
        assert not unplaced, f"llama.cpp has no tensor for {unplaced}."
        yield from self._zero_biases(layer, set(declared))

    def _maker(self, recipe: mixers.Recipe, layer: Layer) -> Callable[[], Iterator[np.ndarray]]:
        def pieces() -> Iterator[np.ndarray]:
            yield recipe.make(*(self._read(f"{layer.stack}/{name}", layer.place) for name in recipe.inputs))

        return pieces

    def _experts(self, name: str, weight: str, place: int) -> Tensor:
        _, count, inputs, outputs = shape = self._declared[weight].shape

        def pieces() -> Iterator[np.ndarray]:
            for expert in range(count):
                piece = np.empty((outputs, inputs), np.float32)
                self._source.read(weight, whole(shape, (place, expert)), piece.T[None, None])
                yield piece

        return Tensor(name, (count, outputs, inputs), Kind.EXPERTS, pieces)

    def _zero_biases(self, layer: Layer, present: set[str]) -> Iterator[Tensor]:
        spec = layer.spec
        has_selection = spec.experts and not spec.experts.router.table_ids
        sizes = {"attention/out_bias": spec.width, "router/bias": self._config.moe.num_experts * bool(has_selection)}
        for name in self._architecture.needed_biases:
            if sizes[name] and name not in present:
                yield _of_values(names.of_layer(spec, self._architecture)[name], np.zeros(sizes[name]))

    def _read(self, name: str, *at: int) -> np.ndarray:
        """Reads a weight or one layer of it, with a norm's offset added and RoPE's pairs in llama.cpp's order."""
        weight = self._declared[name]
        values = read_part(self._source, name, whole(weight.shape, at), np.float32).reshape(weight.shape[len(at) :])
        order = pair_order(self._config, self._translation, name, values.shape[-1])
        values = values if order is None else values[..., order]
        return values + np.float32(weight.info.offset) if weight.info.offset else values


def _of_values(name: str, values: np.ndarray) -> Tensor:
    return Tensor(name, values.shape, Kind.PRECISE, lambda: iter([values.astype(np.float32)]))

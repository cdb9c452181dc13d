"""Runs batches through a model whose weights stay in their files, but for those of one layer at a time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.config.groups.model import ModelSettings
from maxmoe.config.specs.model import Layer
from maxmoe.io.progress import progress
from maxmoe.model.block import Block
from maxmoe.model.declaring import declare_for_inference
from maxmoe.model.decoder import Decoder
from maxmoe.model.layers import weights
from maxmoe.model.layers.context import Sequences
from maxmoe.model.layers.moe.exchange import ExpertRows
from maxmoe.model.layers.moe.experts import Experts
from maxmoe.model.layers.residual import Carried
from maxmoe.model.sources.source import Source, read_part, whole

# From a layer's experts, their rows and their weighted results, this gives any arrays.
Measure = Callable[[Experts, ExpertRows, jax.Array], Any]


class Batch(Protocol):
    """Packed rows, as a tree of arrays of [rows, length]. The data pipeline's batches are such."""

    @property
    def inputs(self) -> Any: ...
    @property
    def targets(self) -> Any: ...
    @property
    def positions(self) -> Any: ...
    @property
    def segment_ids(self) -> Any: ...
    @property
    def in_loss(self) -> Any: ...


class Passed(NamedTuple):
    """What batches have left after the last layer."""

    measured: dict[Layer, list[Any]]  # For each layer with experts, the measure of each batch.
    streams: list[Carried]


class LayerByLayer:
    """A model without adapters on one device. The host keeps each batch's residual stream between two layers."""

    def __init__(self, config: ModelSettings, source: Source) -> None:
        self._model = declare_for_inference(config, np.array(jax.local_devices()[:1]).reshape(1, 1, 1))
        self._source = source

    def run(self, batches: Sequence[Batch], what: str, measure: Measure | None = None) -> Passed:
        """Runs all layers. `what` labels the progress bar."""
        first = self._with_weights("embedding", "residual/", "ngram_tables/")
        streams, sequences = map(list, zip(*(jax.device_get(_enter(first, batch)) for batch in batches), strict=True))
        del first
        measured: dict[Layer, list[Any]] = {}
        layers = self._model.spec.layers
        with progress(what, len(layers) * len(batches)) as advance:
            for layer in layers:
                block = self._block(layer)
                alike = layer._replace(number=0, place=0)  # Layers of one kind then share a program.
                for number, of_batch in enumerate(sequences):
                    streams[number], found = jax.device_get(
                        _run_layer(block, streams[number], of_batch, alike, measure)
                    )
                    if found:
                        measured.setdefault(layer, []).extend(found)
                    advance(1)
                del block  # Otherwise the next layer would be read beside this one.
        return Passed(measured, streams)

    def loss(self, batches: Sequence[Batch], streams: Sequence[Carried]) -> float:
        """Gives the mean next-token loss of batches that have been run."""
        last = self._with_weights("embedding" if self._model.spec.has_tied_head else "head", "residual/", "final_norm")
        nats = math.fsum(float(_nats(last, *pair)) for pair in zip(streams, batches, strict=True))
        return nats / max(sum(int(batch.in_loss.sum()) for batch in batches), 1)

    def _read(self, name: str, weight: Any, *at: int) -> Any:
        part = read_part(self._source, name, whole(weight.shape, at), weight.dtype)
        return weight.replace(jnp.asarray(part.reshape(weight.shape[len(at) :])))

    def _block(self, layer: Layer) -> Block:
        stack = self._model.stacks[layer.stack]
        return weights.map_weights(lambda name, x: self._read(f"{layer.stack}/{name}", x, layer.place), stack)

    def _with_weights(self, *prefixes: str) -> Decoder:
        """Gives the model with the weights whose names start so, and with nothing in place of the others."""
        return weights.map_weights(
            lambda name, weight: self._read(name, weight) if name.startswith(prefixes) else weight.replace(None),
            self._model,
        )


@jax.jit
def _enter(model: Decoder, batch: Batch) -> tuple[Carried, Sequences]:
    stream = model.first_stream(batch.inputs, needs_gradient=False)
    return stream, model.sequences(batch.inputs, batch.positions, batch.segment_ids)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _run_layer(
    block: Block, stream: Carried, sequences: Sequences, layer: Layer, measure: Measure | None
) -> tuple[Carried, list[Any]]:
    found = []

    def measured_experts(work: ExpertRows) -> jax.Array:
        results = block.experts(work)
        if measure:
            found.append(measure(block.experts, work, results))
        return results

    return block(stream, sequences, layer, experts=measured_experts)[0], found


@jax.jit
def _nats(model: Decoder, stream: Carried, batch: Batch) -> jax.Array:
    return -jnp.sum(model.target_log_probs(model.last_hidden_state(stream), batch.targets), where=batch.in_loss)

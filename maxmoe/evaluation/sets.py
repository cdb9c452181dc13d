"""The loss and the experts' load on each evaluation set."""

import itertools
import math
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.config.sections.step import BatchConfig
from maxmoe.data.batch import Batch
from maxmoe.data.dataset import Dataset
from maxmoe.data.order.held_out import predicted_bytes
from maxmoe.evaluation.packing import Rows
from maxmoe.evaluation.scoring import Scorer
from maxmoe.io.progress import with_progress
from maxmoe.model.decoder import Decoder
from maxmoe.model.layers import weights
from maxmoe.model.rounding import as_rounded
from maxmoe.objectives.feed import Feed
from maxmoe.parallel.layout import partition_spec
from maxmoe.parallel.process import hosts


class Totals(NamedTuple):
    """The sums over one batch."""

    nats: Any
    targets: Any
    tokens: Any  # They include those that are only context.
    counts_LE: Any


class SetResult(NamedTuple):
    """The totals of one evaluation set."""

    name: str
    nats: float
    tokens: int
    text_bytes: int | None  # It is None where ids stand for no known text.
    counts_LE: np.ndarray

    @property
    def loss(self) -> float:
        return self.nats / self.tokens if self.tokens else math.nan

    @property
    def bits_per_byte(self) -> float | None:
        return self.nats / math.log(2) / self.text_bytes if self.text_bytes else None


def joined(name: str, results: list[SetResult]) -> SetResult:
    sizes = [result.text_bytes for result in results if result.text_bytes is not None]
    nats = sum(result.nats for result in results)
    tokens = sum(result.tokens for result in results)
    counts_LE = np.sum([result.counts_LE for result in results], axis=0)
    return SetResult(name, nats, tokens, sum(sizes) if len(sizes) == len(results) else None, counts_LE)


class Model(Protocol):
    """A model that gives the totals of each batch of a data set."""

    rows: int  # A batch has this many.

    def totals(self, dataset: Dataset) -> Iterator[Totals]: ...


class OnTrainingMesh:
    """The model as training holds it, which is on any mesh that training can use."""

    def __init__(self, batch: BatchConfig, experts: int, model: Decoder) -> None:
        self._model = as_rounded(model)
        self._layout = model.context.layout
        self._experts = experts
        self.rows = self._layout.micro_batch_rows(batch)
        shape = (1, self.rows, batch.max_target_length)
        sharding = self._layout.input_sharding(self.rows)
        self._field = jax.ShapeDtypeStruct(shape, jnp.int32, sharding=sharding)
        specs = weights.partition_specs(model), partition_spec(((), *self._layout.token_split))
        self._step = jax.jit(self._layout.per_device(self._on_device, specs, jax.P()))

    def _on_device(self, arrays: dict[str, jax.Array], batches: Batch) -> Totals:
        model = weights.with_values(self._model, arrays)
        batch = Batch(*(field[0] for field in batches))
        hidden, stats = model.hidden_states(batch.inputs, batch.positions, batch.segment_ids)
        nats = -jnp.sum(model.target_log_probs(hidden, batch.targets), where=batch.in_loss)
        counts = [routed.counts_E[layer.place] for layer in model.spec.layers if (routed := stats[layer.stack].router)]
        counts_LE = jnp.array(counts, int).reshape(-1, self._experts)
        totals = Totals(nats, batch.in_loss.sum(), jnp.sum(batch.segment_ids != 0), counts_LE)
        return jax.lax.psum(totals, self._layout.axes)

    def totals(self, dataset: Dataset) -> Iterator[Totals]:
        def has_data() -> bool:
            if feed.error:
                raise feed.error
            return feed.has_data

        with closing(Feed(dataset, self._field)) as feed:
            while hosts.on_every_host(has_data):
                yield jax.device_get(self._step(weights.values(self._model), feed.take()))


class Packed:
    """The model as the sampler holds it, packed as `moe_quant` and `dense_quant` say."""

    def __init__(self, batch: BatchConfig, scorer: Scorer) -> None:
        self._scorer = scorer
        self._length = batch.max_target_length
        self.rows = scorer.model.shards * math.ceil(
            batch.per_device_batch_size * scorer.device_count / scorer.model.shards
        )

    def totals(self, dataset: Dataset) -> Iterator[Totals]:
        with closing(dataset.batches(rows=self.rows)) as batches:
            while batch := hosts.on_every_host(lambda: next(batches, None)):
                scores = self._scorer.score(Rows.of_batch(batch, self._scorer.model.shards), self._length)
                nats = -scores.log_probs.sum(dtype=np.float64)
                yield Totals(nats, batch.in_loss.sum(), np.count_nonzero(batch.segment_ids), scores.counts_LE)


def evaluate_set(model: Model, name: str, dataset: Dataset, limit: int, tokenizer_type: str) -> SetResult:
    """Evaluates `limit` batches of a set, or all of it if that is -1."""
    size = sum(part.tokens for part in dataset.parts)
    with closing(model.totals(dataset)) as every:  # type: ignore[type-var]
        if limit == -1 and size:
            batches = list(with_progress(every, name, size, size_of=lambda totals: int(totals.tokens)))
        else:
            batches = list(itertools.islice(every, None if limit == -1 else limit))
    # Bytes are only the default tokenizer, and need not be the one that stored ids came from.
    is_text = dataset.parts and (dataset.tokenizes or tokenizer_type not in ("byte", ""))
    rows = len(batches) * model.rows
    return SetResult(
        name,
        nats=math.fsum(float(totals.nats) for totals in batches),
        tokens=sum(int(totals.targets) for totals in batches),
        text_bytes=predicted_bytes(dataset.order(None), rows, dataset.encoder.tokenizer) if is_text else None,
        counts_LE=np.sum([totals.counts_LE for totals in batches], axis=0, dtype=np.int64),
    )

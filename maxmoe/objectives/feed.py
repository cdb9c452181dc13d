"""Puts this host's rows of each batch on its devices."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from maxmoe.data.cache.indexing import Hosts
from maxmoe.data.dataset import Dataset
from maxmoe.io.errors import InputError, RunError
from maxmoe.parallel.process import hosts


def all_hosts() -> Hosts:
    """Describes this job's hosts to the data, which must not import JAX."""
    return Hosts(hosts.index(), hosts.count(), hosts.after_long_work)


class ReadAheadSource:
    """The base of a source that reads one item ahead, so that hosts can agree on having data while a step runs.

    A read that fails is kept in `error`, and leaves no data.
    """

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items
        self.error: InputError | RunError | None = None
        self.metrics: dict[str, Any] = {}  # These are about the batch that was taken last.
        self._read_ahead()

    def _read_ahead(self) -> None:
        try:
            self._next: Any = next(self._items, None)
        except (InputError, RunError) as error:
            self._next = None
            self.error = error

    @property
    def has_data(self) -> bool:
        return self._next is not None


class Feed(ReadAheadSource):
    """The `BatchSource` that reads a `Dataset`. Each host reads only the rows that its devices hold.

    It carries whatever fields a batch has. They all share the micro-batches, rows and sharding of those in `declared`.
    """

    def __init__(self, dataset: Dataset, declared: Any, position: dict[str, Any] | None = None) -> None:
        self._dataset = dataset
        self._field = jax.tree.leaves(declared)[0]
        micro_batches, rows = self._field.shape[:2]
        places = self._field.sharding.addressable_devices_indices_map(self._field.shape).values()
        self._local_rows = sorted({row for place in places for row in range(rows)[place[1]]})
        rows_to_read = [micro * rows + row for micro in range(micro_batches) for row in self._local_rows]
        self._batches = dataset.batches(position, rows_to_read, micro_batches * rows)
        self._state = self._batches.get_state()
        super().__init__(self._batches)

    def take(self) -> Any:
        """Returns the next global batch, which `has_data` must have promised."""
        batch = self._next
        self._state = self._batches.get_state()
        self._read_ahead()
        self.metrics = {"data/tokens_by_part": self._dataset.tokens_by_part(self._state)}
        return jax.tree.map(self._on_devices, batch)

    def _on_devices(self, local_rows: np.ndarray) -> jax.Array:
        micro_batches, rows = self._field.shape[:2]
        local = local_rows.reshape(micro_batches, -1, *local_rows.shape[1:])

        def shard(place: Any) -> np.ndarray:
            return local[:, np.searchsorted(self._local_rows, range(rows)[place[1]])]

        return jax.make_array_from_callback((micro_batches, rows, *local_rows.shape[1:]), self._field.sharding, shard)

    def position(self) -> dict[str, Any]:
        """Returns the position before the next batch."""
        return self._dataset.position(self._state)

    def close(self) -> None:
        self._batches.close()

"""Lets one batch serve several steps, and carries such a batch through a checkpoint."""

import logging
from typing import Any

import jax

from maxmoe.checkpoint.storage.store import Checkpoint
from maxmoe.io.errors import InputError, RunError
from maxmoe.migrations.batches import saved_name
from maxmoe.objectives.objective import BatchSource, Objective

logger = logging.getLogger(__name__)

_GROUP = "batch"
_USES_LEFT = "uses_left"
_LASTING_METRICS = "batch_metrics"


class TrainingBatches:
    """A wrapper around an objective's `BatchSource`, which gives each of its batches `uses_per_batch` times.

    A batch may depend on weights that are gone, so a checkpoint between two of its uses holds it.
    `unfinished` is that batch, as `restore_unfinished` returns it.
    """

    def __init__(
        self, objective: Objective, source: BatchSource, position: dict[str, Any] | None, unfinished: Any = None
    ) -> None:
        self._objective = objective
        self._source = source
        self._batch = unfinished
        self._uses_left: int = position[_USES_LEFT] if position and unfinished is not None else 0
        # The source's metrics are reported with a batch's first use, and those named learning/... with each.
        self.metrics: dict[str, Any] = position.get(_LASTING_METRICS, {}) if position and self._uses_left else {}

    @property
    def error(self) -> InputError | RunError | None:
        return self._source.error

    @property
    def has_data(self) -> bool:
        return self._uses_left > 0 or self._source.has_data

    def take(self) -> Any:
        if self._uses_left:
            getattr(self._source, "between_uses", lambda _: None)(self._uses_left)
            self.metrics = self._lasting_metrics
        else:
            self._batch = self._source.take()
            self._uses_left = self._objective.uses_per_batch
            self.metrics = getattr(self._source, "metrics", {})
        self._uses_left -= 1
        return self._batch

    @property
    def _lasting_metrics(self) -> dict[str, Any]:
        return {name: value for name, value in self.metrics.items() if name.startswith("learning/")}

    def after_step(self, by_token: jax.Array | None) -> None:
        """Lets the objective update the batch for its next use, from the step's `LossTerms.by_token`."""
        if self._uses_left and by_token is not None:
            self._batch = self._objective.for_next_use(self._batch, by_token)

    def position(self) -> dict[str, Any]:
        unfinished = {_USES_LEFT: self._uses_left, _LASTING_METRICS: self._lasting_metrics}
        return self._source.position() | (unfinished if self._uses_left else {})

    def checkpoint_groups(self) -> dict[str, dict[str, jax.Array]]:
        """Returns any unfinished batch. A field is [rows, ...], so that a run can resume with other micro-batches."""
        if not self._uses_left:
            return {}
        return {_GROUP: {name: jax.lax.collapse(field, 0, 2) for name, field in _by_name(self._batch).items()}}

    def close(self) -> None:
        self._source.close()


def restore_unfinished(checkpoint: Checkpoint, declared: Any) -> Any:
    """Returns the batch that the checkpoint holds, or None if it holds none with the declared fields."""
    if _GROUP not in checkpoint.groups:
        return None
    fields = _by_name(declared)
    saved = checkpoint.groups[_GROUP]
    saved_as = {name: saved_name(name, saved) for name in fields}
    if changed := sorted(saved.keys() ^ saved_as.values()):  # As with other reward functions.
        logger.info("The checkpoint's unfinished batch differs in %s, so the next batch is taken.", ", ".join(changed))
        return None
    arrays = checkpoint.restore(_GROUP, {name: _as_rows(fields[name]) for name in saved})
    placed = [jax.device_put(arrays[saved_as[name]].reshape(x.shape), x.sharding) for name, x in fields.items()]
    return jax.tree.unflatten(jax.tree.structure(declared), placed)


def _by_name(batch: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in jax.tree.leaves_with_path(batch)}


def _as_rows(field: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    micro_batches, rows, *rest = field.shape
    sharding = field.sharding.update(spec=jax.P(*field.sharding.spec[1:]))
    return field.update(shape=(micro_batches * rows, *rest), sharding=sharding)

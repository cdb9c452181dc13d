"""A batch that serves several steps and cannot be made again, such as GRPO's, goes into a checkpoint between them."""

import logging
from typing import Any

import jax

from maxmoe.checkpoint.storage.store import Checkpoint
from maxmoe.objectives.objective import BatchSource

logger = logging.getLogger(__name__)

_GROUP = "batch"
# A batch of format 2 lacks these fields. Its earlier uses took the one that is named here in their place.
_STAND_INS = {"old_log_probs": "sampler_log_probs"}


def _by_name(batch: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in jax.tree.leaves_with_path(batch)}


def checkpoint_group(source: BatchSource) -> dict[str, dict[str, jax.Array]]:
    """A field is kept as [rows, ...], so that a run can resume with other micro-batches."""
    if (batch := getattr(source, "unfinished_batch", lambda: None)()) is None:
        return {}
    return {_GROUP: {name: jax.lax.collapse(field, 0, 2) for name, field in _by_name(batch).items()}}


def restored_batch(checkpoint: Checkpoint, declared: Any) -> Any:
    """Gives the batch that the checkpoint holds, or None."""
    if _GROUP not in checkpoint.groups:
        return None
    fields = _by_name(declared)
    saved = checkpoint.groups[_GROUP]
    saved_as = {name: name if name in saved else _STAND_INS.get(name, name) for name in fields}
    if changed := sorted(saved.keys() ^ saved_as.values()):  # As with other reward functions.
        logger.info("The checkpoint's unfinished batch differs in %s, so the next batch is taken.", ", ".join(changed))
        return None
    arrays = checkpoint.restore_together(_GROUP, {name: _as_rows(fields[name]) for name in saved})
    placed = [jax.device_put(arrays[saved_as[name]].reshape(x.shape), x.sharding) for name, x in fields.items()]
    return jax.tree.unflatten(jax.tree.structure(declared), placed)


def _as_rows(field: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    micro_batches, rows, *rest = field.shape
    sharding = field.sharding.update(spec=jax.P(*field.sharding.spec[1:]))
    return field.update(shape=(micro_batches * rows, *rest), sharding=sharding)

"""Saves checkpoints through Orbax, in the background."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax
import orbax.checkpoint as ocp
from flax import traverse_util

from maxmoe.checkpoint.checksums import checksums, record_checksum
from maxmoe.checkpoint.store import FORMAT_VERSION, checkpoints_folder
from maxmoe.config import Config
from maxmoe.errors import RunError, first_line

_SMALLEST_CHUNK = 1 << 14  # Elements.


class CheckpointWriter:
    """A failure is raised by a later call, at the latest by `close`."""

    def __init__(self, config: Config, global_batch: int) -> None:
        self.folder, settings = checkpoints_folder(config), config.checkpoints
        self._record = {"format_version": FORMAT_VERSION, "config": config.to_dict(), "global_batch": global_batch}
        options = ocp.CheckpointManagerOptions(
            max_to_keep=settings.max_num_checkpoints_to_keep,
            enable_async_checkpointing=settings.async_checkpointing,
            cleanup_tmp_directories=True,
        )
        self._file_bytes = settings.checkpoint_storage_target_data_file_size_bytes
        arrays = ocp.PyTreeCheckpointHandler(
            use_zarr3=True, save_concurrent_gb=settings.checkpoint_storage_concurrent_gb
        )
        handlers = {"arrays": arrays, "run": ocp.JsonCheckpointHandler()}
        with self._writing():
            self._manager = ocp.CheckpointManager(self.folder, options=options, item_handlers=handlers)

    def save(self, step: int, groups: dict[str, dict[str, jax.Array]], **facts: Any) -> None:
        """Returns once the arrays are copied, so the next step may donate them."""
        sums = checksums(groups)
        entries = jax.tree.map(
            lambda x, total: {"shape": x.shape, "dtype": x.dtype.name, "checksum": int(total)}, groups, sums
        )
        record = {**self._record, **facts, "step": step, "arrays": entries}
        tree = {group: traverse_util.unflatten_dict(arrays, sep="/") for group, arrays in groups.items()}
        items = ocp.args.Composite(
            arrays=ocp.args.PyTreeSave(
                tree, jax.tree.map(_chunking, tree), ocdbt_target_data_file_size=self._file_bytes
            ),
            run=ocp.args.JsonSave(record | {"checksum": record_checksum(record)}),
        )
        with self._writing():
            self._manager.save(step, args=items, force=True)

    def check(self) -> None:
        with self._writing():
            self._manager.check_for_errors()

    def close(self) -> None:
        with self._writing():
            self._manager.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise RunError(f"Saving a checkpoint in {self.folder} failed: {first_line(error)}") from error


def _chunking(array: jax.Array) -> Any:
    """A chunk for each layer and expert, so that export can read one without the rest."""
    shard = array.sharding.shard_shape(array.shape)
    axes = tuple(axis for axis in range(array.ndim - 2) if math.prod(shard[axis + 1 :]) >= _SMALLEST_CHUNK)
    return ocp.SaveArgs(shard_axes=axes, chunk_byte_size=32 << 20)

"""Checkpoints on disk, through Orbax.

checkpoints/<step>/ holds the run after that many steps: `arrays`, a tree of weights/... and optimizer/..., and `run`,
a JSON record of the format version, the config and the data position.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from flax import traverse_util

from maxmoe.config import Config
from maxmoe.config.sections import CheckpointConfig
from maxmoe.errors import InputError, RunError

FORMAT_VERSION = 1


def as_path(path: str) -> epath.Path:
    """Orbax takes only absolute paths."""
    return epath.Path(path if "://" in path else os.path.abspath(os.path.expanduser(path)))


def _checkpoints_folder(config: Config) -> epath.Path:
    return as_path(config.run.directory) / "checkpoints"


class Checkpoint:
    """One saved step."""

    def __init__(self, path: epath.Path, config: CheckpointConfig) -> None:
        self.path, self._concurrent_gb = path, config.checkpoint_storage_concurrent_gb
        try:
            record = json.loads((path / "run" / "metadata").read_text())
            version = record["format_version"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is not a whole maxmoe checkpoint, such as RUN/checkpoints/100: {error}") from None
        if version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this maxmoe reads up to {FORMAT_VERSION}. Upgrade maxmoe."
            )
        self.step: int = record["step"]
        self.config: dict[str, Any] = record["config"]
        self.global_batch: int = record["global_batch"]
        self.data_position: dict[str, Any] = record["data_position"]

    def restore(self, group: str, declared: dict[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
        """The arrays under `group`, in the declared types and shardings. Names and shapes must match exactly."""
        folder = self.path / "arrays"
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(restore_concurrent_gb=self._concurrent_gb)) as reader:
            with self._reading():
                saved = traverse_util.flatten_dict(reader.metadata(folder).item_metadata.tree[group], sep="/")
            self._check_shapes({name: tuple(entry.shape) for name, entry in saved.items()}, declared)
            wanted = {group: traverse_util.unflatten_dict(declared, sep="/")}
            arguments = ocp.checkpoint_utils.construct_restore_args(wanted)
            with self._reading():
                restored = reader.restore(folder, args=ocp.args.PyTreeRestore(wanted, arguments, partial_restore=True))
        return traverse_util.flatten_dict(restored[group], sep="/")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise plain exceptions for damaged files.
            raise InputError(f"Cannot read the checkpoint {self.path}: {_first_line(error)}") from error

    def _check_shapes(self, saved: dict[str, tuple[int, ...]], declared: dict[str, jax.ShapeDtypeStruct]) -> None:
        expected = {name: array.shape for name, array in declared.items()}
        faults = [
            f"{name} is {_shape(saved.get(name))} in the checkpoint and {_shape(expected.get(name))} in the model"
            for name in sorted(saved.keys() | expected.keys())
            if saved.get(name) != expected.get(name)
        ]
        if faults:
            raise InputError("\n  - ".join([f"The checkpoint {self.path} does not fit the model:", *faults]))


def _shape(shape: tuple[int, ...] | None) -> str:
    return "absent" if shape is None else str(list(shape))


def _first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:400]


def latest_checkpoint(config: Config) -> Checkpoint | None:
    folder = _checkpoints_folder(config)
    if not folder.exists():
        return None
    steps = ocp.utils.checkpoint_steps(folder)
    return Checkpoint(folder / str(max(steps)), config.checkpoints) if steps else None


class CheckpointWriter:
    """Writes in the background. A failure is raised by the next `save`, or by `close`."""

    def __init__(self, config: Config, global_batch: int) -> None:
        self.folder = _checkpoints_folder(config)
        self._record = {"format_version": FORMAT_VERSION, "config": config.to_dict(), "global_batch": global_batch}
        options = ocp.CheckpointManagerOptions(
            max_to_keep=config.checkpoints.max_num_checkpoints_to_keep,
            enable_async_checkpointing=config.checkpoints.async_checkpointing,
            cleanup_tmp_directories=True,
        )
        self._file_bytes = config.checkpoints.checkpoint_storage_target_data_file_size_bytes
        arrays = ocp.PyTreeCheckpointHandler(
            use_zarr3=True, save_concurrent_gb=config.checkpoints.checkpoint_storage_concurrent_gb
        )
        handlers = {"arrays": arrays, "run": ocp.JsonCheckpointHandler()}
        with self._writing():
            self._manager = ocp.CheckpointManager(self.folder, options=options, item_handlers=handlers)

    def save(self, step: int, groups: dict[str, dict[str, jax.Array]], data_position: dict[str, Any]) -> None:
        """Returns once the arrays are copied, so the next step may donate them."""
        tree = {group: traverse_util.unflatten_dict(arrays, sep="/") for group, arrays in groups.items()}
        record = {**self._record, "step": step, "data_position": data_position}
        items = ocp.args.Composite(
            arrays=ocp.args.PyTreeSave(tree, ocdbt_target_data_file_size=self._file_bytes),
            run=ocp.args.JsonSave(record),
        )
        with self._writing():
            self._manager.save(step, args=items, force=True)

    def close(self) -> None:
        with self._writing():
            self._manager.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise RunError(f"Saving a checkpoint in {self.folder} failed: {_first_line(error)}") from error

"""Saves checkpoints through Orbax, in the background."""

import contextlib
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import orbax.checkpoint as ocp
from flax import traverse_util
from orbax.checkpoint._src.metadata import array_metadata_store
from orbax.checkpoint._src.serialization import types as serialization

from maxmoe.checkpoint.storage.checksums import checksums, record_checksum
from maxmoe.checkpoint.storage.store import checkpoints_folder
from maxmoe.config.schema import Config
from maxmoe.io import faults
from maxmoe.io.errors import InputError, RunError
from maxmoe.io.paths import exists, is_remote, list_folder, make_folder
from maxmoe.migrations.records import FORMAT_VERSION
from maxmoe.model.pipeline.saving import LayerOrderHandler, pipeline_of
from maxmoe.model.pipeline.stacks import ordered_shape
from maxmoe.parallel.process import hosts

logger = logging.getLogger(__name__)

Groups = dict[str, dict[str, jax.Array]]

_SMALLEST_CHUNK = 1 << 14  # This many elements are worth a chunk of their own.
_GB = 10**9


class CheckpointWriter:
    """Saves a run's checkpoints, and removes those that are not to be kept.

    `check_folder` raises if the run's folder is no longer this job's. `timed_steps` is from the last checkpoint.
    """

    def __init__(
        self,
        config: Config,
        global_batch: int,
        check_folder: Callable[[], None] = lambda: None,
        timed_steps: Sequence[int] = (),
    ) -> None:
        self.folder = checkpoints_folder(config)
        self._settings = config.checkpoints
        self._check_folder = check_folder
        self._config = config
        self._record = {"format_version": FORMAT_VERSION, "config": config.to_dict(), "global_batch": global_batch}
        self._retention = _Retention(self._settings.max_num_checkpoints_to_keep, set(timed_steps))
        self._transfers = _Transfers()
        limits = (
            self._settings.checkpoint_storage_concurrent_gb,
            self._settings.checkpoint_storage_device_host_concurrent_gb,
        )
        self._host_gb = min(filter(None, limits))
        self._manager: Any = None
        self.has_failed = False  # The last save has failed, and the next one makes up for it.
        # Orbax and asyncio log tracebacks, from their own threads, for an error that we then report in one line.
        for name in ("absl", "asyncio"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        self._attempt(self._open)

    def _open(self) -> None:
        settings = self._settings
        if jax.process_index() == 0:
            self._remove_unfinished_saves()
        is_whole_job = hosts.count() == jax.process_count()  # Otherwise Orbax must not wait for the other hosts.
        if not is_whole_job:
            make_folder(self.folder)
        among = ocp.options.MultiprocessingOptions(active_processes=None if is_whole_job else set(hosts.members()))
        options = ocp.CheckpointManagerOptions(
            create=is_whole_job,
            multiprocessing_options=among,
            preservation_policy=self._retention,
            enable_async_checkpointing=settings.async_checkpointing,
            async_options=ocp.AsyncOptions(timeout_secs=settings.async_checkpointing_timeout_secs),
        )
        # Orbax compares the hosts' records of their arrays, and refuses a single record in a job of several hosts.
        records = array_metadata_store.Store() if is_whole_job or hosts.count() > 1 else None
        of_arrays = LayerOrderHandler(self._config, array_metadata_store=records, callback=self._transfers)
        arrays = ocp.PyTreeCheckpointHandler(
            use_zarr3=True,
            multiprocessing_options=among,
            save_concurrent_gb=settings.checkpoint_storage_concurrent_gb,
            save_device_host_concurrent_gb=self._host_gb,
            type_handler_registry=ocp.type_handlers.create_type_handler_registry((jax.Array, of_arrays)),
        )
        handlers = {"arrays": arrays, "run": ocp.JsonCheckpointHandler(multiprocessing_options=among)}
        self._manager = ocp.CheckpointManager(self.folder, options=options, item_handlers=handlers)

    def _remove_unfinished_saves(self) -> None:
        """Clears what a killed job left. Orbax's thread for that outlives a failed manager, and removes later saves."""
        for path in list_folder(self.folder):
            if is_remote(path):
                is_unfinished = path.name.isdecimal() and not exists(path / "commit_success.txt")
            else:
                is_unfinished = ocp.utils.TMP_DIR_SUFFIX in path.name
            if is_unfinished:
                path.rmtree(missing_ok=True)

    def save(self, step: int, groups: Groups, is_timed: bool = False, wait: bool = False, **facts: Any) -> None:
        """Starts to save a step, and returns once the arrays are copied, so that the next step may donate them.

        With `wait`, they are also written by then.
        A checkpoint that `is_timed` is only there in case the job dies, and gives way to newer ones. `facts` are
        stored as JSON, and come back in `Checkpoint.facts`.
        """
        self._retention.timed_steps = self._retention.timed_steps - {step} | ({step} if is_timed else set())
        entries = {group: self._entries(arrays) for group, arrays in groups.items()}
        record = {**self._record, **facts, "step": step, "arrays": entries}
        record["timed_steps"] = sorted(self._retention.timed_steps)
        tree = {group: traverse_util.unflatten_dict(arrays, sep="/") for group, arrays in groups.items() if arrays}
        file_bytes = self._settings.checkpoint_storage_target_data_file_size_bytes
        items = ocp.args.Composite(
            arrays=ocp.args.PyTreeSave(tree, jax.tree.map(_chunking, tree), ocdbt_target_data_file_size=file_bytes),
            run=ocp.args.JsonSave(record | {"checksum": record_checksum(record)}),
        )
        wait = self._bound_host_memory(tree) or wait

        def write() -> None:
            self._check_folder()
            is_making_up = self.has_failed
            if is_making_up:
                self._open()
            self.has_failed = True
            if not (is_making_up and step in self._manager.all_steps()):  # A failure can come after the commit.
                self._manager.save(step, args=items, force=True)
            if wait or is_making_up:  # Until one save is known to have worked, a failure must count against the time.
                self._manager.wait_until_finished()
            self.has_failed = False

        self._attempt(write)

    def _entries(self, arrays: dict[str, jax.Array]) -> dict[str, Any]:
        """Gives the record's entry for each array."""
        pipeline = next(filter(None, (pipeline_of(self._config, array) for array in arrays.values())), None)
        totals = checksums(arrays, pipeline)
        return {
            name: {"shape": ordered_shape(pipeline, name, x.shape), "dtype": x.dtype.name, "checksum": totals[name]}
            for name, x in sorted(arrays.items())
        }

    def _bound_host_memory(self, tree: Any) -> bool:
        """Says whether the arrays must cross to the host a few at a time, so that the next step has to wait."""
        host_bytes = sum(array.nbytes for array in jax.tree.leaves(tree)) / hosts.count()  # Hosts share the work.
        if host_bytes > self._host_gb * _GB and not self._transfers.is_bounded:
            self._transfers.is_bounded = True
            logger.info(
                "Training waits for each save, since a host has %.1f GB to save and may hold %g GB at once.",
                host_bytes / _GB,
                self._host_gb,
            )
        return self._transfers.is_bounded

    def keep_as_best(self, step: int | None) -> None:
        """Keeps the checkpoint of this step whatever its age, in place of the one that was named before."""
        self._retention.best_step = step

    def check(self, wait: bool = False) -> None:
        """Notices that the save in the background has failed. If the error is transient, it sets `has_failed`."""
        try:
            if wait:
                self._manager.wait_until_finished()
            else:
                self._manager.check_for_errors()
        except Exception as error:
            if faults.classify(error) is not faults.Fault.PASSING or hosts.count() > 1:
                raise self._final(error) from error
            logger.warning("Saving in %s failed: %s. Saving again.", self.folder, faults.describe(error))
            self.has_failed = True

    def close(self) -> None:
        """Lets a save in the background end. A run that ends well has waited for its last save already."""
        with contextlib.suppress(Exception):
            self._manager.close()

    def _attempt(self, action: Callable[[], None]) -> None:
        """Runs a part of a save, with retries on a single host. One of several hosts cannot retry by itself."""
        try:
            if hosts.count() == 1:
                faults.attempt(f"save a checkpoint in {self.folder}", action)
            else:
                action()
        except faults.Missing as error:  # What has vanished is a part of this save, which a restart makes anew.
            raise RunError(str(error)) from None
        except (InputError, RunError):
            raise
        except Exception as error:
            raise self._final(error) from error

    def _final(self, error: Exception) -> InputError | RunError:
        kind = InputError if faults.classify(error) is faults.Fault.LASTING else RunError
        return kind(f"Cannot save a checkpoint in {self.folder}: {faults.describe(error)}.")


class _Retention:
    """The policy that tells Orbax which checkpoints to keep, once a new one is complete."""

    def __init__(self, most: int | None, timed_steps: set[int]) -> None:
        self._most = most
        self.timed_steps = timed_steps
        self.best_step: int | None = None

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = sorted(checkpoint.step for checkpoint in checkpoints)
        asked_for = [step for step in steps if step not in self.timed_steps]
        # The newest two stay even if they are timed, so that there is one to go back to if the newest is damaged.
        kept = {*asked_for[-(self._most or 0) :], *steps[-min(self._most or 2, 2) :], self.best_step}
        self.timed_steps = {step for step in self.timed_steps if step in kept or step > max(steps, default=0)}
        return [checkpoint.step in kept for checkpoint in checkpoints]


class _Transfers(serialization.DefaultSerializationStatusCallback):
    """Tells Orbax when to copy arrays to the host: all at once, or, if `is_bounded`, late and a few at a time."""

    is_bounded = False

    def key_priority(self, _: Any) -> Any:
        priorities = serialization.TransferPriority
        return priorities.ASYNCHRONOUS_PRIORITIZED if self.is_bounded else priorities.SYNCHRONOUS


def _chunking(array: jax.Array) -> Any:
    """Makes a chunk for each layer and expert, so that export can read one without the rest."""
    shard = array.sharding.shard_shape(array.shape)
    axes = tuple(axis for axis in range(array.ndim - 2) if math.prod(shard[axis + 1 :]) >= _SMALLEST_CHUNK)
    return ocp.SaveArgs(shard_axes=axes, chunk_byte_size=32 << 20)

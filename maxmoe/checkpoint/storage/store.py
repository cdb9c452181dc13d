"""Finds and reads a run's checkpoints.

checkpoints/<step>/ holds the run after that many steps: `arrays`, a tree of weights/... and optimizer/..., and `run`,
a JSON record of the format version, the config, the data position, and each array's shape and checksum.
Frozen weights are only in the record.
"""

import contextlib
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore as ts
from etils import epath

from maxmoe.checkpoint.storage.checksums import checksum_of_part, record_checksum
from maxmoe.checkpoint.storage.orbax_arrays import Damaged, OrbaxArrays
from maxmoe.checkpoint.storage.ranking import Ranking
from maxmoe.checkpoint.storage.tally import Tally, settle
from maxmoe.config.groups.weights import WeightSettings
from maxmoe.config.pipeline_plan import PipelinePlan
from maxmoe.io.errors import InputError
from maxmoe.io.faults import Missing
from maxmoe.io.paths import AnyPath, as_path, exists, is_remote, list_folder, read_bytes
from maxmoe.migrations.records import FORMAT_VERSION, migrate_record
from maxmoe.model.pipeline.stacks import ordered_shape
from maxmoe.model.sources.source import Index, Shapes, check_shapes, load_array
from maxmoe.model.sources.staged import Staged
from maxmoe.parallel.process import hosts


def checkpoints_folder(config: WeightSettings) -> epath.Path:
    return as_path(config.directory) / "checkpoints"


def saved_steps(config: WeightSettings) -> list[epath.Path]:
    """Lists the finished checkpoints, newest first. A bucket cannot rename a folder, so there a last file marks them.

    Orbax's own listing is not used, since it takes a bucket's failure to answer for a folder that is not there.
    """
    steps = [path for path in list_folder(checkpoints_folder(config)) if path.name.isdecimal()]
    finished = [path for path in steps if not is_remote(path) or exists(path / "commit_success.txt")]
    return sorted(finished, key=lambda path: -int(path.name))


def chosen_step(config: WeightSettings) -> epath.Path | None:
    """Gives the run's checkpoint that `checkpoint_step` names, or None if it has none and none is named."""
    steps = saved_steps(config)
    wanted = config.checkpoints.checkpoint_step
    if wanted == -1:
        return steps[0] if steps else None
    if wanted == "best":
        return _best_of(steps, config.directory)
    if found := [path for path in steps if int(path.name) == wanted]:
        return found[0]
    nearest = sorted(sorted((int(path.name) for path in steps), key=lambda step: abs(step - wanted))[:5])
    others = f"The nearest are {', '.join(map(str, nearest))}." if nearest else "It has none."
    raise InputError(f"checkpoint_step={wanted}: the run {config.directory} has no such checkpoint. {others}")


def _best_of(steps: list[epath.Path], directory: str) -> epath.Path:
    by_number = {int(path.name): path for path in steps}
    if (ranking := Ranking.read(directory)) and (best := ranking.best_step(among=by_number)) is not None:
        return by_number[best]
    raise InputError(
        f"checkpoint_step=best: the run {directory} has kept no best checkpoint. "
        "It does so when it trains with metric_for_best_model."
    )


def newest_readable(config: WeightSettings) -> "Checkpoint | None":
    """Opens the run's newest checkpoint whose record is whole, as a resume would."""
    for path in saved_steps(config):
        with contextlib.suppress(Damaged):
            return Checkpoint(path)
    return None


def step_folder(name: AnyPath) -> epath.Path:
    """Gives the step's folder for a path that may name the arrays within it, as MaxText's users do."""
    path = as_path(name)
    return path.parent if path.name in ("items", "arrays") else path


def is_checkpoint(name: AnyPath) -> bool:
    """Tells one of ours from another folder that a key may name, such as MaxText's or PEFT's."""
    return bool(name) and exists(step_folder(name) / "run")


def _newest_nearby(path: epath.Path) -> str:
    """Names a checkpoint to a user who has given a run's folder, or a step that the run does not have."""
    folder = path.parent if path.name.isdecimal() else path if path.name == "checkpoints" else path / "checkpoints"
    with contextlib.suppress(InputError):
        steps = [step for step in list_folder(folder) if step.name.isdecimal()]
        if steps and path not in steps:
            return f" That run's newest is {max(steps, key=lambda step: int(step.name))}."
    return ""


class Checkpoint:
    """One saved step, of which only the record is read at first.

    Whatever its format, `config` has every present key, with the value that the run had, and `facts` has all that the
    writer was given.
    """

    def __init__(self, path: epath.Path) -> None:
        self.path = path
        not_whole = f"{path} is not a whole maxmoe checkpoint, such as RUN/checkpoints/100"
        try:
            content = read_bytes(path / "run" / "metadata")
        except Missing:
            raise Damaged(f"{not_whole}: it has no run/metadata.{_newest_nearby(path)}") from None
        try:
            record = json.loads(content)
            is_newer = record["format_version"] > FORMAT_VERSION
            if not is_newer and record["checksum"] != record_checksum(record):
                raise ValueError("its record has changed since it was saved")
        except (ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{not_whole}: {error}") from None
        if is_newer:
            raise InputError(
                f"{path} has format version {record['format_version']}, and this maxmoe reads up to {FORMAT_VERSION}. "
                "Upgrade maxmoe."
            )
        self.facts = record = migrate_record(record)
        self.step: int = record["step"]
        self.config: dict[str, Any] = record["config"]
        self.global_batch: int = record["global_batch"]
        self.data_position: dict[str, Any] = record["data_position"]
        self.groups: dict[str, dict[str, Any]] = record["arrays"]
        self.has_ordered_checksums: bool = record["has_ordered_checksums"]
        # The run's checkpoints that only `checkpoint_period_seconds` asked for, and that give way to newer ones.
        self.timed_steps: list[int] = record["timed_steps"]
        self.pacing: dict[str, Any] = record["pacing"]  # It tells of the ramp-up and of skipped batches.
        # For each expert that got no token in the last step: its layer, its number, and the steps since it got one.
        self.idle_experts: list[list[int]] = record["idle_experts"]
        self.steps_fit_data: bool = record["steps_fit_data"]  # The config's steps were counted for -1.
        # Where the frozen weights came from, with their shapes and fingerprints. It is empty if all weights are here.
        self.frozen_record: dict[str, Any] = record["frozen"]
        self.frozen: Shapes = {name: tuple(shape) for name, shape in self.frozen_record.get("shapes", {}).items()}

    def source(self, group: str, expected: Shapes) -> "SavedGroup":
        """Gives a source of the arrays under `group`, whose names and shapes must be exactly those `expected`."""
        shapes = {name: tuple(entry["shape"]) for name, entry in self.groups[group].items()}
        check_shapes(f"The checkpoint {self.path}", shapes, expected)
        return SavedGroup(self, group, shapes)

    def restore(
        self, group: str, declared: dict[str, jax.ShapeDtypeStruct], pipeline: PipelinePlan | None = None
    ) -> dict[str, jax.Array]:
        """Reads the arrays under `group` onto the devices, in the declared types and shardings, and checks them.

        `pipeline` is that of the layout on which they are declared. All hosts call this together, and if one finds
        damage, all raise `Damaged`.
        """
        shapes = {name: ordered_shape(pipeline, name, array.shape) for name, array in declared.items()}
        source = Staged(self.source(group, shapes), pipeline)
        arrays = hosts.on_every_host(lambda: {x: load_array(source, x, declared[x]) for x in declared}, Damaged)
        settle(source)
        return arrays


class SavedGroup:
    """A source of one group of a checkpoint's arrays. It checks each array once all its parts have been read."""

    def __init__(self, checkpoint: Checkpoint, group: str, shapes: Shapes) -> None:
        self.tally = Tally(shapes, self._compare)
        self._path = checkpoint.path
        self._group = group
        self._entries = checkpoint.groups[group]
        self._is_ordered = checkpoint.has_ordered_checksums
        self._arrays = OrbaxArrays(checkpoint.path / "arrays")

    def describe(self) -> str:
        return str(self._path)

    def read(self, name: str, index: Index, out: np.ndarray) -> None:
        dtype = self._entries[name]["dtype"]
        stored = self._arrays.open(f"{self._group}/{name}".replace("/", "."))
        is_direct = out.dtype == dtype and out.flags.c_contiguous
        part = out if is_direct else np.empty(out.shape, jnp.dtype(dtype))
        wanted = stored[index].translate_to[0] if index else stored
        self._arrays.read(name, lambda: ts.array(part, copy=False, write=True).write(wanted).result())
        if not is_direct:
            out[...] = part
        if self.tally.awaits(name):
            self.tally.add(name, index, checksum_of_part(part, index, self._is_ordered))

    def _compare(self, name: str, total: int) -> None:
        if total % 2**32 != self._entries[name]["checksum"]:
            raise Damaged(f"{name} in {self._path} has changed since it was saved: its checksum differs.")

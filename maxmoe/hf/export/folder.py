"""The exported folder: safetensors shards and JSON files, which appear all at once or not at all."""

import contextlib
import functools
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from maxmoe.io import paths
from maxmoe.io.errors import InputError, RunError, first_line
from maxmoe.io.faults import attempt
from maxmoe.io.hub import INDEX, SINGLE_FILE, ModelFolder

_MANIFEST = ".maxmoe_export.json"
FILE_MARK = "Exported by maxmoe"  # An export that is one file has this among its first bytes.


def check_replaceable(target: Path) -> None:
    """Refuses any target but a new or empty folder, or one that holds nothing but an earlier export."""
    if paths.exists(target) and not target.is_dir():
        raise InputError(f"export_path={target} is a file.")
    if os.path.ismount(target):
        raise InputError(f"export_path={target} is a mount point, which cannot be replaced. Name a folder in it.")
    ours = {_MANIFEST, ".DS_Store"}
    manifest = paths.read_if_present(target / _MANIFEST)
    with contextlib.suppress(ValueError, TypeError):
        ours.update(json.loads(manifest or "[]"))
    if others := [path.name for path in paths.list_folder(target) if path.name not in ours]:
        raise InputError(
            f"export_path={target} holds {', '.join(others[:3])}, which export did not write. Name another folder."
        )


def check_replaceable_file(target: Path) -> None:
    """Refuses any target but a new file, or an earlier export."""
    if target.is_dir():
        raise InputError(f"export_path={target} is a folder. Name a file, such as {target / 'model.gguf'}.")
    if paths.exists(target) and FILE_MARK.encode() not in paths.read_bytes(target, end=1024):
        raise InputError(f"export_path={target} is a file that export did not write. Name another.")


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Gives a folder to fill, which then takes the target's place."""
    with _work_folder(target) as work:
        stage = work / "new"
        attempt(f"write to {work}", stage.mkdir)
        yield stage
        write_json(stage / _MANIFEST, [path.name for path in paths.list_folder(stage)])
        check_replaceable(target)
        attempt(f"write {target}", lambda: _swap(stage, target, work / "earlier"))


@contextlib.contextmanager
def staged_file(target: Path) -> Iterator[Path]:
    """Gives the path of a file to write, which then takes the target's place. It must hold `FILE_MARK`."""
    with _work_folder(target) as work:
        yield work / "file"
        check_replaceable_file(target)
        attempt(f"write {target}", lambda: (work / "file").replace(target))


@contextlib.contextmanager
def _work_folder(target: Path) -> Iterator[Path]:
    """Gives a locked folder beside the target, and removes it afterwards. What a killed export left is cleared."""
    work = target.with_name(f".{target.name}.partial")
    paths.make_folder(work, advice="Name another export_path.")
    with _locked(work / "lock", target):
        try:
            for left in ("new", "earlier"):
                shutil.rmtree(work / left, ignore_errors=True)
            yield work
        except (OSError, SafetensorError) as error:  # `attempt` could not tell whether it is transient.
            raise RunError(f"Writing {target} failed: {first_line(error)}") from error
        finally:
            shutil.rmtree(work, ignore_errors=True)


def _swap(stage: Path, target: Path, earlier: Path) -> None:
    if target.exists():
        target.rename(earlier)
    try:
        stage.rename(target)
    except OSError:
        if earlier.exists():
            earlier.rename(target)
        raise


@contextlib.contextmanager
def _locked(file: Path, target: Path) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(filelock.FileLock(file, blocking=False))
        except filelock.Timeout:
            raise InputError(f"Another export is writing {target}.") from None
        except (OSError, NotImplementedError):  # Some network file systems have no locks.
            pass
        yield


def write_json(path: Path, content: Any) -> None:
    paths.write_bytes(path, (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode())


def copy_files(folder: ModelFolder | None, target: Path, names: tuple[str, ...]) -> None:
    """Copies those of the named files that the folder has."""
    for name in names:
        if folder and (path := folder.find(name)):
            paths.write_bytes(target / name, paths.read_bytes(path))


def save_tensors(tensors: dict[str, np.ndarray], path: Path) -> None:
    attempt(f"write tensors in {path.parent}", lambda: _save(tensors, path))


def _save(tensors: dict[str, np.ndarray], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        # The library gives the system's error only as text, and its number is what tells a full disk from a refusal.
        if number := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1]))) from None
        raise
    path.chmod(path.parent.stat().st_mode & 0o666)  # The library makes it private.


class Shards:
    """Gathers tensors into safetensors files of about `most_bytes` each, and holds one file's tensors at a time."""

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder = folder
        self._most_bytes = most_bytes
        self._waiting: dict[str, np.ndarray] = {}
        self._written: list[list[str]] = []
        self._waiting_bytes = 0
        self._total_bytes = 0

    def make_room(self, size: int) -> None:
        """Writes the shard out if `size` more bytes would overfill it. Call it before a tensor is read."""
        if self._waiting and self._waiting_bytes + size > self._most_bytes:
            self._write()

    def add(self, tensors: dict[str, np.ndarray]) -> None:
        self._waiting |= {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
        self._waiting_bytes += sum(tensor.nbytes for tensor in tensors.values())

    def _write(self) -> None:
        save_tensors(self._waiting, self._folder / str(len(self._written)))
        self._written.append(list(self._waiting))
        self._total_bytes += self._waiting_bytes
        self._waiting = {}
        self._waiting_bytes = 0

    def finish(self) -> None:
        """Writes the last shard and the index. Only now do the files get their names, which state their number."""
        self._write()
        count = len(self._written)
        files: dict[str, str] = {}
        for number, names in enumerate(self._written):
            file = SINGLE_FILE if count == 1 else f"model-{number + 1:05d}-of-{count:05d}.safetensors"
            attempt(f"write {file}", functools.partial(os.rename, self._folder / str(number), self._folder / file))
            files |= dict.fromkeys(names, file)
        if count > 1:
            write_json(self._folder / INDEX, {"metadata": {"total_size": self._total_bytes}, "weight_map": files})

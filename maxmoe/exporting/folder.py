"""The exported folder: safetensors shards and JSON files, which appear all at once or not at all."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from maxmoe.config.hub import INDEX, SINGLE_FILE
from maxmoe.errors import InputError, RunError, first_line

_MANIFEST = ".maxmoe_export.json"


def check_replaceable(target: Path) -> None:
    """Only an empty folder, or one that holds nothing but an earlier export."""
    if target.exists() and not target.is_dir():
        raise InputError(f"export_path={target} is a file.")
    if os.path.ismount(target):
        raise InputError(f"export_path={target} is a mount point, which cannot be replaced. Name a folder in it.")
    ours = {_MANIFEST, ".DS_Store"}
    with contextlib.suppress(OSError, ValueError, TypeError):
        ours.update(json.loads((target / _MANIFEST).read_bytes()))
    if others := sorted(set(os.listdir(target)) - ours if target.exists() else ()):
        raise InputError(
            f"export_path={target} holds {', '.join(others[:3])}, which export did not write. Name another folder."
        )


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A folder to fill, which then takes the target's place. What a killed export left of one is cleared."""
    stage, earlier = (target.with_name(f".{target.name}.{role}") for role in ("partial", "earlier"))
    try:
        stage.mkdir(parents=True, exist_ok=True)
        handle = os.open(stage, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"Cannot write export_path={target}: {error.strerror}.") from None
    try:
        _lock(handle, target)
        with _cleared_after(stage):
            for left in stage.iterdir():
                left.unlink()
            yield stage
            write_json(stage / _MANIFEST, sorted(os.listdir(stage)))
            check_replaceable(target)
            shutil.rmtree(earlier, ignore_errors=True)
            if target.exists():
                target.rename(earlier)
            stage.rename(target)
            shutil.rmtree(earlier, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Writing {target} failed: {first_line(error)}") from error
    finally:
        os.close(handle)


def _lock(handle: int, target: Path) -> None:
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"Another export is writing {target}.") from None
    except OSError:  # Some network file systems have no locks.
        pass


@contextlib.contextmanager
def _cleared_after(stage: Path) -> Iterator[None]:
    try:
        yield
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8")


class Shards:
    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder, self._most_bytes = folder, most_bytes
        self._waiting: dict[str, np.ndarray] = {}
        self._written: list[list[str]] = []
        self.total_bytes = self._waiting_bytes = 0

    def make_room(self, size: int) -> None:
        """Before a tensor is read, so that it is never held beside a full shard."""
        if self._waiting and self._waiting_bytes + size > self._most_bytes:
            self._write()

    def add(self, tensors: dict[str, np.ndarray]) -> None:
        self._waiting |= {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
        self._waiting_bytes += sum(tensor.nbytes for tensor in tensors.values())

    def _write(self) -> None:
        path = self._folder / str(len(self._written))
        save_file(self._waiting, path, metadata={"format": "pt"})
        path.chmod(self._folder.stat().st_mode & 0o666)  # The library makes it private.
        self._written.append(list(self._waiting))
        self.total_bytes += self._waiting_bytes
        self._waiting, self._waiting_bytes = {}, 0

    def finish(self) -> None:
        self._write()
        count = len(self._written)
        files: dict[str, str] = {}
        for number, names in enumerate(self._written):
            file = SINGLE_FILE if count == 1 else f"model-{number + 1:05d}-of-{count:05d}.safetensors"
            (self._folder / str(number)).rename(self._folder / file)
            files |= dict.fromkeys(names, file)
        if count > 1:
            write_json(self._folder / INDEX, {"metadata": {"total_size": self.total_bytes}, "weight_map": files})

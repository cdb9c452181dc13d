"""Reads and writes files that may be local or in a bucket, each under the rule of `maxmoe.io.faults`."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

# Otherwise etils would import TensorFlow, where that happens to be installed.
os.environ.setdefault("EPATH_USE_TF", "0")

from etils import epath

from maxmoe.io import gcs
from maxmoe.io.errors import InputError, require
from maxmoe.io.faults import Missing, attempt

T = TypeVar("T")
AnyPath = str | os.PathLike[str]


def is_remote(path: Any) -> bool:
    return "://" in os.fspath(path)


def as_path(name: AnyPath) -> epath.Path:
    """Makes a local path absolute, as Orbax needs it, and checks that a remote one can be served."""
    name = os.fspath(name)
    if not is_remote(name):
        return epath.Path(os.path.abspath(os.path.expanduser(name)))
    if not name.startswith("gs://"):
        raise InputError(f"{name}: only local paths and gs:// are supported.")
    require("gcsfs", name, extra="data")
    gcs.configure()
    return epath.Path(name)


def bucket() -> Any:
    """Returns the gcsfs client, whose calls belong inside `faults.attempt`."""
    import fsspec

    gcs.configure()
    return fsspec.filesystem("gcs")


def read_bytes(path: AnyPath, start: int = 0, end: int | None = None, advice: str = "") -> bytes:
    """Reads a file, or the bytes from `start` up to `end`. It raises `Missing` if there is no such file."""
    name = os.fspath(as_path(path))

    def read() -> bytes:
        if is_remote(name):
            return bucket().cat_file(name, start or None, end)
        with open(name, "rb") as file:
            if start:
                file.seek(start)
            return file.read(-1 if end is None else end - start)

    return b"" if end is not None and end <= start else attempt(f"read {os.fspath(path)}", read, advice)


def read_if_present(path: AnyPath) -> bytes | None:
    try:
        return read_bytes(path)
    except Missing:
        return None


def exists(path: AnyPath) -> bool:
    """Says whether a path exists. Unlike `os.path.exists`, it raises if the disk or the bucket fails to answer."""
    name = os.fspath(as_path(path))
    try:
        attempt(f"read {name}", lambda: bucket().info(name) if is_remote(name) else os.stat(name))
    except Missing:
        return False
    return True


def list_folder(path: AnyPath) -> list[epath.Path]:
    """Lists what is in a folder, sorted by name. A folder that does not exist is empty."""
    folder = as_path(path)
    name = os.fspath(folder)

    def names() -> list[str]:
        if not is_remote(name):
            return os.listdir(name)
        prefix = name.removeprefix("gs://") + "/"
        return [entry.removeprefix(prefix).rstrip("/") for entry in bucket().ls(name) if entry.startswith(prefix)]

    try:
        return [folder / entry for entry in sorted(set(attempt(f"list {name}", names)) - {""})]
    except Missing:
        return []


def make_folder(path: AnyPath, advice: str = "") -> None:
    """Makes a local folder and its parents. A bucket has no folders, so there it does nothing."""
    if not is_remote(path):
        attempt(f"write to {os.fspath(path)}", lambda: os.makedirs(as_path(path), exist_ok=True), advice)


def remove(path: AnyPath) -> None:
    """Removes a file, if it is there."""
    name = os.fspath(as_path(path))
    with contextlib.suppress(Missing):
        attempt(f"remove {name}", lambda: bucket().rm_file(name) if is_remote(name) else os.remove(name))


def move_folder(source: AnyPath, target: AnyPath) -> None:
    old = os.fspath(as_path(source))
    new = os.fspath(as_path(target))

    def move() -> None:
        if not is_remote(old):
            return os.rename(old, new)
        # A bucket moves one object at a time. All are copied before any is removed, so a second try loses nothing.
        names = bucket().find(old)
        for name in names:
            bucket().cp_file(name, new + name.removeprefix(old.removeprefix("gs://")))
        for name in names:
            bucket().rm_file(name)

    attempt(f"move {old}", move)


def write_bytes(path: AnyPath, content: bytes, advice: str = "") -> None:
    """Replaces a file whole or not at all, and makes its folder if need be."""
    if is_remote(path):
        name = os.fspath(as_path(path))
        attempt(f"write {name}", lambda: bucket().pipe_file(name, content), advice)
    else:
        write_with(path, lambda file: file.write(content), advice)


def write_with(path: AnyPath, fill: Callable[[Any], T], advice: str = "") -> T:
    """Replaces a file with what `fill` writes to a binary file, whole or not at all. A retry calls `fill` again."""

    def write() -> T:
        with written_whole(as_path(path)) as file:
            return fill(file)

    return attempt(f"write {os.fspath(path)}", write, advice)


@contextlib.contextmanager
def written_whole(path: epath.Path) -> Iterator[Any]:
    """Returns a binary file that replaces `path` only once it is complete. It belongs inside `faults.attempt`."""
    if is_remote(path):
        # An upload replaces the old object only when it ends, so a failed one has nothing to clear away. gcsfs's own
        # file is not used, since closing it commits whatever has been written so far.
        with tempfile.NamedTemporaryFile(prefix="maxmoe-") as local:
            yield local
            local.flush()
            bucket().put_file(local.name, os.fspath(path))
        return
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name[:200]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)

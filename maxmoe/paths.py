"""Paths that may be local or in a bucket."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Otherwise etils would import TensorFlow, where that happens to be installed.
os.environ.setdefault("EPATH_USE_TF", "0")

from etils import epath

from maxmoe.errors import InputError, RunError, first_line, require


def is_remote(path: Any) -> bool:
    return "://" in os.fspath(path)


def as_path(name: str) -> epath.Path:
    """Absolute, as Orbax needs it."""
    if not is_remote(name):
        return epath.Path(os.path.abspath(os.path.expanduser(name)))
    if not name.startswith("gs://"):
        raise InputError(f"{name}: only local paths and gs:// are supported.")
    require("gcsfs", name, extra="data")
    return epath.Path(name)


@contextmanager
def bucket_faults(path: Any) -> Iterator[None]:
    """A refusal is the user's to mend. Any other fault of a bucket may pass, so a restart is worth trying."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:  # gcsfs and the libraries under it each raise their own kinds.
        if not is_remote(path):
            raise
        is_refusal = (
            isinstance(error, FileNotFoundError)
            or getattr(error, "code", 0) == 401
            or str(error).startswith("Forbidden")
        )
        raise (InputError if is_refusal else RunError)(f"Cannot use {path}: {first_line(error)}") from None


@contextmanager
def written_whole(path: epath.Path) -> Iterator[Any]:
    """A binary file that appears under its name only once it is complete."""
    # An object appears only when its upload ends.
    partial = path if is_remote(path) else path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        if partial != path:
            partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise

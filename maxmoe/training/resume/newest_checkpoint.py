"""Finds the newest checkpoint that is whole, and sets damaged ones aside."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterable
from typing import TypeVar

from etils import epath

from maxmoe.checkpoint.storage.orbax_arrays import Damaged
from maxmoe.checkpoint.storage.store import Checkpoint
from maxmoe.io.errors import InputError
from maxmoe.io.paths import exists, move_folder, write_bytes
from maxmoe.parallel.process import hosts

logger = logging.getLogger(__name__)

T = TypeVar("T")


def restore_newest(newest_first: Iterable[epath.Path], restore: Callable[[Checkpoint], T]) -> T | None:
    """Returns what `restore` makes of the newest checkpoint that is not damaged, or None if there is no checkpoint."""
    damaged: list[tuple[epath.Path, Damaged]] = []
    for path in newest_first:
        try:
            checkpoint = hosts.on_every_host(functools.partial(Checkpoint, path), Damaged)
            restored = restore(checkpoint)
        except Damaged as error:
            damaged.append((path, error.with_traceback(None)))  # Its frames hold arrays.
            continue
        for newer, reason in damaged:
            hosts.on_first_host(functools.partial(_set_aside, newer, reason))
        return restored
    if damaged:  # Starting afresh in silence could cost weeks.
        raise InputError(
            f"The run's checkpoints are all damaged, and are left as they are. {damaged[0][1]}\n"
            "To start again, move the checkpoints folder away, or choose a new run_name."
        )
    return None


def _set_aside(path: epath.Path, reason: Damaged) -> None:
    folder = path.parent.parent / "damaged"
    names = itertools.chain([path.name], (f"{path.name}.{count}" for count in itertools.count(2)))
    target = next(folder / name for name in names if not exists(folder / name))
    write_bytes(folder / f"{target.name}.txt", f"{reason}\n".encode())
    move_folder(path, target)
    logger.warning("The checkpoint of step %s is damaged, and was moved to %s. %s", path.name, target, reason)

"""Keeps a run from writing into the files of another."""

import os
from pathlib import Path

from maxmoe.config.parsing import yaml_text
from maxmoe.io.errors import InputError, check_writable
from maxmoe.io.paths import as_path, exists, is_remote, read_bytes, read_if_present, write_bytes

_PARTS_OF_A_RUN = ("checkpoints", "damaged", "tensorboard")
_FIRST_BYTES = b'{"step":'  # Every metrics file starts so.


def check_outputs(run_folder: str, metrics_file: str) -> None:
    """Refuses, before anything is written, outputs that cannot be written or that are another run's."""
    check_writable("base_output_directory", os.path.join(run_folder, "config.yml"))
    check_writable("metrics_file", metrics_file)
    folder = as_path(run_folder)
    for part in (folder, *folder.parents):
        if part.name in _PARTS_OF_A_RUN and exists(part.parent / "history.json"):
            raise InputError(f"{folder} lies in the {part.name} of the run {part.parent}. Choose another run_name.")
    refuse_others_metrics(run_folder, metrics_file)


def refuse_others_metrics(run_folder: str, metrics_file: str) -> None:
    """Refuses a `metrics_file` that belongs to another run than the one in `run_folder`."""
    if owner := _other_owner(run_folder, metrics_file):
        raise InputError(
            f"metrics_file {metrics_file} holds the metrics of {owner}. Name another file, or move that one away."
        )


def claim_metrics_file(run_folder: str, metrics_file: str) -> None:
    """Notes, in a hidden file beside `metrics_file`, which run it belongs to.

    A run claims it as it starts and checks again before it writes, so of two that start together only one goes on.
    """
    refuse_others_metrics(run_folder, metrics_file)
    if not metrics_file:
        return
    path = _metrics_path(metrics_file)
    if not exists(metrics_file):  # A name such as /dev/stdout may resolve to no path.
        write_bytes(path, b"", advice="Set metrics_file.")
    if (
        path.is_file()
        and os.access(path.parent, os.W_OK)
        and _FIRST_BYTES.startswith(read_bytes(path, end=len(_FIRST_BYTES)))
    ):
        # A relative path stays true when both are moved or copied together.
        owner = run_folder if is_remote(run_folder) else os.path.relpath(_resolved(run_folder), path.parent)
        write_bytes(_claim_of(path), os.fsencode(owner))


def _metrics_path(metrics_file: str) -> Path:
    return Path(metrics_file).expanduser().resolve()


def _claim_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.run")


def _resolved(run_folder: str) -> str:
    return run_folder if is_remote(run_folder) else os.path.realpath(run_folder)


def _other_owner(run_folder: str, metrics_file: str) -> str | None:
    """Describes the other run whose metrics the file holds, or returns None if it is free for this one."""
    path = _metrics_path(metrics_file)
    if not metrics_file or not path.is_file():
        return None
    if claim := os.fsdecode(read_if_present(_claim_of(path)) or b""):
        owner = claim if is_remote(claim) else os.path.realpath(path.parent / claim)
        is_gone = not is_remote(owner) and not exists(owner)
        return None if owner == _resolved(run_folder) or is_gone else f"the run {owner}"
    # A file with no claim is this run's own if the run has named it before.
    saved_path = os.path.join(run_folder, "config.yml")
    saved = yaml_text.parse_file(read_if_present(saved_path) or b"", saved_path).get("metrics_file")
    was_named = saved is not None and Path(saved.value).name == Path(metrics_file).name
    return "another run" if read_bytes(path, end=len(_FIRST_BYTES)) == _FIRST_BYTES and not was_named else None

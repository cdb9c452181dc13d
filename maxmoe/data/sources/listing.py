"""Lists the files that a path, a folder or a glob names. A folder that cannot be listed is never taken for empty."""

import fnmatch
import glob
import os
import re
import stat
from collections.abc import Iterator

from maxmoe.io import paths
from maxmoe.io.errors import InputError
from maxmoe.io.faults import Missing, attempt


def parse_mixture(key: str, text: str, needs_weights: bool = True) -> list[tuple[str, float]]:
    """Returns each part's pattern and weight."""
    if os.path.exists(os.path.expanduser(text)):
        return [(text, 1.0)]
    parts = [part.strip() for part in text.split(";") if part.strip()]
    mixture = []
    for part in parts:
        pattern, _, number = part.rpartition(",")
        try:
            weight = float(number) if pattern else None
        except ValueError:
            weight = None
        lacks_weight = weight is None and needs_weights and len(parts) > 1
        if lacks_weight or (weight is not None and not 0 < weight < float("inf")):
            raise InputError(f"{key}: {part} needs a weight above 0, as in a*.parquet,0.3;b*.parquet,0.7.")
        mixture.append((part, 1.0) if weight is None else (pattern.strip(), weight))
    if not mixture:
        raise InputError(f"dataset_type=grain needs {key}.")
    return mixture


def find_files(key: str, pattern: str) -> list[str]:
    """Lists the files that one of `key`'s patterns matches, and raises InputError if there are none."""
    if found := matching_files(pattern):
        return found
    raise InputError(f"{key}={pattern} matches no file.")


def matching_files(pattern: str) -> list[str]:
    """Lists the files that a pattern matches, sorted. It has hidden files only if the pattern spells out their dot.

    A Megatron pair may be named by its .bin, its .idx or their common stem, and is listed as its .bin.
    """
    matches = _remote_matches if paths.is_remote(pattern) else _local_matches
    found = (path for path in matches(pattern) or matches(f"{pattern}.bin") if not path.endswith(("/", "/_SUCCESS")))
    return sorted({re.sub(r"\.idx$", ".bin", re.sub(r"\.IDX$", ".BIN", path)) for path in found})


def _local_matches(pattern: str) -> list[str]:
    expanded = os.path.expanduser(pattern)
    root = os.sep if os.path.isabs(expanded) else ""
    return list(_walk(root, [name for name in expanded.split(os.sep) if name], ()))


def _walk(path: str, names: list[str], ancestors: tuple[tuple[int, int], ...]) -> Iterator[str]:
    """Yields the files that the rest of a pattern matches below `path`. `ancestors` guards against a loop of links."""
    try:
        status = attempt(f"read {path or os.curdir}", lambda: os.stat(path or os.curdir))
    except Missing:
        if names in ([], ["**"]) and os.path.islink(path):  # Reading it will say that its target is gone.
            yield path
        return
    if not stat.S_ISDIR(status.st_mode):
        yield from [path] if names in ([], ["**"]) else []
        return
    name, rest = (names[0], names[1:]) if names else ("**", [])
    # A name such as v[2] means itself if there is such a file or folder.
    if not glob.has_magic(name) or (name != "**" and paths.exists(os.path.join(path, name))):
        yield from _walk(os.path.join(path, name), rest, ancestors)
        return
    identity = (status.st_dev, status.st_ino)
    if name == "**" and identity in ancestors:
        return
    if name == "**" and rest:
        yield from _walk(path, rest, ancestors)
    for entry in attempt(f"list {path or os.curdir}", lambda: os.listdir(path or os.curdir)):
        if fnmatch.fnmatchcase(entry, name) and (name.startswith(".") or not entry.startswith(".")):
            below = [name, *rest] if name == "**" else rest
            yield from _walk(os.path.join(path, entry), below, (*ancestors, identity) if name == "**" else ancestors)


def _remote_matches(pattern: str) -> list[str]:
    names = os.fspath(paths.as_path(pattern)).removeprefix("gs://").split("/")
    # As on a disk, a name such as v[2] means itself if there is such an object or folder.
    fixed = next((count for count in range(len(names)) if not _is_literal(names[: count + 1])), len(names))
    folder = "/".join(names[:fixed])
    rest = "/".join(names[fixed:])

    def find() -> list[str]:
        if not rest:
            return paths.bucket().find(f"gs://{folder}")
        matches = paths.bucket().glob(f"gs://{glob.escape(folder)}/{rest}", detail=True).items()
        return [x for path, info in matches for x in ([path] if info["type"] == "file" else paths.bucket().find(path))]

    try:
        found = attempt(f"list {pattern}", find)
    except Missing:
        return []
    # As on a disk, a hidden file or folder counts only where the pattern spells out its dot.
    shows_hidden = "/." in f"/{rest}"
    return [f"gs://{path}" for path in found if shows_hidden or "/." not in path[len(folder) :]]


def _is_literal(names: list[str]) -> bool:
    return not glob.has_magic(names[-1]) or ("[" in names[-1] and paths.exists(f"gs://{'/'.join(names)}"))

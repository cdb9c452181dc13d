"""The failures that a command reports as a short message instead of a traceback."""

import difflib
import importlib.util
import os
from collections.abc import Iterable


class InputError(ValueError):
    """An error in the config, or in a file that it names. Running the same command again will not help."""


class RunError(RuntimeError):
    """An error that stops a run which has started, and which a restart may get past."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest known name, or nothing if none is near."""
    by_lower_case = {other.lower(): other for other in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.6)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Returns the first line of an error's message, or its type if it has none."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:400]


def require(module: str, purpose: str, extra: str) -> None:
    """Names the extra to install if an optional module is missing."""
    if not (importlib.util.find_spec(module.partition(".")[0]) and importlib.util.find_spec(module)):
        newer = ", on Python 3.12 or newer" if module == "tokamax" else ""
        raise InputError(f"{purpose} needs {module}. In maxmoe's folder, run pip install '.[{extra}]'{newer}.")


def check_writable(key: str, name: str) -> None:
    """Refuses a local output path that cannot be written, before minutes of compiling. It creates nothing."""
    if not name or "://" in name:
        return
    path = nearest = os.path.abspath(os.path.expanduser(name))
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    if os.path.isdir(path):
        raise InputError(f"Cannot write {name}, from {key}: {path} is a folder.")
    lies_under_a_file = nearest != path and not os.path.isdir(nearest)
    if lies_under_a_file or not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write {name}, from {key}: {nearest} is read-only or not a folder.")

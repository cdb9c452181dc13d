"""The failures that a command reports as a short message instead of a traceback."""

import difflib
import importlib.util
import os
from collections.abc import Iterable


class InputError(ValueError):
    """The config, or a file that it names, is at fault. Running the same command again will not help."""


class RunError(RuntimeError):
    """A run that started cannot go on."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Gives a sentence that offers the nearest known name, or nothing if none is near."""
    nearest = difflib.get_close_matches(name.lower(), list(known), n=1, cutoff=0.6)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:400]


def require(module: str, purpose: str, extra: str) -> None:
    """Names the extra to install if an optional module is missing."""
    if not (importlib.util.find_spec(module.partition(".")[0]) and importlib.util.find_spec(module)):
        newer = ", on Python 3.12 or newer" if module == "tokamax" else ""
        raise InputError(f"{purpose} needs {module}. In maxmoe's folder, run pip install '.[{extra}]'{newer}.")


def check_writable(key: str, name: str) -> None:
    """Finds a bad local output path before minutes of compiling, and creates nothing."""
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

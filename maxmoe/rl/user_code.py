"""Loads the user's Python files, waits for their `async` functions, and describes their errors."""

import asyncio
import functools
import inspect
import os
import sys
import threading
import traceback
import types
from collections.abc import Awaitable
from typing import Any

from maxmoe.config.sources import SHIPPED
from maxmoe.io import faults
from maxmoe.io.errors import InputError, RunError, did_you_mean
from maxmoe.io.paths import as_path, exists, is_remote, read_bytes

# The user's code may raise any of these. A signal's exception is none of them.
USER_ERRORS = (Exception, SystemExit, asyncio.CancelledError)
_GRACE_SECONDS = 1  # Whoever has set a time limit reports it first.


class UserFile:
    """A Python file of the user's, which has been run. `key` is the key that names it."""

    def __init__(self, name: str, key: str) -> None:
        self.path = find_file(name)
        source = read_bytes(self.path, advice=f"It is the {key}.")
        module_name = f"maxmoe_{key}"
        # Dataclasses and pickle look a module up by name.
        self._module = sys.modules[module_name] = types.ModuleType(module_name)
        self._module.__file__ = self.path
        if not is_remote(self.path) and (folder := os.path.dirname(self.path)) not in sys.path:
            sys.path.append(folder)  # The file may import those beside it.
        try:
            exec(compile(source, self.path, "exec"), vars(self._module))
        except USER_ERRORS as error:
            raise self.failure(key, error) from None

    def defines(self, name: str) -> bool:
        return callable(vars(self._module).get(name))

    def find(self, name: str, key: str, kind: str = "function") -> Any:
        """Gives the function or class that `key` names, or raises InputError."""
        if not self.defines(name):
            nearest = did_you_mean(name, filter(self.defines, vars(self._module)))
            raise InputError(f"{key}: {self.path} has no {kind} {name}.{nearest}")
        return getattr(self._module, name)

    def failure(self, what: str, error: BaseException, hint: str = "") -> InputError | RunError:
        """Describes an error in the user's code. A restart repeats it, unless a server or a disk was the cause."""
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == self.path]
        where = f"{self.path}, line {lines[-1]}" if lines else self.path
        kind = RunError if faults.classify(error) is faults.Fault.PASSING else InputError
        return kind(f"{what} ({where}) raised {type(error).__name__}: {str(error).rstrip('.')}.{hint}")


class UserFiles:
    """The files of one run. One that several keys name is run once, so that its functions share their state."""

    def __init__(self) -> None:
        self._by_path: dict[str, UserFile] = {}

    def open(self, name: str, key: str) -> UserFile:
        if (path := find_file(name)) not in self._by_path:
            self._by_path[path] = UserFile(name, key)
        return self._by_path[path]


def find_file(name: str) -> str:
    """Returns the file's path. As with a config, one that is not in the working folder may be one that maxmoe ships."""
    shipped = SHIPPED / name.removeprefix("configs/")
    return os.fspath(shipped if not exists(name) and shipped.is_file() else as_path(name))


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """Returns the one loop of all async calls, since a client that a function keeps is bound to its loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def awaited(result: Any, seconds: float) -> Any:
    """Gives a function's result, and waits for that of an `async` one. That is cancelled soon after `seconds`."""
    if not inspect.isawaitable(result):
        return result

    async def outcome_of(awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
        try:
            return await awaitable, None
        except SystemExit as error:  # It would end the loop.
            return None, error

    running = asyncio.run_coroutine_threadsafe(outcome_of(result), event_loop())
    try:
        value, error = running.result(seconds + _GRACE_SECONDS if seconds else None)
    finally:
        running.cancel()
    if error:
        raise error
    return value

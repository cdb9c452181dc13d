"""Turns two silent ends into messages: running out of memory, and a step that never finishes."""

import contextlib
import faulthandler
from collections.abc import Iterator

import jax

from maxmoe.errors import InputError, first_line
from maxmoe.parallel.runtime import host_memory_bytes
from maxmoe.planning.report import MEMORY_ADVICE, short_bytes


@contextlib.contextmanager
def advising_on_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, ValueError, jax.errors.JaxRuntimeError) as error:
        if isinstance(error, MemoryError) or any(
            sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory")
        ):
            raise InputError(f"Out of memory ({first_line(error)[:200]}). {MEMORY_ADVICE}") from None
        raise


def check_host_memory(what: str, device_bytes: int) -> None:
    """Where the devices are CPUs. Linux would grant the memory, and then kill the process without a word."""
    if jax.default_backend() == "cpu" and device_bytes > (limit := host_memory_bytes()):
        needs = f"{what} needs {short_bytes(device_bytes)}, and this host has {short_bytes(limit)}"
        raise InputError(f"Out of memory: {needs}. {MEMORY_ADVICE}")


class StallWatch:
    """Prints every thread's stack when progress stops, even if the interpreter is held. The run is left to go on."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def note_progress(self) -> None:
        if self._seconds:
            faulthandler.dump_traceback_later(self._seconds, file=2)

    def close(self) -> None:
        faulthandler.cancel_dump_traceback_later()

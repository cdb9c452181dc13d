"""Shows how far a long piece of work has come: as a bar on a terminal, and elsewhere as a line now and then."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 30


def with_progress(things: Iterable[T], what: str, total: int, size_of: Callable[[T], int]) -> Iterator[T]:
    """The things' sizes add up to `total`. Only the first host shows anything, as only it logs."""
    console = Console()
    has_bar = console.file.isatty() and logger.isEnabledFor(logging.INFO)
    with Progress(console=console, transient=True, disable=not has_bar) as bar:
        task, done, last_line = bar.add_task(escape(what), total=total), 0, time.monotonic()
        for thing in things:
            yield thing
            done += size_of(thing)
            bar.update(task, completed=done)
            if not has_bar and done < total and time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
                logger.info("%s: %d%% done", what, 100 * done // total)
                last_line = time.monotonic()

"""Shows how far a long piece of work has come: as a bar on a terminal, and elsewhere as a log line now and then."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 30


@contextlib.contextmanager
def progress(what: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the amount of work just done, out of `total`. Any thread may call it.

    Only the first host shows anything, as only that one logs.
    """
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console()
    has_bar = total > 0 and console.file.isatty() and logger.isEnabledFor(logging.INFO)
    last_line = time.monotonic()
    with Progress(console=console, transient=True, disable=not has_bar) as bar:
        task = bar.add_task(escape(what), total=total)

        def advance(amount: int) -> None:
            nonlocal last_line
            bar.advance(task, amount)
            if not has_bar and time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES and not bar.finished:
                last_line = time.monotonic()
                logger.info("%s: %d%% done", what, bar.tasks[0].percentage)

        yield advance


def with_progress(things: Iterable[T], what: str, total: int, size_of: Callable[[T], int]) -> Iterator[T]:
    """Yields the things, whose sizes add up to `total`, and shows the share that has been taken."""
    with progress(what, total) as advance:
        for thing in things:
            yield thing
            advance(size_of(thing))

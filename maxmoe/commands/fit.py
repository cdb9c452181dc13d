"""The function `maxmoe.fit`, which is the whole trainer, and leaves its caller's process as it found it."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from maxmoe.checkpoint.provenance import for_training
from maxmoe.commands.train import run_training
from maxmoe.config.checks.conflicts import refuse_conflicts
from maxmoe.config.schema import Config
from maxmoe.io import faults, stopping
from maxmoe.io.errors import InputError
from maxmoe.model.decoder import Decoder
from maxmoe.objectives import check_user_objective
from maxmoe.objectives.objective import Objective
from maxmoe.parallel.process import allocator
from maxmoe.training.reporting.metrics import OnStep

# A run sets the levels of these, which a notebook shares with it.
_LOGGERS = ("maxmoe", "absl", "asyncio")


def fit(config: Config, objective: Objective | type[Objective] | None = None, on_step: OnStep | None = None) -> Decoder:
    """Trains or resumes as the command `train` does, and gives the trained model.

    `on_step(step, metrics)` gets each step's line of `metrics_file`. A fault is raised. Ctrl-C or SIGTERM makes the run
    save, and is then passed on to the handler that the process had before, so Ctrl-C raises KeyboardInterrupt.
    """
    refuse_conflicts(config)
    if config.data.show_data:
        raise InputError("show_data trains nothing. Use it with the command train.")
    faults.reset()
    given = config
    config = for_training(given)
    if isinstance(objective, type) and issubclass(objective, Objective):
        objective = objective(config)
    elif isinstance(objective, Objective) and objective.config == given:
        objective.config = config
    if not isinstance(objective, Objective | None):
        raise TypeError(f"objective must be a subclass of maxmoe.NextToken, or an instance of one, not {objective!r}.")
    if objective:
        check_user_objective(objective, config)
    with stopping.borrowing_signals(), _printing_progress():
        try:
            return run_training(config, objective, on_step)[1]
        finally:
            allocator.wait_for_trim()


@contextlib.contextmanager
def _printing_progress() -> Iterator[None]:
    """Prints the run's lines, unless the caller has set up logging."""
    logger = logging.getLogger("maxmoe")
    handler = logging.StreamHandler(sys.stdout)
    levels = {name: logging.getLogger(name).level for name in _LOGGERS}
    propagates = logger.propagate
    if not logger.hasHandlers():
        logger.addHandler(handler)
        logger.propagate = False  # A library may give the root a handler meanwhile, which would repeat each line.
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagates
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)

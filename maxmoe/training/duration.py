"""Works out before the first step how long the data lasts: for `steps=-1`, for the summary and for a warning."""

import logging
import math

from maxmoe.checkpoint.storage.store import Checkpoint
from maxmoe.config.origins import Origin
from maxmoe.config.schema import Config
from maxmoe.config.sections.host import RampupConfig
from maxmoe.data.order import passes
from maxmoe.data.order.rows import Order
from maxmoe.io.errors import InputError
from maxmoe.training.pacing import Pacing

logger = logging.getLogger(__name__)

_MOST_STEPS = 2**31 - 1
_MOST_PACKED_ROWS = 10**8  # Counting rows that are not simply full takes about half a minute for a million.
_ANNOUNCED_ROWS = 10**5
# Only these can change where a run ends and still let it resume.
_DURATION_KEYS = ("num_epoch", "skip_data_steps", "learning_rate_schedule_steps", *RampupConfig.model_fields)


def ends_with_data(config: Config, order: Order | None, pacing: Pacing, step: int, start: Checkpoint | None) -> bool:
    """Whether the run and its schedule end where the data does: under `steps=-1`, or before the default of `steps`."""
    if config.schedule.learning_rate_schedule_steps != -1:
        return False
    if config.run.steps == -1:
        return True
    has_fixed_schedule = config.compiling.compiled_trainstep_file or config.data.reuse_example_batch
    if config.origin("steps") is not Origin.DEFAULT or has_fixed_schedule or order is None:
        return False
    if start and start.config["steps"] == config.run.steps and not start.steps_fit_data:
        return False  # The run is under way on this schedule.
    rows_wanted = pacing.walk(step, end_step=config.run.steps)[1]
    # The estimate spares data that lasts much longer from being counted.
    return passes.look_ahead(order).rows < 2 * rows_wanted and order.rows_left() <= rows_wanted


def default_end(config: Config) -> int:
    """Gives the step at which the run ends. Unless `steps` was given, no step follows the end of the schedule."""
    scheduled = config.schedule.learning_rate_schedule_steps
    if scheduled != -1 and (config.run.steps == -1 or config.origin("steps") is Origin.DEFAULT):
        is_cut_short = config.run.steps != -1 and (
            config.run.steps < scheduled or config.compiling.compiled_trainstep_file
        )
        return config.run.steps if is_cut_short else scheduled
    return config.run.steps


def count_steps(config: Config, order: Order | None, pacing: Pacing, step: int, resumed: Checkpoint | None) -> int:
    """Gives the step at which the data ends. `order` is None where the rows to come are not known."""
    present = config.to_dict()
    if resumed and resumed.steps_fit_data and all(resumed.config[key] == present[key] for key in _DURATION_KEYS):
        return resumed.config["steps"]
    if order is None:
        raise InputError("steps=-1 cannot tell how long this run's data lasts. Give steps a number.")
    estimate = passes.look_ahead(order).rows
    is_countable = estimate <= _MOST_PACKED_ROWS or (order.has_full_rows and estimate < math.inf)
    if not is_countable or pacing.walk(step, rows=estimate)[0] > _MOST_STEPS:
        raise InputError(
            f"steps=-1 counts up to {_MOST_STEPS:,} steps, and up to {_MOST_PACKED_ROWS:,} rows of conversations or "
            f"with packing=false. With num_epoch={config.data.num_epoch} there are more, so give steps a number."
        )
    if not order.has_full_rows and estimate > _ANNOUNCED_ROWS:
        logger.info("Counting the steps, by packing about %s rows", f"{estimate:,.0f}")
    return pacing.walk(step, rows=order.rows_left())[0]


def report(config: Config, order: Order, pacing: Pacing, step: int, fits_data: bool) -> None:
    """`config` has a number in `steps` by now, and `fits_data` says that it was counted from the data."""
    ahead, steps = passes.look_ahead(order), config.run.steps
    rows_wanted = math.inf if fits_data else pacing.walk(step, end_step=steps)[1]
    for number, line in enumerate(passes.describe_passes(order, ahead, rows_wanted)):
        logger.info("%-8s %s", "" if number else "Passes:", line)
    passes.warn_of_padding(config, ahead, pacing.phase(step).rows)
    if ahead.rows >= rows_wanted or fits_data or config.data.reuse_example_batch:
        return
    if (last_step := pacing.walk(step, rows=ahead.rows)[0]) < steps:
        logger.warning(
            "With num_epoch=%d the data will run out after %s%d steps, before steps=%d and the end of the schedule. "
            "Set steps=-1 to end both with the data, or raise num_epoch.",
            *(config.data.num_epoch, "" if ahead.is_exact else "about ", last_step, steps),
        )

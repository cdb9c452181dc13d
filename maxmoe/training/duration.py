"""Works out before the first step at which step a run ends, which may be where its data does."""

import logging
import math
from typing import NamedTuple

from maxmoe.checkpoint.storage.store import Checkpoint
from maxmoe.config.origins import Origin
from maxmoe.config.schema import Config
from maxmoe.config.sections.host import RampupConfig, step_ranges
from maxmoe.config.sections.step import ScheduleConfig
from maxmoe.data.dataset import Dataset
from maxmoe.data.order import passes, positions
from maxmoe.data.order.positions import Position
from maxmoe.data.order.rows import Order
from maxmoe.io.errors import InputError
from maxmoe.parallel.layout import Layout
from maxmoe.training.optim.schedule import schedule_steps
from maxmoe.training.pacing import Pacing

logger = logging.getLogger(__name__)

_MOST_STEPS = 2**31 - 1
_MOST_PACKED_ROWS = 10**8  # Counting rows that are not simply full takes about half a minute for a million.
_ANNOUNCED_ROWS = 10**5
# Only these can change where a run ends and still let it resume.
_DURATION_KEYS = ("num_epoch", "skip_data_steps", "learning_rate_schedule_steps", *RampupConfig.model_fields)


class Duration(NamedTuple):
    """How a job goes through its data: from which position, at which batch sizes, and until which step."""

    position: Position | None  # None stands for the start of the data.
    order: Order | None  # These are the rows to come. They are unknown for synthetic data or an objective's own source.
    pacing: Pacing
    end_step: int
    fits_data: bool  # Whether `end_step` was counted from the data. The schedule then ends there too.


def find_duration(
    config: Config,
    layout: Layout,
    dataset: Dataset,
    position: Position | None = None,
    checkpoint: Checkpoint | None = None,
    is_resumed: bool = False,
) -> Duration:
    """Returns the duration of a new run, or of one that goes on from `checkpoint` at `position`."""
    step = checkpoint.step if checkpoint else 0
    saved = (checkpoint.pacing, checkpoint.config) if checkpoint else ({}, {})
    pacing = Pacing(config.batch, config.rampup, step_ranges(config.data.skip_data_steps), layout, step, *saved)
    order = None
    if position is None or positions.is_of_dataset(position):
        position = position if position and dataset.can_resume(position) else None
        order = dataset.order(position) if dataset.parts else None

    fits_data = _ends_with_data(config, order, pacing, step, checkpoint)
    if checkpoint and is_resumed and checkpoint.steps_fit_data:
        counted = checkpoint.config["steps"]
        present = config.to_dict()
        if order and position and position["files"] != checkpoint.data_position["files"]:
            fits_data |= counted == config.run.steps  # A migration has changed the ids, so the steps are counted again.
        elif fits_data and all(checkpoint.config[key] == present[key] for key in _DURATION_KEYS):
            return Duration(position, order, pacing, counted, fits_data)
    end_step = _count_steps(order, pacing, step, config.data.num_epoch) if fits_data else _configured_end(config)
    return Duration(position, order, pacing, end_step, fits_data)


def _ends_with_data(config: Config, order: Order | None, pacing: Pacing, step: int, start: Checkpoint | None) -> bool:
    """Says whether the run and its schedule end with the data: under `steps=-1`, or before the default of `steps`."""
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


def _configured_end(config: Config) -> int:
    """Returns `steps`, or the end of the schedule if that comes first and `steps` was not given."""
    steps = config.run.steps
    scheduled = schedule_steps(config.schedule, steps)
    if steps == -1:
        return scheduled
    is_fixed = config.origin("steps") is not Origin.DEFAULT or config.compiling.compiled_trainstep_file
    return steps if is_fixed else min(steps, scheduled)


def _count_steps(order: Order | None, pacing: Pacing, step: int, num_epoch: int) -> int:
    """Returns the step at which the data ends."""
    if order is None:
        raise InputError("steps=-1 cannot tell how long this run's data lasts. Give steps a number.")
    estimate = passes.look_ahead(order).rows
    is_countable = estimate <= _MOST_PACKED_ROWS or (order.has_full_rows and estimate < math.inf)
    if not is_countable or pacing.walk(step, rows=estimate)[0] > _MOST_STEPS:
        raise InputError(
            f"steps=-1 counts up to {_MOST_STEPS:,} steps, and up to {_MOST_PACKED_ROWS:,} rows of conversations or "
            f"with packing=false. With num_epoch={num_epoch} there are more, so give steps a number."
        )
    if not order.has_full_rows and estimate > _ANNOUNCED_ROWS:
        logger.info("Counting the steps, by packing about %s rows", f"{estimate:,.0f}")
    if not (end_step := pacing.walk(step, rows=order.rows_left())[0]):
        raise InputError("skip_data_steps passes over all of the data.")
    return end_step


def log_duration(config: Config, duration: Duration, step: int) -> None:
    """Logs the run's batch sizes, its steps and its passes over the data, as they are from `step` on."""
    _, order, pacing, end_step, fits_data = duration
    if config.rampup.enable_rampup_batch_size:
        logger.info("Ramp-up: %s", ", ".join(f"{x.rows} rows from step {x.first_step}" for x in pacing.phases))
    if fits_data:
        logger.info("Steps:   %d, which end with the data", end_step)
    if order and step < end_step:
        ahead = passes.look_ahead(order)
        rows_wanted = math.inf if fits_data else pacing.walk(step, end_step=end_step)[1]
        for number, line in enumerate(passes.describe_passes(order, ahead, rows_wanted)):
            logger.info("%-8s %s", "" if number else "Passes:", line)
        passes.warn_of_padding(config, ahead, pacing.phase(step).rows)
        runs_out = ahead.rows < rows_wanted and not fits_data and not config.data.reuse_example_batch
        if runs_out and (last_step := pacing.walk(step, rows=ahead.rows)[0]) < end_step:
            logger.warning(
                "With num_epoch=%d the data will run out after %s%d steps, before steps=%d and the end of the "
                "schedule. Set steps=-1 to end both with the data, or raise num_epoch.",
                *(config.data.num_epoch, "" if ahead.is_exact else "about ", last_step, end_step),
            )
    _warn_of_steps_at_rate_zero(config.schedule, step, end_step)


def _warn_of_steps_at_rate_zero(schedule: ScheduleConfig, first_step: int, end_step: int) -> None:
    first_idle = max(first_step, schedule_steps(schedule, end_step) if schedule.learning_rate else 0)
    if first_idle < end_step:
        key = "learning_rate_schedule_steps" if schedule.learning_rate else "learning_rate"
        logger.warning(
            "With %s=%d, steps %d to %d have a learning rate of 0, and learn nothing.",
            *(key, getattr(schedule, key), first_idle, end_step - 1),
        )

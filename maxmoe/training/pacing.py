"""Says how the steps of a run use up its data: the batch-size ramp-up, and the batches of `skip_data_steps`."""

import copy
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from maxmoe.config.sections.host import RampupConfig
from maxmoe.config.sections.step import BatchConfig
from maxmoe.io.errors import InputError
from maxmoe.parallel.layout import Layout


class Phase(NamedTuple):
    """One stretch of a ramp-up: from `first_step` on, the batch has this size."""

    first_step: int
    per_device_batch_size: float
    rows: int


class Pacing:
    """The batch size at each step of a run, and the batches that it passes over, for the ranges in `skipped_steps`.

    `saved` is what `record` gave for the checkpoint at `step` that the run starts from, and `saved_config` its keys.
    """

    def __init__(
        self,
        batch: BatchConfig,
        rampup: RampupConfig,
        skipped_steps: Iterable[tuple[int, int]],
        layout: Layout,
        step: int,
        saved: dict[str, Any],
        saved_config: dict[str, Any],
    ) -> None:
        # A ramp-up that a later stage sets up anew begins with that stage.
        is_same_rampup = all(saved_config.get(key) == value for key, value in rampup)
        self._rampup_step: int = saved.get("rampup_step", 0) if is_same_rampup else step
        self.phases = _phases(batch, rampup, layout, self._rampup_step)

        # Batches are numbered as if none had been passed over. A range names steps as the user has seen them, so it is
        # moved by the batches that had been passed over when it was first given.
        self._passed_over: int = saved.get("passed_over", 0)
        known = saved.get("skipped_batches", {})
        self._skipped_batches: dict[str, list[int]] = {}
        for first, last in skipped_steps:
            name = f"{first}-{last}"
            self._skipped_batches[name] = known.get(name, [first + self._passed_over, last + self._passed_over])
            if name not in known and first < step:
                raise InputError(
                    f"skip_data_steps has {name}, and the steps before {step} have been trained already. To leave them "
                    "out, start a new run_name with an earlier checkpoint in load_full_state_path."
                )

    def record(self) -> dict[str, Any]:
        """Returns what a checkpoint must hold for a later job to go on at the same pace."""
        skips = {"passed_over": self._passed_over, "skipped_batches": self._skipped_batches}
        return {"rampup_step": self._rampup_step, **skips}

    def phase(self, step: int) -> Phase:
        return next(phase for phase in reversed(self.phases) if phase.first_step <= step)

    def phases_between(self, first_step: int, end_step: int) -> list[Phase]:
        return [self.phase(first_step), *(phase for phase in self.phases if first_step < phase.first_step < end_step)]

    def batches_to_pass_over(self, step: int) -> int:
        """Counts the batches that are still to be skipped before this step, in the range that it has reached."""
        batch = step + self._passed_over
        return max(
            (last + 1 - batch for first, last in self._skipped_batches.values() if first <= batch <= last), default=0
        )

    def note_passed_over(self, count: int = 1) -> None:
        self._passed_over += count

    def walk(self, step: int, end_step: float = math.inf, rows: float = math.inf) -> tuple[int, int]:
        """Goes from `step` to `end_step`, or until `rows` are used. It gives the step reached and the rows used."""
        ahead = copy.copy(self)
        used = 0
        while step < end_step and used < rows:
            size = ahead.phase(step).rows
            if count := ahead.batches_to_pass_over(step):
                ahead.note_passed_over(count)
                used += count * size
                continue
            changes = [phase.first_step for phase in self.phases]
            changes += [first - ahead._passed_over for first, _ in self._skipped_batches.values()]
            next_change = min((change for change in changes if change > step), default=math.inf)
            count = math.ceil(min(next_change - step, end_step - step, (rows - used) / size))
            step += count
            used += count * size
        return step, used


def _phases(batch: BatchConfig, rampup: RampupConfig, layout: Layout, first_step: int) -> list[Phase]:
    """Lists the batch sizes. As in MaxText, each before the last takes an equal share of `global_rampup_samples`."""

    def rows_at(size: float) -> int:
        resized = batch.model_copy(update={"per_device_batch_size": size})
        return batch.gradient_accumulation_steps * layout.micro_batch_rows(resized)

    final_size = batch.per_device_batch_size
    phases = []
    increments = round(rampup.increments(final_size)) if rampup.enable_rampup_batch_size else 0
    for number in range(increments):
        size = rampup.per_device_batch_size_start + number * rampup.per_device_batch_size_increment
        try:
            phases.append(Phase(first_step, size, rows_at(size)))
        except InputError as error:
            keys = "per_device_batch_size_start and per_device_batch_size_increment"
            raise InputError(f"The ramp-up cannot take one of its sizes, so change {keys}: {error}") from None
        first_step += math.ceil(rampup.global_rampup_samples / (increments * phases[-1].rows))
    return [*phases, Phase(first_step, final_size, rows_at(final_size))]

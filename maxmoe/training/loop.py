"""The training loop takes steps, evaluates and saves, with all hosts in agreement."""

import itertools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from maxmoe.checkpoint.storage.writer import CheckpointWriter
from maxmoe.config.sections.host import CheckpointConfig, DataConfig, EvaluationConfig
from maxmoe.data.dataset import Dataset
from maxmoe.io import stopping
from maxmoe.io.errors import InputError, RunError
from maxmoe.objectives.objective import BatchSource
from maxmoe.parallel.process import hosts
from maxmoe.training.batches import TrainingBatches
from maxmoe.training.programs import Programs
from maxmoe.training.reporting.hook import EvaluationReport, Hook, LaunchedStep, SetLoss
from maxmoe.training.run import Run

logger = logging.getLogger(__name__)

_Source = TrainingBatches | BatchSource  # The latter is that of an evaluation set.


class _Votes(NamedTuple):
    """What each host says between two steps. All of them then act on the largest value of each field."""

    signal_number: int
    exit_code: int  # This is 0 unless the host cannot read its data, or one of its hooks has an error.
    has_data: int
    overdue_since: int  # This is the step of the last save if `checkpoint_period_seconds` have passed, and else -1.


@dataclass
class _Interruption(Exception):
    """A signal or a fault that stops the run. All hosts raise it at the same step, so they can still save together."""

    signal_number: int = 0
    fault: InputError | RunError | None = None


class Loop:
    """The loop that advances a `Run` to its end. It takes batches from the objective, and tells hooks what it does.

    Making it opens the objective's source of batches, and `close` closes that.
    `check_folder` raises if the run's folder is no longer this job's.
    """

    def __init__(
        self,
        run: Run,
        programs: Programs,
        data: DataConfig,
        evaluation: EvaluationConfig,
        checkpoints: CheckpointConfig,
        check_folder: Callable[[], None],
    ) -> None:
        self._run = run
        self._programs = programs
        self._data = data
        self._evaluation = evaluation
        self._checkpoints = checkpoints
        self._check_folder = check_folder
        self._objective = run.steps.objective
        self._pacing = run.duration.pacing
        self._poll = hosts.Poll(run.steps.mesh)
        self._saved_step = run.step
        self._objective.present = run.present
        self._open_batches(run.duration.position, run.unfinished_batch)

    def train(self, hooks: Sequence[Hook], writer: CheckpointWriter | None, stop: stopping.Request) -> int:
        """Trains and saves. It returns 0, or the number of the signal that `stop` has recorded on any host.

        A fault of the data or of a hook is raised after the save.
        """
        self._hooks = hooks
        self._writer = writer
        self._stop = stop
        self._last_save_time = time.monotonic()
        if writer and self._run.best:
            writer.keep_as_best(self._run.best.step)
        first_step = self._run.step
        interruption = None
        try:
            self._take_steps()
        except _Interruption as error:
            interruption = error
        self._save(is_last=True)
        for hook in hooks:
            hook.after_run(is_complete=interruption is None)
        if writer and interruption and self._run.step > first_step:
            logger.info("Saved %s", writer.folder / str(self._run.step))
        if self._run.best and not interruption:
            self._run.best.log()
        if interruption and interruption.fault:
            raise interruption.fault
        hosts.on_every_host(self._raise_hooks_error)
        return interruption.signal_number if interruption else 0

    def close(self) -> None:
        self._batches.close()

    # ---- Steps

    def _take_steps(self) -> None:
        run = self._run
        if run.is_evaluation_due(self._evaluation.eval_interval):
            self._evaluate()
        votes = self._cast_votes(self._batches)
        batch = None
        while run.step < run.end_step and not run.has_stopped_early:
            reuses_batch = self._data.reuse_example_batch and batch is not None
            answer = self._count_votes(votes, self._batches)
            if not answer.has_data and not reuses_batch:
                self._catch_up()
                counts = run.step, self._data.num_epoch, run.end_step
                logger.warning("The data ran out after %d steps, with num_epoch=%d and steps=%d.", *counts)
                break
            if self._follow_pacing():
                votes = self._cast_votes(self._batches)
                continue
            for hook in self._hooks:
                hook.before_step(run.step, run.state)
            batch = batch if reuses_batch else _take(self._batches)
            votes = self._cast_votes(self._batches)  # They go before the step, so the answer does not wait for it.
            self._launch_step(batch)
            if run.is_evaluation_due(self._evaluation.eval_interval):
                self._evaluate()
            self._save_if_due(answer)
        self._evaluate()

    def _open_batches(self, position: dict[str, Any] | None, unfinished: Any = None) -> None:
        """Opens the source of batches at the batch size of the present step."""
        self._phase = self._pacing.phase(self._run.step)
        source = self._objective.open_source(self._run.train_set, self._programs.batches[self._phase.rows], position)
        self._batches = TrainingBatches(self._objective, source, position, unfinished)

    def _follow_pacing(self) -> bool:
        """Grows the batch or skips one, if either is due. It says whether the source has changed or moved."""
        step = self._run.step
        if (rows := self._pacing.phase(step).rows) != self._phase.rows:
            logger.info("The batch has %d rows from step %d on.", rows, step)
            with closing(self._batches):
                position = self._batches.position()
            self._open_batches(position)
            return True
        if not (count := self._pacing.batches_to_pass_over(step)):
            return False
        _take(self._batches)
        self._pacing.note_passed_over()
        if count == 1:
            logger.info("Passed over the batches that skip_data_steps names, before step %d.", step)
        return True

    def _launch_step(self, batch: Any) -> None:
        run = self._run
        run.state, metrics = self._programs.launch(self._phase.rows, run.state, batch)
        self._batches.after_step(metrics.pop("by_token", None))
        for hook in self._hooks:
            hook.after_launch(LaunchedStep(run.step, metrics, self._phase.rows, self._batches.metrics))
        run.step += 1

    # ---- Agreement between hosts

    def _cast_votes(self, source: _Source) -> Any:
        """Sends this host's `_Votes`, and returns the answer without waiting for it."""
        self._note_progress()
        self._check_folder()
        fault = source.error or self._hooks_error()
        period = self._checkpoints.checkpoint_period_seconds
        # The vote names the last save, since its answer comes a step late, when there may have been another.
        overdue_since = self._saved_step if period and time.monotonic() - self._last_save_time >= period else -1
        exit_code = 0 if fault is None else 2 if isinstance(fault, InputError) else 1
        return self._poll(self._run.state, *_Votes(self._stop.signal_number, exit_code, source.has_data, overdue_since))

    def _count_votes(self, votes: Any, source: _Source) -> _Votes:
        """Waits for the hosts' answer, and interrupts the run on all of them if any one has to stop."""
        answer = _Votes(*np.asarray(votes).tolist())
        if answer.signal_number:
            raise _Interruption(answer.signal_number)
        if answer.exit_code:
            kind = InputError if answer.exit_code == 2 else RunError
            elsewhere = kind("Another host has failed. Its output says why.")
            raise _Interruption(fault=source.error or self._hooks_error() or elsewhere)
        return answer

    # ---- Evaluation

    def _evaluate(self) -> None:
        run = self._run
        if not run.eval_set or run.evaluated_step == run.step:
            return
        self._catch_up()
        report = self._held_out_report(run.eval_set)
        if run.best:
            with _saving_first():
                run.best.add(run.step, report.scalars)
        for hook in self._hooks:
            hook.after_evaluation(report)
        run.evaluated_step = run.step
        if run.best and run.best.step == run.step and self._writer:
            self._writer.keep_as_best(run.step)
            self._save(is_timed=run.step % self._checkpoints.checkpoint_period != 0 and run.step < run.end_step)

    def _held_out_report(self, eval_set: Dataset) -> EvaluationReport:
        run = self._run
        losses = []
        if eval_step := self._programs.eval_step:
            losses = [self._held_out_loss(eval_step, name, dataset) for name, dataset in eval_set.sets().items()]
        if not run.answers:
            return EvaluationReport(run.step - 1, losses)
        self._note_progress()
        with _saving_first():
            answers = run.answers.score_model(run.present().model, run.step, run.end_step)
        losses = losses or [SetLoss(x.name, -x.figures["reward"], x.scored) for x in answers.sets]
        return EvaluationReport(run.step - 1, losses, answers)

    def _held_out_loss(self, eval_step: jax.stages.Compiled, name: str, dataset: Dataset) -> SetLoss:
        state = self._run.state
        limit = self._evaluation.eval_steps
        total = 0.0
        tokens = 0
        with closing(self._objective.open_source(dataset, self._run.steps.batch, None)) as source:
            for _ in itertools.count() if limit == -1 else range(limit):
                if not self._count_votes(self._cast_votes(source), source).has_data:
                    break
                loss, count = jax.device_get(eval_step(state.weights, _take(source), state.frozen_models))
                total += float(loss) * int(count)
                tokens += int(count)
        if not tokens:
            key = "grain_eval_files" if self._data.dataset_type == "grain" else "hf_eval_split or hf_eval_files"
            raise _Interruption(fault=InputError(f"The evaluation data holds no token to predict. Check {key}."))
        return SetLoss(name, total / tokens, tokens)

    # ---- Checkpoints

    def _save_if_due(self, answer: _Votes) -> None:
        if self._writer:
            self._writer.check()
        has_failed = self._writer is not None and self._writer.has_failed
        if self._run.step % self._checkpoints.checkpoint_period == 0 or has_failed:
            self._save()
        elif answer.overdue_since == self._saved_step:
            self._save(is_timed=self._run.step < self._run.end_step)

    def _save(self, is_timed: bool = False, is_last: bool = False) -> None:
        run = self._run
        self._catch_up()  # This raises if the step was not finite.
        facts = {name: value for hook in self._hooks for name, value in hook.before_save().items()}
        self._note_progress()
        if writer := self._writer:
            writer.check(wait=True)
            if self._saved_step != run.step or writer.has_failed:
                groups = run.checkpoint_groups() | self._batches.checkpoint_groups()
                facts |= run.checkpoint_facts() | {"data_position": self._batches.position()}
                writer.save(run.step, groups, is_timed, wait=is_last, **facts)
        self._saved_step = run.step
        self._last_save_time = time.monotonic()

    # ---- Hooks

    def _catch_up(self) -> None:
        for hook in self._hooks:
            hook.catch_up()

    def _note_progress(self) -> None:
        for hook in self._hooks:
            hook.on_progress()

    def _hooks_error(self) -> InputError | RunError | None:
        return next((hook.error for hook in self._hooks if hook.error), None)

    def _raise_hooks_error(self) -> None:
        if error := self._hooks_error():
            raise error


def _take(source: _Source) -> Any:
    with _saving_first():
        return source.take()


@contextmanager
def _saving_first() -> Iterator[None]:
    """Turns a fault or a signal into an interruption, so that the run saves."""
    try:
        yield
    except (InputError, RunError) as fault:
        raise _Interruption(fault=fault) from None
    except stopping.Interrupted as interruption:
        raise _Interruption(interruption.signal_number) from None

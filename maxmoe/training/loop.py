"""A training run, from its config to its last checkpoint."""

import itertools
import logging
import os
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from maxmoe.checkpoint.storage.writer import CheckpointWriter
from maxmoe.config.schema import Config
from maxmoe.io import stopping
from maxmoe.io.errors import InputError, RunError
from maxmoe.io.paths import write_bytes
from maxmoe.model.layers import weights
from maxmoe.objectives.objective import BatchSource, Present
from maxmoe.parallel.process import allocator, hosts, runtime
from maxmoe.training import guards
from maxmoe.training.executable import compile_step, load_step
from maxmoe.training.hooks import open_hooks
from maxmoe.training.reporting.hook import Hook, LaunchedStep, SetLoss
from maxmoe.training.reporting.metrics import OnStep
from maxmoe.training.resume import saved_batch
from maxmoe.training.resume.start_point import Start
from maxmoe.training.step import Steps

logger = logging.getLogger(__name__)


class Run:
    """One job's part of a training run: it compiles the step, and then steps, evaluates and saves.

    It takes its batches from the objective, and tells its hooks what it does.
    """

    def __init__(self, config: Config, steps: Steps, cleanup: ExitStack) -> None:
        self.start = start = Start(config, steps, cleanup)
        self.config = start.config
        self.objective = steps.objective
        self.cleanup = cleanup
        # The step holds the schedule, which may only now have got its length.
        self.steps = Steps(self.config, steps.mesh, self.objective) if start.steps_fit_data else steps
        self.poll = hosts.Poll(steps.mesh)
        self.check_folder = start.check_folder
        self.eval_set = start.eval_set
        self.pacing = start.pacing
        self.state = start.state
        self.step = self.saved_step = start.step
        self.evaluated_step = start.evaluated_step
        del start.state  # The first step donates its arrays.

    def train(self, on_step: OnStep | None = None) -> int:
        config = self.config
        first_step = self.step
        if self.step >= config.run.steps and not self._is_evaluation_due():
            logger.info("This run has finished %d steps. Raise steps, or choose a new run_name.", self.step)
            return 0
        if self.step:
            logger.info("%s at step %d", "Resuming" if self.start.resumed else "Starting this stage", self.step)
        self._compile()
        self.objective.present = lambda: Present(
            self.step, config.run.steps, weights.with_values(self.steps.model, self.state.weights)
        )
        self.cleanup.callback(self.objective.close)
        self._open_source(self.start.position)
        if self.start.unfinished_batch is not None:
            self.source.go_on_with(self.start.unfinished_batch, self.start.position)  # type: ignore[attr-defined]
        self.cleanup.callback(lambda: self.source.close())
        self._open_outputs(on_step)

        self.stop = self.cleanup.enter_context(stopping.deferred())
        interruption = None
        try:
            self._take_steps()
        except _Interruption as error:
            interruption = error
        self._save(is_last=True)
        for hook in self.hooks:
            hook.after_run(is_complete=interruption is None)
        if self.writer and self.step > first_step:
            logger.info("Saved %s", self.writer.folder / str(self.step))
        if interruption and interruption.fault:
            raise interruption.fault
        hosts.on_every_host(self._raise_hooks_error)
        if interruption:
            logger.info("Stopped after %d steps.%s", self.step, " The same command resumes." if self.writer else "")
            return 128 + interruption.signal_number
        return 0

    def _compile(self) -> None:
        step_file = self.config.compiling.compiled_trainstep_file
        logger.info("%s", f"Loading the step from {step_file}" if step_file else "Compiling the step")
        full_step = load_step(self.steps, step_file) if step_file else compile_step(self.steps.lower_train())
        self.eval_step = compile_step(self.steps.lower_eval()) if self.eval_set else None
        memory: Any = full_step.memory_analysis()
        needed = memory.argument_size_in_bytes + memory.temp_size_in_bytes
        guards.check_host_memory("a step", len(self.steps.mesh.local_devices) * needed)
        self.has_large_scratch = self.steps.layout.target.is_host and memory.temp_size_in_bytes > allocator.LARGE_BYTES
        # While freed memory is kept, two steps' scratch can be resident for a moment.
        with_scratch_twice = len(self.steps.mesh.local_devices) * (needed + memory.temp_size_in_bytes)
        if self.has_large_scratch and with_scratch_twice > runtime.host_memory_bytes() * 0.8:
            logger.info("Memory is tight, so each step returns its scratch memory and the next is slower to start.")
            allocator.return_freed_memory()

        # All sizes of a ramp-up are compiled now, when a signal can still end the run at once.
        self.programs = {self.steps.global_batch: _Program(self.steps, full_step)}
        for phase in self.pacing.phases_between(self.step, self.config.run.steps):
            if phase.rows not in self.programs:
                logger.info("Compiling the step for the ramp-up's %d rows", phase.rows)
                size = {"per_device_batch_size": phase.per_device_batch_size, "enable_rampup_batch_size": False}
                steps = Steps(self.config.with_values(**size), self.steps.mesh, self.objective)
                self.programs[phase.rows] = _Program(steps, compile_step(steps.lower_train()))

    def _open_source(self, position: dict[str, Any] | None) -> None:
        """Opens it at the batch size of the present step, and takes up that size's program."""
        self.program = self.programs.pop(self.pacing.phase(self.step).rows)
        self.source = self.objective.open_source(self.start.train_set, self.program.steps.batch, position)

    def _open_outputs(self, on_step: OnStep | None) -> None:
        config = self.config
        self.writer = None
        self.last_save_time = time.monotonic()
        if config.checkpoints.enable_checkpointing:
            timed_steps = self.start.resumed.timed_steps if self.start.resumed else []
            self.writer = CheckpointWriter(config, self.steps.global_batch, self.check_folder, timed_steps)
            if jax.process_count() == 1:  # With more hosts, a failed one must not wait for the others.
                self.cleanup.callback(self.writer.close)
        # This comes after the writer has cleared away unfinished saves, which may be what fills the disk.
        self.hooks = hosts.on_every_host(lambda: self._open_hooks(on_step))

    def _open_hooks(self, on_step: OnStep | None) -> list[Hook]:
        self.check_folder()
        hooks = open_hooks(self.start, self.steps, self.cleanup, on_step)
        if jax.process_index() == 0:
            write_bytes(os.path.join(self.config.directory, "config.yml"), self.config.to_yaml().encode())
        return hooks

    def _catch_up(self) -> None:
        for hook in self.hooks:
            hook.catch_up()

    def _note_progress(self) -> None:
        for hook in self.hooks:
            hook.on_progress()

    def _hooks_error(self) -> InputError | RunError | None:
        return next((hook.error for hook in self.hooks if hook.error), None)

    def _raise_hooks_error(self) -> None:
        if error := self._hooks_error():
            raise error

    def _take_steps(self) -> None:
        config = self.config
        if self._is_evaluation_due():
            self._evaluate()
        votes = self._poll_hosts(self.source)
        batch = None
        while self.step < config.run.steps:
            reuses_batch = config.data.reuse_example_batch and batch is not None
            answer = self._decide(votes, self.source)
            if not answer.has_data and not reuses_batch:
                self._catch_up()
                counts = self.step, config.data.num_epoch, config.run.steps
                logger.warning("The data ran out after %d steps, with num_epoch=%d and steps=%d.", *counts)
                break
            if self._follow_pacing():
                votes = self._poll_hosts(self.source)
                continue
            for hook in self.hooks:
                hook.before_step(self.step, self.state)
            batch = batch if reuses_batch else _taken(self.source)
            votes = self._poll_hosts(self.source)  # This goes before the step, so that its answer does not wait for it.
            self._start_step(batch)
            self.step += 1
            if self._is_evaluation_due():
                self._evaluate()
            self._save_if_due(answer)
        self._evaluate()

    def _follow_pacing(self) -> bool:
        """Takes up a larger batch or passes over one, if either is due. It says whether it has moved the source."""
        if (rows := self.pacing.phase(self.step).rows) != self.program.steps.global_batch:
            logger.info("The batch has %d rows from step %d on.", rows, self.step)
            with closing(self.source):
                position = self.source.position()
            self._open_source(position)
            return True
        if not (count := self.pacing.batches_to_pass_over(self.step)):
            return False
        _taken(self.source)
        self.pacing.note_passed_over()
        if count == 1:
            logger.info("Passed over the batches that skip_data_steps names, before step %d.", self.step)
        return True

    def _start_step(self, batch: Any) -> None:
        if self.has_large_scratch:  # A step that waits in the queue holds its scratch memory already.
            jax.block_until_ready(self.state.step)
        self.state, metrics = self.program.train_step(self.state, batch)
        if "by_token" in metrics:
            self.source.keep(metrics.pop("by_token"))  # type: ignore[attr-defined]
        device_tokens = self.program.steps.config.step_tokens_per_device
        for hook in self.hooks:
            hook.after_launch(LaunchedStep(self.step, metrics, device_tokens, getattr(self.source, "metrics", {})))
        if self.has_large_scratch:
            allocator.return_moved_scratch()

    def _poll_hosts(self, source: BatchSource) -> Any:
        self._note_progress()
        self.check_folder()
        fault = source.error or self._hooks_error()
        period = self.config.checkpoints.checkpoint_period_seconds
        # The vote names the last save, since its answer comes a step late, when there may have been another.
        overdue_since = self.saved_step if period and time.monotonic() - self.last_save_time >= period else -1
        exit_code = 0 if fault is None else 2 if isinstance(fault, InputError) else 1
        return self.poll(self.state, *_Votes(self.stop.signal_number, exit_code, source.has_data, overdue_since))

    def _decide(self, votes: Any, source: BatchSource) -> "_Votes":
        """Waits for the hosts' answer, and interrupts the run on all of them if any one has to stop."""
        answer = _Votes(*np.asarray(votes).tolist())
        if answer.signal_number:
            raise _Interruption(answer.signal_number)
        if answer.exit_code:
            elsewhere = (InputError if answer.exit_code == 2 else RunError)(
                "Another host has failed. Its output says why."
            )
            raise _Interruption(fault=source.error or self._hooks_error() or elsewhere)
        return answer

    def _is_evaluation_due(self) -> bool:
        """It is also due after a resume, if a signal cut that step's evaluation short."""
        if not self.eval_set or self.evaluated_step == self.step:
            return False
        return self.step % self.config.evaluation.eval_interval == 0 or self.step == self.config.run.steps

    def _evaluate(self) -> None:
        if not self.eval_set or not self.eval_step or self.evaluated_step == self.step:
            return
        self._catch_up()
        # An objective with data of its own may have just one set.
        sets = self.eval_set.sets() if hasattr(self.eval_set, "sets") else {"evaluation": self.eval_set}
        losses = [SetLoss(name, *self._held_out_loss(self.eval_step, dataset)) for name, dataset in sets.items()]
        for hook in self.hooks:
            hook.after_evaluation(self.step - 1, losses)
        self.evaluated_step = self.step

    def _held_out_loss(self, eval_step: jax.stages.Compiled, dataset: Any) -> tuple[float, int]:
        limit = self.config.evaluation.eval_steps
        total = 0.0
        tokens = 0
        with closing(self.objective.open_source(dataset, self.steps.batch, None)) as source:
            for _ in itertools.count() if limit == -1 else range(limit):
                if not self._decide(self._poll_hosts(source), source).has_data:
                    break
                loss, count = jax.device_get(eval_step(self.state.weights, _taken(source), self.state.frozen_models))
                total += float(loss) * int(count)
                tokens += int(count)
        if not tokens:
            key = "grain_eval_files" if self.config.data.dataset_type == "grain" else "hf_eval_split or hf_eval_files"
            raise _Interruption(fault=InputError(f"The evaluation data holds no token to predict. Check {key}."))
        return total / tokens, tokens

    def _save_if_due(self, answer: "_Votes") -> None:
        if self.writer:
            self.writer.check()
        has_failed = self.writer is not None and self.writer.has_failed
        if self.step % self.config.checkpoints.checkpoint_period == 0 or has_failed:
            self._save()
        elif answer.overdue_since == self.saved_step:
            self._save(is_timed=True)

    def _save(self, is_timed: bool = False, is_last: bool = False) -> None:
        self._catch_up()  # This raises if the step was not finite.
        facts = {name: value for hook in self.hooks for name, value in hook.before_save().items()}
        self._note_progress()
        if self.writer:
            self.writer.check(wait=True)
            if self.saved_step != self.step or self.writer.has_failed:
                groups = self.start.checkpoint_groups(self.state) | self.steps.saved_frozen_models(self.state)
                groups |= saved_batch.checkpoint_group(self.source)
                position = self.source.position()
                is_timed = is_timed and self.step < self.config.run.steps
                facts |= {"pacing": self.pacing.record(), "steps_fit_data": self.start.steps_fit_data}
                facts["frozen"] = self.start.frozen_record
                self.writer.save(self.step, groups, is_timed, wait=is_last, data_position=position, **facts)
        self.saved_step = self.step
        self.last_save_time = time.monotonic()


def _taken(source: BatchSource) -> Any:
    try:
        return source.take()
    except (InputError, RunError) as fault:
        raise _Interruption(fault=fault) from None
    except stopping.Interrupted as interruption:
        raise _Interruption(interruption.signal_number) from None


class _Program(NamedTuple):
    """The train step at one batch size."""

    steps: Steps
    train_step: jax.stages.Compiled


class _Votes(NamedTuple):
    """What each host says between two steps. All of them then act on the largest value of each field."""

    signal_number: int
    exit_code: int  # This is 0 unless the host cannot read its data, or one of its hooks has an error.
    has_data: int
    overdue_since: int  # This is the step of the last save if `checkpoint_period_seconds` have passed, and else -1.


@dataclass
class _Interruption(Exception):
    """It is raised on all hosts at the same step, so that they can still save together."""

    signal_number: int = 0
    fault: InputError | RunError | None = None

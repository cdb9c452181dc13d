"""The command `train`, which trains or resumes a run, or shows the data that it would read."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from typing import Any

import jax

from maxmoe.checkpoint.provenance import for_training
from maxmoe.checkpoint.storage.writer import CheckpointWriter
from maxmoe.commands.decode import print_sample
from maxmoe.config.checks.unused_keys import refuse_unused_keys
from maxmoe.config.groups.weights import may_train_on_chat
from maxmoe.config.schema import Config
from maxmoe.data.preview import show_data
from maxmoe.io import stopping
from maxmoe.io.errors import InputError, require
from maxmoe.io.paths import as_path, write_bytes
from maxmoe.model.decoder import Decoder
from maxmoe.model.kernel_check import check_before_training
from maxmoe.objectives import choose_objective
from maxmoe.objectives.objective import Objective
from maxmoe.parallel.mesh import build_mesh
from maxmoe.parallel.process import hosts, runtime
from maxmoe.parallel.roles import Roles, describe_sampler, split_devices
from maxmoe.planning.size import measure
from maxmoe.rl.held_out import HeldOutAnswers
from maxmoe.rl.policy import Policy
from maxmoe.training import guards
from maxmoe.training.advice import warn_of_likely_mistakes
from maxmoe.training.best import BestStep, watched_metric
from maxmoe.training.hooks import open_hooks
from maxmoe.training.loop import Loop
from maxmoe.training.programs import Programs
from maxmoe.training.reporting.closing import log_files, log_next_commands
from maxmoe.training.reporting.hook import Hook
from maxmoe.training.reporting.metrics import OnStep
from maxmoe.training.resume.start_point import find_earlier_stage, start_run
from maxmoe.training.run import Run
from maxmoe.training.run_folder import claims
from maxmoe.training.run_folder.ownership import owning
from maxmoe.training.run_folder.revisions import with_pinned_revisions
from maxmoe.training.step import Steps
from maxmoe.training.summary import log_summary

logger = logging.getLogger(__name__)


def train(config: Config) -> int:
    """Runs the command, and returns its exit code."""
    if config.data.show_data:
        refuse_unused_keys(config)
        config = for_training(config)
        show_data(config, Policy(config).opened if config.episodes.have_turns else None)
        return 0
    return run_training(config)[0]


def run_training(config: Config, objective: Objective | None = None, on_step: OnStep | None = None) -> tuple[int, Any]:
    """Trains or resumes, and returns the exit code and the trained model, or on a host that only samples None."""
    if config.reporting.enable_wandb:
        require("wandb", "enable_wandb", extra="wandb")
    devices = runtime.start(config)
    refuse_unused_keys(config)
    roles = split_devices(config.sampler_fraction, devices)
    with guards.advising_on_memory(), guards.reporting_lost_hosts():
        config = with_pinned_revisions(for_training(config))
        with hosts.as_group(roles.group) if roles.are_on_different_hosts else nullcontext():
            policy = Policy(config, roles)
            if not roles.trains_here:
                return policy.serve(), None
            code = 1
            try:
                code, model = _train_on(roles, config, objective, policy, on_step)
            except InputError:
                code = 2
                raise
            finally:
                policy.close(code)
            if config.sampling.sample_after_training and not code:
                print_sample(config, model, roles.training)
    return code, model


def _train_on(
    roles: Roles, config: Config, objective: Objective | None, policy: Policy, on_step: OnStep | None
) -> tuple[int, Decoder]:
    with ExitStack() as cleanup:
        mesh = build_mesh(config.mesh, roles.training)
        objective = objective or choose_objective(config)
        for settings in (config, *objective.other_models()):
            check_before_training(settings, mesh)  # It decides the kernels that the steps are built with.
        steps = Steps(config, mesh, objective)
        steps.objective.policy = policy
        run, check_folder = _open_run(config, steps, roles, cleanup)
        code = _advance(config.with_values(steps=run.end_step), run, check_folder, cleanup, on_step)
    return code, run.present().model


def _open_run(config: Config, steps: Steps, roles: Roles, cleanup: ExitStack) -> tuple[Run, Callable[[], None]]:
    """Does all that can refuse the config, before anything is compiled or overwritten.

    Beside the run it returns a function that raises once another job has taken the run's folder.
    """
    hosts.on_first_host(lambda: claims.check_outputs(config.directory, config.reporting.metrics_file))
    guards.check_host_memory("the model with its optimizer", guards.bytes_of(steps.state) // hosts.count())
    earlier_stage = find_earlier_stage(config)
    rows = steps.global_batch
    train_set = steps.objective.open_dataset(rows, True)
    eval_set = steps.objective.open_dataset(rows, False) if config.evaluation.eval_interval > 0 else None
    answers = steps.objective.open_answers(rows, eval_set) if eval_set else None
    metric = _metric_to_rank_by(config, answers)
    size = measure(steps.model, config.batch.max_target_length)
    sampler = describe_sampler(config, len(roles.sampling))
    log_summary(config, steps, size, **sampler, data=train_set.describe(), output=config.directory)
    warn_of_likely_mistakes(config, steps)

    def take_folder() -> Callable[[], None]:
        if jax.process_index():
            return lambda: None
        check_folder = cleanup.enter_context(owning(as_path(config.directory)))
        claims.claim_metrics_file(config.directory, config.reporting.metrics_file)
        return check_folder

    check_folder = hosts.on_every_host(take_folder)
    run = start_run(config, steps, train_set, eval_set, earlier_stage)
    run.answers = answers
    run.best = BestStep(config.evaluation, metric, config.directory, run.step * run.is_resumed) if metric else None
    return run, check_folder


def _metric_to_rank_by(config: Config, answers: HeldOutAnswers | None) -> str:
    if not config.evaluation.ranks_steps:
        return ""
    if config.evaluation.eval_interval <= 0:
        raise InputError("metric_for_best_model and early_stopping_patience need evaluations. Set eval_interval.")
    return watched_metric(config.evaluation, answers.metric_names if answers else [])


def _advance(
    config: Config, run: Run, check_folder: Callable[[], None], cleanup: ExitStack, on_step: OnStep | None
) -> int:
    """Compiles the steps, opens the run's outputs, and runs the loop. It returns the exit code."""
    if run.step >= run.end_step and not run.is_evaluation_due(config.evaluation.eval_interval):
        logger.info("This run has finished %d steps. Raise steps, or choose a new run_name.", run.step)
        return 0
    if run.best and run.has_stopped_early:
        run.best.log()
        logger.info("To go on, raise early_stopping_patience.")
        return 0
    if run.step:
        logger.info("%s at step %d", "Resuming" if run.is_resumed else "Starting this stage", run.step)
    phases = run.duration.pacing.phases_between(run.step, run.end_step)
    has_eval_step = run.eval_set is not None and run.steps.objective.has_held_out_loss
    programs = Programs(run.steps, phases, has_eval_step, config.compiling.compiled_trainstep_file)
    cleanup.callback(run.steps.objective.close)
    loop = Loop(run, programs, config.data, config.evaluation, config.checkpoints, check_folder)
    cleanup.enter_context(closing(loop))

    writer = None
    if config.checkpoints.enable_checkpointing:
        timed_steps = run.checkpoint.timed_steps if run.checkpoint and run.is_resumed else []
        writer = CheckpointWriter(config, run.steps.global_batch, check_folder, timed_steps)
        if hosts.count() == 1:  # With more hosts, a failed one must not wait for the others.
            cleanup.callback(writer.close)

    def open_outputs() -> list[Hook]:
        check_folder()
        hooks = open_hooks(config, run, check_folder, cleanup, on_step)
        if jax.process_index() == 0:
            write_bytes(os.path.join(config.directory, "config.yml"), config.to_yaml().encode())
        return hooks

    # This comes after the writer has cleared away unfinished saves, which may be what fills the disk.
    hooks = hosts.on_every_host(open_outputs)
    if signal_number := loop.train(hooks, writer, cleanup.enter_context(stopping.deferred())):
        logger.info("Stopped after %d steps.%s", run.step, " The same command resumes." if writer else "")
        return 128 + signal_number
    log_files(config.directory, config.reporting, run.step if writer else None)
    if writer:
        is_chat_model = may_train_on_chat(config.to_dict(), config.tokenizer.tokenizer_type)
        log_next_commands(config.directory, is_chat_model)
    return 0

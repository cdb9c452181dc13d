"""Builds the hooks and trackers that a run's config asks for."""

from collections.abc import Callable
from contextlib import ExitStack, closing

import jax

from maxmoe.config.schema import Config
from maxmoe.config.specs.model import ModelSpec
from maxmoe.io.paths import as_path
from maxmoe.planning.size import measure
from maxmoe.training.guards import FiniteCheck, StallWatch
from maxmoe.training.reporting.closing import Result
from maxmoe.training.reporting.episodes import EpisodeFile
from maxmoe.training.reporting.history import History
from maxmoe.training.reporting.hook import Hook
from maxmoe.training.reporting.metrics import OnStep, StepCallback, Tracker, Writers
from maxmoe.training.reporting.metrics_file import MetricsFile
from maxmoe.training.reporting.profiler import Profiler
from maxmoe.training.reporting.progress import StepDisplay
from maxmoe.training.reporting.report_plot import ReportPlot
from maxmoe.training.reporting.reporter import Reporter
from maxmoe.training.reporting.router_health import RouterHealth
from maxmoe.training.reporting.weights_and_biases import WandbRun
from maxmoe.training.run import Run
from maxmoe.training.run_folder import claims
from maxmoe.training.summary import peak_tflops


def open_hooks(
    config: Config, run: Run, check_folder: Callable[[], None], cleanup: ExitStack, on_step: OnStep | None = None
) -> list[Hook]:
    """Opens this host's hooks, which `cleanup` closes. Only the first host writes files and takes profiles."""
    steps = run.steps
    objective = steps.objective
    job_steps = range(run.step, run.end_step)
    is_first_host = jax.process_index() == 0
    peak = peak_tflops(config.numerics.quantization, steps.layout.target)

    writers = open_writers(config, run.step, objective.loss_unit, cleanup) if is_first_host else []
    files = Writers(writers, check_folder)
    cleanup.callback(files.flush)
    console = StepDisplay(job_steps, steps.mesh.size, peak, objective.progress_metrics, objective.counts_all_flops)
    cleanup.callback(console.close)
    # A step that is not finite is still shown and written, and does not reach `on_step`.
    trackers = [console, files, FiniteCheck(config.optimizer.skip_step_interval)]
    trackers.append(Result(objective.progress_metrics[0]))
    if on_step:
        trackers.append(StepCallback(on_step))

    freezes_weights = bool(config.lora.enable_lora or config.optimizer.trainable_parameters_mask)
    idle_experts = run.checkpoint.idle_experts if run.checkpoint else []
    layers = _moe_layers(config.spec)
    health = RouterHealth(config.moe, layers, config.reporting.log_period, job_steps, idle_experts, freezes_weights)
    length = config.batch.max_target_length
    hooks: list[Hook] = [
        Reporter(trackers, health, length / steps.mesh.size, measure(steps.model, length).flops_per_token),
        cleanup.enter_context(closing(StallWatch(config.reporting.stalled_step_seconds))),
    ]
    if config.reporting.profiler and is_first_host:
        profiler = Profiler(config.reporting, config.directory, run.step, run.end_step)
        hooks.append(cleanup.enter_context(closing(profiler)))
    return hooks


def open_writers(config: Config, first_step: int, loss_unit: str, cleanup: ExitStack) -> list[Tracker]:
    """Opens the trackers that store metrics. `loss_unit` labels the loss in report.png."""
    reporting = config.reporting
    folder = as_path(config.directory)
    layers = _moe_layers(config.spec)
    claims.refuse_others_metrics(config.directory, reporting.metrics_file)
    writers: list[Tracker] = []
    if reporting.metrics_file:
        writers.append(cleanup.enter_context(closing(MetricsFile(reporting.metrics_file, first_step))))
    if reporting.enable_tensorboard:
        from maxmoe.training.reporting.events import TensorBoard  # It is slow to import.

        writers.append(TensorBoard(folder / "tensorboard", first_step, config.run.steps, reporting.log_period, layers))
    if (config.episodes.reward_names or config.trains_on_rollouts) and config.episodes.logged_episodes:
        writers.append(cleanup.enter_context(closing(EpisodeFile(folder, first_step))))
    history = History(folder, first_step)
    writers.append(history)
    if reporting.enable_report:
        writers.append(ReportPlot(history, folder / "report.png", config.step_tokens_per_device, layers, loss_unit))
    if reporting.enable_wandb:
        wandb_run = WandbRun(reporting, config.directory, first_step, config.to_dict())
        writers.append(cleanup.enter_context(closing(wandb_run)))
    return writers


def _moe_layers(spec: ModelSpec) -> list[int]:
    return [layer.number for layer in spec.all_layers if layer.spec.is_moe]

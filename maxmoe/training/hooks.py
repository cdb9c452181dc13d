"""Builds the hooks and trackers that a run's config asks for."""

from contextlib import ExitStack, closing

import jax

from maxmoe.config.schema import Config
from maxmoe.io.paths import as_path
from maxmoe.training.guards import FiniteCheck, StallWatch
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
from maxmoe.training.resume.start_point import Start
from maxmoe.training.run_folder import claims
from maxmoe.training.step import Steps
from maxmoe.training.summary import peak_tflops


def open_hooks(start: Start, steps: Steps, cleanup: ExitStack, on_step: OnStep | None = None) -> list[Hook]:
    """Opens this host's hooks, which `cleanup` closes. Only the first host writes files and takes profiles."""
    config = start.config
    objective = steps.objective
    end_step = config.run.steps
    is_first_host = jax.process_index() == 0
    peak = peak_tflops(config, steps.layout.target)

    writers = open_writers(config, start.step, objective.loss_unit, cleanup) if is_first_host else []
    files = Writers(writers, start.check_folder)
    cleanup.callback(files.flush)
    console = StepDisplay(
        start.step, end_step, steps.mesh.size, peak, objective.progress_metrics, objective.counts_all_flops
    )
    cleanup.callback(console.close)
    # A step that is not finite is still shown and written, and does not reach `on_step`.
    trackers = [console, files, FiniteCheck(config.optimizer.skip_step_interval)]
    if on_step:
        trackers.append(StepCallback(on_step))

    freezes_weights = bool(config.lora.enable_lora or config.optimizer.trainable_parameters_mask)
    health = RouterHealth(
        config.moe,
        _moe_layers(config),
        config.reporting.log_period,
        range(start.step, end_step),
        start.idle_experts,
        freezes_weights,
    )
    hooks: list[Hook] = [
        Reporter(trackers, health, start.size.flops_per_token),
        cleanup.enter_context(closing(StallWatch(config.reporting.stalled_step_seconds))),
    ]
    if config.reporting.profiler and is_first_host:
        profiler = Profiler(config.reporting, config.directory, start.step, end_step)
        hooks.append(cleanup.enter_context(closing(profiler)))
    return hooks


def open_writers(config: Config, first_step: int, loss_unit: str, cleanup: ExitStack) -> list[Tracker]:
    """Opens the trackers that store metrics. `loss_unit` labels the loss in report.png."""
    reporting = config.reporting
    folder = as_path(config.directory)
    claims.refuse_others_metrics(config)
    writers: list[Tracker] = []
    if reporting.metrics_file:
        writers.append(cleanup.enter_context(closing(MetricsFile(reporting.metrics_file, first_step))))
    if reporting.enable_tensorboard:
        from maxmoe.training.reporting.events import TensorBoard  # It is slow to import.

        board_folder = folder / "tensorboard"
        writers.append(
            TensorBoard(board_folder, first_step, config.run.steps, reporting.log_period, _moe_layers(config))
        )
    history = History(folder, first_step)
    writers.append(history)
    if reporting.enable_report:
        plot = ReportPlot(history, folder / "report.png", config.step_tokens_per_device, _moe_layers(config), loss_unit)
        writers.append(plot)
    if reporting.enable_wandb:
        wandb_run = WandbRun(reporting, config.directory, first_step, config.to_dict())
        writers.append(cleanup.enter_context(closing(wandb_run)))
    return writers


def _moe_layers(config: Config) -> list[int]:
    return [layer.number for layer in config.spec.all_layers if layer.spec.is_moe]

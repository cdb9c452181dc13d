"""The command `train`, which trains or resumes a run, or shows the data that it would read."""

from contextlib import ExitStack

from maxmoe.checkpoint.provenance import for_training
from maxmoe.commands.decode import print_sample
from maxmoe.config.checks.unused_keys import refuse_unused_keys
from maxmoe.config.schema import Config
from maxmoe.data.preview import show_data
from maxmoe.io.errors import require
from maxmoe.model.decoder import Decoder
from maxmoe.model.kernel_check import check_before_training
from maxmoe.model.layers import weights
from maxmoe.objectives.objective import Objective
from maxmoe.parallel.mesh import build_mesh
from maxmoe.parallel.process import runtime
from maxmoe.training import guards
from maxmoe.training.loop import Run
from maxmoe.training.reporting.metrics import OnStep
from maxmoe.training.run_folder.revisions import with_pinned_revisions
from maxmoe.training.step import Steps


def train(config: Config) -> int:
    """Runs the command, and returns its exit code."""
    if config.data.show_data:
        refuse_unused_keys(config)
        show_data(for_training(config))
        return 0
    return run_training(config)[0]


def run_training(
    config: Config, objective: Objective | None = None, on_step: OnStep | None = None
) -> tuple[int, Decoder]:
    """Trains or resumes, and returns the exit code and the model as the run has left it."""
    if config.reporting.enable_wandb:
        require("wandb", "enable_wandb", extra="wandb")
    devices = runtime.start(config)
    refuse_unused_keys(config)
    with ExitStack() as cleanup, guards.advising_on_memory(), guards.reporting_lost_hosts():
        config = with_pinned_revisions(for_training(config))
        mesh = build_mesh(config.mesh, devices)
        check_before_training(config, mesh)  # It decides the kernels that the steps are built with.
        run = Run(config, Steps(config, mesh, objective), cleanup)
        code = run.train(on_step)
    model = weights.with_values(run.steps.model, run.state.weights)
    if config.sampling.sample_after_training and not code:
        print_sample(config, model)
    return code, model

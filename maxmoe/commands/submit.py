"""The `submit` command checks a job against its machines, and starts it."""

import logging
import os
import shlex
import shutil
import subprocess
from pathlib import Path

from maxmoe.config.checks.unused_keys import refuse_unread_data, refuse_unused_keys
from maxmoe.config.defaults import base_config
from maxmoe.config.origins import Origin
from maxmoe.config.parsing import yaml_text
from maxmoe.config.schema import Config
from maxmoe.config.sections.host import LaunchConfig
from maxmoe.io import paths
from maxmoe.io.errors import InputError
from maxmoe.launch.job import job_config
from maxmoe.launch.jobset import jobset, kubectl_command
from maxmoe.launch.local import run_locally
from maxmoe.launch.machines import Slice, parse_device_type
from maxmoe.launch.preflight import check_cluster_job, check_layout, check_memory
from maxmoe.launch.xpk import xpk_command
from maxmoe.objectives import choose_objective
from maxmoe.parallel.mesh import simulated_slices
from maxmoe.parallel.process.runtime import check_xla_flags
from maxmoe.parallel.roles import count_sampling
from maxmoe.parallel.target import HOST
from maxmoe.planning.layouts import Planner

logger = logging.getLogger(__name__)

_INSTALLING = {"xpk": "pipx install xpk", "kubectl": "gcloud components install kubectl"}
_KEYS_IN_USE = {
    "local": {"launcher", "submit_command", "dry_run", "num_processes", "termination_grace_seconds"},
    "jobset": LaunchConfig.model_fields.keys() - {"num_processes"},
    "xpk": LaunchConfig.model_fields.keys() - {"num_processes"},
}


def submit(config: Config) -> int:
    """Returns the exit code of the launcher, which for a local job is the job's."""
    _check_launch_keys(config)
    command = config.launch.submit_command
    if command == "decode" and config.sampling.interactive:
        raise InputError("A job has no terminal, so it cannot be interactive. Use prompts_file.")
    if command == "train":
        refuse_unused_keys(config)
    elif command == "evaluate":
        refuse_unread_data(config)
    return _submit_here(config) if config.launch.launcher == "local" else _submit_to_cluster(config)


def _check_launch_keys(config: Config) -> None:
    """Refuses a key of another launcher, unless the user chose this one, as to rehearse a cluster's config here."""
    launch = config.launch
    changed = [key for key in dict(launch) if getattr(launch, key) != getattr(base_config().launch, key)]
    if not (idle := [key for key in changed if key not in _KEYS_IN_USE[launch.launcher]]):
        return
    message = f"These keys have no effect with launcher={launch.launcher}: {', '.join(idle)}"
    if config.origin("launcher") is Origin.DEFAULT:
        raise InputError(f"{message}. Set launcher, or leave them out.")
    logger.warning(message)


def _submit_here(config: Config) -> int:
    """Gives no verdict on memory, since only the processes will find out which devices they have."""
    devices = config.launch.num_processes * max(config.run.cpu_devices, 1)
    training = devices - count_sampling(config.sampler_fraction, devices, config.launch.num_processes, "processes")
    slice_devices = training // (slices := simulated_slices(config.mesh, training))
    layout = (devices, 1) if slices == 1 else (slice_devices, devices // slice_devices)
    check_layout(Planner(config, HOST, *layout, choose_objective(config)))
    return run_locally(job_config(config), config.launch, config.hub.hf_access_token)


def _submit_to_cluster(config: Config) -> int:
    launch = config.launch
    if not (device_type := launch.device_type or config.compiling.compile_topology):
        raise InputError(f"launcher={launch.launcher} needs device_type, such as tpu7x-512 or h100-80gb-8.")
    if not launch.device_type and launch.num_slices == 1:
        config = config.with_values(num_slices=config.compiling.slices)
        launch = config.launch
    machines = parse_device_type(device_type)
    config = _with_flags_of_environment(config, machines)
    if launch.launcher == "xpk" and machines.is_gpu_node:
        raise InputError("xpk starts GPU jobs through scripts that this image lacks. Use launcher=jobset.")
    check_xla_flags(config.compiling.xla_flags)
    check_cluster_job(config, machines)
    # Without it, a node whose driver is too old for the image would train on its CPU.
    config = config.with_values(hardware=config.run.hardware or machines.target.platform)
    planner = Planner(config, machines.target, machines.devices, launch.num_slices, choose_objective(config))
    estimate = check_layout(planner)
    if launch.submit_command == "train":  # The estimate counts gradients and an optimizer.
        check_memory(estimate)

    job = job_config(config)
    if launch.launcher == "xpk":
        return _run(xpk_command(job, launch, machines), launch.dry_run)
    path = Path(f"{job.name}.jobset.yaml")
    manifest = yaml_text.dump(jobset(job, launch, machines, config.reporting.enable_wandb))
    paths.write_bytes(path, manifest.encode())
    logger.info("Wrote %s%s", path, f":\n---\n{manifest}..." if launch.dry_run else "")
    deleting = shlex.join(kubectl_command(launch, "delete", "jobset", job.name))
    logger.info("An earlier job of this name must go first: %s", deleting)
    return _run(kubectl_command(launch, "apply", f"--filename={path}"), launch.dry_run)


def _with_flags_of_environment(config: Config, machines: Slice) -> Config:
    """Adds the environment's compiler flags, which train_compile took too. XLA's others are about this host."""
    key, variable, prefix = (
        ("xla_flags", "XLA_FLAGS", "--xla_gpu_") if machines.is_gpu_node else ("libtpu_flags", "LIBTPU_INIT_ARGS", "--")
    )
    if flags := [flag for flag in os.environ.get(variable, "").split() if flag.startswith(prefix)]:
        logger.info("The job also gets %d flags of %s.", len(flags), variable)
    return config.with_values(**{key: [*getattr(config, key), *flags]})


def _run(command: list[str], is_dry: bool) -> int:
    if is_dry:
        print(shlex.join(command))
        return 0
    if not shutil.which(command[0]):
        raise InputError(
            f"{command[0]} is not installed. Run {_INSTALLING[command[0]]}, or see the command with dry_run=true."
        )
    return int(subprocess.run(command).returncode != 0)

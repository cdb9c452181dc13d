"""`submit`: checks a job against its machines, and starts it."""

import logging
import os
import shlex
import shutil
import subprocess
from pathlib import Path

from maxmoe.config.checks.unused_keys import refuse_unread_data, refuse_unused_keys
from maxmoe.config.defaults import base_config
from maxmoe.config.parsing import yaml_text
from maxmoe.config.schema import Config
from maxmoe.config.sections.host import LaunchConfig
from maxmoe.io import paths
from maxmoe.io.errors import InputError
from maxmoe.launch.job import workload_name
from maxmoe.launch.jobset import jobset, kubectl_command
from maxmoe.launch.local import run_locally
from maxmoe.launch.machines import Slice, parse_device_type
from maxmoe.launch.preflight import check_cluster_job, check_fit
from maxmoe.launch.xpk import xpk_command
from maxmoe.parallel.mesh import simulated_slices
from maxmoe.parallel.process.runtime import check_xla_flags, host_memory_bytes
from maxmoe.parallel.target import HOST

logger = logging.getLogger(__name__)

_INSTALLING = {"xpk": "pipx install xpk", "kubectl": "gcloud components install kubectl"}
_KEYS_IN_USE = {
    "local": {"launcher", "submit_command", "dry_run", "num_processes", "termination_grace_seconds"},
    "jobset": LaunchConfig.model_fields.keys() - {"num_processes"},
    "xpk": LaunchConfig.model_fields.keys() - {"num_processes"},
}


def submit(config: Config) -> int:
    """Returns the exit code of the launcher, which for a local job is the job's."""
    launch = config.launch
    changed = [key for key in dict(launch) if getattr(launch, key) != getattr(base_config().launch, key)]
    if idle := [key for key in changed if key not in _KEYS_IN_USE[launch.launcher]]:
        logger.warning("These keys have no effect with launcher=%s: %s", launch.launcher, ", ".join(idle))
    if launch.submit_command == "decode" and config.sampling.interactive:
        raise InputError("A job has no terminal, so it cannot be interactive. Use prompts_file.")
    if launch.submit_command == "train":
        refuse_unused_keys(config)
    elif launch.submit_command == "evaluate":
        refuse_unread_data(config)
    if launch.launcher == "local":
        devices = launch.num_processes * max(config.run.cpu_devices, 1)
        slices = simulated_slices(config.mesh, devices)
        check_fit(
            config,
            Slice("", HOST, devices // slices, host_memory_bytes() // devices, 1, {}, {}),
            slices,
        )
        return run_locally(config)

    if not (device_type := launch.device_type or config.compiling.compile_topology):
        raise InputError(f"launcher={launch.launcher} needs device_type, such as tpu7x-512 or h100-80gb-8.")
    if not launch.device_type and launch.num_slices == 1:
        config = config.with_values(num_slices=config.compiling.slices)
    machines = parse_device_type(device_type)
    config = _with_flags_of_environment(config, machines)
    if launch.launcher == "xpk" and machines.is_gpu_node:
        raise InputError("xpk starts GPU jobs through scripts that this image lacks. Use launcher=jobset.")
    check_xla_flags(config.compiling.xla_flags)
    check_cluster_job(config, machines)
    # Without it, a node whose driver is too old for the image would train on its CPU.
    config = config.with_values(hardware=config.run.hardware or machines.target.platform)
    check_fit(config, machines, config.launch.num_slices)
    if launch.launcher == "xpk":
        return _run(xpk_command(config, machines), launch.dry_run)

    path = Path(f"{workload_name(config)}.jobset.yaml")
    manifest = yaml_text.dump(jobset(config, machines))
    paths.write_bytes(path, manifest.encode())
    logger.info("Wrote %s%s", path, f":\n---\n{manifest}..." if launch.dry_run else "")
    deleting = shlex.join(kubectl_command(config, "delete", "jobset", workload_name(config)))
    logger.info("An earlier job of this name must go first: %s", deleting)
    return _run(kubectl_command(config, "apply", f"--filename={path}"), launch.dry_run)


def _with_flags_of_environment(config: Config, machines: Slice) -> Config:
    """The flags that train_compile took from the environment must reach the job too. Those in XLA_FLAGS that are not
    the GPU compiler's are about this host."""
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

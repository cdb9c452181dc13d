"""Reads a process's place in its job from the variables that `mpirun`, `torchrun` or Slurm's `srun` sets.

JAX's own detection knows only some of these launchers, and would give each process just one GPU.
"""

import glob
import os
import re
import zlib
from typing import Any, NamedTuple

from maxmoe.io.errors import InputError

LOOPBACK = "127.0.0.1"
_PORTS = range(61440, 65536)  # Above those that Linux hands out by itself.


class Launcher(NamedTuple):
    """The names of the variables in which a launcher gives each process its place."""

    size: str
    rank: str
    local_size: str  # The number of processes on this node.
    local_rank: str


_LAUNCHERS = (
    Launcher("WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE", "LOCAL_RANK"),  # torchrun
    Launcher(
        "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"
    ),  # Open MPI
    Launcher("PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"),  # MPICH and Intel MPI
)
# Variables that name the job, and how to find in each the node on which the launcher runs.
_JOB_NAMES = {
    "OMPI_MCA_orte_hnp_uri": r"(?:tcp://|tcp6://(?=\[))([\w.-]+|\[[^],]+\])",  # Open MPI 4
    "PMIX_NAMESPACE": r"^prterun-(.+)-\d+@\d+$",  # Open MPI 5
}


def cluster_options() -> dict[str, Any] | None:
    """Gives the arguments of `jax.distributed.initialize`, or None unless a launcher has started several processes."""
    # These come first, since within an allocation they start their own daemons by srun, and pass its variables on.
    for launcher in _LAUNCHERS:
        if launcher.local_rank in os.environ and (size := _number(launcher.size, 1)) > 1:
            local_size = _number(launcher.local_size, 1)
            address = os.environ.get("JAX_COORDINATOR_ADDRESS") or _coordinator(is_one_node=local_size == size)
            gpus = share_of_gpus(_number(launcher.local_rank, 0), local_size)
            return explicit_options(address, size, _number(launcher.rank, 0)) | {"local_device_ids": gpus}
    if _number("SLURM_STEP_NUM_TASKS", 1) > 1:  # A batch script's own shell has the job's variables, not the step's.
        gpus = share_of_gpus(_number("SLURM_LOCALID", 0), _slurm_tasks_on_this_node())
        return {"cluster_detection_method": "slurm", "local_device_ids": gpus}
    return None


def explicit_options(address: str, size: int, rank: int) -> dict[str, Any]:
    """Gives the arguments with which JAX detects nothing by itself."""
    return {
        "coordinator_address": address,
        "num_processes": size,
        "process_id": rank,
        "cluster_detection_method": "deactivate",
    }


def _number(variable: str, default: int) -> int:
    if not (text := os.environ.get(variable) or str(default)).isdecimal():
        raise InputError(f"The launcher's variable {variable}={text} must be a whole number.")
    return int(text)


def _coordinator(is_one_node: bool) -> str:
    """Gives the address at which rank 0 listens. The port follows from the job's name, so jobs can share a node."""
    host = os.environ.get("MASTER_ADDR", "")
    job = os.environ.get("MASTER_PORT", "")  # torchrun listens on that port itself.
    for variable, pattern in _JOB_NAMES.items():
        if found := re.search(pattern, os.environ.get(variable, "")):
            host = found[1]
            job = found.string
            break
    host = LOOPBACK if is_one_node else host
    port = os.environ.get("JAX_COORDINATOR_PORT") or (job and _PORTS[zlib.crc32(job.encode()) % len(_PORTS)])
    if not (host and port):
        raise InputError(
            "This is one of several processes, and their launcher does not say where they can meet. Give all of them "
            "JAX_COORDINATOR_ADDRESS=HOST:PORT, with the node of rank 0 and a free port. For each to run by itself, "
            "set skip_jax_distributed_system=true."
        )
    return f"{host}:{port}"


def share_of_gpus(local_rank: int, local_size: int) -> list[int] | None:
    """Gives a process its share of the GPUs that it sees, so that none is idle and none is taken twice.

    That holds with one process for each node, one for each GPU, or any number between, whether or not GPUs are bound
    to processes. None means that there is nothing to choose.
    """
    visible = _visible_gpus()
    if not visible or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    bound = os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]  # It may name a type, as in h100:2.
    if visible < max(local_size, _number("SLURM_GPUS_ON_NODE", 0)) or bound == str(visible):  # It sees only its share.
        return list(range(visible))
    if visible % local_size:
        raise InputError(
            f"The {local_size} processes on this node cannot share its {visible} GPUs evenly. "
            "Start a number that divides them, as with srun's --ntasks-per-node."
        )
    share = visible // local_size
    return list(range(local_rank * share, (local_rank + 1) * share))


def _visible_gpus() -> int:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:  # The cluster does not manage its GPUs.
        return len(glob.glob("/dev/nvidia[0-9]*"))
    return 0 if listed in ("", "-1", "NoDevFiles") else len(listed.split(","))


def _slurm_tasks_on_this_node() -> int:
    """Reads this node's entry of Slurm's list of tasks, which writes 8,8,4 as 8(x2),4."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return by_node[_number("SLURM_NODEID", 0)] if by_node else 1

import os
import re
import socket

import pytest

from maxmoe.io.errors import InputError
from maxmoe.parallel.process import launchers
from tests.support import FEWEST_WEIGHTS, SMALL, arguments, start_command

EIGHT = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7", "SLURM_GPUS_ON_NODE": "8"}


def gpus_of_task(monkeypatch, tasks, task, given):
    place = {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_NODEID": "2", "SLURM_LOCALID": str(task)}
    monkeypatch.setattr(os, "environ", place | {"SLURM_STEP_NUM_TASKS": "4"} | given)
    return launchers.cluster_options()["local_device_ids"]


@pytest.mark.parametrize(
    ("tasks", "task", "given", "expected"),
    [
        pytest.param("1(x4)", 0, EIGHT, [0, 1, 2, 3, 4, 5, 6, 7], id="a task for each node"),
        pytest.param("8(x4)", 5, EIGHT, [5], id="a task for each GPU"),
        pytest.param("8(x2),2", 1, EIGHT, [4, 5, 6, 7], id="nodes that differ"),
        pytest.param("8(x4)", 5, {"CUDA_VISIBLE_DEVICES": "0"}, [0], id="one bound GPU"),
        pytest.param("2(x4)", 1, EIGHT | {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, [0, 1, 2, 3], id="four bound GPUs"),
        pytest.param("2(x4)", 1, {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": "h100:2"}, [0, 1], id="typed"),
        pytest.param("2(x4)", 1, {"CUDA_VISIBLE_DEVICES": "NoDevFiles"}, None, id="no GPU"),
        pytest.param("1(x4)", 0, EIGHT | {"JAX_LOCAL_DEVICE_IDS": "3"}, None, id="the user's own choice"),
    ],
)
def test_each_gpu_goes_to_one_task(tasks, task, given, expected, monkeypatch):
    assert gpus_of_task(monkeypatch, tasks, task, given) == expected


def test_tasks_that_cannot_share_the_gpus_are_refused(monkeypatch):
    with pytest.raises(InputError, match="3 processes on this node cannot share its 8 GPUs"):
        gpus_of_task(monkeypatch, "3(x4)", 0, EIGHT)


def open_mpi(rank, size=4, local_size=2):
    place = {"SIZE": size, "RANK": rank, "LOCAL_SIZE": local_size, "LOCAL_RANK": rank % local_size}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in place.items()}


# As Open MPI 4 and 5, MPICH and torchrun set them, for the last of four ranks on two nodes.
OPEN_MPI_4 = open_mpi(3) | {"OMPI_MCA_orte_hnp_uri": "1558249472.0;tcp://10.0.0.1,10.1.0.1:44857"}
OPEN_MPI_5 = open_mpi(3) | {"PMIX_NAMESPACE": "prterun-node-a-12308@1"}
MPICH = {"PMI_SIZE": "4", "PMI_RANK": "3", "MPI_LOCALNRANKS": "2", "MPI_LOCALRANKID": "1"}
TORCHRUN = {"WORLD_SIZE": "4", "RANK": "3", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "1", "MASTER_PORT": "29500"}
SLURM_DAEMONS = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1", "SLURM_LOCALID": "0"}


def options(monkeypatch, environment):
    monkeypatch.setattr(os, "environ", EIGHT | environment)
    return launchers.cluster_options()


@pytest.mark.parametrize(
    ("environment", "host"),
    [
        (OPEN_MPI_4 | {"PMIX_NAMESPACE": "1558249473"}, "10.0.0.1"),
        (OPEN_MPI_5, "node-a"),
        (OPEN_MPI_5 | SLURM_DAEMONS, "node-a"),
        (MPICH | {"JAX_COORDINATOR_ADDRESS": "named:61500"}, "named"),
        (TORCHRUN | {"MASTER_ADDR": "first"}, "first"),
    ],
)
def test_a_rank_finds_its_place_its_coordinator_and_its_gpus(environment, host, monkeypatch):
    found = options(monkeypatch, environment)
    assert (found["num_processes"], found["process_id"], found["local_device_ids"]) == (4, 3, [4, 5, 6, 7])
    assert re.fullmatch(rf"{host}:6\d{{4}}", found["coordinator_address"])


def test_two_jobs_on_one_node_meet_on_loopback_at_different_ports(monkeypatch):
    jobs = (open_mpi(0, size=2) | {"PMIX_NAMESPACE": f"prterun-node-{pid}@1"} for pid in (100, 101))
    first, second = (options(monkeypatch, job)["coordinator_address"] for job in jobs)
    assert first != second and first.startswith("127.0.0.1:")


@pytest.mark.parametrize(
    "environment", [{}, open_mpi(0, 1, 1), {"RANK": "8", "WORLD_SIZE": "2"}, {"SLURM_NTASKS": "4"}]
)
def test_a_process_that_no_launcher_has_multiplied_runs_alone(environment, monkeypatch):
    assert options(monkeypatch, environment) is None


@pytest.mark.parametrize(
    ("environment", "message"),
    [(MPICH, "JAX_COORDINATOR_ADDRESS=HOST:PORT"), (OPEN_MPI_5 | {"OMPI_COMM_WORLD_RANK": "x"}, "whole number")],
)
def test_ranks_that_cannot_meet_are_refused(environment, message, monkeypatch):
    with pytest.raises(InputError, match=message):
        options(monkeypatch, environment)


def by_srun(rank):
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "127.0.0.1,other", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}
    step |= {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_LOCALID": "0", "CUDA_VISIBLE_DEVICES": "0,1"}
    return step | {"SLURM_PROCID": str(rank), "SLURM_NODEID": str(rank)}


def by_mpirun(rank):
    return open_mpi(rank, size=2) | {"PMIX_NAMESPACE": "prterun-node-7@1"}


@pytest.mark.slow
@pytest.mark.parametrize("variables_of", [by_srun, by_mpirun])
def test_two_ranks_train_as_one_job_with_no_extra_keys(variables_of):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = {"JAX_COORDINATOR_PORT": str(probe.getsockname()[1])}  # Otherwise it follows from the job's name.
    keys = SMALL | FEWEST_WEIGHTS | {"steps": 2, "dataset_type": "synthetic", "enable_checkpointing": False}
    words = ["base.yml", *arguments(keys), "enable_tensorboard=false", "enable_report=false"]
    ranks = [start_command("train", *words, environment=port | variables_of(rank)) for rank in range(2)]
    (first, errors), (second, _) = (rank.communicate(timeout=200) for rank in ranks)
    assert [rank.returncode for rank in ranks] == [0, 0], errors
    assert "16 x 16 tokens a step" in first and "completed step: 1" in first and "completed" not in second

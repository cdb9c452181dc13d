"""Builds the command for Google's XPK, which queues the job on a cluster that it manages."""

from maxmoe.config.sections.host import LaunchConfig
from maxmoe.launch.job import Job
from maxmoe.launch.machines import Slice


def xpk_command(job: Job, launch: LaunchConfig, machines: Slice) -> list[str]:
    """Gives the words of `xpk workload create`."""
    options = {
        "workload": job.name,
        "cluster": launch.cluster,
        "project": launch.project,
        "zone": launch.zone,
        "device-type": machines.name,
        "num-slices": launch.num_slices,
        "docker-image": launch.docker_image,
        "storage": launch.volume_claim.partition(":")[0],
        "max-restarts": launch.max_restarts,
        # xpk restarts after signals anyway. A host that loses its peers exits with 1, and a bad config with 2.
        "restart-on-exit-codes": 1,
        "termination-grace-period-seconds": launch.termination_grace_seconds,
        "command": job.container_command(),
    }
    return ["xpk", "workload", "create", *(f"--{name}={value}" for name, value in options.items() if value != "")]

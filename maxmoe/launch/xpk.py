"""The command for Google's XPK, which queues the job on a cluster that it manages."""

from maxmoe.config.schema import Config
from maxmoe.launch.job import container_command, workload_name
from maxmoe.launch.machines import Slice


def xpk_command(config: Config, machines: Slice) -> list[str]:
    launch = config.launch
    options = {
        "workload": workload_name(config),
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
        "command": container_command(config),
    }
    return ["xpk", "workload", "create", *(f"--{name}={value}" for name, value in options.items() if value != "")]

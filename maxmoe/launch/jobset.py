"""Builds a JobSet for plain GKE: one indexed Job for each TPU slice, or one for all GPU nodes."""

from typing import Any

from maxmoe.config.sections.host import LaunchConfig
from maxmoe.launch.job import Job
from maxmoe.launch.machines import Slice
from maxmoe.parallel.target import GPU_POOL_FRACTION, POOL_VARIABLES, gpu_pool_fraction

_PORT = 8476
_BAD_INPUT = 2  # The exit code that a restart cannot mend.
IMAGE_USER = 1000  # As docker/Dockerfile makes it.
# A claim on a bucket mounts only beside Cloud Storage FUSE's own container, which the first of these asks for. Other
# claims leave that container idle. The rest lift its limits, under which it is killed while a large checkpoint passes.
_FUSE_ANNOTATIONS = {
    "gke-gcsfuse/volumes": "true",
    "gke-gcsfuse/cpu-limit": "0",
    "gke-gcsfuse/memory-limit": "0",
    "gke-gcsfuse/ephemeral-storage-limit": "0",
}


def jobset(job: Job, launch: LaunchConfig, machines: Slice, uses_wandb: bool) -> dict[str, Any]:
    """Gives the manifest. The JobSet restarts after every failure but that of bad input."""
    jobs, pods = (1, launch.num_slices) if machines.is_gpu_node else (launch.num_slices, machines.hosts)
    never_again = {
        "action": "FailJob",
        "onExitCodes": {"containerName": "train", "operator": "In", "values": [_BAD_INPUT]},
    }
    job_spec: dict[str, Any] = {
        "parallelism": pods,
        "completions": pods,
        "completionMode": "Indexed",
        "backoffLimit": 0,
        "podFailurePolicy": {"rules": [never_again]},
        "template": {"spec": _pod(job, launch, machines, uses_wandb)},
    }
    if launch.volume_claim:
        job_spec["template"]["metadata"] = {"annotations": _FUSE_ANNOTATIONS}
    # A slice of several hosts is one node pool, which one Job must have to itself.
    exclusive = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"}
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {"name": job.name} | ({"annotations": exclusive} if machines.hosts > 1 else {}),
        "spec": {
            "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
            "failurePolicy": {
                "maxRestarts": launch.max_restarts,
                "rules": [{"name": "badInput", "action": "FailJobSet", "onJobFailureReasons": ["PodFailurePolicy"]}],
            },
            "replicatedJobs": [{"name": "slice", "replicas": jobs, "template": {"spec": job_spec}}],
        },
    }


def _pod(job: Job, launch: LaunchConfig, machines: Slice, uses_wandb: bool) -> dict[str, Any]:
    environment: list[dict[str, Any]] = [
        {"name": "JAX_COORDINATOR_ADDRESS", "value": f"{job.name}-slice-0-0.{job.name}:{_PORT}"},
        {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "huggingface", "key": "token", "optional": True}}},
    ]
    if uses_wandb:
        secret = {"secretKeyRef": {"name": "wandb", "key": "api-key", "optional": True}}
        environment.append({"name": "WANDB_API_KEY", "valueFrom": secret})
    if machines.is_gpu_node:  # GKE itself tells each TPU host which it is.
        index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
        environment += [
            {"name": "JAX_NUM_PROCESSES", "value": str(launch.num_slices)},
            {"name": "JAX_PROCESS_ID", "valueFrom": index},
        ]
        if (fraction := gpu_pool_fraction()) != GPU_POOL_FRACTION:  # The verdict on memory has counted on it.
            environment.append({"name": POOL_VARIABLES[0], "value": str(fraction)})
    volumes: list[dict[str, Any]] = [{"name": "shared-memory", "emptyDir": {"medium": "Memory"}}]
    mounts = [{"name": "shared-memory", "mountPath": "/dev/shm"}]
    if launch.volume_claim:
        claim, _, path = launch.volume_claim.partition(":")
        volumes.append({"name": "run", "persistentVolumeClaim": {"claimName": claim}})
        mounts.append({"name": "run", "mountPath": path})
    container = {
        "name": "train",
        "image": launch.docker_image,
        "command": ["bash", "-c", job.container_command()],
        "env": environment,
        "ports": [{"containerPort": _PORT, "protocol": "TCP"}],
        "resources": {"limits": machines.resources},
        "volumeMounts": mounts,
    }
    return {
        "restartPolicy": "Never",
        # The node's own network carries the traffic between hosts. The policy keeps the cluster's names in reach.
        "hostNetwork": True,
        "dnsPolicy": "ClusterFirstWithHostNet",
        **({"serviceAccountName": launch.service_account} if launch.service_account else {}),
        "terminationGracePeriodSeconds": launch.termination_grace_seconds,
        "nodeSelector": machines.node_selector,
        "tolerations": [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in machines.resources],
        "securityContext": {"fsGroup": IMAGE_USER, "fsGroupChangePolicy": "OnRootMismatch"},
        "containers": [container],
        "volumes": volumes,
    }


def kubectl_command(launch: LaunchConfig, *words: str) -> list[str]:
    """Gives a command in the context that gcloud makes for the cluster, or else in the current context."""
    context = (
        f"gke_{launch.project}_{launch.zone}_{launch.cluster}" if launch.project and launch.zone else launch.cluster
    )
    return ["kubectl", *([f"--context={context}"] if launch.cluster else []), *words]

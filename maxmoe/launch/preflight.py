"""Finds what is wrong with a job before it waits in a queue."""

import logging
import os
import re
from pathlib import PurePosixPath

from maxmoe.config.schema import Config
from maxmoe.config.sections.host import LaunchConfig
from maxmoe.config.tables.gmm_backends import unsupported
from maxmoe.io.errors import InputError
from maxmoe.launch.jobset import IMAGE_USER
from maxmoe.launch.machines import Slice
from maxmoe.parallel.process.runtime import platform_of
from maxmoe.parallel.roles import count_sampling, describe_sampler
from maxmoe.planning.layouts import Estimate, Planner, Verdict
from maxmoe.planning.report import MEMORY_ADVICE, short_bytes, short_count

logger = logging.getLogger(__name__)

# xpk puts these into shell commands and YAML as they are.
_NAME = re.compile(r"([A-Za-z0-9][\w./:@-]*)?", re.ASCII)
_INPUTS = (
    "grain_train_files",
    "grain_eval_files",
    "hf_train_files",
    "hf_eval_files",
    "load_parameters_path",
    "load_full_state_path",
    "compiled_trainstep_file",
    "eval_task_path",
    "reward_functions_path",
    "tools_path",
    "environment_path",
    "eval_prompts_file",
    "prompts_file",
)
_PATHS_OR_HUB_IDS = ("hf_model_path", "lora_restore_path", "tokenizer_path", "hf_path")
_RESULTS = {"train": "metrics_file", "evaluate": "report_file", "check": "report_file", "decode": "completions_file"}
_DEMO_DATA = {"builtin": "the demo corpus, which is Python's standard library", "synthetic": "random tokens"}


def check_layout(planner: Planner) -> Estimate:
    """Refuses a mesh that cannot split the model and the batch, and a grouped matmul that the devices cannot run."""
    config = planner.config
    target = planner.target
    estimate = planner.estimate(config.mesh)
    backend = config.kernels.accelerator_backend
    is_settled = config.kernels.gmm_backend != "auto" or target.uses_libtpu
    if is_settled and (reason := unsupported(backend, config.numerics.quantization, target.platform, target.chip.name)):
        raise InputError(f"The {backend} grouped matmul {reason}")
    logger.info("Model:   %s parameters, on %s", short_count(planner.size.total_params), estimate.layout.describe())
    if sampler := planner.workload.sampler:
        for line in describe_sampler(config, sampler.own_devices).values():
            logger.info("Sampler: %s", line)
    return estimate


def check_memory(estimate: Estimate) -> None:
    """Shows what `plan` expects of a training job's memory, and refuses a job that cannot fit."""
    needed = short_bytes(estimate.hbm_bytes)
    if estimate.sampler_memory:
        needed += f" to train and {short_bytes(sum(estimate.sampler_memory.values()))} to sample,"
    verdict = f"{needed} of {short_bytes(estimate.capacity_bytes)} a device, {estimate.verdict}"
    logger.info("Memory:  %s, by plan's estimate", verdict)
    if estimate.verdict is Verdict.TOO_LARGE:
        raise InputError(f"The job would run out of memory: {verdict}. {MEMORY_ADVICE}")
    if estimate.verdict is Verdict.UNSURE:
        logger.warning("That is within the estimate's error. train_compile gives the compiler's own answer.")


def check_cluster_job(config: Config, machines: Slice) -> None:
    """Refuses a job that could not start on these machines, or whose results would be lost."""
    launch = config.launch
    claim, _, mount = launch.volume_claim.partition(":")
    needed = ("docker_image", "cluster") if launch.launcher == "xpk" else ("docker_image",)
    problems = [f"launcher={launch.launcher} needs {key}." for key in needed if not getattr(launch, key)]
    names = {key: getattr(launch, key) for key in ("cluster", "project", "zone", "docker_image", "service_account")}
    names["volume_claim"] = claim
    problems += [f"{key}={name} is not a valid name." for key, name in names.items() if not _NAME.fullmatch(name)]
    if launch.volume_claim and not (claim and mount.startswith("/")):
        problems.append(f"volume_claim={launch.volume_claim} must be NAME:/PATH.")

    trains = launch.submit_command == "train"
    if (trains or config.run.run_name) and not _outlives_pod(config.launch, config.run.base_output_directory):
        problems.append(
            f"base_output_directory={config.run.base_output_directory} would vanish with the pod. "
            "Name a gs:// folder, or one under the path of volume_claim."
        )
    key = _RESULTS[launch.submit_command]
    if getattr(config, key) and not _outlives_pod(config.launch, getattr(config, key)):
        problems.append(f"{key} would vanish with the pod. Name a gs:// file, or one under the path of volume_claim.")
    if launch.launcher == "xpk" and launch.service_account:
        problems.append("xpk runs every job as its own account, xpk-sa. For service_account, use launcher=jobset.")
    if config.run.cpu_devices or config.run.hardware == "cpu":
        key = "cpu_devices" if config.run.cpu_devices else "hardware=cpu"
        problems.append(f"{key} would leave the accelerators unused.")
    elif platform_of(config.run.hardware) not in ("", machines.target.platform):
        problems.append(f"hardware={config.run.hardware} is not what device_type={machines.name} has.")
    # A TPU's hosts find one another without it, but cannot then save together.
    must_join = machines.is_gpu_node or config.checkpoints.enable_checkpointing
    if config.run.skip_jax_distributed_system and must_join and machines.hosts * launch.num_slices > 1:
        problems.append("skip_jax_distributed_system would keep the hosts from training and saving together.")
    if trains and config.data.dataset_type == "grain" and not config.data.grain_train_files:
        problems.append("dataset_type=grain needs grain_train_files.")
    if problems:
        raise InputError("\n  - ".join(["The job cannot be submitted:", *problems]))
    hosts = machines.hosts * launch.num_slices
    count_sampling(config.sampler_fraction, machines.devices * launch.num_slices, hosts, "hosts")
    _warn_of_surprises(config)


def _is_on_volume(launch: LaunchConfig, path: str) -> bool:
    mount = launch.volume_claim.partition(":")[2]
    return bool(mount) and PurePosixPath(os.path.normpath(path)).is_relative_to(mount)


def _outlives_pod(launch: LaunchConfig, path: str) -> bool:
    return path.startswith("gs://") or _is_on_volume(launch, path)


def _is_on_this_host(config: Config, key: str) -> bool:
    path = getattr(config, key)
    if key in _PATHS_OR_HUB_IDS:
        return os.path.exists(os.path.expanduser(path)) and not _outlives_pod(config.launch, path)
    return not all(_outlives_pod(config.launch, part.strip()) for part in path.split(";") if part.strip())


def _warn_of_surprises(config: Config) -> None:
    """Names what is allowed, and is seldom what a job on a cluster is meant to do."""
    trains = config.launch.submit_command == "train"
    if trains and (demo := _DEMO_DATA.get(config.data.dataset_type)):
        logger.warning(
            "The job trains on %s (dataset_type=%s). For your own data, set dataset_type=grain and grain_train_files.",
            demo,
            config.data.dataset_type,
        )
    if trains and not config.checkpoints.enable_checkpointing:
        logger.warning("With enable_checkpointing=false the job keeps no weights, and a restart repeats its steps.")
    if local := [key for key in (*_INPUTS, *_PATHS_OR_HUB_IDS) if _is_on_this_host(config, key)]:
        logger.warning("Only the config travels with the job, so the image must hold %s.", ", ".join(local))
    if config.launch.launcher == "xpk" and _is_on_volume(config.launch, config.run.base_output_directory):
        logger.warning(
            "xpk leaves a storage to root, and the image runs as user %(user)d. Attach a bucket with "
            "--mount-options=implicit-dirs,uid=%(user)d,gid=%(user)d, or give that user the folder on a disk.",
            {"user": IMAGE_USER},
        )
    if trains and config.reporting.enable_wandb:
        logger.warning(
            "No key for Weights & Biases is sent. A JobSet reads it from the key api-key of the secret wandb."
        )
    if config.hub.hf_access_token:
        logger.warning(
            "hf_access_token is not sent. A JobSet reads HF_TOKEN from the key token of the secret huggingface."
        )

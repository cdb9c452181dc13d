"""Settings of the whole process, which must be made before JAX first touches a device."""

import contextlib
import functools
import importlib.util
import logging
import os
import re
import subprocess
import sys
from typing import Protocol

import jax

from maxmoe.config.sections.host import CompilingConfig, RunConfig
from maxmoe.io.errors import InputError
from maxmoe.parallel.process import compilation_cache, hosts
from maxmoe.parallel.target import GPU_POOL_FRACTION, POOL_VARIABLES, Target

logger = logging.getLogger(__name__)

# Every run gives XLA's GPU compiler these. `xla_flags` and XLA_FLAGS override them.
_GPU_FLAGS = (
    # XLA would compile and time dozens of Triton kernels for each dense product, to match cuBLAS at best.
    "--xla_gpu_enable_triton_gemm=false",
    # Timing its choices also makes a start slow, and lets a resumed run sum in another order than the first did.
    "--xla_gpu_autotune_level=0",
)


class ProcessSettings(Protocol):
    """The two sections of a config that set up a process."""

    @property
    def run(self) -> RunConfig: ...

    @property
    def compiling(self) -> CompilingConfig: ...


def start(config: ProcessSettings) -> list[jax.Device]:
    """Prepares the process for a command that computes, and gives the devices. They must be the `hardware` named."""
    set_compiler_flags(config.compiling)
    if not any(name in os.environ for name in POOL_VARIABLES):
        os.environ[POOL_VARIABLES[0]] = str(GPU_POOL_FRACTION)
    found = devices(config.run)
    hosts.quiet_other_hosts()
    _require_hardware(config.run, found[0])
    if config.compiling.xla_flags and not Target.of(found[0]).compute_capability:
        logger.info("xla_flags is for the GPU compiler, which this run does not use.")
    compilation_cache.enable(config.run.jax_cache_dir)
    return found


def _require_hardware(run: RunConfig, device: jax.Device) -> None:
    """Refuses another device than `hardware` names. JAX falls back to the CPU without a package or driver."""
    if (wanted := platform_of(run.hardware)) in ("", device.platform):
        return
    needs = "the tpu extra" if wanted == "tpu" else "the cuda extra, and NVIDIA's driver 580 or later for its CUDA 13"
    cause = f"A {wanted.upper()} needs {needs}."
    if run.cpu_devices:
        cause = f"cpu_devices={run.cpu_devices} asks for it."
    elif platforms := jax.config.values["jax_platforms"]:
        cause += f" JAX is limited to {platforms}, as by JAX_PLATFORMS."
    raise InputError(
        f"hardware={run.hardware}, but JAX would run on the {device.platform.upper()}. {cause} "
        f"To run here all the same, set hardware={device.platform}."
    )


def platform_of(hardware: str) -> str:
    """Gives JAX's name for a value of the key `hardware`."""
    return hardware.removesuffix("_multiprocess")


def devices(run: RunConfig) -> list[jax.Device]:
    """Gives the devices of all hosts that a run uses, simulated if `cpu_devices` says so."""
    with contextlib.suppress(RuntimeError):  # JAX has started already, perhaps with enough devices.
        if run.cpu_devices:
            jax.config.update("jax_num_cpu_devices", run.cpu_devices)
        if keeps_to_cpu(run):
            jax.config.update("jax_platforms", "cpu")
    hosts.join_cluster(run)
    if not run.cpu_devices or jax.process_count() > 1:
        return jax.devices("cpu" if run.hardware == "cpu" else None)
    available = jax.devices("cpu")
    if len(available) < run.cpu_devices:
        raise InputError(
            f"cpu_devices={run.cpu_devices}, but JAX already started in this process with {len(available)}. "
            f"Set JAX_NUM_CPU_DEVICES={run.cpu_devices} in the environment, or load the model before other JAX calls."
        )
    return available[: run.cpu_devices]


def keeps_to_cpu(run: RunConfig) -> bool:
    """Says whether JAX is to look for no accelerator."""
    wants_cpu = bool(run.cpu_devices) or run.hardware == "cpu"
    return wants_cpu or (not jax.config.values["jax_platforms"] and _has_only_tpu_compiler())


def _has_only_tpu_compiler() -> bool:
    """Says whether libtpu is installed on a host with no accelerator, where JAX would load it only to print errors."""
    return bool(
        importlib.util.find_spec("libtpu") and not importlib.util.find_spec("jax_plugins") and not hosts.has_tpu()
    )


def default_xla_flags() -> tuple[str, ...]:
    """Gives no flag without a GPU plugin, since libtpu reads the same variable, and aborts over an unknown one."""
    return _GPU_FLAGS if importlib.util.find_spec("jax_plugins") else ()


def set_compiler_flags(compiling: CompilingConfig) -> None:
    """Puts the config's flags into the environment.

    Each compiler reads its variable once, when it loads. Of two flags with one name the later wins.
    """
    check_xla_flags(compiling.xla_flags)
    xla_flags = (*default_xla_flags(), *compiling.xla_flags)
    for variable, flags in (("LIBTPU_INIT_ARGS", compiling.libtpu_flags), ("XLA_FLAGS", xla_flags)):
        present = os.environ.get(variable, "").split()
        if missing := [flag for flag in flags if flag not in present]:
            os.environ[variable] = " ".join([*missing, *present])


@functools.cache
def check_xla_flags(flags: tuple[str, ...]) -> None:
    """Refuses flags that this XLA does not know.

    XLA aborts over such a flag, and a cluster would restart the job for nothing. So another process reads them first.
    """
    if not flags:
        return
    environment = os.environ | {"XLA_FLAGS": " ".join(flags), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", "import jax; jax.devices()"]
    errors = subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    if complaint := re.search(r"(Unknown flag|Couldn't interpret value|Flag parsing failed).*", errors):
        newer = " A newer flag needs a newer JAX, which needs Python 3.12." if sys.version_info < (3, 12) else ""
        raise InputError(f"The XLA of JAX {jax.__version__} refuses xla_flags. {complaint[0]}.{newer}")


def host_memory_bytes() -> int:
    """Gives this host's memory, or its container's limit if that is less."""
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/memory.max") as container:
        limit = min(limit, int(container.read()))
    return limit

"""Settings of the whole process, which must be made before JAX first touches a device."""

import contextlib
import importlib.util
import logging
import os

import jax

from maxmoe.config import Config
from maxmoe.config.sections.host import RunConfig
from maxmoe.errors import InputError
from maxmoe.parallel import hosts

logger = logging.getLogger(__name__)


def start(config: Config) -> list[jax.Device]:
    """What a command does before it computes."""
    set_libtpu_flags(config.compiling.libtpu_flags)
    found = devices(config.run)
    hosts.quiet_other_hosts()
    enable_compilation_cache(config.run.jax_cache_dir)
    return found


def devices(run: RunConfig) -> list[jax.Device]:
    """The devices of all hosts that a run uses, simulated if `cpu_devices` says so."""
    with contextlib.suppress(RuntimeError):  # JAX has started already, perhaps with enough devices.
        if run.cpu_devices:
            jax.config.update("jax_num_cpu_devices", run.cpu_devices)
        if run.cpu_devices or (not jax.config.values["jax_platforms"] and _has_only_tpu_compiler()):
            jax.config.update("jax_platforms", "cpu")
    hosts.join_cluster(run)
    if not run.cpu_devices or jax.process_count() > 1:
        return jax.devices()
    available = jax.devices("cpu")
    if len(available) < run.cpu_devices:
        raise InputError(
            f"cpu_devices={run.cpu_devices}, but JAX already started in this process with {len(available)}. "
            f"Set JAX_NUM_CPU_DEVICES={run.cpu_devices} in the environment, or load the model before other JAX calls."
        )
    return available[: run.cpu_devices]


def _has_only_tpu_compiler() -> bool:
    """Whether libtpu is installed on a host with no accelerator, where JAX would load it only to print errors."""
    return bool(
        importlib.util.find_spec("libtpu") and not importlib.util.find_spec("jax_plugins") and not hosts.has_tpu()
    )


def set_libtpu_flags(flags: tuple[str, ...]) -> None:
    """libtpu reads them once, when it loads."""
    present = os.environ.get("LIBTPU_INIT_ARGS", "").split()
    if missing := [flag for flag in flags if flag not in present]:
        os.environ["LIBTPU_INIT_ARGS"] = " ".join([*missing, *present])


def enable_compilation_cache(directory: str) -> None:
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        # A cached XLA:CPU program orders its collectives unlike a fresh one, so hosts that mix them deadlock.
        logger.info("The compilation cache is off, as it must be for several CPU processes.")
        jax.config.update("jax_enable_compilation_cache", False)
        return
    if not directory:
        return
    if "://" not in directory:
        directory = os.path.abspath(os.path.expanduser(directory))
        try:
            os.makedirs(directory, exist_ok=True)
        except OSError as error:
            logger.warning("Compiling without a cache: cannot make jax_cache_dir %s (%s).", directory, error.strerror)
            return
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def host_memory_bytes() -> int:
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/memory.max") as container:
        limit = min(limit, int(container.read()))
    return limit

"""`train_compile`: compiles the step that `train` runs, and says what it needs."""

import logging
import time
from typing import Any

import jax

from maxmoe.compiling.program import count_collectives, count_kernels, count_token_overlap
from maxmoe.compiling.topology import absent_devices
from maxmoe.config import Config
from maxmoe.errors import check_writable
from maxmoe.parallel import runtime
from maxmoe.parallel.hardware import parse_topology
from maxmoe.parallel.mesh import build_mesh
from maxmoe.planning.report import short_bytes, write_report
from maxmoe.planning.size import measure
from maxmoe.training.display import log_summary
from maxmoe.training.executable import DoesNotFit, compile_step, save_step
from maxmoe.training.step import Steps

logger = logging.getLogger(__name__)


def steps_for_topology(config: Config) -> Steps:
    compiling = config.compiling
    runtime.set_libtpu_flags(compiling.libtpu_flags)
    if compiling.compile_topology:
        devices = absent_devices(parse_topology(compiling.compile_topology), compiling.slices)
    else:
        logger.warning("compile_topology is not set, so this compiles for this host's own devices.")
        devices = runtime.devices(config.run)
    return Steps(config, build_mesh(config.mesh, devices))


def train_compile(config: Config) -> int:
    for key in ("report_file", "compiled_trainstep_file"):
        check_writable(key, getattr(config.compiling, key))
    steps = steps_for_topology(config)
    size, target = measure(steps.model, config), steps.layout.target
    log_summary(config, steps, size)
    capacity = target.chip.hbm_bytes if target.platform == "tpu" else None
    report: dict[str, Any] = {
        "total_params": size.total_params,
        "active_params": size.active_params,
        "gmm_backend": steps.model.context.backends.wi.name,
        "hbm_capacity_bytes": capacity,
    }
    start = time.perf_counter()
    try:
        compiled = compile_step(steps.lower_train())
    except DoesNotFit as error:
        report |= {"hbm_bytes": error.needed_bytes, "fits": False, "kernel_calls": None}
        write_report(config.compiling.report_file, report | {"compile_seconds": time.perf_counter() - start})
        raise
    seconds = time.perf_counter() - start
    logger.info("Compiled in %.0f s", seconds)

    # The compiler refuses a program that does not fit.
    report |= {"fits": True, "compile_seconds": seconds} | _memory(compiled, capacity) | _operations(compiled)
    write_report(config.compiling.report_file, report)
    if name := config.compiling.compiled_trainstep_file:
        save_step(compiled, steps, name)
        logger.info("Saved %s", name)
    return 0


def _memory(compiled: jax.stages.Compiled, capacity: int | None) -> dict[str, int]:
    """Logs it, and returns it for the report, as does the next."""
    memory: Any = compiled.memory_analysis()
    arguments, temporaries = memory.argument_size_in_bytes, memory.temp_size_in_bytes
    logger.info(
        "Memory:  %s%s a device: %s of state and input, %s of temporaries. On the host: %s",
        short_bytes(arguments + temporaries),
        f" of {short_bytes(capacity)}" if capacity else "",
        short_bytes(arguments),
        short_bytes(temporaries),
        short_bytes(memory.host_argument_size_in_bytes + memory.host_temp_size_in_bytes),
    )
    return {"hbm_bytes": arguments + temporaries, "argument_bytes": arguments, "temporary_bytes": temporaries}


def _operations(compiled: jax.stages.Compiled) -> dict[str, Any]:
    text = compiled.as_text() or ""
    kernels, collectives, overlap = count_kernels(text), count_collectives(text), count_token_overlap(text)
    logger.info("Kernels: %d Mosaic calls", kernels.total())
    for name, calls in sorted(kernels.items()):
        logger.info("  %3d x %s", calls, name)
    total = sum(traffic.calls for traffic in collectives.values())
    logger.info("Collectives: %d, with their results' size on a device. One in a loop counts once", total)
    for kind, traffic in collectives.items():
        logger.info("  %3d x %-18s %s", traffic.calls, kind, short_bytes(traffic.bytes))
    if overlap.collectives:
        logger.info("  Of %d that move tokens to experts and back, %d overlap with a product", *overlap)
    return {
        "kernel_calls": kernels.total(),
        "kernels": kernels,
        "collectives": {kind: traffic._asdict() for kind, traffic in collectives.items()},
        "token_overlap": overlap._asdict(),
    }

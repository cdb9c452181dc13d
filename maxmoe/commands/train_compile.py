"""The `train_compile` command compiles the step that `train` runs, and says what it needs."""

import logging
import time
from typing import Any

import jax

from maxmoe.config.schema import Config
from maxmoe.generation.engine.rehearsal import rehearse
from maxmoe.io.errors import check_writable
from maxmoe.parallel.hardware import parse_topology
from maxmoe.parallel.layout import STAGE
from maxmoe.parallel.mesh import build_mesh
from maxmoe.parallel.process import runtime
from maxmoe.parallel.roles import Roles, describe_sampler, split_devices
from maxmoe.parallel.target import POOL_VARIABLES
from maxmoe.planning.compiling.gpus import tracing_for
from maxmoe.planning.compiling.program import Traffic, along_axis, count_collectives, count_kernels, count_token_overlap
from maxmoe.planning.compiling.topology import absent_devices
from maxmoe.planning.report import short_bytes, write_report
from maxmoe.planning.size import measure
from maxmoe.rl.actor import rollout_model, rollout_sizes
from maxmoe.training.executable import DoesNotFit, compile_step, save_step
from maxmoe.training.step import Steps
from maxmoe.training.summary import log_summary

logger = logging.getLogger(__name__)


def roles_for_topology(config: Config) -> tuple[Roles, int | None]:
    """Gives the devices of `compile_topology`, with the trainer's number of slices, or else those of this host."""
    compiling = config.compiling
    runtime.set_compiler_flags(compiling)
    if not compiling.compile_topology:
        logger.warning("compile_topology is not set, so this compiles for this host's own devices.")
        return split_devices(config.sampler_fraction, runtime.devices(config.run)), None
    devices = absent_devices(parse_topology(compiling.compile_topology), compiling.slices)
    roles = split_devices(config.sampler_fraction, devices, compiling.slices)
    return roles, max(compiling.slices * len(roles.training) // len(devices), 1)


def steps_for_topology(config: Config) -> Steps:
    """Declares the step for the trainer's devices."""
    roles, slices = roles_for_topology(config)
    return Steps(config, build_mesh(config.mesh, roles.training, slices))


def lower_for_topology(steps: Steps) -> jax.stages.Lowered:
    """Lowers the train step for its devices, which need not be present."""
    with tracing_for(steps.mesh.devices.flat[0]):
        return steps.lower_train()


def train_compile(config: Config) -> int:
    """Compiles the step and reports on it. Raises DoesNotFit if it needs more memory than a device has."""
    for key in ("report_file", "compiled_trainstep_file"):
        check_writable(key, getattr(config.compiling, key))
    roles, slices = roles_for_topology(config)
    steps = Steps(config, build_mesh(config.mesh, roles.training, slices))
    size = measure(steps.model, config.batch.max_target_length)
    target = steps.layout.target
    log_summary(config, steps, size, **describe_sampler(config, len(roles.sampling)))
    capacity = target.memory_bytes
    report: dict[str, Any] = {
        "total_params": size.total_params,
        "active_params": size.active_params,
        "gmm_backend": steps.model.context.backends.wi.name,
        "hbm_capacity_bytes": capacity,
    }
    start = time.perf_counter()
    try:
        compiled = compile_step(lower_for_topology(steps))
    except DoesNotFit as error:
        report |= {"hbm_bytes": error.needed_bytes, "fits": False, "kernel_calls": None}
        write_report(config.compiling.report_file, report | {"compile_seconds": time.perf_counter() - start})
        raise
    seconds = time.perf_counter() - start
    logger.info("Compiled in %.0f s", seconds)

    memory = _memory(compiled, capacity)
    memory |= _sampler_memory(config, steps, roles, memory["temporary_bytes"])
    needed = max(memory["hbm_bytes"] + memory["sampler_bytes"], memory.get("sampler_hbm_bytes", 0))
    # libtpu has refused a step that does not fit by itself. The GPU compiler leaves that to the run.
    fits = capacity is None or needed <= capacity or (target.uses_libtpu and not steps.objective.trains_on_rollouts)
    report |= {"fits": fits, "compile_seconds": seconds} | memory | _operations(compiled, steps)
    write_report(config.compiling.report_file, report)
    if not fits:
        pool = f" {POOL_VARIABLES[0]} sets XLA's share of a card." if target.compute_capability else ""
        raise DoesNotFit(needed, f"It needs {short_bytes(needed)}.{pool}")
    if name := config.compiling.compiled_trainstep_file:
        save_step(compiled, steps, name)
        logger.info("Saved %s", name)
        if target.compute_capability and config.compiling.compile_topology:
            logger.warning("With no card, XLA could not time its choices. A step that train compiles may be faster.")
    return 0


def _memory(compiled: jax.stages.Compiled, capacity: int | None) -> dict[str, int]:
    """Logs the compiler's figures of memory, and returns them for the report."""
    memory: Any = compiled.memory_analysis()
    arguments = memory.argument_size_in_bytes
    temporaries = memory.temp_size_in_bytes
    logger.info(
        "Memory:  %s%s a device: %s of state and input, %s of temporaries. On the host: %s",
        short_bytes(arguments + temporaries),
        f" of {short_bytes(capacity)}" if capacity else "",
        short_bytes(arguments),
        short_bytes(temporaries),
        short_bytes(memory.host_argument_size_in_bytes + memory.host_temp_size_in_bytes),
    )
    return {"hbm_bytes": arguments + temporaries, "argument_bytes": arguments, "temporary_bytes": temporaries}


def _sampler_memory(config: Config, steps: Steps, roles: Roles, temporary_bytes: int) -> dict[str, int]:
    """Compiles an objective's sampler. On shared devices, its cache takes the place of the step's temporaries."""
    if not steps.objective.trains_on_rollouts:
        return {"sampler_bytes": 0}
    devices = roles.sampling or list(steps.mesh.devices.flat)
    with tracing_for(devices[0]):
        model = rollout_model(config.with_values(kernel_check=False), devices)
        model.weights.declare()
        memory = rehearse(model, rollout_sizes(config, model, steps.global_batch))
    parts = "{} of weights, {} of cache, {} of temporaries".format(*map(short_bytes, memory))
    if roles.sampling:
        logger.info("Sampler: %s on each of its own devices: %s", short_bytes(sum(memory)), parts)
        return {"sampler_bytes": 0, "sampler_hbm_bytes": sum(memory)}
    needed = memory.weights + max(0, memory.cache + memory.temporaries - temporary_bytes)
    logger.info("Sampler: %s more, from %s", short_bytes(needed), parts)
    return {"sampler_bytes": needed}


def _operations(compiled: jax.stages.Compiled, steps: Steps) -> dict[str, Any]:
    """Logs the step's kernels and collectives, and returns them for the report."""
    text = compiled.as_text() or ""
    kernels = count_kernels(text)
    overlap = count_token_overlap(text)
    logger.info("Kernels: %d calls", kernels.total())
    for name, calls in sorted(kernels.items()):
        logger.info("  %3d x %s", calls, name)
    report: dict[str, Any] = {"kernel_calls": kernels.total(), "kernels": kernels, "token_overlap": overlap._asdict()}
    title = "Collectives: %d, with their results' size on a device. One in a loop counts once"
    report["collectives"] = _listed(title, count_collectives(text))
    if overlap.collectives:
        logger.info("  Of %d that move tokens to experts and back, %d overlap with a product", *overlap)
    if steps.layout.pipeline:
        crossing = count_collectives(along_axis(text, steps.mesh, STAGE))
        report["across_stages"] = _listed("Of all those, %d cross stages", crossing)
    return report


def _listed(title: str, collectives: dict[str, Traffic]) -> dict[str, Any]:
    logger.info(title, sum(traffic.calls for traffic in collectives.values()))
    for kind, traffic in collectives.items():
        logger.info("  %3d x %-18s %s", traffic.calls, kind, short_bytes(traffic.bytes))
    return {kind: traffic._asdict() for kind, traffic in collectives.items()}

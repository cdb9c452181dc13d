"""The `plan` command estimates whether a step fits, and ranks the ways to shard it. It starts no compiler."""

import itertools
import math
from collections.abc import Callable
from typing import Any

from maxmoe.config.schema import Config
from maxmoe.config.sections.step import size_key
from maxmoe.io.errors import InputError, check_writable
from maxmoe.objectives import choose_objective
from maxmoe.parallel.hardware import parse_topology
from maxmoe.parallel.roles import describe_sampler
from maxmoe.parallel.target import Target
from maxmoe.planning.layouts import Estimate, Planner, Verdict
from maxmoe.planning.report import MEMORY_ADVICE, short_bytes, short_count, write_report
from maxmoe.planning.search import Keys, ranked
from maxmoe.planning.timing import roofline
from maxmoe.planning.traffic import bytes_by_axis

_LAYOUTS_SHOWN = 5
_MOST_DECIMALS = 4
_OTHER_KEYS = (
    "allow_split_physical_axes",
    "shard_exp_on_fsdp",
    "per_device_batch_size",
    "gradient_accumulation_steps",
    "num_pipeline_microbatches",
    "num_pipeline_repeats",
    "num_layers_per_pipeline_stage",
    "pipeline_fsdp_ag_once",
    "num_moe_token_chunks",
    "context_parallel_strategy",
)


def planner_for(config: Config) -> Planner:
    """Gives the planner for the machines that `compile_topology` names."""
    if not config.compiling.compile_topology:
        raise InputError("plan needs compile_topology, such as tpu7x-512, v6e-256 or h100-80gb-8.")
    topology = parse_topology(config.compiling.compile_topology)
    target = Target.of_chip(topology.chip)
    return Planner(config, target, topology.devices, config.compiling.slices, choose_objective(config))


def plan(config: Config) -> int:
    """Prints the estimate and the best layouts, and writes `report_file`."""
    check_writable("report_file", config.compiling.report_file)
    planner = planner_for(config)
    report = _given_layout(planner) | _best_layouts(planner)
    write_report(config.compiling.report_file, report)
    return 0


def _given_layout(planner: Planner) -> dict[str, Any]:
    """Prints the estimate for the config's layout, and returns its figures for the report."""
    config = planner.config
    size = planner.size
    estimate = planner.estimate(planner.config.mesh)
    capacity = estimate.capacity_bytes
    length = config.batch.max_target_length
    tokens = round(config.step_tokens_per_device * estimate.layout.mesh.size)
    traffic = bytes_by_axis(estimate.shapes)
    bounds = roofline(estimate.shapes, size.flops_per_token)

    total, active = short_count(size.total_params), short_count(size.active_params)
    print(f"Model:   {config.run.model_name}, {total} parameters ({active} active)")
    print(f"Mesh:    {estimate.layout.describe()}")
    if sampler := planner.workload.sampler:
        for line in describe_sampler(config, sampler.own_devices).values():
            print(f"Sampler: {line}")
    if estimate.layout.pipeline:
        print(f"Stages:  {estimate.layout.pipeline.describe()}")
    print(f"Step:    {tokens // length:,} x {length:,} tokens, {tokens * size.flops_per_token / 1e12:,.1f} TFLOP")
    if planner.slices > 1:
        rate = planner.workload.dcn_bandwidth * 8 / 1e9
        print(f"Network: {rate:g} Gb/s a device between slices or nodes. dcn_gigabits_per_second sets another rate.")

    for title, parts in (("Memory a device", estimate.memory), ("Memory a sampler's device", estimate.sampler_memory)):
        needed = sum(parts.values())
        verdict = f"{short_bytes(needed)} of {short_bytes(capacity)}, {Verdict.of(needed, capacity)}"
        _section(f"{title}, estimated: {verdict}", parts, short_bytes)
    if estimate.verdict is Verdict.UNSURE:
        print("  So near capacity, the estimate's error decides. Take it not to fit until train_compile says it does.")
    _section("Bytes that a device receives in a step, along each mesh axis", traffic, short_bytes)
    _section(f"Step time, a roofline estimate: at least {max(bounds.values()):.3g} s", bounds, _short_seconds)
    time = f"Step time at the same peak rates, with recomputation and waiting: {_short_seconds(estimate.time.seconds)}"
    _section(time, estimate.time._asdict(), _short_seconds)
    return {
        "total_params": size.total_params,
        "active_params": size.active_params,
        "flops_per_step": tokens * size.flops_per_token,
        "hbm_capacity_bytes": capacity,
        "hbm_bytes_by_part": estimate.memory,
        **({"sampler_hbm_bytes_by_part": estimate.sampler_memory} if estimate.sampler_memory else {}),
        "traffic_bytes_by_axis": traffic,
        "step_seconds_bound": max(bounds.values()),
        **_figures(estimate),
    }


def _best_layouts(planner: Planner) -> dict[str, Any]:
    """Prints the fastest layouts, and returns them for the report. The best is the fastest that surely fits."""
    found = ranked(planner)
    shown = list(itertools.islice(found, _LAYOUTS_SHOWN))
    if not any(estimate.verdict is Verdict.FITS for estimate in shown):
        shown += itertools.islice((estimate for estimate in found if estimate.verdict is Verdict.FITS), 1)
    best = next((_keys_of(x, planner.config) for x in shown if x.verdict is Verdict.FITS), None)

    if shown:
        print("\nLayouts for this global batch, fastest first. This is an estimate, so time the first few.")
        print(f"  {'step':>8} = {'compute':>8} + {'traffic':>8} + {'bubble':>8} {'memory':>11}")
    for estimate in shown:
        parts = " + ".join(f"{_short_seconds(x):>8}" for x in estimate.time)
        figures = f"{_short_seconds(estimate.time.seconds):>8} = {parts} {short_bytes(estimate.hbm_bytes):>11}"
        print(f"  {figures}  {describe(estimate, planner.config)}")
    if best is None:
        print(f"\nNo layout {'surely ' * bool(shown)}fits. {MEMORY_ADVICE}")
    else:
        print(f"Best: {' '.join(f'{key}={_as_typed(value)}' for key, value in best.items())}")
    return {"best_layout": best, "layouts": [{"keys": _keys_of(x, planner.config), **_figures(x)} for x in shown]}


def describe(estimate: Estimate, given: Config) -> str:
    """Names a layout in a line, with what sets it apart from the `given` config."""
    config = estimate.config
    layout = estimate.layout
    dcn = estimate.shapes.dcn
    axes = (f"{axis} {layout.mesh.shape[axis]}" + f" ({dcn[axis]} across)" * (dcn[axis] > 1) for axis in layout.axes)
    notes = [" x ".join(axes) or "one device"]
    if pipeline := layout.pipeline:
        notes += [f"micro-batches {pipeline.micro_batches}", f"repeats {pipeline.repeats}"]
        notes.append("one gather" * pipeline.gathers_once)
    if config.batch != given.batch:
        notes.append(f"accumulating {config.batch.gradient_accumulation_steps}")
    if config.dispatch != given.dispatch:
        notes.append(f"experts in {config.dispatch.num_moe_token_chunks} pieces")
    if layout.context_axes:
        notes.append("ring" * (config.mesh.context_parallel_strategy == "ring"))
    return ", ".join(filter(None, notes)) + f": {estimate.verdict}" * (estimate.verdict is not Verdict.FITS)


def _figures(estimate: Estimate) -> dict[str, Any]:
    return {
        "hbm_bytes": estimate.hbm_bytes,
        "fits": estimate.verdict is Verdict.FITS,
        "needs_train_compile": estimate.verdict is Verdict.UNSURE,
        "step_seconds_estimate": estimate.time.seconds,
        "step_seconds_by_part": estimate.time._asdict(),
    }


def _short_seconds(seconds: float) -> str:
    """Gives three digits, and no exponent."""
    if not round(seconds, _MOST_DECIMALS):
        return "0 s"
    decimals = max(0, 2 - math.floor(math.log10(seconds)))
    return f"{seconds:.{min(decimals, _MOST_DECIMALS)}f} s"


def _as_typed(value: Any) -> str:
    return str(value).lower().removesuffix(".0")


def _section(title: str, rows: dict[str, Any], show: Callable[[Any], str]) -> None:
    if rows:
        print(f"\n{title}")
    for name, value in rows.items():
        if value:
            print(f"  {name:<20} {show(value):>12}")


def _keys_of(estimate: Estimate, config: Config) -> Keys:
    """Gives the keys that turn this config into the estimate's."""
    keys: Keys = {}
    for network in ("ici", "dcn"):
        given, best = config.mesh.sizes(network), estimate.config.mesh.sizes(network)
        if network == "ici" or max(estimate.shapes.dcn.values()) > 1:
            keys |= {size_key(network, axis): size for axis, size in best.items() if size != 1 or given[axis] != 1}
    others = {key: getattr(estimate.config, key) for key in _OTHER_KEYS}
    return keys | {key: value for key, value in others.items() if value != getattr(config, key)}

"""Finds the fastest layouts that fit, for one model, one set of devices and one global batch.

It turns only keys that leave the model and the batch as they are. So it never sets a bound on the experts' buffers.
"""

import contextlib
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from maxmoe.config.checks.conflicts import refuse_conflicts
from maxmoe.config.schema import Config
from maxmoe.config.sections.step import MESH_AXES, size_key
from maxmoe.io.errors import InputError
from maxmoe.planning.layouts import Estimate, Planner, Verdict

Keys = dict[str, Any]
Sizes = dict[str, int]  # By mesh axis. It lacks FSDP, which takes the devices that are left, and all sizes of 1.

_MOST_AXES_BESIDE_FSDP = 3
_MOST_TENSOR_SHARDS = 8
_SHORTEST_CONTEXT_SHARD = 4096  # Tokens. Shorter ones are tried only where there are fewer rows than devices.
_MOST_MICRO_BATCHES_FROM_A_STAGE = 8  # The bubble is then at most a ninth of a step, even without repeats.
_FEW_REPEATS = (1, 2, 3, 5)
_EXPERT_PIECES = 4


def ranked(planner: Planner) -> Iterator[Estimate]:
    """Gives the layouts that fit or may fit, fastest first.

    Each mesh starts in its fastest form. If that does not surely fit, the mesh goes back into the queue in its next
    form, which takes less memory. So a slow mesh is estimated in one form only.
    """
    queue: list[tuple[tuple[float, ...], int, Estimate, Iterator[Estimate]]] = []

    def enqueue(number: int, forms: Iterator[Estimate]) -> None:
        if estimate := next(forms, None):
            heapq.heappush(queue, (_rank(estimate), number, estimate, forms))

    for number, sizes in enumerate(_meshes(planner)):
        enqueue(number, _forms(planner, _with(planner.config, sizes)))
    doubtful = set()
    while queue:
        _, number, estimate, forms = heapq.heappop(queue)
        if estimate.verdict is Verdict.FITS and _is_valid(estimate.config):
            yield estimate
            continue
        if estimate.verdict is Verdict.UNSURE and number not in doubtful and _is_valid(estimate.config):
            doubtful.add(number)
            yield estimate
        enqueue(number, forms)


def _rank(estimate: Estimate) -> tuple[float, ...]:
    """Gives the key by which layouts are sorted.

    Times that are shown alike count as the same. Then the layout that is nearest to plain FSDP wins.
    """
    seconds = float(f"{estimate.time.seconds:.3g}")
    layout = estimate.layout
    return seconds, len(layout.axes), -layout.mesh.shape.get("fsdp", 1), estimate.time.seconds


def _with(config: Config, keys: Keys) -> Config:
    """Does what `with_values` does without its checks of each value, which would take most of a search's time."""
    by_section: dict[str, Keys] = defaultdict(dict)
    for key, value in keys.items():
        by_section[Config.section_of_key()[key]][key] = value
    sections = {name: getattr(config, name).model_copy(update=values) for name, values in by_section.items()}
    return config.model_copy(update=sections)


def _is_valid(config: Config) -> bool:
    with contextlib.suppress(InputError):
        refuse_conflicts(config)
        return True
    return False


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


# ---- Meshes


def _meshes(planner: Planner) -> Iterator[Keys]:
    config = planner.config
    is_torus = planner.target.chip.torus_axes > 0
    devices_for_a_row = round(1 / (config.batch.per_device_batch_size * config.batch.gradient_accumulation_steps))
    largest = {
        "data": planner.slice_devices * planner.slices,
        "stage": config.model.base_num_decoder_layers,
        "fsdp_transpose": 4 if is_torus else 1,  # It serves to use a further side of a torus.
        "context": max(config.batch.max_target_length // _SHORTEST_CONTEXT_SHARD, devices_for_a_row, 1),
        "tensor": _MOST_TENSOR_SHARDS,
        "expert": config.moe.num_experts if config.moe_layer_count else 1,
    }
    largest = {axis: size for axis, size in largest.items() if axis in config.mesh.mesh_axes}
    for ici, dcn in itertools.product(_shares(planner.slice_devices, largest), _shares(planner.slices, largest)):
        is_small = all(ici.get(axis, 1) * dcn.get(axis, 1) <= size for axis, size in largest.items())
        if is_small and len(ici | dcn) <= _MOST_AXES_BESIDE_FSDP and _spares_the_slow_network(planner, ici, dcn):
            keys = _size_keys("ici", ici, planner.slice_devices) | _size_keys("dcn", dcn, planner.slices)
            # Without this key, each size would have to be a product of the torus's sides.
            yield keys | {"allow_split_physical_axes": True} if is_torus and ici else keys


def _shares(devices: int, largest: Sizes) -> Iterator[Sizes]:
    """Gives the ways to share a network's devices among FSDP and up to two other axes."""
    for count in range(3):
        for axes in itertools.combinations(largest, count):
            choices = ([size for size in _divisors(devices) if 1 < size <= largest[axis]] for axis in axes)
            for sizes in itertools.product(*choices):
                if devices % math.prod(sizes) == 0:
                    yield dict(zip(axes, sizes, strict=True))


def _spares_the_slow_network(planner: Planner, ici: Sizes, dcn: Sizes) -> bool:
    """Says whether a mesh is worth estimating.

    An axis with much traffic crosses slices only once it fills one, and one with little stays out of a slice while any
    other crosses.
    """
    heavy = (axis for axis in dcn if axis not in ("data", "stage"))
    if any(ici.get(axis) != planner.slice_devices for axis in heavy):
        return False
    return not {"data", "stage"} & set(ici) or dcn.get("data", 1) == planner.slices


def _size_keys(network: str, sizes: Sizes, devices: int) -> Keys:
    sizes = sizes | {"fsdp": -1 if devices > math.prod(sizes.values()) else 1}
    return {size_key(network, axis): sizes.get(axis, 1) for axis in MESH_AXES}


# ---- The forms of one mesh


def _forms(planner: Planner, config: Config) -> Iterator[Estimate]:
    """Gives the global batch in one pass, and then in more and more under gradient accumulation."""
    batch = config.batch
    # A ramp-up's keys count on the size of a pass, so there it stays.
    fewest = batch.gradient_accumulation_steps if config.rampup.enable_rampup_batch_size else 1
    if not (fastest := _in_passes(planner, config, fewest)):
        return
    yield fastest[0]
    rows = 1 if config.rampup.enable_rampup_batch_size else fastest[0].shapes.rows // fastest[0].layout.batch_splits
    counts = [fewest * count for count in _divisors(rows)]
    smallest = _with_savings(planner, _in_passes(planner, config, counts[-1]))
    if all(estimate.verdict is Verdict.TOO_LARGE for estimate in smallest):
        return
    for count in counts:
        yield from _with_savings(planner, _in_passes(planner, config, count))


def _in_passes(planner: Planner, config: Config, count: int) -> list[Estimate]:
    rows = config.batch.per_device_batch_size * config.batch.gradient_accumulation_steps / count
    config = _with(config, {"per_device_batch_size": rows, "gradient_accumulation_steps": count})
    estimates = (_estimate(planner, _with(config, keys)) for keys in _pipelines(config))
    return sorted(filter(None, estimates), key=_rank)


def _pipelines(config: Config) -> Iterator[Keys]:
    """Gives the pipeline's keys to try.

    More micro-batches shrink the bubble, but each of them gathers the weights, unless that is done once.
    """
    ici, dcn = config.mesh.sizes("ici"), config.mesh.sizes("dcn")
    stages, tensor, context = (ici[axis] * dcn[axis] for axis in ("stage", "tensor", "context"))
    if stages == 1:
        yield {}
        return
    rows = max(1, round(config.batch.per_device_batch_size * tensor * context))
    most = [count for count in _divisors(rows) if count <= _MOST_MICRO_BATCHES_FROM_A_STAGE][-1]
    gathers = -1 in (ici["fsdp"], dcn["fsdp"]) or context > 1
    batchings = dict.fromkeys([(most, False), (1, False), (most, gathers)])
    for (count, gathers_once), repeats in itertools.product(batchings, _repeats(config, stages)):
        yield {
            "num_pipeline_microbatches": count * stages,
            "pipeline_fsdp_ag_once": gathers_once,
            "num_pipeline_repeats": repeats,
            "num_layers_per_pipeline_stage": -1,
        }


def _repeats(config: Config, stages: int) -> list[int]:
    """Lists the repeats to try.

    The default gives the smallest bubble. Across slices fewer may be faster, as each moves all activations.
    """
    if config.mesh.dcn_pipeline_parallelism == 1:
        return [-1]
    return [-1, *(count for count in _FEW_REPEATS if count * stages < config.model.base_num_decoder_layers)]


def _with_savings(planner: Planner, estimates: list[Estimate]) -> Iterator[Estimate]:
    """Follows each with a form in which a layer at work needs less, where there is one."""
    for estimate in estimates:
        yield estimate
        config = estimate.config
        keys: Keys = {"context_parallel_strategy": "ring"} if estimate.layout.context_axes else {}
        if config.moe_layer_count and not config.mesh.use_batch_split_schedule:
            keys["num_moe_token_chunks"] = max(_EXPERT_PIECES, config.dispatch.num_moe_token_chunks)
        if keys and (smaller := _estimate(planner, _with(config, keys))):
            yield smaller


def _estimate(planner: Planner, config: Config) -> Estimate | None:
    """Stores the experts by expert where FSDP can, if the config asks for that or it saves a transposed copy."""
    choices = [config.mesh.shard_exp_on_fsdp]
    has_fsdp = -1 in (config.mesh.ici_fsdp_parallelism, config.mesh.dcn_fsdp_parallelism)
    can_choose = has_fsdp and config.moe_layer_count and not config.mesh.use_2d_fsdp_sharding
    if can_choose and (config.mesh.shard_exp_on_fsdp or planner.workload.habits.transposes_stacks):
        choices = [True, False]
    for by_expert in choices:
        with contextlib.suppress(InputError):
            return planner.estimate_variant(_with(config, {"shard_exp_on_fsdp": by_expert}))
    return None

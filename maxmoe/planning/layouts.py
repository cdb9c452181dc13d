"""Estimates what one layout costs, and says whether it fits."""

import enum
import functools
from collections.abc import Collection, Hashable, Mapping
from typing import Any, Protocol

from flax import nnx
from jax.sharding import AbstractMesh

from maxmoe.config.groups.model import ModelSettings
from maxmoe.config.pipeline_plan import PipelinePlan, plan_pipeline
from maxmoe.config.schema import Config
from maxmoe.config.sections.step import MeshConfig
from maxmoe.model.declaring import check_layout, declare_shapes
from maxmoe.model.decoder import Decoder
from maxmoe.model.layers.tuned import without_any_adapter
from maxmoe.model.layers.weights import named_weights
from maxmoe.parallel.layout import STAGE, Layout
from maxmoe.parallel.mesh import resolve_sizes
from maxmoe.parallel.roles import count_sampling
from maxmoe.parallel.target import Target
from maxmoe.planning.compilers import habits_of
from maxmoe.planning.memory import estimate_memory
from maxmoe.planning.rollouts import own_memory, sampler_grid
from maxmoe.planning.shapes import DeviceShapes, SamplerLoad, Turn, Weight, Workload, turns_of
from maxmoe.planning.size import measure
from maxmoe.planning.timing import StepTime, estimate_time

# The compiler may need this much more than the estimate. It has needed up to 6% more, as docs/performance.md shows.
MOST_ABOVE_ESTIMATE = 0.10
# The estimate may be this much more than the compiler needs. It has been up to 20% more.
MOST_ABOVE_COMPILER = 0.25


class Verdict(enum.StrEnum):
    """Whether a step fits a device's memory, with room for the estimate's error."""

    FITS = "fits"
    UNSURE = "only train_compile can tell"
    TOO_LARGE = "does not fit"

    @classmethod
    def of(cls, estimate: int, capacity: int) -> "Verdict":
        if estimate * (1 + MOST_ABOVE_ESTIMATE) <= capacity:
            return cls.FITS
        return cls.UNSURE if estimate <= capacity * (1 + MOST_ABOVE_COMPILER) else cls.TOO_LARGE


class Estimate:
    """The memory and the step time of one config on one layout.

    Each is worked out when it is first asked for, since a search drops most layouts on their time alone.
    """

    def __init__(self, config: Config, shapes: DeviceShapes) -> None:
        self.config = config
        self.shapes = shapes
        self.layout = shapes.layout

    @functools.cached_property
    def memory(self) -> dict[str, int]:
        return estimate_memory(self.shapes)

    @functools.cached_property
    def sampler_memory(self) -> dict[str, int]:
        return own_memory(self.shapes)

    @functools.cached_property
    def time(self) -> StepTime:
        return estimate_time(self.shapes)

    @property
    def hbm_bytes(self) -> int:
        return sum(self.memory.values())

    @property
    def capacity_bytes(self) -> int:
        """What a program may use of a device's memory. It is 0 for a device that is not in the table of chips."""
        return self.layout.target.memory_bytes or 0

    @property
    def verdict(self) -> Verdict:
        """The verdict on the fuller kind of device, if the sampler has some of its own."""
        return Verdict.of(max(self.hbm_bytes, sum(self.sampler_memory.values())), self.capacity_bytes)


class PlannedObjective(Protocol):
    """What the planner asks an `Objective`, to learn which other models share the devices."""

    trains_on_rollouts: bool

    def frozen_models(self, model: Decoder, trainable: Collection[str]) -> Mapping[str, Any]: ...

    def other_models(self) -> list[ModelSettings]: ...


class Planner:
    """Estimates the layouts of one model, on `slices` slices of TPUs or nodes of GPUs.

    Without an `objective`, it plans for one that holds no other model.
    """

    def __init__(
        self, config: Config, target: Target, slice_devices: int, slices: int, objective: PlannedObjective | None = None
    ) -> None:
        self.config = config
        self.target = target
        sampling = count_sampling(config.sampler_fraction, slice_devices * slices, slices, "slices or nodes")
        # These two are the trainer's.
        self.slice_devices = slice_devices - sampling if slices == 1 else slice_devices
        self.slices = slices if slices == 1 else slices - sampling // slice_devices
        self._model = declare_shapes(config)
        self._params = named_weights(self._model, nnx.Param)
        self._mixers = self._model.mixers
        self._schedules: dict[Hashable, tuple[PipelinePlan | None, list[Turn]]] = {}
        self._placements: dict[Hashable, list[Weight]] = {}
        self.size = measure(self._model, config.batch.max_target_length)
        sampler = SamplerLoad(config.sampling.moe_quant, config.rollouts, config.batches_in_sampler, sampling)
        others = objective.other_models() if objective else []
        self._teachers = [(settings, without_any_adapter(declare_shapes(settings))) for settings in others]
        self.workload = Workload(
            optimizer=config.optimizer.opt_type,
            has_reference=objective is not None and not others and bool(objective.frozen_models(self._model, ())),
            sampler=sampler if objective is not None and objective.trains_on_rollouts else None,
            habits=habits_of(target, config.compiling.xla_flags, config.numerics.quantization),
            dcn_bandwidth=config.compiling.dcn_gigabits_per_second * 1e9 / 8 or target.chip.dcn_bandwidth,
            teacher_flops=sum(2 * measure(model, 1).active_params for _, model in self._teachers),
        )

    def estimate(self, mesh: MeshConfig) -> Estimate:
        """Estimates the planner's config on this mesh. Raises InputError if that cannot split the model or batch."""
        return self.estimate_variant(self.config.model_copy(update={"mesh": mesh}))

    def estimate_variant(self, config: Config) -> Estimate:
        """Estimates a config that differs from the planner's only in the keys that a search changes."""
        axes = config.mesh.mesh_axes
        dcn = dict(zip(axes, resolve_sizes(config.mesh, "dcn", self.slices), strict=True))
        ici = resolve_sizes(config.mesh, "ici", self.slice_devices)
        sizes = tuple(size * dcn[axis] for axis, size in zip(axes, ici, strict=True))
        pipeline, turns = self._schedule(config, sizes[axes.index(STAGE)] if STAGE in axes else 1)
        layout = Layout(AbstractMesh(sizes, axes), config.mesh, self.target, pipeline)
        weights = self._placed(config, layout)
        workload = self.workload._replace(teacher_bytes=self._teacher_bytes(config, layout))
        shapes = DeviceShapes(config, workload, layout, dcn, weights, turns, self._mixers)
        if self.workload.sampler:
            sampler_grid(shapes, self.workload.sampler)  # It refuses sizes that do not divide the sampler's devices.
        return Estimate(config, shapes)

    def _teacher_bytes(self, config: Config, layout: Layout) -> int:
        """Counts the teachers' shards, and their heads, which stay gathered until the student's loss."""
        total = 0
        for settings, model in self._teachers:
            on_mesh = settings.model_copy(update={"mesh": config.mesh})
            own = Layout.of(on_mesh, layout.mesh, self.target)
            check_layout(model, on_mesh, own)
            placed = {name: Weight.of(name, x, settings.numerics, own) for name, x in named_weights(model).items()}
            head = placed.get("head", placed["embedding"])
            total += sum(weight.stored_bytes for weight in placed.values()) + head.used_entries * head.travel_item
        return total

    # The next two take most of an estimate's time, and many layouts of a search share their results.

    def _schedule(self, config: Config, stages: int) -> tuple[PipelinePlan | None, list[Turn]]:
        if (key := (stages, config.pipeline)) not in self._schedules:
            pipeline = plan_pipeline(config, stages) if stages > 1 else None
            self._schedules[key] = pipeline, turns_of(config.spec, pipeline)
        return self._schedules[key]

    def _placed(self, config: Config, layout: Layout) -> list[Weight]:
        lengths = tuple(layout.pipeline.stack_lengths.values()) if layout.pipeline else ()
        if (key := (layout.mesh.axis_sizes, lengths, config.mesh.shard_exp_on_fsdp)) not in self._placements:
            check_layout(self._model, config, layout)
            self._placements[key] = [Weight.of(name, x, config.numerics, layout) for name, x in self._params.items()]
        return self._placements[key]
